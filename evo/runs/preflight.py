"""Trying an organism on one tiny generation, to find what would spoil a long run."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evo.engine.births import Measurement
from evo.config import Config
from evo.runs.creation import create
from evo.engine.devices import choose_device, reproducible, seed_globals
from evo.runs.driver import evolve
from evo.errors import RunFailed
from evo.engine.failures import described
from evo.engine.measuring import measure
from evo.organisms.loading import open_organism
from evo.organisms.interface import Life, Organism
from evo.runs.definition import load_definition
from evo.randomness import stream
from evo.storage import individuals
from evo.storage.run import StoredRun
from evo.storage.arrays import read_arrays
from evo.storage.weights import Checkpoint
from evo.population.traits import Traits, founder_traits

_STEPS, _SEQUENCES = 3, 4
_SEEDED = (
    "Draw only from the rng that you are given, or from the global generators of torch, NumPy and Python, "
    "and change nothing on the organism or in its module"
)
_REPEAT = (
    "import evo, json, sys; c, o, s = sys.argv[1:]; evo.evolve(evo.create(c, o, overrides=json.loads(s)))"
)


@dataclass
class Findings:
    organism: str
    passed: list[str] = field(default_factory=list)
    problem: str | None = None
    """The first one. Later trials would fail for the same cause."""
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    """Of one individual."""


class _Problem(Exception):
    pass


def check(config: str, overrides: Mapping[str, Any]) -> Findings:
    """A config that `create` would refuse raises InputError. Nothing is left on disk."""
    whole = load_definition(config, overrides).config
    overrides = {**overrides, **_shrunk(whole)}
    findings = Findings(whole.organism)
    with tempfile.TemporaryDirectory(prefix="evo-check-") as scratch:
        run = StoredRun(create(config, Path(scratch) / "run", overrides=overrides))
        device = choose_device(whole.resources)
        try:
            evolve(run.path)
            findings.passed.append(
                "two founders and their children train, and report the metrics of the risk"
            )
            with reproducible(device, whole.resources.threads):
                _Trials(run, device, findings).run()
            _repeat_elsewhere(run, config, overrides)
            findings.passed.append("another process makes the same data and the same individuals")
        except (RunFailed, _Problem) as error:
            findings.problem = str(error)
        except Exception as error:
            findings.problem = described(error, run.code)
        if findings.problem:  # The scratch copy is about to go, and the user edits the original.
            findings.problem = findings.problem.replace(f"{run.code}{os.sep}", "")
    return findings


def _shrunk(config: Config) -> dict[str, object]:
    stages = {
        "base": config.base.steps,
        "founders": config.founders.steps,
        "development": config.development.steps,
    }
    return {
        **{f"{name}.steps": min(steps, _STEPS) for name, steps in stages.items() if steps is not None},
        "generations": 1,
        "population.size": 2,
        "evaluation.sequences": min(config.evaluation.sequences or _SEQUENCES, _SEQUENCES),
        "ecology.prefixes": _SEQUENCES,
        "selection.elites": 0,
        "selection.form": "exponential",  # Barely trained models may all be above a ceiling.
    }


class _WatchedTraits(Mapping[str, Any]):
    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self.unread = set(traits)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return self._traits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._traits)

    def __len__(self) -> int:
        return len(self._traits)


class _Trials:
    """Each stage of one founder's life, done twice by one instance of the organism and once by another."""

    def __init__(self, run: StoredRun, device: torch.device, findings: Findings) -> None:
        self._run, self._config, self._findings = run, run.config, findings
        self._traits = _WatchedTraits(founder_traits(run.config.traits, run.config.seed, slot=0))
        first, second = open_organism(run, device), open_organism(run, device)
        self._organisms = (first, first, second)

    def run(self) -> None:
        organisms, findings = self._organisms, self._findings
        if len({_hash(self._built(organism)) for organism in organisms}) > 1:
            raise _Problem(f"unseeded randomness: build() gives other weights from the same seed. {_SEEDED}")
        hashes = set()
        for organism in organisms:
            model = self._trained(organism)
            hashes.add(_hash(model))
        if len(hashes) > 1:
            raise _Problem(f"unseeded randomness: training gives other weights from the same seed. {_SEEDED}")
        measured = [measure(organism, model, self._traits) for organism in organisms]
        findings.metrics = dict(measured[0].metrics)
        if differing := _differing(measured):
            raise _Problem(
                f"unseeded randomness: evaluate() gives one model different {differing}. {_SEEDED}"
            )
        findings.passed.append("building, training and evaluating give the same again from the same seed")
        self._round_trip(model, measured[0])
        findings.passed.append("a model that is saved and loaded scores and trains as before")
        if _hash(self._built(organisms[0])) in hashes:
            findings.notes.append("training changed no weight")
        findings.notes += [
            f"the trait {name} was never read, so it may only drift" for name in sorted(self._traits.unread)
        ]

    def _round_trip(self, model: torch.nn.Module, measured: Measurement) -> None:
        organism, file = self._organisms[-1], self._run.path / "trial.safetensors"
        Checkpoint.of(model, {}).write(file)
        child = self._built(organism, generation=1)
        Checkpoint.read(file).load_into(child)
        advice = (
            "Keep all that is random or learnt in parameters and persistent buffers, as only they are saved"
        )
        if differing := _differing([measured, measure(organism, child, self._traits)]):
            raise _Problem(
                f"the weights do not round-trip: once loaded, a model has other {differing}. {advice}"
            )
        if _hash(self._trained(organism, model)) != _hash(self._trained(organism, child)):
            raise _Problem(
                f"the weights do not round-trip: once loaded, a model trains differently. {advice}"
            )

    def _built(self, organism: Organism, generation: int = 0) -> torch.nn.Module:
        seed_globals(stream(self._config.seed, "build", generation), organism.device)
        return organism.build().to(organism.device)

    def _trained(self, organism: Organism, model: torch.nn.Module | None = None) -> torch.nn.Module:
        config = self._config
        model = self._built(organism) if model is None else model
        rates = max(
            (config.learning_rates(stage, 0, self._traits) for stage in (None, config.founders)), key=len
        )
        seed_globals(stream(config.seed, "dropout"), organism.device)
        if len(rates):
            organism.train([Life(model.train(), self._traits, stream(config.seed, "train"), rates, {})])
        return model


