"""A provider's bucket, through obstore. Credentials come from its usual places, and go nowhere else."""

import os
import re
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions

from evo.locations import Address
from evo.storage.access import without_credentials
from evo.storage.backends.bucket.credentials import credential_options
from evo.storage.backends.bucket.objects import Condition, Conflict, Refused, Unanswered, Version

_PART_BYTES = 2**24
_MOST_PARTS = 9_000
"""S3 takes 10,000."""
_PARTS_AT_ONCE = 4
_DELETES_AT_ONCE = 8
_SILENT_SECONDS = 15.0
"""How long a server may say nothing."""
_SLOWEST_BYTES_PER_SECOND = 16_000
"""The rate of one request, of which many may share a link."""
_ENDPOINTS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_ENDPOINT",
    "GOOGLE_BASE_URL",
)
_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "HOME")
_PASSING_STATUSES = (408, 409, 429, 499)
"""These say that a request timed out, met another, was throttled or was cut off."""
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "SlowDown", "Throttling")
"""S3 may send these with the status 400, though the request was sound."""

_GOOGLE_WRITE_SECONDS = 1.0
"""Google takes one write a second to an object."""
_PACING = threading.Lock()
_next_writes: dict[str, float] = {}


class ProviderObjects:
    def __init__(self, address: Address) -> None:
        self._address, self._root = address, "".join(f"{part}/" for part in address.parts)
        environment = tuple(sorted((k, v) for k, v in os.environ.items() if k.startswith(_VARIABLES)))
        self._identity = environment, os.getpid()

    def get(self, key: str) -> tuple[bytes, Version]:
        with _translated():
            found = self._client().get(self._root + key)
            version = _version(found.meta)
            return bytes(found.bytes()), version

    def download(self, key: str, file: Path) -> None:
        with _translated():
            pieces = self._client().get(self._root + key).stream()
            with file.open("wb") as local:
                local.writelines(pieces)

    def version(self, key: str) -> Version:
        with _translated():
            return _version(self._client().head(self._root + key))

    def put(self, key: str, contents: bytes, condition: Condition) -> Version:
        if isinstance(condition, str):
            mode: Any = {"absent": "create", "always": "overwrite"}[condition]
        else:
            mode = {name: value for name, value in zip(("e_tag", "version"), condition, strict=True) if value}
        try:
            with self._writing(key), _translated():
                client = self._client(len(contents))
                return _version(client.put(self._root + key, contents, mode=mode, use_multipart=False))
        except FileNotFoundError as error:
            # Only a write that replaces a version needs the object to exist.
            raise (Refused if isinstance(condition, str) else Conflict)(str(error)) from None

    def upload(self, key: str, file: Path) -> None:
        size = file.stat().st_size
        part = max(_PART_BYTES, size // _MOST_PARTS)
        try:
            with self._writing(key), _translated():
                client = self._client(min(size, part))
                client.put(self._root + key, file, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
        except FileNotFoundError as error:
            raise Unanswered("the provider has forgotten an upload") from error

    def children(self, prefix: str) -> list[str]:
        with _translated():
            found = self._client().list_with_delimiter(self._root + prefix or None)
        keys = [*found["common_prefixes"], *(one["path"] for one in found["objects"])]
        under = f"{self._root}{prefix}/" if prefix else self._root
        return [key.removeprefix(under) for key in keys if key.startswith(under)]

    def keys(self, prefix: str, after: str = "", limit: int | None = None) -> dict[str, Version]:
        found: dict[str, Version] = {}
        with _translated():
            offset = self._root + after if after else None
            for page in self._client().list(
                self._root + prefix or None, offset=offset, chunk_size=limit or 1000
            ):
                # A folder that a console has made is a key with the prefix's own name.
                below = (one for one in page if len(one["path"]) > len(self._root + prefix))
                found |= {one["path"].removeprefix(self._root): _version(one) for one in below}
                if limit and len(found) >= limit:
                    break
        return found

    def sizes(self, prefix: str) -> dict[str, int]:
        with _translated():
            listed = self._client().list(self._root + prefix).collect()
        below = (one for one in listed if len(one["path"]) > len(self._root + prefix))
        return {one["path"].removeprefix(self._root): one["size"] for one in below}

    def delete(self, keys: Sequence[str]) -> None:
        if self._address.scheme == "s3":
            with _translated():
                self._client().delete([self._root + key for key in keys])
            return

        # With the other providers, obstore gives a list up at the first key that is missing.
        def delete_one(key: str) -> None:
            with suppress(FileNotFoundError), _translated():
                self._client().delete(self._root + key)

        with ThreadPoolExecutor(_DELETES_AT_ONCE, "deleter") as threads:
            list(threads.map(delete_one, keys))

    def _client(self, request_bytes: int = 0) -> Any:
        """Return a client that leaves a request of this size the time to be sent over a slow link."""
        # The time goes in powers of two, so that a few clients serve all sizes.
        doublings = int(request_bytes / _SLOWEST_BYTES_PER_SECOND / _SILENT_SECONDS).bit_length()
        address = self._address
        return _client(address.scheme, address.bucket, _SILENT_SECONDS * 2**doublings, self._identity)

    def _writing(self, key: str) -> AbstractContextManager[None]:
        return _paced(str(self._address / key)) if self._address.scheme == "gs" else nullcontext()


def _version(meta: Any) -> Version:
    return meta["e_tag"], meta["version"]


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Refused(_reason(error)) from None
    except (exceptions.BaseError, FileNotFoundError, NotImplementedError) as error:
        kind = _kind(error)
        if kind is Refused:  # Another program may have put new keys into the files since they were read.
            _credentials.cache_clear()
            _client.cache_clear()
        raise kind(_reason(error)) from None


def _kind(error: Exception) -> type[Exception]:
    """Return what an error means. obstore gives the status and the provider's code only in its text."""
    found = re.search(r"status code: (\d{3})", str(error))
    status, code = int(found[1]) if found else 0, _code(error)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return Refused
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError
    # A 409 asks for another try, except where Azure says with it that the object exists.
    if code in _PASSING_CODES or (status in _PASSING_STATUSES and code != "BlobAlreadyExists"):
        return Unanswered
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return Conflict
    is_final = 300 <= status < 500 or status == 501 or "Received redirect" in str(error)
    may_pass = isinstance(error, exceptions.GenericError | exceptions.JoinError)
    return Unanswered if may_pass and not is_final else Refused


def _code(error: Exception) -> str | None:
    found = re.search(r"<Code>(\w+)</Code>", str(error))
    return found[1] if found else None


def _reason(error: Exception) -> str:
    """Return the provider's reason alone, as the rest of its answer may quote credentials."""
    if code := _code(error):
        return f"the provider says {code}"
    line = re.split(r"[\n<{]", without_credentials(str(error)))[0]
    return re.sub(r"(https?://[^/\s]+)\S*", r"\1", line).strip(" :")[:300]


@contextmanager
def _paced(name: str) -> Iterator[None]:
    """Start the block no sooner than a second after this process last wrote the object."""
    with _PACING:
        now = time.monotonic()
        for rested in [other for other, due in _next_writes.items() if due <= now]:
            del _next_writes[rested]
        start = _next_writes.get(name, now)
        _next_writes[name] = start + _GOOGLE_WRITE_SECONDS
    time.sleep(start - now)
    try:
        yield
    finally:
        with _PACING:
            _next_writes[name] = max(_next_writes.get(name, 0), time.monotonic() + _GOOGLE_WRITE_SECONDS)


@cache
def _credentials(scheme: str, identity: Hashable) -> dict[str, Any]:
    """Return the options that a provider's clients share. `identity` only tells the cache's entries apart."""
    return credential_options(scheme)


@cache
def _client(scheme: str, bucket: str, answer_seconds: float, identity: Hashable) -> Any:
    """Return a client, which keeps its connections."""
    options = _credentials(scheme, identity)
    endpoints = [options.get("endpoint", ""), *(os.environ.get(name, "") for name in _ENDPOINTS)]
    # `read_timeout` runs from a request's start to its answer, and then anew for each piece of the answer.
    client: Any = {
        "timeout": timedelta(days=7),
        "connect_timeout": timedelta(seconds=5),
        "read_timeout": timedelta(seconds=answer_seconds),
    }
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        client["allow_http"] = True
    # `Patient` repeats whole requests. These retries save a large upload when one of its parts fails.
    retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
    try:
        return obstore.store.from_url(
            f"{scheme}://{bucket}", client_options=client, retry_config=retries, **options
        )
    except (exceptions.BaseError, ValueError) as error:
        raise Refused(str(error)) from None
