"""The best row: on the front, and the same however the table is read."""

import numpy as np
import pyarrow as pa
import pytest

from evo.storage import individuals
from evo.storage.record import Record
from tests.evo.genealogy import made_up

PARETO = {"scheme": "pareto", "objectives": {"a": "min", "b": "max", "c": "min"}}
CYCLE = [
    {"start": 0, "every": 2, "set": {"selection.objectives": {"a": "min", "b": "max"}}},
    {"start": 1, "every": 2, "set": {"selection.objectives": {"c": "max", "a": "min"}}},
]


def with_many_ties(seed, **settings):
    config, rng = made_up.configured([6] * 8, **settings), np.random.default_rng(seed)
    table = made_up.table(config, [6] * 8, metrics="abc")
    a, b, c = rng.integers(3, size=(3, 48)).astype(float)
    b[rng.random(48) < 0.1] = rng.choice([np.nan, np.inf])
    for column, values in {"risk": a, "metric_a": a, "metric_b": b, "metric_c": c}.items():
        table = table.set_column(table.column_names.index(column), column, pa.array(values))
    return table, Record(config=config, versions={})


@pytest.mark.parametrize("seed", range(10))
def test_a_tie_goes_to_the_latest_copy_of_a_point_on_the_front(seed):
    table, record = with_many_ties(seed, selection=PARETO)
    best, rows = individuals.best_row(table, record), table.to_pylist()
    assert best["risk"] == 0 and best["id"] in individuals.front_rows(table, record)["id"].to_pylist()
    assert best["id"] == max(
        r["id"] for r in rows if all(r[f"metric_{m}"] == best[f"metric_{m}"] for m in "abc")
    )


@pytest.mark.parametrize("settings", [{}, {"selection": PARETO}, {"selection": PARETO, "eras": CYCLE}])
def test_the_best_is_the_same_generation_by_generation_as_at_once(settings):
    for seed in range(10):
        (table, record), best = with_many_ties(seed, **settings), None
        for generation in individuals.generations(table):
            best = individuals.best_row(generation, record, best)
        assert best["id"] == individuals.best_row(table, record)["id"]


def test_the_best_few_are_the_same_however_the_table_is_read_and_have_no_copies():
    for seed in range(10):
        (table, record), top = with_many_ties(seed), []
        for generation in individuals.generations(table):
            top = individuals.top_rows(generation, record, 3, top)
        latest = {
            repr([row[key] for key in row if key.startswith(("trait", "metric"))]): row
            for row in table.to_pylist()
        }
        expected = [
            row["id"] for row in sorted(latest.values(), key=lambda row: (row["risk"], -row["id"]))[:3]
        ]
        assert (
            [row["id"] for row in top]
            == expected
            == [row["id"] for row in individuals.top_rows(table, record, 3)]
        )


@pytest.mark.parametrize("elites", [0, 3])
def test_a_run_of_format_2_keeps_the_best_whose_weights_it_has(elites):
    differs = []
    for seed in range(10):
        table, record = with_many_ties(seed, selection=PARETO | {"elites": elites})
        old = Record.model_validate(record.model_dump(mode="json") | {"format": 2, "rules": 2})
        latest = max(row["id"] for row in table.to_pylist() if row["risk"] == 0)
        differs.append(latest != (on_the_front := individuals.best_row(table, record)["id"]))
        assert individuals.best_row(table, old)["id"] == (on_the_front if elites else latest)
    assert any(differs)
