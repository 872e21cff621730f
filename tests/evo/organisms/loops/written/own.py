import json

import numpy as np
import torch
from learner import Learner

import evo


class Own(evo.Trainable):
    class Settings(evo.Settings):
        mistake: str = ""
        scale: float = 1.0

    training_settings = frozenset({"scale"})

    def setup(self, traits):
        self.learner, self.lr = Learner(traits["lr"]), traits["lr"]

    def step(self):
        return self.learner.step() | {"lr": self.lr, "told": self.steps_done, "born": self.generation}

    def save(self, folder):
        (folder / "optimizer" / "empty").mkdir(parents=True)
        (folder / "traits.json").write_text(json.dumps(self.lr))
        torch.save(self.learner.state(), folder / "state.pt")

    def load(self, folder):
        assert (folder / "optimizer" / "empty").is_dir()
        self.learner.restore(torch.load(folder / "state.pt"), self.settings.mistake)

    def evaluate(self):
        size = self.learner.model[0].weight.abs().sum()
        return {"size": size * self.settings.scale, "drawn": torch.rand(())}


class WithoutTorch(evo.Trainable):
    """It does not save where its generator stands."""

    def setup(self, traits):
        self.x, self.data = 0.0, np.random.default_rng(0)

    def step(self):
        self.x += self.data.normal()
        return {"loss": self.x**2}

    def save(self, folder):
        (folder / "x").write_text(repr(self.x))

    def load(self, folder):
        self.x = float((folder / "x").read_text())


class Unseeded(WithoutTorch):
    def setup(self, traits):
        self.x, self.data = 0.0, np.random.default_rng()
