"""A worker's instance of the organism, with the trainer that is chosen for it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from evo.engine.births import Birth
from evo.errors import RunFailed
from evo.organisms import fingerprint, loading, references
from evo.organisms.attributes import prepared_values
from evo.organisms.built_in import BuiltIn
from evo.organisms.interface import Organism, overrides
from evo.organisms.stacked import Stacked
from evo.storage.record import GenerationSettings
from evo.storage.run import LOG
from evo.storage.task_secrets import scrubbed
from evo.storage.writer import Writer
from evo.trainers import trials
from evo.trainers.faults import Unstackable, is_fault_of_the_device, is_out_of_memory
from evo.trainers.frozen import Checksum, FrozenTensors, checksum, is_ordinary
from evo.trainers.models import Models
from evo.trainers.module import ModuleTrainer
from evo.trainers.stack import purity, sizes
from evo.trainers.stack.own_optimizer import OwnOptimizerTrainer
from evo.trainers.stack.passes import StackPasses
from evo.trainers.stack.trainer import StackTrainer
from evo.trainers.torch_internals import changes_in_place
from evo.trainers.trainer import Trainer
from evo.worker import merge
from evo.worker.device import fitting_rows

_MOST_ENTRIES = 10_000
"""A longer list or dict, such as a vocabulary, is not searched for arrays after each birth."""


class Instance:
    """It serves all births under one generation's settings."""

    def __init__(
        self,
        writer: Writer,
        settings: GenerationSettings,
        frozen: FrozenTensors,
        heartbeat: Callable[[], None] = lambda: None,
        cores: int = 1,
    ) -> None:
        """`cores` is how many the worker may use for work whose bits do not depend on their number."""
        self._writer, self.settings, self._frozen = writer, settings, frozen
        self._heartbeat, self._cores = heartbeat, cores
        self.unstackable: Unstackable | None = None
        """Why an `evo.Stacked` trains unstacked."""
        self._rows, self._evaluates_stacks = 0, False
        self._doubts: set[str] = set()
        self.reopen()
        if self.chosen_size != 1 and settings.config.population.size > 1 and self._has_stacks():
            if isinstance(self.organism, Stacked):
                self._rows = min(sizes.TRIAL_ROWS, settings.config.population.size)
                self._try_stacks(self.organism)
                self.reopen()  # The trial may have left its traces on the organism.
            else:  # One row fits if any does, and `settle` gives it more.
                self._rows = 1
                self.trainer = self._new_trainer()

    @property
    def chosen_size(self) -> float | None:
        """The most rows of a stack, if the config or the organism sets that."""
        own = self.organism.stack_size if isinstance(self.organism, Stacked) else None
        return self.settings.config.resources.stack_size or own

    def settle(self, settled_size: int | None) -> None:
        """Give the stacks their size. `settled_size` is the run's, for where none is chosen."""
        if self._rows and (size := self.chosen_size or settled_size):
            rows = sizes.rows_of_stacks(self.settings.config.population.size, size)
            if rows != self._rows:
                self._rows = rows
                self.trainer = self._new_trainer()

    def suitable_size(self) -> int:
        """Return the most rows that a stack should have on this device."""
        config, device, trainer = self.settings.config, self.organism.device, self.trainer
        traits = next(trials.founders_traits(config))

        def birth() -> None:
            trainer = self._new_trainer()
            life = trials.sample_life(trainer, traits, trials.WARM_UP_STEPS)
            trainer.train([life])
            with torch.no_grad():
                list(trainer.evaluate([life], seed=0))

        if device.type == "cpu":
            return trainer.size_on_a_cpu()
        birth()  # What the device's libraries allocate once is no row's.
        fitting = fitting_rows(birth, self._rows, device, config.resources.gpus_per_worker)
        return min(fitting, config.population.size)

    def reopen(self) -> None:
        """Make the organism and its trainer anew."""
        run = self._writer.run
        code = run.store.local(self.settings.code)
        # This comes first, as loading code makes the process forget the modules that it loaded last.
        self.merge = merge.method_of(self.settings.config.reproduction, code)
        self.organism = loading.give_functions(
            loading.open_organism(run, self._frozen.device, self.settings), [code]
        )
        self.organism.heartbeat = self._heartbeat
        if isinstance(self.organism, BuiltIn):
            self.organism.log = self._log
        self._models = Models(
            self.organism,
            partial(loading.build_model, self.organism),
            self.settings.config,
            self._frozen,
            is_shaped=loading.is_shaped(self.organism),
            globals_of_build=fingerprint.reader(type(self.organism), "build"),
        )
        self.trainer = self._new_trainer()
        self._checksums = self._data_checksums()

    def _log(self, text: str) -> None:
        self._writer.store.append(LOG, scrubbed(text).encode(errors="backslashreplace"))

    def changed_data(self) -> str | None:
        """Return the name of a prepared array that the organism has changed in place, if there is one.

        Raises RunFailed if a file outside the run has changed.
        """
        for doubt in references.check(self.organism.folder, self._doubts):
            self._doubts.add(doubt)
            self._writer.warn(doubt)
        now = self._data_checksums()
        return next((name for name, before in self._checksums.items() if now.get(name) != before), None)

    def trainer_for(self, birth: Birth) -> Trainer:
        distils = birth.donors and self.settings.config.reproduction.method == "distil"
        return (
            self.trainer.alone
            if distils or birth.role in ("base", "calibration", "winning", "match")
            else self.trainer
        )

    def stack_trainer(self, rows: int) -> StackPasses:
        assert isinstance(self.organism, Stacked)
        kind = OwnOptimizerTrainer if overrides(self.organism, Organism.optimizer) else StackTrainer
        return kind(self.organism, self._models, rows, evaluates_stacks=self._evaluates_stacks)

    def _has_stacks(self) -> bool:
        organism = self.organism
        return isinstance(organism, Stacked) or (isinstance(organism, BuiltIn) and organism.has_stacks)

    def _new_trainer(self) -> Trainer:
        organism, config = self.organism, self.settings.config
        if isinstance(organism, BuiltIn) and (
            trainer := organism.trainer(self._models, self._rows, self._cores)
        ):
            return trainer
        if self._rows:
            return self.stack_trainer(self._rows)
        # The default loop draws dropout from the global generators, so it takes one life at a time.
        has_own_loop = overrides(organism, Organism.train)
        takes_several = has_own_loop and not isinstance(organism, Stacked)
        size = int(min(organism.stack_size, config.population.size)) if takes_several else 1
        return ModuleTrainer(organism, self._models, size, has_own_loop=has_own_loop)

    def _try_stacks(self, organism: Stacked) -> None:
        """Decide whether the organism trains in stacks, and whether it is evaluated in them."""
        self._evaluates_stacks = organism.stack_evaluation is not False and not overrides(
            organism, Stacked.evaluate
        )
        trainer = self.stack_trainer(self._rows)
        try:
            for member in (Stacked.train, Stacked.loss):
                if overrides(organism, member):
                    raise Unstackable(f"a stack would not call its own {member.__name__}()")
            purity.check_training(
                trainer, lambda: (fingerprint.digest(type(organism)), self._data_checksums())
            )
        except Unstackable as error:
            self.unstackable, self._rows = error, 0
        except (Exception, SystemExit) as error:
            if is_fault_of_the_device(error) or is_out_of_memory(error) or isinstance(error, RunFailed):
                raise
            self.unstackable = Unstackable(f"a trial fails with {type(error).__name__}: {error}")
            self._rows = 0
        else:
            is_open = organism.stack_evaluation is None and organism.device.type == "cpu"
            self._evaluates_stacks = self._evaluates_stacks and purity.can_evaluate(
                trainer, only_if_small=is_open
            )

    def _data_checksums(self) -> dict[str, Checksum]:
        """Return them by their names in the organism's code. torch would write through a read-only flag."""
        organism = self.organism
        if organism.config.organism in loading.BUILT_IN:
            return {}
        data = {"self.data": organism.data} if type(organism).data is Organism.data else {}
        checksums: dict[str, Checksum] = {}
        for name, value in (data | prepared_values(organism)).items():
            for path, array in _arrays(name, value):
                # NumPy can write to a tensor on the host, and torch does not count that as a change.
                if isinstance(array, torch.Tensor) and not (array.is_cpu and is_ordinary(array)):
                    checksums[path] = id(array), changes_in_place(array)
                else:
                    checksums[path] = checksum(array)
        return checksums


def _arrays(name: str, value: object, depth: int = 2) -> Iterator[tuple[str, np.ndarray | torch.Tensor]]:
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        yield from [] if references.is_mapped(value) else [(name, value)]
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_ENTRIES:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(
                f'{name}["{key}"]' if isinstance(key, str) else f"{name}[{key}]", item, depth - 1
            )
