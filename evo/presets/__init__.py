"""Commented configs that ship with the product."""

from importlib.resources import files

from ecology import InputError


def names() -> list[str]:
    return sorted(f.name.removesuffix(".toml") for f in files(__name__).iterdir() if f.name.endswith(".toml"))


def text(name: str) -> str:
    if name not in names():
        raise InputError(f"there is no preset {name!r}; the presets are {', '.join(names())}")
    return (files(__name__) / f"{name}.toml").read_text(encoding="utf-8")
