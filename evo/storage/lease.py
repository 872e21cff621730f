"""Who may write a run in a folder, and what state the run is in.

The driver renews its lease by touching a file, which needs no free space. The highest epoch in `writers/` is
the current one.
"""

import os
import shutil
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import psutil

from ecology import InputError
from evo.errors import Fenced, RunFailed, StopRequested
from evo.settings import Settings
from evo.storage.folder import WRITERS, epoch_folder, write_failure
from evo.storage.run import StoredRun
from evo.storage.writer import Writer

RENEW_SECONDS = 0.5
LAPSE_SECONDS = 12.0
_HOLDER, _ENDING, _STOP = "holder.json", "ending.json", "stop"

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

    @property
    def released(self) -> bool:
        return self.ending is not None or self.holder is None or self.holder.is_known_dead()

    @property
    def state(self) -> State:
        if self.ending:
            return self.ending.state
        return "interrupted" if self.released or time.time() - self.renewed > LAPSE_SECONDS else "running"


def lease_status(run: StoredRun) -> LeaseStatus:
    while epochs := _epochs(run):
        folder = epoch_folder(run.path, max(epochs))
        try:
            ended = (folder / _ENDING).exists()
            return LeaseStatus(
                epoch=max(epochs),
                holder=Holder.model_validate_json((folder / _HOLDER).read_bytes()),
                renewed=(folder / _HOLDER).stat().st_mtime,
                ending=Ending.model_validate_json((folder / _ENDING).read_bytes()) if ended else None,
            )
        except (FileNotFoundError, ValueError):
            if epochs == _epochs(run):  # Not a change of epoch: a power cut has emptied the files.
                return LeaseStatus(epoch=max(epochs), ending=None)
    return LeaseStatus()


def confirmed_status(run: StoredRun) -> LeaseStatus:
    """As `lease_status`, but one that looks lapsed is watched a moment, as this clock may be ahead."""
    first, deadline = lease_status(run), time.monotonic() + 3 * RENEW_SECONDS
    while first.state == "interrupted" and not first.released and time.monotonic() < deadline:
        time.sleep(0.05)
        if (now := lease_status(run)) != first:
            return now.model_copy(update={"renewed": time.time() if now.renewed else 0})
    return first


def request_stop(run: StoredRun) -> None:
    with suppress(FileNotFoundError):  # The epoch has just changed; the caller asks until the run stops.
        (epoch_folder(run.path, lease_status(run).epoch) / _STOP).touch()


class Lease:
    """The right to write a run, renewed by a thread until `release`."""

    def __init__(self, run: StoredRun) -> None:
        self.run = run
        self._stop_requested = threading.Event()
        self.writer = self._begin_epoch(await_free_lease(run) + 1)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def raise_if_stop_requested(self) -> None:
        """Raise StopRequested if somebody has asked for that."""
        if self._stop_requested.is_set():
            raise StopRequested

    def raise_epoch(self) -> None:
        """Shut out every process that works for this driver so far."""
        if not self._folder.exists():
            raise Fenced
        self.writer = self._begin_epoch(self.writer.epoch + 1)

    def release(self, state: State, error: str | None = None) -> None:
        self._released.set()
        self._renewer.join()
        ending = Ending(state=state, error=error).model_dump_json().encode()
        try:
            # A last, empty epoch: a worker that is slow to die must not write after the run has ended.
            self.raise_epoch()
            self.writer.store.replace(f"{WRITERS}/{self.writer.epoch}/{_ENDING}", ending)
        except (RunFailed, InputError):
            # On a full disk the ending cannot be recorded. Lapsing at once leaves the run `interrupted`.
            with suppress(OSError):
                os.utime(self._folder / _HOLDER, (0, 0))

    @property
    def _folder(self) -> Path:
        return epoch_folder(self.run.path, self.writer.epoch)

    def _begin_epoch(self, epoch: int) -> Writer:
        writer, folder = Writer(self.run, epoch), epoch_folder(self.run.path, epoch)
        draft = folder.with_name(f"draft-{uuid.uuid4().hex}")
        try:
            draft.mkdir(parents=True)
            (draft / _HOLDER).write_text(Holder.this_process().model_dump_json())
            draft.rename(folder)  # Of two writers that race for an epoch, this fails for one.
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if max(_epochs(self.run), default=0) < epoch:
                raise write_failure(folder.parent, error) from error
        else:
            if max(_epochs(self.run)) == epoch:
                self._fence(writer)
                return writer
            shutil.rmtree(folder, ignore_errors=True)
        raise InputError(f"{self.run.name} is being written by {lease_status(self.run).holder}")

    def _fence(self, writer: Writer) -> None:
        for epoch in _epochs(self.run):
            if epoch < writer.epoch:
                writer.store.delete(f"{WRITERS}/{epoch}")

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            folder = self._folder
            with suppress(OSError):  # If the folder is gone for good, the next write says so.
                os.utime(folder / _HOLDER)
                if (folder / _STOP).exists():
                    self._stop_requested.set()


def await_free_lease(run: StoredRun) -> int:
    """The last epoch, once its lease is over. Renewals are watched for, as nodes' clocks differ."""
    first = lease_status(run)
    deadline = time.monotonic() + (LAPSE_SECONDS if first.state == "running" else 3 * RENEW_SECONDS)
    while not (now := lease_status(run)).released:
        if (now.epoch, now.renewed) != (first.epoch, first.renewed):
            raise InputError(
                f"{run.name} is being written by {now.holder}: `evoctl stop {run.path}` ends that"
            )
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    return now.epoch


def await_lapse(writer: Writer) -> None:
    """Return once the writer's epoch has ended or its driver has stopped renewing the lease."""
    renewed, seen_at = None, time.monotonic()
    while time.monotonic() - seen_at < LAPSE_SECONDS:
        with suppress(OSError):
            now = lease_status(writer.run)
            if now.epoch != writer.epoch or now.released:
                return
            if now.renewed != renewed:
                renewed, seen_at = now.renewed, time.monotonic()
        time.sleep(2 * RENEW_SECONDS)


def _epochs(run: StoredRun) -> set[int]:
    return {int(name) for name in run.store.list(WRITERS) if name.isdigit()}
