"""Output that cannot be written, as into a closed pipe or onto a full disk, never ends a run."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


class _Forgiving:
    """A stream that, at its first error, has its descriptor lead nowhere: so it does for child processes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return _Forgiving(found) if name == "buffer" else found

    def write(self, text: Any) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def writelines(self, lines: Any) -> None:
        self._attempt(self._stream.writelines, lines)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except OSError:
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_output() -> Iterator[None]:
    if isinstance(sys.stdout, _Forgiving) or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = sys.stdout, sys.stderr
    # A stream that was closed when the process began is None.
    forgiving: list[Any] = [_Forgiving(stream or Path(os.devnull).open("w")) for stream in before]  # noqa: SIM115
    sys.stdout, sys.stderr = forgiving
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before
        for stream in forgiving:  # Python's own last flush would change the exit status.
            stream.flush()
