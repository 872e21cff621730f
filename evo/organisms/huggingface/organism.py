"""A causal language model from Hugging Face, on the natural text of a corpus."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, field_validator
from torch.nn.functional import cross_entropy

from ecology import Ecology, InputError
from evo.corpora.empirical import corpus_ecology
from evo.corpora.mixing import CorpusSettings, with_world_scores
from evo.corpora.prose import world_texts
from evo.corpora.splitting import split
from evo.organisms import distillation
from evo.organisms.huggingface import library
from evo.organisms.interface import Arrays, Distilling
from evo.population.traits import Traits
from evo.randomness import stream

Tokens = NDArray[np.int32]

_MIN_SEQUENCES = 5
_MAX_BATCH = 65_536
# A tokenizer takes about a hundred times a text's size, so it gets pieces that end between two words.
_PIECE = re.compile(r".{1,50000}(?:\Z|(?<=\w)(?= \w))|.{50000}", re.DOTALL)
# Predictions over a large vocabulary are large: 10,000 of GPT-2's are 2 GB.
_MAX_PROBABILITIES, _ENOUGH_PREFIXES = 2**25, 200
_GREEDY_BELOW = 1e-6


class HuggingFaceSettings(CorpusSettings):
    model: str | Path
    pretrained: bool = True
    context: int = Field(128, ge=16)
    batch_size: int = Field(4, ge=1, le=_MAX_BATCH)
    precision: Literal["float32", "bfloat16"] = "float32"

    @field_validator("model")
    @classmethod
    def _folder_or_name(cls, model: str | Path) -> str | Path:
        if not model:
            raise ValueError("give a name on the hub or a folder")
        is_folder = str(model).startswith((".", "/", "~")) or Path(model).is_dir()
        return Path(model) if is_folder else str(model)


class HuggingFaceOrganism(Distilling):
    Settings = HuggingFaceSettings
    settings: HuggingFaceSettings
    training_settings = frozenset({"train_weights", "batch_size", "precision"})

    @property
    def _model_folder(self) -> Path:
        return self.folder / "model"

    def prepare(self, rng: np.random.Generator) -> Arrays:
        settings = self.settings
        texts = world_texts(settings.required_corpus(), settings.worlds, settings.encoding)
        settings.check(self.config, list(texts))
        layout, tokenizer = library.read_layout(settings.model), library.read_tokenizer(settings.model)
        if settings.context > (limit := library.positions(layout)):
            raise InputError(
                f"task.context is {settings.context}, but the model reads at most {limit} tokens"
            )
        arrays: dict[str, NDArray[Any]] = {}
        for index, (world, text) in enumerate(texts.items()):
            arrays[f"training_{index}"], arrays[f"held_out_{index}"] = self._split(world, text, tokenizer)
        model = library.read_model(settings.model, settings.pretrained)
        if max(tokens.max() for tokens in arrays.values()) >= (size := library.vocabulary(model)):
            raise InputError(f"the tokenizer of {settings.model} has more tokens than the model's {size}")
        library.check_causal(settings.model, model, self._tensor(arrays["held_out_0"][0]))
        library.write(self._model_folder, model if settings.pretrained else layout, tokenizer)
        return arrays | {"worlds": np.array(list(texts))}

    def _split(self, world: str, text: str, tokenizer: Any) -> tuple[Tokens, Tokens]:
        """Training and held-out sequences [sequence, context]. Each opens with the model's opening token."""
        pieces = [
            np.array(library.encoded(tokenizer, piece[0]), np.int32)
            for piece in _PIECE.finditer(text.strip())
        ]
        tokens = np.concatenate([np.zeros(0, np.int32), *pieces])
        opening = np.array(library.opening(tokenizer), np.int32)
        length = self.settings.context - len(opening)
        count = len(tokens) // length
        if count < _MIN_SEQUENCES:
            raise InputError(
                f"the world {world!r} is too small: it has {len(tokens)} tokens, and needs "
                f"{_MIN_SEQUENCES * length} at this task.context"
            )
        sequences = np.hstack([np.tile(opening, (count, 1)), tokens[: count * length].reshape(count, length)])
        starts = np.arange(count)
        training, held_out = split(
            starts, starts + 1, sequences, 1, stream(self.config.seed, f"split {world}")
        )
        if not len(training):
            raise InputError(f"the world {world!r} only repeats itself, so none of it can be held out")
        return sequences[training], sequences[held_out]

    def check(self) -> None:
        self.settings.check(self.config, self.worlds)
        self.config.check_trait_range("batch_size", 1, _MAX_BATCH)
        if (trait := self.config.traits.get("batch_size")) and trait.type is not int:
            raise InputError('traits.batch_size needs kind = "integer", or whole numbers as choices')

    def build(self) -> Any:
        return library.read_model(self._model_folder, self.settings.pretrained)

    def loss(self, model: Any, traits: Traits, rng: np.random.Generator) -> torch.Tensor:
        batch = self._batch(traits, rng)
        with self._autocast():
            return self._mean_loss(model, batch)

    def distillation_loss(
        self, model: Any, teachers: Sequence[Any], traits: Traits, rng: np.random.Generator
    ) -> torch.Tensor:
        tokens, imitation = self._tensor(self._batch(traits, rng)), self.config.reproduction.imitation
        with self._autocast():
            logits = (library.logits(one, tokens[:, :-1]).flatten(0, 1) for one in (model, *teachers))
            return distillation.token_losses(next(logits), tokens[:, 1:].flatten(), logits, imitation).mean()

    def _batch(self, traits: Traits, rng: np.random.Generator) -> Tokens:
        mix = self.settings.training_mix(self.worlds, traits)
        drawn = rng.choice(len(mix), int(traits.get("batch_size", self.settings.batch_size)), p=mix)
        return np.stack([rng.choice(self.data[f"training_{index}"]) for index in drawn])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.precision == "bfloat16")

    def evaluate(self, model: Any, traits: Traits) -> Mapping[str, Any]:
        """Always in float32: bfloat16's rounding is as large as the differences between siblings."""
        losses = {}
        for world in self.worlds:
            sequences = self._held_out(world)[: self.config.evaluation.sequences]
            total = sum(
                float(self._mean_loss(model, batch)) * len(batch) for batch in self._batches(sequences)
            )
            losses[world] = total / len(sequences)
        return with_world_scores(self.settings.loss_metrics(losses), self.config, self.worlds)

    @property
    def metrics(self) -> Collection[str]:
        metrics = self.settings.loss_metrics(dict.fromkeys(self.worlds, 0.0))
        return list(with_world_scores(metrics, self.config, self.worlds))

    @property
    def worlds(self) -> Sequence[str]:
        return list(map(str, self.data["worlds"]))

    @property
    def training_worlds(self) -> Sequence[str]:
        return self.settings.training_worlds(self.worlds)

    def ecology(self) -> Ecology:
        settings = self.settings
        return corpus_ecology(
            settings.corpus, seed=self.config.seed, encoding=settings.encoding, worlds=settings.worlds
        )

    def predictions(
        self, model: Any, world: str, lengths: Sequence[int], limit: int
    ) -> Iterable[NDArray[np.floating]]:
        """Lengths count the model's own tokens. Every held-out sequence is cut into many prefixes."""
        sequences, opening, longest = (
            self._held_out(world),
            len(library.opening(self._tokenizer)),
            max(lengths),
        )
        starts = range(opening, sequences.shape[1] - longest + 1, longest)
        prefixes = np.vstack([sequences[:, np.r_[:opening, start : start + longest]] for start in starts])
        affordable = max(_MAX_PROBABILITIES // library.vocabulary(model), _ENOUGH_PREFIXES)
        places = [opening + length - 1 for length in lengths]
        after = [
            library.logits(model, self._tensor(batch))[:, places].softmax(-1).cpu().numpy()
            for batch in self._batches(prefixes[: min(limit, affordable)])
        ]
        return list(np.concatenate(after).swapaxes(0, 1))

    def sample(self, model: Any, prompt: str, tokens: int, temperature: float) -> str:
        tokenizer = self._tokenizer
        given = library.opening(tokenizer) + library.encoded(tokenizer, prompt)
        if not given:
            raise InputError("this model has no token that opens a text, so it needs a prompt")
        if (room := library.positions(model.config) - len(given)) < 1:
            raise InputError(f"the prompt has {len(given)} tokens, which leaves this model no room for more")
        if not tokens:
            return prompt
        drawing = {"do_sample": True, "temperature": float(temperature), "top_k": 0, "top_p": 1.0}
        inputs = self._tensor(np.array([given]))
        with library.quietly():
            (text,) = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(tokens, room),
                **(drawing if temperature >= _GREEDY_BELOW else {"do_sample": False}),
            )
        return str(tokenizer.decode(text, skip_special_tokens=True))

    def export(self, model: Any, folder: Path) -> bool:
        library.write(folder, model, self._tokenizer)
        return True

    @cached_property
    def _tokenizer(self) -> Any:
        return library.read_tokenizer(self._model_folder)

    def _held_out(self, world: str) -> Tokens:
        return self.data[f"held_out_{self.worlds.index(world)}"]

    def _batches(self, sequences: Tokens) -> Iterator[Tokens]:
        """Each has as many tokens as a training batch, so evaluation fits wherever training does."""
        size = self.settings.batch_size * self.settings.context // sequences.shape[1]
        for start in range(0, len(sequences), size):
            self.heartbeat()
            yield sequences[start : start + size]

    def _mean_loss(self, model: Any, sequences: Tokens) -> torch.Tensor:
        tokens = self._tensor(sequences)
        return cross_entropy(library.logits(model, tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def _tensor(self, tokens: NDArray[np.integer]) -> torch.Tensor:
        return torch.from_numpy(tokens).to(self.device, torch.long)
