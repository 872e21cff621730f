"""Which worker is handed which births."""

from concurrent.futures import Future
from contextlib import suppress

import pytest

from evo.config import Config
from evo.engine.births import Birth, Description, Developed, Failed, Measurement, Outcome, Parent, Stored
from evo.engine.dispatch import CheckpointLost, Dispatcher
from evo.errors import DeviceSpoilt

CONFIG = Config(organism="microgpt", traits={"length": {"low": 1, "high": 10, "sigma": 1}})
LENGTHS = [1, 9, 2, 8, 1, 9]


class Timed:
    """Two workers, whose births take as many seconds as their trait says."""

    def __init__(self):
        self.handed, self._events, self._now = [], [], 0

    def now(self):
        return self._now

    def ready(self):
        return ["first", "second"]

    def start(self, worker, batch, lenders):
        self.handed.append((worker, batch.births, lenders))
        outcomes = [Outcome(Measurement({}), train_seconds=birth.traits["length"]) for birth in batch.births]
        (stored := Future()).set_result([Stored()] * len(outcomes))
        self._events.append(Developed(worker, outcomes, stored))

    def poll(self):
        self._now += 1
        return [self._events.pop(0)]


def second_generation(stack_size):
    dispatcher = Dispatcher(workers := Timed(), CONFIG)
    dispatcher.organism = Description(stack_size)
    dispatcher.develop([Birth("child", {"length": n}, slot, 1, slot) for slot, n in enumerate(LENGTHS)])
    workers.handed.clear()
    dispatcher.develop(
        [
            Birth("child", {"length": length}, 6 + slot, 2, slot, Parent(1, slot, None), slot)
            for slot, length in enumerate(LENGTHS)
        ]
    )
    return workers.handed


def test_births_that_go_one_by_one_go_longest_first():
    lengths = [birth.traits["length"] for _, (birth,), _ in second_generation(1)]
    assert (sorted(lengths[:3]), lengths[3:]) == ([8, 9, 9], [2, 1, 1])


def test_so_do_stacks_where_a_worker_takes_several():
    (_, births, _), *_ = second_generation(2)
    assert min(birth.traits["length"] for birth in births) >= 8


@pytest.mark.parametrize("stack_size", [3, 20])
def test_births_that_all_go_at_once_stay_with_their_parents(stack_size):
    handed = [
        (worker, [b.slot for b in births], lent) for worker, births, lent in second_generation(stack_size)
    ]
    assert handed == [("first", [0, 1, 2], {}), ("second", [3, 4, 5], {})]


class SlowToStore:
    """One worker, whose writes end only while it is idle. The birth with id 3 spoils its device."""

    def __init__(self):
        self.worker, self._batch, self._writes = 0, None, []

    def now(self):
        return 0.0

    def ready(self):
        return [self.worker]

    def start(self, worker, batch, lenders):
        self._batch = batch

    def replace(self, worker, reason):
        self.worker, self._writes = self.worker + 1, []
        assert self.worker < 10

    def poll(self):
        batch, self._batch = self._batch, None
        if batch is None:
            while self._writes:
                write, count = self._writes.pop()
                write.set_result([Stored("hash")] * count)
            return []
        if any(birth.id == 3 for birth in batch.births):
            return [Failed(self.worker, DeviceSpoilt("it failed", "an assert", (1,)))]
        self._writes.append((write := Future(), len(batch.births)))
        return [Developed(self.worker, [Outcome(Measurement({}))] * len(batch.births), write)]


def test_a_birth_that_spoils_its_device_before_its_parent_is_stored_gets_its_error():
    dispatcher = Dispatcher(SlowToStore(), Config(organism="microgpt"))
    dispatcher.records_errors, attempts = True, None
    while attempts is None:
        with suppress(CheckpointLost):
            dispatcher.develop([Birth("founder", {}, slot, 0, slot) for slot in (0, 1)])
            children = [Birth("child", {}, 2 + slot, 1, slot, Parent(0, 1, None), 1) for slot in (0, 1)]
            attempts = dispatcher.develop(children)
    assert [attempt.outcome.error for attempt in attempts] == [None, "an assert"]
