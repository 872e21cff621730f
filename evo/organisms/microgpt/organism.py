"""microgpt as an organism."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ecology import Ecology, InputError
from evo.corpora import prose
from evo.corpora.empirical import held_out_ecology
from evo.corpora.mixing import CorpusSettings
from evo.organisms.interface import Arrays, Life, Organism
from evo.organisms.microgpt import stack
from evo.organisms.microgpt.model import CONTEXT, PADDING, MicroGPT, token_losses
from evo.organisms.microgpt.tasks import BalanceChecking, CodeValidation, Prose, Sequences, Task
from evo.traits import Traits

# Sequences per evaluation batch. On a CPU, larger ones outgrow the cache and are slower.
_BATCH = {"cpu": 48, "cuda": 4096}


class MicroGPTSettings(CorpusSettings):
    kind: Literal["prose", "code-validation", "balance-checking"] = "prose"
    layers: int = Field(2, ge=1, le=64)
    # Whole vector registers: a ragged end of a tensor is rounded differently, and would depend on the stack.
    width: int = Field(32, ge=16, le=4096, multiple_of=16)
    heads: int = Field(4, ge=1)
    init_sd: float = Field(0.08, gt=0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.kind != "prose" and self.worlds:
            raise ValueError("only the prose task has worlds")
        return self


class MicroGPTOrganism(Organism):
    Settings = MicroGPTSettings
    settings: MicroGPTSettings
    training_settings = frozenset({"train_weights", "init_sd"})
    stack_size = 20

    def prepare(self, rng: np.random.Generator) -> Arrays:
        if self.settings.kind == "prose":
            return Prose.prepare(self.settings, self.config.seed)
        return CodeValidation.prepare(self.settings, rng)

    def check(self) -> None:
        self.settings.check(self.config, self.worlds)
        self.config.check_trait_range("alpha", 0, 1)

    @cached_property
    def task(self) -> Task:
        kinds = {"prose": Prose, "code-validation": CodeValidation, "balance-checking": BalanceChecking}
        task: Task = kinds[self.settings.kind](self.settings, self.data)
        return task

    def build(self) -> MicroGPT:
        settings = self.settings
        return MicroGPT(self.task.vocabulary, settings.width, settings.layers, settings.heads, settings.init_sd)

    def train(self, lives: Sequence[Life]) -> None:
        def draw(life: Life, count: int) -> Sequences:
            return self.task.draw(life.traits, life.rng, count)

        stack.train(lives, self.config.optimizer, draw, self.heartbeat)

    def evaluate(self, model: MicroGPT, traits: Traits) -> Mapping[str, float]:
        return self.task.evaluate(partial(self._losses, model), self.config.evaluation.sequences)

    def _losses(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float64]:
        """Sequences of like length go together, so that little padding is computed."""
        weights = [weight[None] for weight in model.parameters()]
        lengths = (sequences != PADDING).sum(1)
        losses = np.zeros((len(sequences), sequences.shape[1] - 1))
        for batch in self._batches(np.argsort(lengths, kind="stable")):
            length = lengths[batch[-1]]
            tokens = self._tensor(sequences[batch, :length])
            losses[batch, : length - 1] = token_losses(weights, model.heads, tokens[None])[0].cpu().numpy()
            self.heartbeat()
        return losses

    @property
    def worlds(self) -> Sequence[str]:
        return list(self._held_out)

    @property
    def training_worlds(self) -> Sequence[str]:
        return self.settings.training_worlds(self.worlds)

    def ecology(self) -> Ecology:
        if not self.worlds:
            raise InputError('ecology.measure needs task.kind = "prose"')
        return held_out_ecology(self._held_out)

    def predictions(
        self, model: MicroGPT, world: str, lengths: Sequence[int], limit: int
    ) -> Iterable[NDArray[np.floating]]:
        sequences = self._held_out[world]
        chosen = [np.flatnonzero(prose.long_enough(sequences, length))[:limit] for length in lengths]
        # The model is causal, so one pass over the longest prefix answers for all.
        prefixes = self._tensor(sequences[: max(rows[-1] for rows in chosen) + 1, : max(lengths) + 1])
        batches = prefixes.split(4 * _BATCH[self.device.type])
        after = torch.cat([model(batch)[:, list(lengths)] for batch in batches]).softmax(-1).cpu().numpy()
        return [after[rows, index] for index, rows in enumerate(chosen)]

    def sample(self, model: MicroGPT, prompt: str, tokens: int, temperature: float) -> str:
        """The model knows only short chunks, so a text is a series of them, one to a line."""
        alphabet = self.task.alphabet
        boundary = len(alphabet)
        text = "".join(c for c in (prose.letters(prompt) if self.worlds else prompt.lower()) if c in alphabet)
        chunk = [boundary, *map(alphabet.index, text[-CONTEXT // 2 :])]
        for _ in range(tokens):
            scores = model(self._tensor(np.array([chunk])))[0, -1, : boundary + 1]
            likely = (scores - scores.max()).div(max(temperature, 1e-30)).softmax(-1)
            token = int(torch.multinomial(likely, 1))
            text += alphabet[token : token + 1]
            chunk.append(token)
            if token == boundary or len(chunk) > prose.CHUNK:
                text, chunk = text + "\n", [boundary]
        return text

    @property
    def _held_out(self) -> Mapping[str, Sequences]:
        return self.task.held_out if isinstance(self.task, Prose) else {}

    def _batches(self, order: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        return np.array_split(order, -(-len(order) // _BATCH[self.device.type]))

    def _tensor(self, tokens: NDArray[np.integer]) -> torch.Tensor:
        return torch.from_numpy(tokens).to(self.device, torch.long)
