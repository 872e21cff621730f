"""The curves that a birth logs, thinned as they grow: each point is the mean of neighbouring ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo.storage.curves import MOST_POINTS, RESERVED, Points

_MOST_NAMES = 100


@dataclass
class _Curve:
    width: int = 1
    """How many logged values a full point has."""
    count: int = 0
    sums: list[Any] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    """How many steps were done at each point's last value."""

    def add(self, step: int, value: Tensor | float, most: int) -> None:
        if self.count == most * self.width:
            self.sums = [sum(self.sums[index : index + 2]) for index in range(0, most, 2)]
            self.steps = [*self.steps[1:-1:2], self.steps[-1]]
            self.width *= 2
        if self.count % self.width:
            self.sums[-1], self.steps[-1] = self.sums[-1] + value, step
        else:
            self.sums.append(value)
            self.steps.append(step)
        self.count += 1

    def ends(self) -> np.ndarray:
        """Return how many values had been logged at the end of each point."""
        return np.minimum(np.arange(1, len(self.sums) + 1) * self.width, self.count)

    def means(self) -> np.ndarray:
        """Return them as [point, ...], in one copy from the device."""
        device = next((one.device for one in self.sums if isinstance(one, Tensor)), None)
        sums = (
            torch.stack([torch.as_tensor(one, dtype=torch.float64, device=device) for one in self.sums]).cpu()
            if device
            else self.sums
        )
        means: np.ndarray = (np.asarray(sums, np.float64).T / np.diff(self.ends(), prepend=0)).T
        return means


class Curves:
    def __init__(self, most: int = MOST_POINTS) -> None:
        """Each curve has at most this many points, which is a power of 2."""
        self.most = most
        self._curves: dict[str, _Curve] = {}
        self._finished: dict[str, Points] = {}

    def add(self, step: int, numbers: Mapping[str, Any]) -> None:
        """Raises TypeError for anything but single numbers."""
        for name, value in numbers.items():
            is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
            if not (is_tensor or isinstance(value, Real | np.bool_) or getattr(value, "shape", None) == ()):
                raise TypeError(f"evo.log() takes single numbers, and {name} is {value!r:.100}")
            if name in RESERVED or (name not in self._curves and len(self._curves) == _MOST_NAMES):
                raise TypeError(
                    f"evo.log() takes {_MOST_NAMES} names at most, and none of {RESERVED}: not {name}"
                )
            # It is a copy, as a CUDA graph or the user's loop may overwrite the tensor.
            number = value.detach().reshape(()).to(torch.float64, copy=True) if is_tensor else float(value)
            self._curves.setdefault(name, _Curve()).add(step, number, self.most)

    def has(self, name: str) -> bool:
        return name in self._curves or name in self._finished

    def put(self, name: str, points: Points) -> None:
        """Take a curve that is thinned already."""
        self._finished[name] = points

    def points(self, steps: int, steps_taken: int) -> dict[str, Points]:
        """Return each curve's steps, counted from 1 within the birth, and its values.

        Where a loop has not counted its steps, the points are spread evenly over them.
        """
        points = dict(self._finished)
        for name, curve in self._curves.items():
            counted = np.minimum(np.array(curve.steps) + 1, steps_taken)
            spread = -(-curve.ends() * steps // curve.count)
            points[name] = (counted if steps_taken else spread).tolist(), curve.means().tolist()
        return points


class RowCurves:
    """One curve for each row of a stack, from a tensor [row] for each step."""

    def __init__(self, most: int) -> None:
        self._curve, self._most = _Curve(), most

    def add(self, values: Tensor) -> None:
        self._curve.add(self._curve.count, values.detach().flatten().to(torch.float64, copy=True), self._most)

    def points(self) -> list[Points]:
        steps = self._curve.ends().tolist()
        return [(steps, values) for values in self._curve.means().T.tolist()]
