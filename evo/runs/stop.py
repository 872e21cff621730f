"""Stopping a birth that trains in the driver's own process, and no longer looks whether it should."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from evo.errors import StopRequested
from evo.storage.backends.lease import Lease

_PATIENCE_SECONDS = 2.0
_INTERRUPTIONS = 4
_SIGNAL = signal.SIGURG
"""Schedulers and users' own handlers leave it alone, and one that comes late is ignored."""

_may_exit = False


def exit_if_stuck() -> None:
    """From now on, a birth that no signal interrupts ends this process once its run is stopped."""
    global _may_exit
    _may_exit = True


class Stopper:
    """After a request to stop, a birth has a moment to end by itself. Then a signal interrupts it.

    That reaches Python code and system calls in the main thread. Of a birth that still goes on, the run is
    stopped all the same, and the birth can no longer change it.
    """

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._in_birth = False
        self._is_main = threading.current_thread() is threading.main_thread()
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self._is_main:
            self._handler = signal.signal(_SIGNAL, self._interrupt)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._watcher.join()
        if self._is_main:
            signal.signal(_SIGNAL, self._handler or signal.SIG_DFL)

    @contextmanager
    def birth(self) -> Iterator[None]:
        self._in_birth = True
        try:
            yield
        finally:
            self._in_birth = False

    def _interrupt(self, *_: object) -> None:
        if self._in_birth and self._lease.stop_requested.is_set():
            raise StopRequested

    def _watch(self) -> None:
        unheard = 0
        while not self._over.wait(_PATIENCE_SECONDS):
            unheard = unheard + 1 if self._in_birth and self._lease.stop_requested.is_set() else 0
            if unheard > _INTERRUPTIONS:
                self._lease.writer.notice("A birth cannot be interrupted, so the run is stopped without it.")
                self._lease.release("stopped")
                if _may_exit:
                    os._exit(0)
                return
            if unheard > 1 and self._is_main:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
