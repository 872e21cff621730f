"""Downloading the paper's texts from Project Gutenberg."""

import http.client
import os
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ecology import InputError
from ecology.writing import write_whole

GUTENBERG = "https://www.gutenberg.org"
MAX_BOOK_BYTES = 20 * 2**20
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Corpus:
    title: str
    books: dict[str, tuple[int, ...]]
    """Each world's ebook numbers."""
    lacks: str = ""
    """What the paper has from elsewhere."""


CORPORA = {
    "alice": Corpus(
        "Alice's Adventures in Wonderland",
        {"de": (19778,), "en": (11,), "fi": (46569,), "fr": (55456,), "it": (28371,)},
    ),
    "commedia": Corpus(
        "Dante's Commedia",
        {"de": (8085,), "en": (1004,), "es": (57303,), "fi": (12546,), "fr": (22768, 22769), "it": (1000,)},
        "The paper also has the Portuguese of pt.wikisource.org: add it as pt.txt.",
    ),
    "manifesto": Corpus(
        "The Communist Manifesto",
        {"en": (61,)},
        "The paper has ten languages, from marxists.org: add the others as de.txt, fr.txt and so on.",
    ),
}

Progress = Callable[[str, int, int | None], None]
"""Called with a book's name, the bytes so far, and their total if it is known."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evo-ecology"


def fetch(
    name: str, out: Path | None = None, mirror: str = GUTENBERG, progress: Progress = lambda *_: None
) -> Path:
    """Fill a folder, by default in the cache, with a file per world. No file that exists is changed."""
    if name not in CORPORA:
        raise InputError(f"there is no corpus {name!r} to fetch; there are {', '.join(CORPORA)}")
    if not mirror.startswith(("http://", "https://")):
        raise InputError(f"the mirror must be an http:// or https:// address, not {mirror!r}")
    out = out or cache_folder() / "corpora" / name
    files = {out / f"{world}.txt": numbers for world, numbers in CORPORA[name].books.items()}
    try:
        # Every book comes first, so that a failure leaves no corpus that quietly lacks a world.
        texts = {
            file: b"\n".join(_book(number, f"{name}/{file.stem}", mirror, progress) for number in numbers)
            for file, numbers in files.items()
            if not file.exists()
        }
        for file, text in texts.items():
            write_whole(file, [text])
    except OSError as error:
        raise InputError(f"cannot write {error.filename or out}: {error.strerror}") from error
    return out


def _book(number: int, label: str, mirror: str, progress: Progress) -> bytes:
    cached = cache_folder() / "gutenberg" / f"pg{number}.txt"
    if not cached.exists():
        url = f"{mirror.rstrip('/')}/cache/epub/{number}/{cached.name}"
        text = bytearray()
        for piece, total in _pieces(url):
            text += piece
            if max(len(text), total or 0) > MAX_BOOK_BYTES:
                raise InputError(f"{url} is above the limit of {MAX_BOOK_BYTES // 2**20} MiB for a book")
            progress(f"{label} (ebook {number})", len(text), total)
        # A hotel's login page, or a notice that the site is blocked, must not become a language.
        if b"project gutenberg" not in text.lower() or b"<html" in text[:2000].lower():
            raise InputError(
                f"{url} did not give a Project Gutenberg text: is there a login page in the way?"
            )
        write_whole(cached, [bytes(text)])
    return cached.read_bytes()


def _pieces(url: str) -> Iterator[tuple[bytes, int | None]]:
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "evo-ecology"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            total = response.length
            while piece := response.read(2**16):
                yield piece, total
            if response.length:
                raise InputError(f"the download of {url} broke off; the same command goes on")
    except urllib.error.HTTPError as error:
        raise InputError(
            f"{url} answered {error.code} {error.reason}; --mirror names another site"
        ) from error
    except InputError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot download {url} ({getattr(error, 'reason', error)}). If this machine is offline, "
            "fetch the corpus on another and copy its folder; what has arrived is kept"
        ) from error
