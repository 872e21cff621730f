"""Canonicalisers that cost little."""

from pathlib import Path

import torch

import evo
from evo.organisms.canonicaliser.organism import Canonicaliser
from evo.runs.definition import load_definition

SMALL = {
    "generations": 3,
    "population.size": 3,
    "development.steps": 5,
    "founders.warmup": 0,
    "task.pairs": 2000,
    "task.test_pairs": 20,
    "task.batch_size": 8,
    "task.width": 16,
    "task.hidden": 16,
    "task.bottleneck": 8,
}


def small_run(out, **overrides):
    return evo.create("canonicaliser", out, overrides=SMALL | overrides)


def organism_of(preset="canonicaliser", **task):
    config = load_definition(preset, {f"task.{key}": value for key, value in task.items()}).config
    return Canonicaliser(config, Path(), torch.device("cpu"))
