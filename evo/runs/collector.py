"""Python's search for cycles. It goes through all of torch's objects, and costs a second as they load."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 20_000


def collect_seldom() -> None:
    """A collector that is switched off, or slower still, stays so."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, _THRESHOLD), *others)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For a process that is the caller's."""
    before = gc.get_threshold()
    collect_seldom()
    try:
        yield
    finally:
        gc.set_threshold(*before)
