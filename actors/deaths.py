"""Why an actor's process ended. Ray says the same for every cause, so the process's own output is asked."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from evo.storage.run import RECORD

_TAIL_BYTES = 200_000
_EXIT = "The process exits with status"
_FATAL = re.compile(rf"(?m)^(?:Fatal Python error: (?P<signal>.*)|{_EXIT} (?P<status>.*))$")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_CODE = re.compile(r"code(-[\d-]+)?")
_LIBRARY = re.compile(r"/(site-packages|lib/python3[.\d]*)/|^<frozen")


@dataclass(frozen=True)
class Traces:
    """Where a process will leave signs of its end, on its node."""

    node: str
    stderr: str
    kills_for_memory: int

    @classmethod
    def of_this_process(cls, node: str) -> Self:
        """From here on, `os._exit` leaves a line too. Ray has faulthandler do so for a crash."""
        real_exit, pid = os._exit, os.getpid()

        def exit_aloud(status: int) -> NoReturn:
            if os.getpid() == pid:  # A forked helper ends this way when all is well.
                caller = sys._getframe(1)
                place = f"{_shown(caller.f_code.co_filename)}, line {caller.f_lineno}"
                with suppress(OSError):
                    os.write(2, f"\n{_EXIT} {status} ({place})\n".encode(errors="replace"))
            real_exit(status)

        os._exit = exit_aloud
        return cls(node, os.path.realpath("/proc/self/fd/2"), _kills_for_memory())

    def cause(self) -> str:
        """To be called on the node, once the process is gone."""
        tail = ""
        with suppress(OSError):
            if Path(self.stderr).is_file():
                with Path(self.stderr).open("rb") as output:
                    output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
                    tail = output.read().decode(errors="replace")
        if fatal := _FATAL.search(tail):
            if fatal["status"]:
                return f"its process died: it exited with status {fatal['status']}"
            # faulthandler lists the thread that crashed first, or marks it, with the innermost call first.
            stack = tail[fatal.end() :].split("Current thread", 1)[-1].strip().split("\n\n")[0]
            own = [(file, line) for file, line in _FRAME.findall(stack) if not _LIBRARY.search(file)]
            place = f" ({_shown(own[0][0])}, line {own[0][1]})" if own else ""
            return f"its process died: {fatal['signal']}{place}"
        if _kills_for_memory() > self.kills_for_memory:
            return "its process died, and its node's kernel has killed a process for lack of memory"
        return "its process died without a word: something killed it, or compiled code called exit()"


def _shown(file: str) -> str:
    """Relative to a run's copy of the code, in its folder or downloaded from its bucket; else as it is."""
    for folder in reversed(Path(file).parents):
        if _CODE.fullmatch(folder.name) and (
            "/evo-bucket-" in str(folder) or (folder.parent / RECORD).exists()
        ):
            return str(Path(file).relative_to(folder))
    return file


def _kills_for_memory() -> int:
    with suppress(OSError):
        if counted := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(counted[1])
    return 0
