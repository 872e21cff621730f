"""Which store a location is in."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ecology import InputError
from evo.errors import missing_extra
from evo.locations import Address, Location
from evo.storage.backends.folder import FolderStore
from evo.storage.store import Store

if TYPE_CHECKING:
    from evo.storage.backends.bucket.store import BucketStore


def open_store(location: Location) -> Store:
    return FolderStore(location) if isinstance(location, Path) else open_bucket(location)


def open_bucket(address: Address) -> "BucketStore":
    if not (find_spec("obstore") and find_spec("boto3")):
        raise InputError(missing_extra(str(address), "buckets"))
    from evo.storage.backends.bucket.objects import Patient
    from evo.storage.backends.bucket.provider import ProviderObjects
    from evo.storage.backends.bucket.store import BucketStore

    return BucketStore(Patient(ProviderObjects(address), str(address)))
