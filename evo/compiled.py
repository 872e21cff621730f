"""The package's C libraries. Installing builds them if there is a compiler: see setup.py."""

import ctypes
import importlib.util
from functools import cache


@cache
def library(name: str) -> ctypes.CDLL | None:
    found = importlib.util.find_spec(name)
    return None if found is None else ctypes.CDLL(found.origin)
