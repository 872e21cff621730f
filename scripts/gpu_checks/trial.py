"""Making and evolving the checks' runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import evo
from evo.runs.driver import drive, in_process

Findings = Iterator[str | tuple[str, bool]]


@dataclass(frozen=True)
class Trial:
    folder: Path
    device: str
    steps: int

    def create(self, name: str, config: Any, settings: Mapping[str, object], **options: Any) -> Path:
        usual = {"resources.device": self.device, "development.steps": self.steps, "checkpoint.keep_every": 1}
        return Path(evo.create(config, self.folder / name, overrides=usual | dict(settings), **options))

    def evolved(self, name: str, config: Any, settings: Mapping[str, object], **options: Any) -> pa.Table:
        return evolved(self.create(name, config, settings, **options))


def evolved(run: Path) -> pa.Table:
    drive(run, in_process, generations=None, redis=None, private_redis=False)
    return individuals(run)


def individuals(run: Path) -> pa.Table:
    return pq.read_table(run / "individuals")


def are_equal(first: pa.Table, second: pa.Table) -> bool:
    untimed = [name for name in first.column_names if not name.startswith("time_")]
    return bool(first.select(untimed) == second.select(untimed))


def risks(table: pa.Table) -> np.ndarray:
    """[generation, slot]"""
    return table["risk"].to_numpy().reshape(len(set(table["generation"].to_pylist())), -1)


def pace(table: pa.Table, steps: int) -> str:
    """Of the last generation, which has nothing left to warm up."""
    last = table[-risks(table).shape[1] :]
    train, evaluate = (np.median(last[column]) for column in ("time_train", "time_evaluate"))
    seconds = np.diff(np.unique(table["time_committed"]))[-1]
    return (
        f"{steps / train:,.1f} training steps a second, {1000 * evaluate:,.1f} ms an evaluation, "
        f"{seconds:.2f} s a generation of {len(last)}"
    )
