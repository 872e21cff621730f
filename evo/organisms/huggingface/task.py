"""What a language model trains on and is scored by."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from evo.corpora.splits import Indices, evaluated
from evo.organisms.built_in import BuiltIn
from evo.organisms.huggingface import library
from evo.organisms.huggingface.generation import Reader
from evo.organisms.huggingface.settings import HuggingFaceSettings
from evo.organisms.huggingface.tokens import Encoder
from evo.organisms.interface import Arrays

Tokens = NDArray[np.int32]
IGNORED = -100


class Shape(NamedTuple):
    """What each adapter's batch is padded to."""

    length: int
    """The tokens that the model reads of a sequence."""
    targets: int
    """The tokens that are learnt, in all of its sequences together."""


class Batch(NamedTuple):
    """One batch for each row of a pass. A model that goes alone has one row."""

    tokens: torch.Tensor
    """[row × sequence, position]. Padding comes last, where a causal model does not see it."""
    targets: torch.Tensor
    """[row, target]: the tokens to predict, and IGNORED for padding."""
    positions: torch.Tensor | None
    """The position in the flattened `tokens` that each target follows. None stands for all in their order."""


def model_folder(data: Path) -> Path:
    """The run's own copy of the model and its tokenizer."""
    return data / "model"


class Task:
    """Its data has `worlds`, and for the world of each index the arrays `training_N` and `held_out_N`."""

    def __init__(self, organism: BuiltIn) -> None:
        self.organism, self.config = organism, organism.config
        self.settings: HuggingFaceSettings = organism.settings

    def prepare(self, tokenizer: Any, positions: int) -> tuple[Arrays, Tokens]:
        """The data, and all its tokens in one row. The model reads at most `positions`."""
        raise NotImplementedError

    def check(self) -> None:
        self.settings.check(self.config, self.worlds)

    def sequence(self, entry: Any) -> tuple[Tokens, NDArray[np.bool_]]:
        """Return an entry's tokens, and which of them are learnt."""
        raise NotImplementedError

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence."""
        raise NotImplementedError

    def shape(self, drawn: Iterable[Sequence[Any]]) -> Shape:
        """Return the least shape that holds each of these batches of entries."""
        masks = [[self.sequence(entry)[1][1:] for entry in entries] for entries in drawn]
        return Shape(
            max(len(mask) for own in masks for mask in own),
            int(max(sum(map(np.count_nonzero, own)) for own in masks)),
        )

    def batch(self, *drawn: Sequence[Any], shape: Shape | None = None) -> Batch:
        """Each row has equally many entries of the arrays `training_N` or `held_out_N`."""
        (length, count), rows = shape or self.shape(drawn), len(drawn)
        tokens = np.zeros((rows, len(drawn[0]), length + 1), np.int32)
        targets = np.full_like(tokens, IGNORED)
        for row, entries in enumerate(drawn):
            for index, (own, learnt) in enumerate(map(self.sequence, entries)):
                tokens[row, index, : len(own)] = own
                targets[row, index, : len(own)] = np.where(learnt, own, IGNORED)
        given, following = (
            self.tensor(tokens[..., :-1].reshape(-1, length)),
            targets[..., 1:].reshape(rows, -1),
        )
        if count >= following.shape[1]:
            return Batch(given, self.tensor(following), None)
        # A row is padded with positions of its own, so that no other row's NaN reaches it.
        kept = np.argsort(following == IGNORED, axis=1, kind="stable")[:, :count]
        positions = kept + following.shape[1] * np.arange(rows)[:, None]
        return Batch(
            given, self.tensor(np.take_along_axis(following, kept, 1)), self.tensor(positions.ravel())
        )

    def evaluate(self, model: Any, rows: int, wanted: Iterable[int]) -> Iterator[Mapping[str, Any]]:
        """Return the metrics of the wanted rows, for a model that holds an adapter for each row.

        The passes are made at once. A row's rewards are computed when the iterator reaches it.
        """
        raise NotImplementedError

    def held_out_losses(self, model: Any, rows: int, entries: NDArray[Any]) -> list[float]:
        """Return each row's mean loss on the same entries. This waits for the device only once."""
        batches = (self.batch(*[part] * rows) for part in self.pieces(entries, self.settings.batch_size))
        total = torch.stack([token_losses(model, batch).double().sum(1) for batch in batches]).sum(0)
        return list((total / self.shape([list(entries)]).targets).tolist())

    @property
    def metrics(self) -> list[str]:
        raise NotImplementedError

    @property
    def worlds(self) -> list[str]:
        return list(map(str, self.organism.data["worlds"]))

    @cached_property
    def tokenizer(self) -> Any:
        return library.read_tokenizer(model_folder(self.organism.folder))

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.settings.template_options or {})

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.encoder.template)

    def example(self) -> list[tuple[str, bool]]:
        """Return the first sequence as the model sees it, in parts that are learnt or not."""
        data = self.organism.data
        entries = data["training_0"] if len(data["training_0"]) else data["held_out_0"]
        tokens, learnt = self.sequence(entries[0])
        parts, done = [], 0
        # Decoded alone, a part could lose the space with which it begins.
        for end in [*np.flatnonzero(np.diff(learnt)) + 1, len(tokens)]:
            text = self.tokenizer.decode(tokens[:end].tolist(), clean_up_tokenization_spaces=False)
            parts.append((text[done:], bool(learnt[end - 1])))
            done = len(text)
        return parts

    def evaluated(self, world: int) -> NDArray[Any]:
        """The held-out entries that this evaluation takes."""
        held_out, chosen = self.organism.data[f"held_out_{world}"], self.config.evaluation
        taken: Indices = evaluated(len(held_out), chosen.sequences, chosen.resample)
        return held_out[taken]

    def pieces(self, entries: NDArray[Any], size: int) -> Iterable[Any]:
        for start in range(0, len(entries), size):
            self.organism.heartbeat()
            yield entries[start : start + size]

    def tensor(self, tokens: NDArray[np.integer]) -> torch.Tensor:
        """A copy from pinned memory does not wait for the device."""
        device, on_host = self.organism.device, torch.from_numpy(tokens).long()
        return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)


def token_losses(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss in nats as [row, target]. It is 0 for padding."""
    logits = library.logits_at(model, batch.tokens, batch.positions)
    losses = cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view(batch.targets.shape)


def mean_losses(model: Any, batch: Batch) -> torch.Tensor:
    """Return each row's mean over the tokens that count."""
    return token_losses(model, batch).sum(1) / (batch.targets != IGNORED).sum(1)
