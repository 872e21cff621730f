"""Saying what went wrong in an organism's code, and where."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from evo.engine.births import Birth
from evo.errors import RunFailed, WorkerFault
from evo.storage.writer import Writer


@contextmanager
def naming_failures(writer: Writer, births: Sequence[Birth]) -> Iterator[None]:
    """Turns an error in the block into a failure that names the births and the line, and logs it."""
    try:
        yield
    except RunFailed:
        raise
    except Exception as error:
        who = " or ".join(map(str, births))
        writer.notice(f"{who} failed; events.log has the details.\n{traceback.format_exc().rstrip()}")
        kind = WorkerFault if isinstance(error, torch.AcceleratorError) else RunFailed
        raise kind(f"{who} failed: {described(error, writer.run.code)}") from error


def described(error: BaseException, code: Path) -> str:
    """An error in one line, with the last place that it passed in the code under `code`."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(code)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    line = f"{type(error).__name__}: {error}{place}"
    # The words are torch's for it on a CPU.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return f"out of memory: {line}"
    return line
