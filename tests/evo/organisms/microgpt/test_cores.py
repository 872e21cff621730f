import threading
import time
from functools import partial

import pytest

from evo.errors import StopRequested
from evo.organisms.microgpt.cores import Cores


def test_chains_run_at_once_and_are_advanced_by_the_caller_after_each_call():
    meeting, ended, advanced = threading.Barrier(3, timeout=60), [], []

    def call(name):
        meeting.wait()
        time.sleep(0.01 * name)
        ended.append(name)

    def chain(name):
        for count in (1, 2):
            yield partial(call, name)
            advanced.append((threading.current_thread(), ended.count(name) == count))

    Cores(3, lambda: None).run([chain(name) for name in range(6)])
    assert advanced == [(threading.current_thread(), True)] * 12


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_each_call_of_uneven_chains_is_made_once_and_in_order(count):
    made = [[] for _ in range(7)]

    def chain(length):
        return (partial(made[length].append, place) for place in range(length))

    Cores(count, lambda: None).run([chain(length) for length in range(7)])
    assert made == [list(range(length)) for length in range(7)]


def test_another_cores_error_reaches_the_caller():
    meeting = threading.Barrier(2, timeout=60)

    def fail():
        meeting.wait()
        raise MemoryError

    with pytest.raises(MemoryError):
        Cores(2, lambda: None).run([iter([meeting.wait]), iter([fail])])


def test_a_heartbeat_that_raises_ends_all_chains():
    made = []

    def stop():
        raise StopRequested

    with pytest.raises(StopRequested):
        Cores(2, stop).run([iter([partial(made.append, name)] * 3) for name in range(4)])
    assert sorted(made) == [0, 1]


def test_kernel_after_kernel_adds_no_threads():
    meeting, seen = threading.Barrier(2, timeout=60), set()

    def call():
        meeting.wait()
        seen.add(threading.current_thread())

    for cores in [Cores(2, lambda: None) for _ in range(10)]:
        cores.run([iter([call]), iter([call])])
    assert len(seen) == 2


def test_an_interrupt_drops_the_calls_that_have_not_begun():
    meeting, made = threading.Barrier(2, timeout=60), []
    cores = Cores(2, lambda: None)

    def interrupt():
        raise KeyboardInterrupt

    def occupy():
        meeting.wait()
        meeting.wait()

    def meanwhile():
        meeting.wait()
        with pytest.raises(KeyboardInterrupt):
            cores.run([iter([interrupt]), iter([partial(made.append, "late")])])
        meeting.wait()

    cores.run([iter([meanwhile]), iter([occupy])])
    cores.run([iter([meeting.wait]), iter([meeting.wait])])
    assert not made
