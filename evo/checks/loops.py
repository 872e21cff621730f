"""The trials of `evoctl check` on a loop whose state is a folder. They judge it by what its births leave."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from evo.checks.stages import Findings, Problem, values_to_try
from evo.errors import RunFailed
from evo.organisms import loading
from evo.organisms.blame import described
from evo.organisms.loops.folder import FolderState, path_of
from evo.organisms.loops.organism import Folder, Leg, LoopOrganism
from evo.population.traits import Trait, Traits, TraitValues, traits_in
from evo.storage import retention
from evo.storage.run import StoredRun
from evo.storage.weights import bits_of
from evo.trainers.process import reproducible, seed_globals_with
from evo.worker.device import DeterministicMode, needs_deterministic_mode
from evo.worker.evaluation import evaluation_seed

_SAVE_MORE = "Save the place in the data or the state of its generator, and the optimiser's, and load them"


@dataclass(frozen=True)
class _Result:
    state: FolderState
    metrics: dict[str, Any]
    batches: list[str]
    """The digest of each input that a torch module got in training."""

    @property
    def parts(self) -> dict[str, str]:
        """Return what it has left, by a name for each metric and file. As text, NaN equals NaN."""
        files = {f"the file {path_of(name)}": _digest([one]) for name, one in self.state.files.items()}
        return {name: repr(value) for name, value in self.metrics.items()} | files


def try_loop(run: StoredRun, device: torch.device, findings: Findings) -> bool:
    """Add to the findings, or raise Problem. Return whether all that a birth leaves is the same each time."""
    passed, notes, resources = list(findings.passed), list(findings.notes), run.config.resources

    def attempt() -> bool:
        findings.passed, findings.notes = list(passed), list(notes)
        organism = loading.give_functions(loading.open_organism(run, device), [run.code])
        assert isinstance(organism, LoopOrganism)
        return _Trials(run, organism, findings).run()

    with reproducible(device, resources.threads):
        return DeterministicMode().run(attempt, is_needed=needs_deterministic_mode(device, resources))[0]


class _Trials:
    def __init__(self, run: StoredRun, organism: LoopOrganism, findings: Findings) -> None:
        self._organism, self._config, self._findings, self._code = organism, run.config, findings, run.code
        self._traits = traits_in(retention.weighted_rows(run, 0)[0], run.config.traits)
        self._steps = run.config.development.steps or run.config.most_steps
        self._risks = [*run.config.selection.metric_weights]
        self._unsteady: set[str] = set()
        """The metrics and files that differ each time, as those with a time in them do."""

    def run(self) -> bool:
        findings = self._findings
        founder, again = self._birth(None), self._birth(None)
        findings.metrics = {name: one for name, one in founder.metrics.items() if isinstance(one, float)}
        self._unsteady = self._differing(founder, again)
        if risks := [name for name in self._risks if name in self._unsteady]:
            raise Problem(
                f"unseeded randomness: the same founder has another {risks[0]} each time. Seed all "
                "generators from the birth's seed, or from the global ones of torch, NumPy and Python"
            )
        if self._unsteady:
            findings.notes.append(
                f"{', '.join(sorted(self._unsteady))} came out otherwise from the same seed, as with a "
                "time in it: the run will work, but a replay may not be equal"
            )
        else:
            findings.passed.append("a founder gives the same files and metrics again from the same seed")
        if self._config.passes_on_weights and self._config.development.steps and founder.state.files:
            self._check_goes_on(founder)
            for name, trait in sorted(self._config.traits.items()):
                self._check_trait(name, trait, founder)
            if self._config.traits:
                findings.passed.append("no trait loses its effect when a child loads its parent")
        return not self._unsteady

    def _check_goes_on(self, founder: _Result) -> None:
        """A founder and its child should be as one birth of their steps together."""
        child = self._birth(founder)
        unbroken = self._birth(None, steps=child.state.steps_done)
        first, second = founder.batches, unbroken.batches[len(founder.batches) :]
        if first and child.batches == first and second and second != first:
            raise Problem(f"births repeat their data: a child reads its parent's batches again. {_SAVE_MORE}")
        if len(set(first)) > 1 and child.batches == first:
            self._findings.notes.append(
                "births repeat their data: each reads the same batches in the same order. Unless that is "
                "all the data, let the loop go on from where its parent stopped"
            )
        differing = self._differing(child, unbroken)
        has_same_files = not any(name.startswith("the file ") for name in differing | self._unsteady)
        if has_same_files or not differing.intersection(self._risks):
            self._findings.passed.append("a child goes on as if its parent's loop had not been stopped")
            return
        cause = f"a founder and its child give another {min(differing.intersection(self._risks))} than one "
        cause += "birth of all their steps"
        if (child.batches and child.batches != first) or self._differing(child, self._birth(founder, slot=1)):
            self._findings.notes.append(
                f"{cause}. That is as it should be if each birth draws from its own seed. If not, "
                "the loop keeps something that it does not save, such as an optimiser's state or a buffer"
            )
        else:
            raise Problem(
                f"{cause}, whatever the child's seed: births repeat their data, or lose other state. "
                f"{_SAVE_MORE}"
            )

    def _check_trait(self, name: str, trait: Trait, founder: _Result) -> None:
        values = values_to_try(trait)
        try:
            if len(set(map(repr, values))) < 2 or self._has_effect(name, values, founder):
                return
            has_effect_on_founders = self._has_effect(name, values, None)
        except _Failed as failure:
            self._findings.notes.append(str(failure))
            return
        can_mutate = trait.resample_chance or not (trait.choices or trait.sigma == 0)
        if not has_effect_on_founders:
            self._findings.notes.append(f"the trait {name} changes neither files nor metrics in a few steps")
        elif can_mutate:
            raise Problem(
                f"the trait {name} has no effect after a load: it changes a founder, but children come out "
                f"the same with {values[0]} and with {values[-1]}. A checkpoint may bring back the parent's "
                "value, as an optimiser's load_state_dict does its learning rate: set it again after "
                f"loading. If it is only for founders, give it {'resample' if trait.choices else 'sigma'} = 0"
            )

    def _has_effect(self, name: str, values: tuple[Any, ...], parent: _Result | None) -> bool:
        """A value that is merely reported or saved is no effect: a birth with equal traits drops it."""
        results = []
        for value in values:
            try:
                results.append(self._birth(parent, {**self._traits, name: value}))
            except RunFailed:
                raise
            except (Exception, SystemExit) as error:
                cause = described(error, self._code)
                raise _Failed(f"with {name} = {value}, the organism fails: {cause}") from error
        differing = self._differing(*results)
        echoes = {
            key for key in differing if [result.metrics.get(key) for result in results] == list(values)
        }.difference(self._risks)
        if (differing - echoes).intersection(results[0].metrics):
            return True
        try:
            return bool(differing and self._differing(*map(self._birth, results)))
        except RunFailed:
            raise
        except (Exception, SystemExit):  # Its files are of another shape, which is an effect.
            return True

    def _differing(self, *results: _Result) -> set[str]:
        parts = [result.parts for result in results]
        names = {name for one in parts for name in one} - self._unsteady
        return {name for name in names if len({one.get(name) for one in parts}) > 1}

    def _birth(
        self, parent: _Result | None, traits: Traits | None = None, *, steps: int = 0, slot: int = 0
    ) -> _Result:
        own = TraitValues(self._traits if traits is None else traits)
        generation = -(-parent.state.steps_done // max(self._steps, 1)) if parent else 0
        leg = Leg(own, generation, slot, parent.state if parent else None, steps or self._steps)
        model = Folder(leg, is_birth=True)
        with _noting_batches() as batches:
            self._organism.open(model)
        seed_globals_with(evaluation_seed(self._config, 0), self._organism.device)
        return _Result(model.saved, dict(self._organism.evaluate(model, own)), batches)


class _Failed(Exception):
    pass


@contextmanager
def _noting_batches() -> Iterator[list[str]]:
    """Collect a digest of what each outermost torch module in this thread gets to train on."""
    batches: list[str] = []
    depth, thread = 0, threading.get_ident()
    is_first_inside = False

    def enter(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        nonlocal depth, is_first_inside
        if threading.get_ident() != thread:
            return
        depth, is_first_inside = depth + 1, is_first_inside or not depth
        # The hook sees no keyword arguments, so the batch may first show as the input of an inner module.
        tensors = [one for one in inputs if isinstance(one, torch.Tensor) and one.layout == torch.strided]
        if is_first_inside and tensors and torch.is_grad_enabled():
            is_first_inside = False
            if not any(one.requires_grad for one in tensors):  # Otherwise another module has made it.
                batches.append(_digest(tensors))

    def leave(*_: object) -> None:
        nonlocal depth
        depth -= threading.get_ident() == thread

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield batches


def _digest(tensors: list[torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(map(bits_of, tensors))).hexdigest()
