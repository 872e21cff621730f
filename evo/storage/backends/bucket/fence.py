"""Committing in a bucket, where no write can be made to depend on another object.

So a change is first written into the fence, by a conditional write that only the current epoch can make,
and then to its own name, on the condition that the name is as it was. A new epoch takes the fence over, and
finishes the change that it finds there. A frozen writer that wakes has either not passed the fence, and
fails, or it has, and repeats what is done already.
"""

import json
import threading
import uuid
from typing import Any

from ecology import InputError
from evo.errors import Fenced
from evo.storage.backends.bucket.objects import Condition, Patient
from evo.storage.backends.keeper import WRITERS

_FENCE = f"{WRITERS}/fence"


class Fence:
    def __init__(self, bucket: Patient, epoch: int) -> None:
        self._bucket, self._epoch = bucket, epoch
        self._unchanged: Condition | None = None
        """The version of the fence as this process left it, with its change finished."""
        self._changing = threading.Lock()

    def take_over(self) -> None:
        """Raises Fenced if a later epoch has."""
        with self._changing:
            while not self._bucket.swap(_FENCE, self._encoded({}, b""), self._finished()):
                pass

    def replace(self, name: str, contents: bytes) -> None:
        with self._changing:
            while True:
                fence = self._unchanged or self._finished()
                before, self._unchanged = self._bucket.unchanged(name), None
                if passed := self._bucket.swap(
                    _FENCE, self._encoded({"name": name, "if": before}, contents), fence
                ):
                    break
            if not self._bucket.swap(name, contents, before):
                raise Fenced
            self._unchanged = passed

    def _encoded(self, change: dict[str, object], contents: bytes) -> bytes:
        # An ETag may be a hash of the contents, so no two are alike.
        header = {"epoch": self._epoch, "nonce": uuid.uuid4().hex, **change}
        return json.dumps(header).encode() + b"\n" + contents

    def _finished(self) -> Condition:
        """Finishes the change in the fence, and returns the condition that no other has come since."""
        found, unchanged = self._bucket.get(_FENCE)
        line, _, contents = found.partition(b"\n")
        try:
            header: dict[str, Any] = json.loads(line) if found else {"epoch": 0}
            is_later = header["epoch"] > self._epoch
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._bucket.name}/{_FENCE} is damaged: delete it") from error
        if is_later:
            raise Fenced
        if "name" in header:
            before: Any = header["if"] if header["if"] == "absent" else tuple(header["if"])
            self._bucket.swap(header["name"], contents, before)
        return unchanged
