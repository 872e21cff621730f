"""What a store knows of a run's lease."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol, Self

import psutil

from evo.settings import Settings

WRITERS = "writers"

State = Literal["running", "stopped", "interrupted", "failed", "finished"]


class Holder(Settings):
    """The driver that holds, or last held, the lease."""

    host: str
    pid: int
    process_table: str
    """Process ids mean the same only to processes that share this."""

    @classmethod
    def this_process(cls) -> Self:
        table = ""
        with suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            table = f"{boot} {Path('/proc/self/ns/pid').readlink()}"
        return cls(host=socket.gethostname(), pid=os.getpid(), process_table=table)

    def is_known_dead(self) -> bool:
        if not self.process_table or self.process_table != self.this_process().process_table:
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


class Ending(Settings):
    state: State
    error: str | None = None


class LeaseStatus(Settings):
    """One look at the current lease."""

    epoch: int = 0
    holder: Holder | None = None
    renewed: float = 0
    ending: Ending | None = Ending(state="stopped")
    lapse_seconds: float = 0

    @property
    def released(self) -> bool:
        return self.ending is not None or self.holder is None or self.holder.is_known_dead()

    @property
    def state(self) -> State:
        if self.ending:
            return self.ending.state
        return (
            "interrupted" if self.released or time.time() - self.renewed > self.lapse_seconds else "running"
        )


class Keeper(Protocol):
    """Keeps the lease in a store. Its epoch only ever rises."""

    def status(self) -> LeaseStatus: ...

    def begin(self, epoch: int) -> bool:
        """Take the lease, and shut out all older epochs. False if another process has this one or a later."""

    def renew(self, epoch: int) -> bool:
        """Returns whether somebody has asked this epoch to stop. It never raises."""

    def request_stop(self) -> None: ...

    def end(self, epoch: int, ending: Ending) -> bool:
        """Say how the run ended, and shut out this epoch too: a worker that is slow to die must not write.

        Returns whether it did, and so holds the next epoch. For one that is over it does nothing.
        """
