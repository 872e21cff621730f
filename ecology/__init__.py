"""Finite ecologies and exact queries over them."""

from ecology.decomposition import Decomposition, excess
from ecology.errors import InputError
from ecology.files import load, save
from ecology.model import Ecology
from ecology.partitions import format_partition, parse_partition
from ecology.queries import query

__all__ = [
    "Decomposition",
    "Ecology",
    "InputError",
    "excess",
    "format_partition",
    "load",
    "parse_partition",
    "query",
    "save",
]
