"""Ctrl-C, SIGTERM and a closed terminal all stop a run in good order, and a closed pipe does not stop it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import typer

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Within the block a signal raises KeyboardInterrupt, once; the exit status is then 128 + its number."""
    from evo.runs.observers import forgiving_output
    from evo.runs.stop import exit_if_stuck

    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second one must not break off the clearing up.
            raise KeyboardInterrupt

    # Under nohup, SIGHUP stays ignored.
    caught = [n for n in _SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in caught}
    exit_if_stuck()
    try:
        with forgiving_output():
            yield
    except BaseException:  # A library may turn the interrupt into an error of its own.
        if not received:
            raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise typer.Exit(128 + received[0])
