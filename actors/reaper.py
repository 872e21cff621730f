"""reaper.py FOLDER PID...: once its input closes, end these processes and remove the folder.

A private Ray's driver holds that input, so this clears up even after kill -9, when Ray would leave its agents
running for a minute and its files for good. It is run by its path, as it needs nothing of the product.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # It will not be taken for a later one with its id.
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
