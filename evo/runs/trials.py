"""The trials of `evoctl check` on single models: is each stage repeatable, and does each trait matter?"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from evo.engine.births import Measurement
from evo.engine.measuring import measure
from evo.organisms.blame import described
from evo.organisms.interface import Life, Organism, in_train_mode, parts_kept_in_eval_mode
from evo.organisms.loading import give_functions, open_organism
from evo.organisms.seeding import seed_globals
from evo.population.traits import Traits, TraitValues, traits_in
from evo.randomness import stream
from evo.runs.stacking_trial import stacking
from evo.storage import retention
from evo.storage.run import StoredRun
from evo.storage.weights import Checkpoint

_CHOICES_TRIED = 8
_TIMED_STEPS = 10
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
    """Of one individual."""
    stacking: str | None = None
    """Whether the model can be stacked, and what that gains."""


class Problem(Exception):
    pass


class Trials:
    """Each stage of one founder's life, done twice by one instance of the organism and once by another."""

    def __init__(self, run: StoredRun, device: torch.device, findings: Findings) -> None:
        self._run, self._config, self._findings = run, run.config, findings
        self._traits = TraitValues(traits_in(retention.weighted_rows(run, 0)[0], run.config.traits))
        self._device = device
        first, second = self._opened(), self._opened()
        self._organisms = (first, first, second)

    def run(self, size: int) -> None:
        """`size` is that of the user's population."""
        organisms, findings = self._organisms, self._findings
        if len({_hash(self._built(organism)) for organism in organisms}) > 1:
            raise Problem(f"unseeded randomness: build() gives other weights from the same seed. {_SEEDED}")
        hashes = set()
        for organism in organisms:
            model = self._trained(organism)
            hashes.add(_hash(model))
        if len(hashes) > 1:
            raise Problem(f"unseeded randomness: training gives other weights from the same seed. {_SEEDED}")
        measured = [measure(organism, model, self._traits) for organism in organisms]
        findings.metrics = dict(measured[0].metrics)
        if differing := _differing(measured):
            raise Problem(f"unseeded randomness: evaluate() gives one model different {differing}. {_SEEDED}")
        findings.passed.append("building, training and evaluating give the same again from the same seed")
        self._round_trip(model, measured[0])
        findings.passed.append("a model that is saved and loaded scores and trains as before")
        if _hash(self._built(organisms[0])) in hashes:
            findings.notes.append("training changed no weight")
        if kept := [name for name in parts_kept_in_eval_mode(self._built(organisms[0])) if name]:
            outermost = [name for name in kept if name.rpartition(".")[0] not in kept]
            findings.notes.append(
                f"these parts train in eval mode, as build() left them: {', '.join(outermost)}"
            )
        findings.notes += self._idle_traits()
        findings.stacking = stacking(
            organism := self._opened(), partial(self._timed_life, organism), self._run.code, size
        )

    def _timed_life(self, organism: Organism, slot: int) -> Life:
        """With steps enough that making a stack takes little of their time."""
        life = self._life(self._built(organism), self._traits, slot)
        return replace(life, learning_rates=life.learning_rates[:1].repeat(_TIMED_STEPS))

    def _opened(self) -> Organism:
        return give_functions(open_organism(self._run, self._device), [self._run.code])

    def _idle_traits(self) -> Iterator[str]:
        """Each trait is tried at the ends of its range, or at its first few choices, the others held."""
        for name, trait in sorted(self._config.traits.items()):
            values = trait.choices[:_CHOICES_TRIED] if trait.choices else tuple(map(trait.type, trait.bounds))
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
        """The weights and metrics after training, as text. The instance is new, as its data may change."""
        organism, traits = self._opened(), TraitValues(values)
        model = self._trained(organism, traits=traits)
        return _hash(model) + repr(measure(organism, model, traits))

    def _round_trip(self, model: torch.nn.Module, measured: Measurement) -> None:
        organism, file = self._organisms[-1], self._run.folder / "trial.safetensors"
        Checkpoint.of(model, {}).write(file)
        child = self._built(organism, generation=1)
        Checkpoint.read(file).load_into(child)
        advice = (
            "Keep all that is random or learnt in parameters and persistent buffers, as only they are saved"
        )
        if differing := _differing([measured, measure(organism, child, self._traits)]):
            raise Problem(
                f"the weights do not round-trip: once loaded, a model has other {differing}. {advice}"
            )
        # Both have been evaluated, so both are in eval mode as a whole.
        if _hash(self._trained(organism, model)) != _hash(self._trained(organism, child)):
            raise Problem(f"the weights do not round-trip: once loaded, a model trains differently. {advice}")

    def _built(
        self, organism: Organism, generation: int = 0, traits: Traits | None = None
    ) -> torch.nn.Module:
        seed_globals(stream(self._config.seed, "build", generation), organism.device)
        return organism._evo_built(self._traits if traits is None else traits).to(organism.device)

    def _trained(
        self, organism: Organism, model: torch.nn.Module | None = None, traits: Traits | None = None
    ) -> torch.nn.Module:
        traits = self._traits if traits is None else traits
        model = self._built(organism, traits=traits) if model is None else model
        life = self._life(model, traits)
        seed_globals(stream(self._config.seed, "dropout"), organism.device)
        if len(life.learning_rates):
            organism.train([life])
        return model

    def _life(self, model: torch.nn.Module, traits: Traits, slot: int = 0) -> Life:
        config = self._config
        stages = (None, 1), (config.founders, 0)
        rates = max((config.learning_rates(stage, born, traits) for stage, born in stages), key=len)
        model = in_train_mode(model, self._run.record.settings.rules)
        return Life(model, traits, stream(config.seed, "train", 0, slot), rates, {}, slot=slot)


def _hash(model: torch.nn.Module) -> str:
    return Checkpoint.of(model, {}).sha256


def _differing(measurements: list[Measurement]) -> str:
    """What is not the same in all, in words. As text, NaN equals NaN."""
    metrics = [measurement.metrics for measurement in measurements]
    names = sorted({name for own in metrics for name in own if repr(own[name]) != repr(metrics[0].get(name))})
    if names:
        return f"values of {', '.join(names)}"
    return "predictions" if len({repr(measurement.distances) for measurement in measurements}) > 1 else ""
