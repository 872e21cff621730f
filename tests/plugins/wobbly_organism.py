"""One number that says where it came from. With `wobble`, a birth that is done again differs, as on a GPU."""

import itertools

import torch

import evo


class Wobbly(evo.Organism):
    class Settings(evo.Settings):
        wobble: bool = False

    def __init__(self, *given):
        super().__init__(*given)
        self._attempts = itertools.count(1)

    def build(self):
        model = torch.nn.Module()
        model.register_buffer("line", torch.zeros(3, dtype=torch.float64))
        return model

    def train(self, lives):
        for life in lives:
            before = float(life.model.line[1])
            wobble = next(self._attempts) * 1e-3 if self.settings.wobble else 0
            life.model.line[0], life.model.line[1] = before, before + life.rng.normal() + wobble

    def evaluate(self, model, traits):
        return {"loss": model.line[1], "started_from": model.line[0], "donor_had": model.line[2]}


class WobblyRows(evo.Stacked):
    """The same in stacks, whose training must be pure: so its line moves in `evaluate`, by its weight."""

    Settings, stack_size = Wobbly.Settings, 3

    def __init__(self, *given):
        super().__init__(*given)
        self._attempts = itertools.count(1)

    def build(self):
        model = Wobbly.build(self)
        model.step = torch.nn.Parameter(torch.randn(()))
        return model

    def evaluate(self, model, traits):
        before, wobble = float(model.line[1]), next(self._attempts) * 1e-3 if self.settings.wobble else 0
        model.line[0], model.line[1] = before, before + float(model.step) + wobble
        return Wobbly.evaluate(self, model, traits)


def note_donor(parents, traits, rng):
    line = parents[0]["line"]
    line[2] = parents[1]["line"][1]
    return {"line": line}
