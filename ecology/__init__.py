"""Finite ecologies and exact queries over them."""

from ecology.errors import InputError

__all__ = ["InputError"]
