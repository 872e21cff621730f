"""An error in an organism's code, in one line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ecology import InputError
from evo.errors import RunFailed
from evo.organisms.sources import is_users

_SLOT = "_evo_slot"


def described(error: BaseException, code: Path | None) -> str:
    """With the last place that it passed in the code under `code`, or else in a notebook's cell.

    The path is relative to `code`, which may be a copy that the user should not edit, or that will be gone.
    """
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(f, n) for f, n in frames if code and Path(f.f_code.co_filename).is_relative_to(code)]
    own = own or [(f, n) for f, n in frames if is_users(f.f_globals.get("__name__"))]
    line = f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        line = f"SystemExit: its code called exit({'' if error.code is None else repr(error.code)})"
    if own:
        function, number = own[-1][0].f_code, own[-1][1]
        # A stored cell has no file, but its lines keep their numbers.
        file = function.co_qualname if function.co_filename.startswith("<") else function.co_filename
        line += f" ({file.removeprefix(f'{code}/')}, line {number})"
    return f"out of memory: {line}" if is_out_of_memory(error) else line


def is_out_of_memory(error: BaseException) -> bool:
    # The words are torch's for it on a CPU.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


class OnBehalfOf:
    """Marks an error in the block as that of one life among several that train together.

    It is entered for each life at each step, where a generator would cost too much.
    """

    def __init__(self, slot: int) -> None:
        self._slot = slot

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            vars(error)[_SLOT] = self._slot


def slot_at_fault(error: BaseException) -> int | None:
    return vars(error).get(_SLOT)


@contextmanager
def blaming(what: str, code: Path | None, kind: type[Exception] = InputError) -> Iterator[None]:
    """Turns an error or an exit in the block into `kind`, with a message that begins with `what`."""
    try:
        yield
    except (InputError, RunFailed):
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{what}: {described(error, code)}") from error
