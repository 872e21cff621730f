"""microgpt as an organism."""

import socket
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ecology import Ecology, InputError
from evo.corpora import prose
from evo.corpora.empirical import held_out_ecology
from evo.corpora.mixing import CorpusSettings, with_world_scores
from evo.errors import RunFailed
from evo.organisms.interface import Arrays, Distilling, Life
from evo.organisms.microgpt import native
from evo.organisms.microgpt.kernel import Kernel, Sequences
from evo.organisms.microgpt.model import CONTEXT, MicroGPT
from evo.organisms.microgpt.stack import TorchKernel
from evo.organisms.microgpt.tasks import BalanceChecking, CodeValidation, Prose, Task
from evo.population.traits import Traits

_TASKS: dict[str, type[Prose] | type[CodeValidation]] = {
    "prose": Prose,
    "code-validation": CodeValidation,
    "balance-checking": BalanceChecking,
}
_NO_NATIVE = (
    'task.kernel is "native", but evo-ecology was installed on {host} without its C kernel: '
    "install a C compiler there and reinstall, or make a new run or a fork with --set task.kernel=torch"
)


class MicroGPTSettings(CorpusSettings):
    kind: Literal["prose", "code-validation", "balance-checking"] = "prose"
    layers: int = Field(2, ge=1, le=64)
    # Whole vector registers: a ragged end of a tensor is rounded differently, and would depend on the stack.
    width: int = Field(32, ge=16, le=4096, multiple_of=16)
    heads: int = Field(4, ge=1)
    init_sd: float = Field(0.08, gt=0)
    # Stored with the run, as the kernels round differently. A GPU always computes in torch.
    kernel: Literal["native", "torch"] = Field(
        default_factory=lambda: "native" if native.library() else "torch"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.kind != "prose" and self.worlds:
            raise ValueError("only the prose task has worlds")
        return self


class MicroGPTOrganism(Distilling):
    Settings = MicroGPTSettings
    settings: MicroGPTSettings
    training_settings = frozenset({"train_weights", "init_sd", "kernel"})
    stack_size = 20

    def prepare(self, rng: np.random.Generator) -> Arrays:
        if self.settings.kind == "prose":
            return Prose.prepare(self.settings, self.config.seed)
        return CodeValidation.prepare(self.settings, rng)

    def check(self) -> None:
        self.settings.check(self.config, self.worlds)
        self.config.check_trait_range("alpha", 0, 1)
        if (
            self.settings.kernel == "native"
            and self.config.resources.device != "cuda"
            and not native.library()
        ):
            raise InputError(_NO_NATIVE.format(host="this machine"))

    @cached_property
    def kernel(self) -> Kernel:
        def heartbeat() -> None:
            self.heartbeat()  # Looked up late, as a worker sets its own.

        if self.settings.kernel == "torch" or self.device.type != "cpu":
            # A GPU's libraries choose their kernels by shape, so there every stack has the same size.
            return TorchKernel(self.device, heartbeat, 1 if self.device.type == "cpu" else self.stack_size)
        if library := native.library():
            return native.NativeKernel(library, heartbeat)
        raise RunFailed(_NO_NATIVE.format(host=socket.gethostname()))

    @cached_property
    def task(self) -> Task:
        return self._kind(self.settings, self.data)

    @property
    def _kind(self) -> type[Prose] | type[CodeValidation]:
        """Building and sampling go by this alone, so that they need no data."""
        return _TASKS[self.settings.kind]

    def build(self) -> MicroGPT:
        settings = self.settings
        return MicroGPT(
            self._kind.vocabulary, settings.width, settings.layers, settings.heads, settings.init_sd
        )

    def train(self, lives: Sequence[Life]) -> None:
        def draw(life: Life, count: int) -> Sequences:
            return self.task.draw(life.traits, life.rng, count)

        if untaught := [life for life in lives if not life.teachers]:
            self.kernel.train(untaught, self.config.optimizer, draw)
        for life in (life for life in lives if life.teachers):  # Under either kernel, alone and in torch.
            kernel = TorchKernel(self.device, self.heartbeat, imitation=self.config.reproduction.imitation)
            kernel.train([life], self.config.optimizer, draw)

    def evaluate(self, model: MicroGPT, traits: Traits) -> Mapping[str, Any]:
        chosen = self.config.evaluation
        metrics = self.task.evaluate(partial(self.kernel.losses, model), chosen.sequences, chosen.resample)
        return with_world_scores(metrics, self.config, self.worlds)

    @property
    def metrics(self) -> Collection[str]:
        metrics = self.task.evaluate(lambda sequences: np.zeros(sequences[:, 1:].shape), limit=1)
        return list(with_world_scores(metrics, self.config, self.worlds))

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
        prefixes = sequences[: max(rows[-1] for rows in chosen) + 1, : max(lengths) + 2]
        after = self.kernel.predictions(model, prefixes)
        return [after[rows, length] for rows, length in zip(chosen, lengths, strict=True)]

    def sample(self, model: MicroGPT, prompt: str, tokens: int, temperature: float) -> str:
        """The model knows only short chunks, so a text is a series of them, one to a line."""
        alphabet = self._kind.alphabet
        boundary = len(alphabet)
        text = "".join(
            c for c in (prose.letters(prompt) if self._kind is Prose else prompt.lower()) if c in alphabet
        )
        chunk = [boundary, *map(alphabet.index, text[-CONTEXT // 2 :])]
        for _ in range(tokens):
            scores = model(torch.tensor([chunk], device=self.device))[0, -1, : boundary + 1]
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