def _hash(model: torch.nn.Module) -> str:
    return Checkpoint.of(model, {}).sha256


def _differing(measurements: list[Measurement]) -> str:
    """What is not the same in all, in words. As text, NaN equals NaN."""
    metrics = [measurement.metrics for measurement in measurements]
    names = sorted({name for own in metrics for name in own if repr(own[name]) != repr(metrics[0].get(name))})
    if names:
        return f"values of {', '.join(names)}"
    return "predictions" if len({repr(measurement.distances) for measurement in measurements}) > 1 else ""


def _repeat_elsewhere(run: StoredRun, config: str, overrides: Mapping[str, Any]) -> None:
    """Workers are other processes, where text hashes differently and sets have another order."""
    out = run.path.with_name("again")
    hashing = {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    command = [sys.executable, "-P", "-c", _REPEAT, config, str(out), json.dumps(overrides)]
    done = subprocess.run(command, env=os.environ | hashing, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise _Problem(f"the same run fails in another process: {cause[-1]}")
    again = StoredRun(out)
    advice = "Look for generators of your own, the clock, hash() and the order of sets"
    if _data(run) != _data(again):
        raise _Problem(f"unseeded randomness: prepare() gives other data in another process. {advice}")
    if _individuals(run) != _individuals(again):
        raise _Problem(f"unseeded randomness: another process makes other individuals. {advice}")


def _data(run: StoredRun) -> dict[str, bytes]:
    return {name: np.ascontiguousarray(array).tobytes() for name, array in read_arrays(run.data).items()}


def _individuals(run: StoredRun) -> list[str]:
    return [
        repr(block.drop_columns(list(individuals.TIMES)).to_pylist()) for block in individuals.blocks(run)
    ]
