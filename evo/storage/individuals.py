"""The table of individuals: one Parquet file per block of generations, replaced as it grows."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ecology import InputError
from evo.config import Config
from evo.storage.folder import RunFolder
from evo.storage.writer import Writer

BLOCK = 50
TIMES = ("time_train", "time_evaluate", "time_committed")
Row = dict[str, Any]

_TRAIT_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def schema(config: Config, metrics: Sequence[str]) -> pa.Schema:
    behaviour = [("partition", pa.string()), ("distances", pa.list_(pa.field("element", pa.float64())))]
    return pa.schema(
        [
            *((name, pa.int64()) for name in ("id", "generation", "slot", "parent_id")),
            ("risk", pa.float64()),
            ("fitness", pa.float64()),
            ("weights_sha256", pa.string()),
            *((f"trait_{name}", _TRAIT_TYPES[trait.type]) for name, trait in config.traits.items()),
            *((f"metric_{name}", pa.float64()) for name in metrics),
            *(behaviour if config.ecology.measure else ()),
            *((name, pa.float64()) for name in TIMES),
        ]
    )


def block_file(run: RunFolder, generation: int) -> Path:
    return run.individuals / f"{generation - generation % BLOCK:07d}.parquet"


def block_files(run: RunFolder, start: int = 0) -> list[Path]:
    """The files that hold generation `start` and later ones, in order."""
    first = block_file(run, start).name
    return sorted(path for path in run.individuals.glob("[0-9]*.parquet") if path.name >= first)


def read_block(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    # The file is opened once, so a commit that replaces it meanwhile cannot be seen by halves.
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def blocks(run: RunFolder, start: int = 0) -> Iterator[pa.Table]:
    """The generations from `start` on, a file at a time."""
    for path in block_files(run, start):
        table = read_block(path)
        if len(rest := table.slice(np.searchsorted(table["generation"].to_numpy(), start))):
            yield rest


def generations(table: pa.Table) -> Iterator[pa.Table]:
    starts = np.flatnonzero(np.diff(table["generation"].to_numpy(), prepend=-1))
    for start, end in zip(starts, [*starts[1:], len(table)], strict=True):
        yield table.slice(start, end - start)


def read_generation(run: RunFolder, generation: int) -> pa.Table:
    table = read_block(block_file(run, generation))
    first, end = np.searchsorted(table["generation"].to_numpy(), [generation, generation + 1])
    return table.slice(first, end - first)


def last_generation(run: RunFolder) -> int | None:
    files = block_files(run)
    return int(read_block(files[-1], ["generation"])["generation"][-1].as_py()) if files else None


def best_row(table: pa.Table, so_far: Row | None = None) -> Row | None:
    """The row of lowest finite risk, the latest on a tie, in a table and an earlier best."""
    risks = table["risk"].to_numpy()
    risks = np.where(np.isfinite(risks), risks, math.inf)
    lowest = risks.min(initial=math.inf)
    if lowest == math.inf or (so_far and so_far["risk"] < lowest):
        return so_far
    row: Row = table.slice(np.flatnonzero(risks == lowest)[-1], 1).to_pylist()[0]
    return row


def encoded(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=False, write_page_checksum=True)
    return bytes(sink.getvalue())


class Appender:
    """Commits generations. It holds the newest block alone, so a commit's cost does not grow with the run."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        files = block_files(writer.run)
        self._block = read_block(files[-1]) if files else None

    def commit(self, generation: int, table: pa.Table) -> None:
        if generation % BLOCK:
            table = pa.concat_tables([self._block, table]).combine_chunks()
        self._writer.commit(block_file(self._writer.run, generation), encoded(table))
        self._block = table
