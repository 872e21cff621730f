"""The arrays that an organism prepared, in its data folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from ecology import InputError
from evo.storage import outside

ARRAYS = "arrays.npz"


def write_arrays(folder: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    np.savez(folder / ARRAYS, allow_pickle=False, **arrays)


def read_arrays(folder: Path) -> dict[str, NDArray[Any]]:
    try:
        with np.load(folder / ARRAYS) as arrays:
            copied = dict(arrays)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"{folder / ARRAYS} is damaged: {error}") from error
    references = outside.of(folder)
    return copied | {name: references.array(mapped) for name, mapped in references.arrays.items()}
