"""apart.py PRESET FOLDER OVERRIDES: evolve a run in this process, and print the seconds of a generation.

Without a preset its organism is trivial. It keeps to what the release offers, as it runs with that code too.
"""

import json
import sys
import warnings

import pyarrow.parquet as pq
import torch

import evo


class Trivial(evo.Organism):
    def build(self):
        return torch.nn.Linear(4, 1)

    def evaluate(self, model, traits):
        return {"loss": model.weight.square().sum()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    preset, folder, overrides = sys.argv[1:]
    evo.evolve(
        evo.create(
            preset or {}, folder, organism=None if preset else Trivial, overrides=json.loads(overrides)
        )
    )
    ends = sorted(set(pq.read_table(f"{folder}/individuals")["time_committed"].to_pylist()))[2:]
    print((ends[-1] - ends[0]) / (len(ends) - 1))
