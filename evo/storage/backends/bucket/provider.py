"""A provider's bucket, through obstore. Credentials come from its usual places, and go nowhere else."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions

from ecology import InputError
from evo.locations import Address
from evo.storage.backends.bucket.objects import Condition, Conflict, Refused, Unanswered, Version

_PART_BYTES = 2**24
_MOST_PARTS = 9_000
"""S3 takes 10,000."""
_PARTS_AT_ONCE = 4
_ENDPOINTS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_ENDPOINT",
)
_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "HOME")
# Of the statuses from 400 to 499, only a time-out, a race and throttling pass.
_FOR_GOOD = re.compile(
    r"status code: (?!408|409|429)(4\d\d|501|30\d)|redirect|NoSuchBucket|ContainerNotFound"
)


class ProviderObjects:
    def __init__(self, address: Address) -> None:
        self._root = "".join(f"{part}/" for part in address.parts)
        environment = tuple(sorted((k, v) for k, v in os.environ.items() if k.startswith(_VARIABLES)))
        self._client = _client(address.scheme, address.bucket, environment, os.getpid())

    def get(self, key: str) -> tuple[bytes, Version]:
        with _translated():
            found = self._client.get(self._root + key)
            version = _version(found.meta)
            return bytes(found.bytes()), version

    def download(self, key: str, file: Path) -> None:
        with _translated():
            pieces = self._client.get(self._root + key).stream()
            with file.open("wb") as local:
                local.writelines(pieces)

    def version(self, key: str) -> Version:
        with _translated():
            return _version(self._client.head(self._root + key))

    def put(self, key: str, contents: bytes, condition: Condition) -> Version:
        if isinstance(condition, str):
            mode: Any = {"absent": "create", "always": "overwrite"}[condition]
        else:
            mode = {name: value for name, value in zip(("e_tag", "version"), condition, strict=True) if value}
        try:
            with _translated():
                return _version(self._client.put(self._root + key, contents, mode=mode, use_multipart=False))
        except FileNotFoundError:
            raise Conflict from None

    def upload(self, key: str, file: Path) -> None:
        part = max(_PART_BYTES, file.stat().st_size // _MOST_PARTS)
        try:
            with _translated():
                self._client.put(self._root + key, file, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
        except FileNotFoundError as error:
            raise Unanswered("the provider has forgotten an upload") from error

    def children(self, prefix: str) -> list[str]:
        with _translated():
            found = self._client.list_with_delimiter(self._root + prefix or None)
        keys = [*found["common_prefixes"], *(one["path"] for one in found["objects"])]
        under = f"{self._root}{prefix}/" if prefix else self._root
        return [key.removeprefix(under) for key in keys if key.startswith(under)]

    def keys(self, prefix: str, after: str = "", limit: int | None = None) -> dict[str, Version]:
        found: dict[str, Version] = {}
        with _translated():
            offset = self._root + after if after else None
            for page in self._client.list(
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
            listed = self._client.list(self._root + prefix).collect()
        below = (one for one in listed if len(one["path"]) > len(self._root + prefix))
        return {one["path"].removeprefix(self._root): one["size"] for one in below}

    def delete(self, keys: Sequence[str]) -> None:
        try:
            with _translated():
                self._client.delete([self._root + key for key in keys])
        except FileNotFoundError:  # Some providers stop at the first that is missing.
            for key in keys:
                with suppress(FileNotFoundError), _translated():
                    self._client.delete(self._root + key)


def _version(meta: Any) -> Version:
    return meta["e_tag"], meta["version"]


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise Conflict from None
    except (exceptions.BaseError, FileNotFoundError, NotImplementedError) as error:
        if isinstance(error, FileNotFoundError) and not re.search(
            "NoSuchBucket|ContainerNotFound", str(error)
        ):
            raise FileNotFoundError(_said(error)) from None
        passing = isinstance(error, exceptions.GenericError | exceptions.JoinError)
        raise (Unanswered if passing and not _FOR_GOOD.search(str(error)) else Refused)(
            _said(error)
        ) from None


def _said(error: Exception) -> str:
    """The provider's reason alone: the rest of its answer, and a URL's query, may quote credentials."""
    text = str(error)
    if code := re.search(r"<Code>(\w+)</Code>", text):
        return f"the provider says {code[1]}"
    line = re.sub(r"(https?://)(?:[^/@\s]*@)?([^/?\s]+)\S*", r"\1\2", re.split(r"[\n<{]", text)[0])
    return line.strip(" :")[:300]


@cache
def _client(scheme: str, bucket: str, environment: tuple[tuple[str, str], ...], pid: int) -> Any:
    """One for each bucket, which keeps its connections. The last two arguments only tell clients apart."""
    options = _aws_profile() if scheme == "s3" else {}
    endpoints = [options.get("endpoint", ""), *(os.environ.get(name, "") for name in _ENDPOINTS)]
    # A transfer may take any time, but not a silence. The product repeats whole requests itself, and this
    # a part of a large one.
    client: Any = {"timeout": "6h", "connect_timeout": "5s", "read_timeout": "15s"}
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        client["allow_http"] = True
    retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
    try:
        return obstore.store.from_url(
            f"{scheme}://{bucket}", client_options=client, retry_config=retries, **options
        )
    except (exceptions.BaseError, ValueError) as error:
        raise InputError(f"{scheme}://{bucket} cannot be used: {_said(error)}") from None


def _aws_profile() -> dict[str, Any]:
    """obstore reads the variables and a machine's role, but not the files in ~/.aws."""
    named = any(
        name in os.environ for name in ("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")
    )
    if not (named or (Path.home() / ".aws").exists()):
        return {}
    import boto3
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        options = {"credential_provider": Boto3CredentialProvider(session)}
        endpoint = session.client("s3").meta.endpoint_url
    except (BotoCoreError, ValueError) as error:
        raise InputError(f"AWS's settings give no credentials: {error}") from None
    return options if endpoint.endswith(".amazonaws.com") else options | {"endpoint": endpoint}
