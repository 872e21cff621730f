"""Which store a location is in."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ecology import InputError
from evo.locations import Address, Location
from evo.storage.folder import FolderStore
from evo.storage.store import Store

if TYPE_CHECKING:
    from evo.storage.bucket.store import BucketStore


def open_store(location: Location) -> Store:
    return FolderStore(location) if isinstance(location, Path) else open_bucket(location)


def open_bucket(address: Address) -> "BucketStore":
    if find_spec("obstore") is None:
        raise InputError(
            f"{address} needs the extra buckets: in evo-ecology's folder, pip install '.[buckets]'"
        )
    from evo.storage.bucket.objects import Patient
    from evo.storage.bucket.provider import ProviderObjects
    from evo.storage.bucket.store import BucketStore

    return BucketStore(Patient(ProviderObjects(address), str(address)))
