"""What microgpt trains on and is scored by: prose, code validation and balance checking."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evo.corpora import code, prose
from evo.corpora.mixtures import CorpusSettings
from evo.corpora.splits import evaluated
from evo.organisms.interface import Arrays
from evo.organisms.microgpt.kernel import Sequences
from evo.organisms.microgpt.model import CONTEXT, PADDING
from evo.population.traits import Traits

Scorer = Callable[[Sequences], NDArray[np.float64]]
"""A kernel's `losses`, for one model."""


class Task(Protocol):
    alphabet: str
    """The characters of the first tokens. The boundary token comes next."""
    vocabulary: int

    def draw(self, traits: Traits, rng: np.random.Generator, count: int) -> Sequences:
        """Training sequences, padded to a length that depends on nothing."""

    def evaluate(self, losses: Scorer, limit: int | None, at_random: bool = False) -> dict[str, float]: ...


class Prose:
    """Each step is one chunk of a world drawn from the training mix."""

    alphabet = prose.LETTERS
    vocabulary = prose.BOUNDARY + 1

    def __init__(self, settings: CorpusSettings, data: Arrays) -> None:
        self._settings = settings
        self.worlds: list[str] = data["worlds"].tolist()
        self.held_out = {world: data[f"held_out_{index}"] for index, world in enumerate(self.worlds)}
        self._training, self._sizes = _padded(data["training"]), data["training_sizes"]

    @staticmethod
    def prepare(settings: CorpusSettings, seed: int) -> Arrays:
        worlds = prose.read_worlds(settings.required_corpus(), seed, settings.worlds, settings.encoding)
        return {
            "worlds": np.array(list(worlds)),
            "training": np.concatenate([world.training for world in worlds.values()]),
            "training_sizes": np.array([len(world.training) for world in worlds.values()]),
            **{f"held_out_{index}": world.held_out for index, world in enumerate(worlds.values())},
        }

    def draw(self, traits: Traits, rng: np.random.Generator, count: int) -> Sequences:
        world = rng.choice(len(self.worlds), count, p=self._settings.training_mix(self.worlds, traits))
        first = np.cumsum(self._sizes) - self._sizes
        return self._training[first[world] + rng.integers(self._sizes[world])]  # type: ignore[no-any-return]

    def evaluate(self, losses: Scorer, limit: int | None, at_random: bool = False) -> dict[str, float]:
        capped = [held[evaluated(len(held), limit, at_random)] for held in self.held_out.values()]
        totals = np.split(losses(np.concatenate(capped)), np.cumsum([len(part) for part in capped])[:-1])
        return self._settings.loss_metrics(
            {
                world: float(total.sum() / (part[:, 1:] != PADDING).sum())
                for world, part, total in zip(self.worlds, capped, totals, strict=True)
            }
        )


class CodeValidation:
    """Each step is a balanced window with probability alpha, and else one without its brackets."""

    alphabet = code.ALPHABET
    vocabulary = code.BOUNDARY + 1

    def __init__(self, settings: CorpusSettings, data: Arrays) -> None:
        self._data = data
        self._first_twins: dict[int | None, Sequences] = {}

    @staticmethod
    def prepare(settings: CorpusSettings, rng: np.random.Generator) -> Arrays:
        training, held_out = code.training_and_held_out(
            code.read_code(settings.corpus, settings.encoding), rng
        )
        return {
            "training": np.stack([training.balanced, training.unbalanced]),
            "held_out": np.stack([held_out.balanced, held_out.unbalanced]),
        }

    def draw(self, traits: Traits, rng: np.random.Generator, count: int) -> Sequences:
        balanced = self._data["training"][0]
        windows = balanced[rng.integers(len(balanced), size=count)]
        kept = rng.random((count, 1)) < traits.get("alpha", 1)
        return _padded(_opened(np.where(kept, windows, code.scrubbed(windows))))

    def evaluate(self, losses: Scorer, limit: int | None, at_random: bool = False) -> dict[str, float]:
        balanced, unbalanced = (float(own.mean()) for own in losses(self._twins(limit, at_random)))
        return {"loss": balanced, "discrimination": unbalanced - balanced}

    def _twins(self, limit: int | None, at_random: bool) -> Sequences:
        """[twin, window, position]"""
        if not at_random and limit in self._first_twins:
            return self._first_twins[limit]
        held_out = self._data["held_out"]
        twins = _opened(held_out.take(evaluated(held_out.shape[1], limit, at_random), axis=1))
        return twins if at_random else self._first_twins.setdefault(limit, twins)


class BalanceChecking(CodeValidation):
    """Each step is either twin, followed with probability alpha by a token that says which."""

    vocabulary = code.UNBALANCED + 1

    def draw(self, traits: Traits, rng: np.random.Generator, count: int) -> Sequences:
        twins = self._data["training"]
        twin = rng.integers(2, size=count)
        windows = twins[twin, rng.integers(twins.shape[1], size=count)]
        labels = np.where(rng.random(count) < traits.get("alpha", 1), code.BALANCED + twin, PADDING)
        return _padded(np.column_stack([_opened(windows), labels.astype(np.int8)]))

    def evaluate(self, losses: Scorer, limit: int | None, at_random: bool = False) -> dict[str, float]:
        twins = self._twins(limit, at_random)
        labels = np.repeat([code.BALANCED, code.UNBALANCED], twins.shape[1])
        each = losses(np.column_stack([np.concatenate(twins), labels]).astype(np.int8))
        return {"loss": float(each[:, :-1].mean()), "label_loss": float(each[:, -1].mean())}


def _opened(windows: NDArray[Any]) -> Sequences:
    opened = np.empty((*windows.shape[:-1], windows.shape[-1] + 1), np.int8)
    opened[..., 0], opened[..., 1:] = code.BOUNDARY, windows
    return opened


def _padded(sequences: Sequences) -> Sequences:
    """The model then reads its whole context, a length that vector units divide evenly."""
    padded = np.full((len(sequences), CONTEXT + 1), PADDING, sequences.dtype)
    padded[:, : sequences.shape[1]] = sequences
    return padded
