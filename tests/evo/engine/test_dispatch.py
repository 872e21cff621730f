"""Which worker is handed which births."""

from concurrent.futures import Future

import pytest

from evo.config import Config
from evo.engine.births import Birth, Description, Developed, Measurement, Outcome, Parent, Stored
from evo.engine.dispatch import Dispatcher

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

    def share_a_disk(self, worker, other):
        return False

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
