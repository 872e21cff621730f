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


def note_donor(parents, traits, rng):
    line = parents[0]["line"]
    line[2] = parents[1]["line"][1]
    return {"line": line}
