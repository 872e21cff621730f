"""ZDT1 to ZDT3 (Zitzler, Deb and Thiele, 2000): two objectives of 30 numbers in [0, 1]. See zdt.toml."""

from typing import Literal

import numpy as np
import torch

import evo


class ZDT(evo.Organism):
    class Settings(evo.Settings):
        problem: Literal[1, 2, 3] = 1

    def build(self):
        return torch.nn.ParameterDict({"x": torch.rand(30, dtype=torch.float64)})

    def evaluate(self, model, traits):
        x = model["x"].detach().cpu().numpy().clip(0, 1)
        g = 1 + 9 * x[1:].mean()
        share = x[0] / g
        fall = {1: share**0.5, 2: share**2, 3: share**0.5 + share * np.sin(10 * np.pi * x[0])}
        return {"f1": x[0], "f2": g * (1 - fall[self.settings.problem])}


def vary(parents, traits, rng):
    """NSGA-II's variation: simulated binary crossover of half the numbers, then polynomial mutation."""
    own, other = (parent["x"].numpy() for parent in parents)
    crossed, side, spread, mutated, step = rng.random((5, len(own)))
    spread = np.where(spread < 0.5, 2 * spread, 0.5 / (1 - spread)) ** (1 / 16)
    child = (own + other + np.where(side < 0.5, spread, -spread) * (own - other)) / 2
    step = np.sign(step - 0.5) * (1 - (1 - abs(2 * step - 1)) ** (1 / 21))
    return {"x": (np.where(crossed < 0.5, child, own) + (mutated < 1 / len(own)) * step).clip(0, 1)}
