"""guard.py PROGRAM ARGUMENT...: run a program, and end all its processes once it ends or the input closes.

The worker holds that input, so nothing outlives a worker, however that dies. This is run by its path, as it
needs nothing of the product. Its exit status is the program's, or 128 and the number of a signal.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
CANNOT_START = 127


def main(command: list[str]) -> int:
    # Ray kills a worker's own children as it ends the worker, so the guard is a grandchild.
    if guard := os.fork():
        return _as_a_shell_says(os.waitstatus_to_exitcode(os.waitpid(guard, 0)[1]))
    os.setsid()
    if sys.platform == "linux":  # Orphans come to this process, even from a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        program = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]} cannot be started: {error.strerror}", flush=True)
        return CANNOT_START

    def end_with_the_worker() -> None:
        os.read(0, 1)
        _kill_descendants()

    threading.Thread(target=end_with_the_worker, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: _kill_descendants())
    status = program.wait()
    with suppress(OSError):
        os.killpg(program.pid, signal.SIGKILL)
    while descendants := _kill_descendants():  # One may have started another meanwhile.
        psutil.wait_procs(descendants, timeout=1)
    return _as_a_shell_says(status)


def _kill_descendants() -> list[psutil.Process]:
    killed = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
            killed.append(process)
    return killed


def _as_a_shell_says(status: int) -> int:
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))
