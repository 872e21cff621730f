"""The lease of a run in a bucket: one object, which is replaced on the condition that it is unchanged."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from ecology import InputError
from evo.errors import Fenced, RunFailed
from evo.settings import Settings
from evo.storage.backends.bucket.fence import Fence
from evo.storage.backends.bucket.objects import Condition, Conflict, Patient
from evo.storage.backends.keeper import WRITERS, Ending, Holder, LeaseStatus

_LEASE = f"{WRITERS}/lease.json"


class _Stored(Settings):
    status: LeaseStatus = LeaseStatus()
    stop: bool = False
    nonce: str = ""
    """Tells the begin of an epoch from a rival's."""


class BucketKeeper:
    def __init__(self, bucket: Patient) -> None:
        self._bucket = bucket

    def status(self) -> LeaseStatus:
        return self._read(self._bucket)[0].status

    def begin(self, epoch: int) -> bool:
        status = LeaseStatus(epoch=epoch, holder=Holder.this_process(), renewed=time.time(), ending=None)
        if not self._begin(status):
            return False
        self._check_conditions()
        try:
            Fence(self._bucket, epoch).take_over()
        except Fenced:
            return False
        return True

    def renew(self, epoch: int) -> bool:
        def renewed(now: _Stored) -> _Stored | None:
            status = now.status.model_copy(update={"renewed": time.time()})
            return now.model_copy(update={"status": status}) if now.status.epoch == epoch else None

        with suppress(RunFailed, InputError):
            now = self._change(renewed, self._bucket.brief(0))
            return now.stop and now.status.epoch == epoch
        return False

    def request_stop(self) -> None:
        self._change(lambda now: None if now.stop else now.model_copy(update={"stop": True}), self._bucket)

    def end(self, epoch: int, ending: Ending) -> bool:
        if ended := self._begin(LeaseStatus(epoch=epoch + 1, holder=Holder.this_process(), ending=ending)):
            Fence(self._bucket, epoch + 1).take_over()
        return ended

    def _begin(self, status: LeaseStatus) -> bool:
        new = _Stored(status=status, nonce=uuid.uuid4().hex)
        found = self._change(lambda now: new if now.status.epoch < status.epoch else None, self._bucket)
        return found.nonce == new.nonce

    def _change(self, changed: Callable[[_Stored], _Stored | None], bucket: Patient) -> _Stored:
        """Returns the lease as it then is. `changed` gives None to leave it."""
        while True:
            now, unchanged = self._read(bucket)
            if (new := changed(now)) is None or bucket.swap(
                _LEASE, new.model_dump_json().encode(), unchanged
            ):
                return new or now

    def _read(self, bucket: Patient) -> tuple[_Stored, Condition]:
        found, unchanged = bucket.get(_LEASE)
        try:
            return _Stored.model_validate_json(found) if found else _Stored(), unchanged
        except ValueError as error:
            raise InputError(f"{bucket.name}/{WRITERS} is damaged: delete it while nothing runs") from error

    def _check_conditions(self) -> None:
        """Some servers take a condition and ignore it."""
        probe = f"{WRITERS}/probe"
        outdated, _ = (self._bucket.swap(probe, uuid.uuid4().bytes, "always") for _ in range(2))
        conditions: list[Condition] = ["absent", outdated or "absent"]
        for condition in conditions:
            with suppress(Conflict):
                self._bucket.ask(lambda objects: objects.put(probe, b"", condition))  # noqa: B023
                raise InputError(
                    f"{self._bucket.name} cannot hold a run: its server ignores conditional writes, "
                    "so two writers could not be told apart"
                )
