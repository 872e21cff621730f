"""The browser, and a run in which every name would do something if it were not kept as text."""

import shutil

import numpy as np
import pyarrow as pa

import ecology
from tests.evo.genealogy import made_up

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = [
    "--no-sandbox",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

RUN, TRAIT, METRIC = "=\"'><i>run&amp;", '"><i>$\\a$', "_<i>'m'"
CHOICES = ["=<i>", "_日本"]
WORLDS = ["=<i>", '"w"', "$^$"]


def awkward_run(folder):
    traits = {TRAIT: {"kind": "log", "low": 0.1, "high": 1}, "kind": {"kind": "choice", "choices": CHOICES}}
    config = made_up.configured([5] * 4, traits=traits, ecology={"measure": True, "tau": 0.5})
    table = made_up.table(config, [5] * 4, metrics=["loss", METRIC], broken=0.1)
    partitions = [ecology.format_partition(cells) for cells in ([WORLDS], [WORLDS[:1], WORLDS[1:]])]
    for column, values in (
        ("partition", [*partitions * 9, None, None]),
        ("distances", [[0.1, 0.6, 0.7]] * 18 + [[np.nan] * 3] * 2),
    ):
        field = table.schema.field(column)
        table = table.set_column(table.column_names.index(column), field, pa.array(values, field.type))
    run = made_up.write(folder / RUN, config, table)
    probs = [[[0.5, 0.5]], [[0.2, 0.8]], [[0.1, 0.9]]]
    ecology.save(
        ecology.Ecology(worlds=WORLDS, contexts=["c"], tokens=["a", "b"], probs=probs), run / "ecology.json"
    )
    return run
