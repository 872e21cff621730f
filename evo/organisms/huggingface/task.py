"""What a language model trains on and is scored by."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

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
Batch = tuple[torch.Tensor, torch.Tensor]
"""Tokens, and the token that should follow each or else IGNORED: both [sequence, place]."""
IGNORED = -100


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

    def batch(self, drawn: Iterable[Any]) -> Batch:
        """Of entries of the arrays `training_N` or `held_out_N`."""
        raise NotImplementedError

    def evaluate(self, model: Any) -> Mapping[str, Any]:
        raise NotImplementedError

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
        return torch.from_numpy(tokens).to(self.organism.device, torch.long)


def mean_loss(model: Any, batch: Batch) -> torch.Tensor:
    """In nats, over the tokens that count."""
    tokens, targets = batch
    return cross_entropy(library.logits(model, tokens).flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
