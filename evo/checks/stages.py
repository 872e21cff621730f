"""The trials of `evoctl check` on single models: is each stage repeatable, and does each trait matter?"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from evo.checks.stacks import stacking
from evo.engine.births import Measurement
from evo.organisms.blame import described
from evo.population.traits import Trait, Traits, TraitValues, traits_in
from evo.randomness import stream
from evo.storage import retention
from evo.storage.overlay import scratch_writer
from evo.storage.run import StoredRun
from evo.storage.weights import Checkpoint
from evo.storage.writer import Writer
from evo.trainers import handed_on
from evo.trainers.frozen import FrozenTensors
from evo.trainers.life import under_way
from evo.trainers.models import in_train_mode, parts_kept_in_eval_mode
from evo.trainers.process import reproducible
from evo.trainers.trainer import Life
from evo.worker.device import DeterministicMode, needs_deterministic_mode
from evo.worker.evaluation import measure
from evo.worker.instance import Instance

_CHOICES_TRIED = 8
_SEEDED = (
    "Draw only from the rng that you are given, or from the global generators of torch, NumPy and Python, "
    "and change nothing on the organism or in its module"
)


@dataclass
class Findings:
    organism: str
    passed: list[str] = field(default_factory=list)
    problem: str | None = None
    """The first one. Later trials would fail for the same cause."""
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of one individual."""
    stacking: str | None = None
    """Whether the model can be stacked, and what that gains."""


class Problem(Exception):
    pass


def try_stages(run: StoredRun, device: torch.device, findings: Findings, size: int) -> None:
    """Add to the findings, or raise Problem. `size` is that of the user's population."""
    passed, notes = list(findings.passed), list(findings.notes)

    def attempt() -> None:
        findings.passed, findings.notes = list(passed), list(notes)
        _Trials(writer, device, findings).run(size)

    resources = run.config.resources
    with scratch_writer(run) as writer, reproducible(device, resources.threads):
        DeterministicMode().run(attempt, is_needed=needs_deterministic_mode(device, resources))


def values_to_try(trait: Trait) -> tuple[Any, ...]:
    """Return the ends of its range, or its first few choices."""
    return trait.choices[:_CHOICES_TRIED] if trait.choices else tuple(map(trait.type, trait.bounds))


class _Trials:
    """Each stage of one founder's life, done twice by one instance of the organism and once by another."""

    def __init__(self, writer: Writer, device: torch.device, findings: Findings) -> None:
        run = writer.run
        self._opened = partial(Instance, writer, run.record.settings, FrozenTensors(writer, device))
        self._run, self._config, self._findings = run, run.config, findings
        self._traits = TraitValues(traits_in(retention.weighted_rows(run, 0)[0], run.config.traits))
        self._device = device
        first, second = self._opened(), self._opened()
        self._instances = (first, first, second)

    def run(self, size: int) -> None:
        instances, findings = self._instances, self._findings
        if len({_hash(self._built(instance)) for instance in instances}) > 1:
            raise Problem(f"unseeded randomness: build() gives other weights from the same seed. {_SEEDED}")
        hashes = set()
        for instance in instances:
            model = self._trained(instance)
            hashes.add(_hash(model))
        if len(hashes) > 1:
            raise Problem(f"unseeded randomness: training gives other weights from the same seed. {_SEEDED}")
        measured = [measure(instance.organism, model, self._traits) for instance in instances]
        findings.metrics = dict(measured[0].metrics)
        if differing := _differing(measured):
            raise Problem(f"unseeded randomness: evaluate() gives one model different {differing}. {_SEEDED}")
        findings.passed.append("building, training and evaluating give the same again from the same seed")
        self._round_trip(model, measured[0])
        findings.passed.append("a model that is saved and loaded scores and trains as before")
        if _hash(self._built(instances[0])) in hashes:
            findings.notes.append("training changed no weight")
        if kept := [name for name in parts_kept_in_eval_mode(self._built(instances[0])) if name]:
            outermost = [name for name in kept if name.rpartition(".")[0] not in kept]
            findings.notes.append(
                f"these parts train in eval mode, as build() left them: {', '.join(outermost)}"
            )
        findings.notes += self._idle_traits()
        findings.stacking = stacking(self._opened(), self._traits, self._run.code, size)

    def _idle_traits(self) -> Iterator[str]:
        """Each trait is tried with the others held."""
        for name, trait in sorted(self._config.traits.items()):
            values = values_to_try(trait)
            results = []
            for value in values:
                try:
                    results.append(self._result({**self._traits, name: value}))
                except (Exception, SystemExit) as error:
                    cause = described(error, self._run.code)
                    yield f"with {name} = {value}, the organism fails: {cause}"
            if len(results) == len(values) > 1 and len(set(results)) == 1:
                if name in self._traits.read:
                    yield f"the trait {name} is read, but changes neither weights nor metrics in a few steps"
                else:
                    yield f"the trait {name} was never read, so it may only drift"

    def _result(self, values: Traits) -> str:
        """Return the weights and metrics after training, as text. Each call has a new instance."""
        instance, traits = self._opened(), TraitValues(values)
        model = self._trained(instance, traits=traits)
        return _hash(model) + repr(measure(instance.organism, model, traits))

    def _round_trip(self, model: torch.nn.Module, measured: Measurement) -> None:
        instance, file = self._instances[-1], self._run.folder / "trial.safetensors"
        replace(Checkpoint.of(model), optimizer=handed_on.packed(model)).write(file)
        child = self._built(instance, generation=1)
        saved = Checkpoint.read(file)
        saved.load_into(child)
        handed_on.restore(child, saved.optimizer, self._device)
        advice = (
            "Keep all that is random or learnt in parameters and persistent buffers, or in an evo.HandedOn, "
            "as only they are saved"
        )
        if differing := _differing([measured, measure(instance.organism, child, self._traits)]):
            raise Problem(
                f"the weights do not round-trip: once loaded, a model has other {differing}. {advice}"
            )
        # Both have been evaluated, so both are in eval mode as a whole.
        if _hash(self._trained(instance, model)) != _hash(self._trained(instance, child)):
            raise Problem(f"the weights do not round-trip: once loaded, a model trains differently. {advice}")

    def _built(
        self, instance: Instance, generation: int = 0, traits: Traits | None = None
    ) -> torch.nn.Module:
        """Return a model as `build` gives it, in memory of its own."""
        rng = stream(self._config.seed, "build", generation)
        return instance.trainer.models.built(self._traits if traits is None else traits, rng).to(self._device)

    def _trained(
        self, instance: Instance, model: torch.nn.Module | None = None, traits: Traits | None = None
    ) -> torch.nn.Module:
        config, traits = self._config, self._traits if traits is None else traits
        model = self._built(instance, traits=traits) if model is None else model
        stage = config.founders if config.most_steps > config.development.steps else None
        rates = config.learning_rates(stage, 0 if stage else 1, traits)
        life = Life(in_train_mode(model), traits, stream(config.seed, "train"), rates, {}, stage=stage)
        if len(rates):
            with under_way([life]):
                instance.trainer.alone.train([life])
        return model


def _hash(model: torch.nn.Module) -> str:
    return Checkpoint.of(model).sha256


def _differing(measurements: list[Measurement]) -> str:
    """Say in words what is not the same in all. As text, NaN equals NaN."""
    metrics = [measurement.metrics for measurement in measurements]
    names = sorted({name for own in metrics for name in own if repr(own[name]) != repr(metrics[0].get(name))})
    if names:
        return f"values of {', '.join(names)}"
    return "predictions" if len({repr(measurement.distances) for measurement in measurements}) > 1 else ""
