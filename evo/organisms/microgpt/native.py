"""microgpt on a CPU in C (see c/kernel.h). Cores share out individuals or sequences, which changes no bit."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_double, c_int, c_int32, c_void_p
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from itertools import chain, islice

import numpy as np
import torch
from numpy.typing import NDArray

from evo.config import Optimizer
from evo.organisms.interface import Life
from evo.organisms.microgpt.cores import Chain, Cores
from evo.organisms.microgpt.kernel import Batches, Draw, Sequences, batches
from evo.organisms.microgpt.model import CONTEXT, MicroGPT
from evo.trainers.optimizers import MOMENTS, weight_decay

# Parameters times sequences in one call. A heartbeat follows each, so about every tenth of a second.
_WORK = 2**25
# A call of `losses` first copies a quarter of the model, which takes as long as half a sequence.
_LEAST_SCORED = 16
# The least that is worth waking another core for.
_SHARE = 2**19
_VARIANTS = {4: "portable", 8: "avx2", 16: "avx512"}


class _Model(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("vocabulary", "width", "layers", "heads")),
        ("weights", ctypes.POINTER(c_void_p)),
    )


class _Adam(ctypes.Structure):
    _fields_ = (
        *((name, c_double) for name in ("beta1", "beta2", "eps", "weight_decay", "clip_norm", "steps")),
        *((name, c_void_p) for name in ("first", "second")),
    )


@cache
def library() -> ctypes.CDLL | None:
    """Return the C kernel, or None if the package was installed without a C compiler."""
    built = find_spec("evo.organisms.microgpt._native")
    return None if built is None else ctypes.CDLL(built.origin)


class NativeKernel:
    def __init__(
        self,
        loaded: ctypes.CDLL,
        heartbeat: Callable[[], None],
        most_lanes: int = 16,
        cores: int = 1,
    ) -> None:
        self._library, self._cores = loaded, Cores(cores, heartbeat)
        self._variant = _VARIANTS[min(loaded.most_lanes(), most_lanes)]

    def train(self, lives: Sequence[Life], adam: Optimizer, draw: Draw) -> None:
        """Take AdamW's steps, on one sequence each. An optimiser's state is as `in_rows` gives it."""
        # All get ready before any trains, as Python is slower once C has had the caches.
        ready = [(life, _Bound(life.model), _begun(batches(life, draw))) for life in lives]
        self._cores.run([self._training(*one, adam) for one in ready])

    def losses(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float64]:
        rows, places = _sorted(sequences.astype(np.int8).tobytes(), sequences.shape[-1])
        losses = np.zeros((len(rows), rows.shape[1] - 1))
        self._fill("losses", _Bound(model), rows, losses)
        return losses.take(places, 0).reshape(*sequences.shape[:-1], -1)

    def predictions(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float32]:
        bound = _Bound(model)
        predictions = np.zeros((len(sequences), sequences.shape[1] - 1, bound.vocabulary), np.float32)
        self._fill("predictions", bound, sequences, predictions)
        return predictions

    def _training(self, life: Life, model: "_Bound", drawn: Batches, adam: Optimizer) -> Chain:
        state = life.optimizer_state
        first, second = (state[name] if state else torch.zeros(model.size) for name in MOMENTS)
        _check_floats([first, second], [(model.size,)] * 2)
        settings = (*adam.betas, adam.eps, weight_decay(life.traits, adam), adam.clip_norm or 0)
        optimizer = _Adam(*settings, float(state.get("step", 0)), first.data_ptr(), second.data_ptr())
        optimizer.held = first, second
        for sequences, rates in drawn:
            # A hook has to see the weights after each step.
            for block in _blocks(len(rates), 1 if life.step_hooks else len(rates)):
                own = np.ascontiguousarray(rates[block])
                yield from self._calls("train", model, sequences[block], own, ctypes.byref(optimizer))
                life.after_step()
        if adam.inherit:
            life.optimizer_state = dict(zip(MOMENTS, (first, second), strict=True))
            life.optimizer_state["step"] = torch.tensor(optimizer.steps)

    def _fill(self, name: str, model: "_Bound", sequences: Sequences, rows: NDArray[np.floating]) -> None:
        shares = max(min(self._cores.count, len(rows), len(rows) * model.size // _SHARE), 1)
        parts = _blocks(len(rows), math.ceil(len(rows) / shares))
        self._cores.run([self._calls(name, model, sequences[part], rows[part]) for part in parts])

    def _calls(
        self, name: str, model: "_Bound", sequences: Sequences, rows: NDArray[np.floating], *more: object
    ) -> Chain:
        """`rows` has one for each sequence, which the function reads or fills."""
        function = getattr(self._library, f"{self._variant}_{name}")
        function.restype = c_bool
        tokens = np.ascontiguousarray(sequences, np.int8)
        if tokens.shape[1] > CONTEXT + 1 or tokens.max() >= model.vocabulary or tokens[:, 0].min() < 0:
            raise ValueError("the sequences do not fit the model's context and vocabulary")

        def call(block: slice) -> None:
            part, own = tokens[block], rows[block]
            given = (c_void_p(part.ctypes.data), *map(c_int, part.shape), c_void_p(own.ctypes.data))
            if not function(ctypes.byref(model.structure), *given, *more):
                raise MemoryError("microgpt's native kernel could not allocate its workspace")

        count = max(_WORK // model.size, _LEAST_SCORED if name == "losses" else 1)
        return (partial(call, block) for block in _blocks(len(tokens), count))


class _Bound:
    """A model's own tensors, as C sees them."""

    def __init__(self, model: MicroGPT) -> None:
        self._held = weights = model.weights
        _check_floats(weights, shapes := list(model.shapes.values()))
        self.vocabulary, width = shapes[0]
        self.size = sum(map(math.prod, shapes))
        pointers = (c_void_p * len(weights))(*map(torch.Tensor.data_ptr, weights))
        self.structure = _Model(self.vocabulary, width, model.layers, model.heads, pointers)


@lru_cache(1)
def _sorted(tokens: bytes, length: int) -> tuple[Sequences, NDArray[np.intp]]:
    """Sequences in an order in which neighbours share their start, and where each has gone.

    A generation's individuals are all scored on the same.
    """
    order = np.frombuffer(tokens, f"V{length}").argsort()
    return np.frombuffer(tokens, np.int8).reshape(-1, length)[order], order.argsort()


def _begun(drawn: Batches) -> Batches:
    return chain(list(islice(drawn, 1)), drawn)


def _blocks(count: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(first, first + size) for first in range(0, count, size))


def _check_floats(tensors: Sequence[torch.Tensor], shapes: Sequence[tuple[int, ...]]) -> None:
    """C would read or write past the end of anything else."""
    for tensor, shape in zip(tensors, shapes, strict=True):
        if not (
            tensor.is_cpu
            and tensor.dtype is torch.float32
            and tensor.is_contiguous()
            and tensor.shape == shape
        ):
            raise ValueError(f"the native kernel needs a contiguous float32 tensor {list(shape)} on the CPU")
