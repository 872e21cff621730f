"""A run's curves as TensorBoard scalars, with the generation as the step."""

import io
from pathlib import Path

import numpy as np

from ecology import InputError
from ecology.writing import write_whole
from evo.genealogy.queries import Genealogy
from evo.genealogy.statistics import by_quantity, floats, group_means


def write_scalars(genealogy: Genealogy, folder: Path) -> None:
    """The file is named for the run, so writing again replaces it and doubles no point."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise InputError("--tensorboard needs the extra: pip install 'evo-ecology[tensorboard]'") from None

    quantities, table = by_quantity(genealogy.statistics()), genealogy.table()
    curves = {
        f"{quantity}/{column}": floats(rows, column)
        for quantity, rows in quantities.items()
        for column in ("mean", "price", "selection", "z")
    }
    if not curves:
        raise InputError("the run has no individuals yet")
    curves["population/effective_size"] = floats(quantities["risk"], "effective_size")
    born = table["generation"].to_numpy()
    for column in (name for name in table.column_names if name.startswith("metric_")):
        curves[f"metrics/{column.removeprefix('metric_')}"] = group_means(floats(table, column), born)
    times = table["time_committed"].to_numpy()[born.searchsorted(np.arange(len(quantities["risk"])))]
    stream = io.BytesIO()
    records = RecordWriter(stream)
    records.write(Event(wall_time=times[0], file_version="brain.Event:2").SerializeToString())
    for generation, time in enumerate(times):
        event = Event(wall_time=time, step=generation)
        for tag, curve in curves.items():
            if np.isfinite(curve[generation]):
                event.summary.value.add(tag=tag, simple_value=curve[generation])
        records.write(event.SerializeToString())
    write_whole(folder / f"events.out.tfevents.{genealogy.record.id}", [stream.getvalue()])
