import math
from statistics import fmean, pvariance

import numpy as np
import pyarrow as pa
import pytest

import evo
from evoctl.report.findings import findings
from tests import support
from tests.evo.genealogy import made_up, naive
from tests.evo.genealogy.test_queries import TRAITS


def mean(rows, column):
    return fmean(row[column] for row in rows if math.isfinite(row[column]))


def literal(rows, generation, column):
    adults, children = naive.generation(rows, generation - 1), naive.generation(rows, generation)
    parents = [rows[child["parent_id"]] for child in children]
    odds = [(row["fitness"] / len(adults), row[column]) for row in adults if row["fitness"]]
    expected = sum(p * value for p, value in odds)
    alike = len({value for _, value in odds}) == 1
    sd = 0 if alike else math.sqrt(sum(p * (value - expected) ** 2 for p, value in odds) / len(children))
    neutral = pvariance([float(row[column]) for row in adults if math.isfinite(row[column])])
    return {
        "mean": mean(children, column),
        "change": mean(children, column) - mean(adults, column),
        "price": expected - mean(adults, column),
        "selection": mean(parents, column) - mean(adults, column),
        "sd": sd,
        "z": (mean(parents, column) - expected) / sd if sd else None,
        "drift_sd": math.sqrt(neutral / len(children)),
        "transmission": mean(children, column) - mean(parents, column),
        "effective_size": 1 / sum(p**2 for p, _ in odds),
    }


def test_each_column_follows_its_definition(opened, tmp_path):
    sizes = np.random.default_rng(0).integers(1, 12, size=40).tolist()
    genealogy = opened(made_up.run(tmp_path / "run", sizes, {"traits": TRAITS}, broken=0.15))
    rows, found = genealogy.table().to_pylist(), genealogy.statistics().to_pylist()
    quantities = ["risk", "trait_alpha", "trait_layers", "trait_bias"]
    assert [(r["generation"], r["quantity"]) for r in found] == [
        (g, q) for g in range(40) for q in quantities
    ]
    assert {key for key, value in found[0].items() if value is not None} == {"generation", "quantity", "mean"}
    for row in found[4:]:
        expected = literal(rows, row["generation"], row["quantity"])
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-11)
        split = (None, None) if row["quantity"] == "risk" else (0, row["transmission"])
        assert (row["development"], row["mutation"]) == split

    summary, z = genealogy.summary(), [row["z"] for row in found[::4] if row["z"] is not None]
    assert summary["risk"]["rms_z"] == pytest.approx(math.sqrt(fmean(value**2 for value in z)))
    assert summary["risk"]["coverage"] == fmean(abs(value) < 1.96 for value in z)
    alpha = [literal(rows, g, "trait_alpha") for g in range(1, 40)]
    assert summary["traits"]["alpha"]["drift_z"] == pytest.approx(
        sum(step["selection"] for step in alpha) / math.sqrt(sum(step["drift_sd"] ** 2 for step in alpha))
    )


def test_fair_draws_have_rms_z_1_and_95_percent_coverage(tmp_path):
    risk = evo.open_genealogy(made_up.run(tmp_path / "run", [30] * 2001)).summary()["risk"]
    # Four standard errors of each, for 2,000 draws.
    assert risk["rms_z"] == pytest.approx(1, abs=0.064)
    assert risk["coverage"] == pytest.approx(0.95, abs=0.02)


@pytest.mark.slow
def test_the_verdict_tells_selection_from_drift(tmp_path):
    def verdicts(strength):
        runs = (
            made_up.run(tmp_path / f"{strength}-{s}", [100] * 12, strength=strength, seed=s)
            for s in range(40)
        )
        return [evo.open_genealogy(run).summary()["traits"]["alpha"]["verdict"] for run in runs]

    assert all(verdict.startswith("Selection raised alpha") for verdict in verdicts(5))
    # At the 5% level, more than 6 false alarms in 40 have a chance of 0.3%.
    assert sum("no more than drift" in verdict for verdict in verdicts(0)) >= 34


def test_equal_values_have_no_z_and_huge_ones_do_no_harm(tmp_path):
    config = made_up.configured([7] * 4)
    table = made_up.table(config, [7] * 4)
    for column, values in (("trait_alpha", [0.1] * 28), ("risk", [1e308, -1e308] * 14)):
        table = table.set_column(table.column_names.index(column), column, pa.array(values))
    genealogy = evo.open_genealogy(made_up.write(tmp_path / "run", config, table))
    assert genealogy.statistics()["z"].null_count == 8
    assert "no variation in alpha" in findings(genealogy.snapshot())[-1]


def test_the_split_of_a_real_run_and_a_fork_that_adds_elites(tmp_path):
    run = evo.create(support.tiny(**{"generations": 3, "evaluation.before_mutation": True}), tmp_path / "run")
    evo.evolve(run)
    changes = {"selection.elites": 1, "population.size": 4, "generations": 5}
    evo.evolve(evo.fork(run, 3, tmp_path / "fork", overrides=changes))
    genealogy = evo.open_genealogy(tmp_path / "fork")
    rows, steps = genealogy.table().to_pylist(), genealogy.statistics().to_pylist()[2::2]
    assert [step["independent"] for step in steps] == [True, True, True, False, False]
    for step in steps:
        children = naive.generation(rows, step["generation"])
        noise = mean(children, "risk") - mean(children, "metric_risk_before_mutation")
        assert step["mutation"] == pytest.approx(noise) and noise
        assert step["selection"] + step["development"] + step["mutation"] == pytest.approx(step["change"])
        assert step["price"] == pytest.approx(literal(rows, step["generation"], "risk")["price"])
        assert (step["sd"] is not None) == (step["z"] is not None) == step["independent"]
    said = "\n".join(findings(genealogy.snapshot()))
    assert "by development, " in said and "not independent draws" in said
