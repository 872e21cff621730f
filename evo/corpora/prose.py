"""Prose as short chunks of the letters a to z."""

import re
import string
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from anyascii import anyascii
from numpy.typing import NDArray

from ecology import InputError
from evo.corpora import markup
from evo.corpora.files import read_text, world_files
from evo.corpora.splitting import split
from evo.errors import warn
from evo.randomness import stream

LETTERS = string.ascii_lowercase
BOUNDARY = len(LETTERS)
PADDING = -1
CHUNK, OVERLAP = 30, 5
_BLOCK = 10
_MIN_CHUNKS = 20


@dataclass(frozen=True)
class World:
    """Sequences [chunk, CHUNK + 2]: the boundary token, letters, the boundary token, then padding."""

    training: NDArray[np.int8]
    held_out: NDArray[np.int8]


def world_texts(folders: Sequence[Path], only: Sequence[str] | None, encoding: str | None) -> dict[str, str]:
    """Each world's natural text, without publishers' markup."""
    texts, marked_up = {}, []
    for name, files in world_files(folders, only).items():
        read = {file: read_text(file, encoding) for file in files}
        marked_up += [file for file, text in read.items() if not markup.is_plain(file, text)]
        texts[name] = "\n".join(map(markup.body, read.values()))
    if marked_up:
        others = f", nor are {len(marked_up) - 1} more of the corpus's files" if marked_up[1:] else ""
        warn(f"{marked_up[0]} is not plain text{others}: its markup is read as words, so save it as .txt")
    return texts


def read_worlds(
    folders: Sequence[Path], seed: int, only: Sequence[str] | None = None, encoding: str | None = None
) -> dict[str, World]:
    """A world's split depends on the seed and its name alone, not on which other worlds there are."""
    return {name: _world(name, text, seed) for name, text in world_texts(folders, only, encoding).items()}


def letters(text: str) -> str:
    """Lower-case a to z with single spaces."""
    # Symbols go before transliteration, which would spell some out: "€" as "EUR".
    spelling = {
        ord(char): " " if char.isspace() else anyascii(char) if unicodedata.category(char)[0] in "LM" else ""
        for char in set(text)
    }
    return " ".join(re.sub("[^a-z ]", "", text.translate(spelling).lower()).split())


def chunk_spans(text: str) -> list[tuple[int, int]]:
    """A chunk ends after its last space, or at its full length in a script that has none."""
    spans, start = [], 0
    while start + CHUNK < len(text):
        end = text.rfind(" ", start + OVERLAP, start + CHUNK) + 1 or start + CHUNK
        spans.append((start, end))
        start = end - OVERLAP
    return [*spans, (start, len(text))] if text else []


def _world(name: str, natural: str, seed: int) -> World:
    text = letters(natural)
    spans = chunk_spans(text)
    if len(spans) < _MIN_CHUNKS:
        raise InputError(
            f"the world {name!r} is too small: it has {len(text)} letters and spaces, and needs about "
            f"{_MIN_CHUNKS * (CHUNK - OVERLAP)}; "
            "each file or subfolder is a world, unless task.worlds lists them"
        )
    # In ASCII "{" follows "z", as the boundary token follows the letters, and "`" comes before "a".
    padded = "".join(f"{{{text[start:end].replace(' ', '')}{{".ljust(CHUNK + 2, "`") for start, end in spans)
    tokens = (np.frombuffer(padded.encode(), np.int8) - ord("a")).reshape(len(spans), -1)
    starts, ends = np.array(spans).T
    block = min(_BLOCK, len(spans) // 10)
    training, held_out = split(starts, ends, tokens, block, stream(seed, f"split {name}"))
    if len(training) < _MIN_CHUNKS // 4:
        raise InputError(f"the world {name!r} only repeats itself, so none of it can be held out")
    return World(tokens[training], tokens[held_out])


def long_enough(sequences: NDArray[np.int8], length: int) -> NDArray[np.bool_]:
    """Which sequences have at least `length` letters."""
    enough: NDArray[np.bool_] = sequences[:, length + 1] != PADDING
    return enough
