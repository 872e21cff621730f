"""Running an `evo.Trainable`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ecology import InputError
from evo.config import Config
from evo.organisms.loops.folder import read_folder
from evo.organisms.loops.organism import Evaluate, Folder, Leg, LoopOrganism
from evo.organisms.loops.trainable import Circumstances, Trainable


class TrainableOrganism(LoopOrganism):
    @classmethod
    def cannot_evaluate(cls, config: Config) -> str | None:
        return "it has no evaluate()" if cls.loop.evaluate is Trainable.evaluate else None

    def check(self) -> None:
        for name in ("step", "save", "load"):
            if getattr(self.loop, name) is getattr(Trainable, name):
                raise InputError(f"{self.config.organism} must define {name}(), as an evo.Trainable")

    def try_loading(self, model: Folder) -> None:
        with model.closing:
            self.open(model)

    def new_trainable(self, leg: Leg, scratch: Path, told: Circumstances) -> Trainable:
        trainable: Trainable = self.loop.__new__(self.loop)
        trainable._circumstances = told
        self.loop.__init__(trainable)
        return trainable

    @contextmanager
    def running(self, leg: Leg, scratch: Path) -> Iterator[Evaluate]:
        seed = self.seed_for(leg)
        told = Circumstances(
            self.settings, self.device, seed, leg.generation, leg.steps_before, self.heartbeat
        )
        trainable = self.new_trainable(leg, scratch, told)
        trainable.setup(leg.traits)
        with closing(trainable):
            if leg.parent:
                self.continue_generators(leg)
                trainable.load(scratch / "load")
            metrics: dict[str, Any] = {}
            for _ in range(leg.steps):
                self.heartbeat()
                reported = trainable.step()
                numbers = {} if reported is None else self.numbers(reported, "step()")
                metrics |= numbers
                leg.after_step(numbers)
                told.steps_done += 1
            if leg.saves:
                trainable.save(scratch / "save")
                self.keep(leg, read_folder(scratch / "save", is_final=True), leg.steps, metrics)
            yield trainable.evaluate
