import math
import re

import mpmath
import numpy as np
import pytest

import evo
from evo.studies.intervals import combined_p
from evoctl.report import overlay, style
from tests import support
from tests.evo.genealogy import made_up
from tests.evoctl import odd_runs


def test_a_comparison_counts_the_diverged(tmp_path):
    made_up.run(tmp_path / "sound", [8] * 3)
    run = made_up.run(tmp_path / "wild", [8] * 3, {"development": {"lr": 9}}, broken=0.4)
    count = sum(not math.isfinite(row["risk"]) for row in support.genealogy(run))
    assert [(c["diverged"], c["individuals"]) for c in evo.compare(tmp_path)] == [(0, 24), (count, 24)]
    said = support.in_process("compare", tmp_path, "--figure", tmp_path / "figure.svg")
    assert re.search(rf"lr=9.* {count} of 24\n", said) and "leave out the models that diverged" in said
    assert f"({count} of 24 diverged)" in (tmp_path / "figure.svg").read_text()


def test_choices_have_shares_and_a_verdict(tmp_path):
    settings = {"traits": odd_runs.CHOICES}
    runs = [
        made_up.run(tmp_path / f"{s}", [24] * 10, settings | {"seed": s}, seed=s, strength=10)
        for s in range(3)
    ]
    (condition,) = evo.compare(tmp_path)
    for trait, value, label in (("kind", "fancy", "fancy"), ("flag", False, "false")):
        shares = [
            np.mean([r[f"trait_{trait}"] == value for r in support.genealogy(run)[-24:]]) for run in runs
        ]
        assert condition["quantities"][f"trait_{trait}={label}"]["last"]["values"] == pytest.approx(shares)
    said = support.in_process("compare", tmp_path)
    assert "share of kind=fancy" in said and "selection acted on kind" in said and "on flag (p = " in said


@pytest.mark.parametrize("p_values", [[0.3], [0.001] * 5, [1, 1], [0.5] * 2000, [0.2, 0.9, 0.04]])
def test_p_values_combine_as_fisher_says(p_values):
    tail = mpmath.gammainc(len(p_values), -np.log(p_values).sum(), mpmath.inf, regularized=True)
    assert combined_p([*p_values, None]) == pytest.approx(float(tail))


def test_a_sweep_of_a_log_trait_has_a_log_axis(tmp_path):
    config = support.tiny(**{"traits.lr": odd_runs.CHOICES["lr"], "task.by_hand": True})
    for run in evo.create_study(config, tmp_path, seeds=1, sweep=("lr", [1e-5, 1e-3, 1e-1])):
        evo.evolve(run)
    with style.styled():
        _, (axes,) = style.panels(1)
        overlay.draw_sweeps(axes, evo.compare(tmp_path), "risk")
    assert axes.get_xscale() == "log"


def test_no_two_conditions_look_alike(tmp_path):
    for steps in range(20):
        made_up.run(tmp_path / str(steps), [2] * 2, {"development": {"steps": steps}})
    with style.styled():
        _, (axes,) = style.panels(1)
        overlay.draw_curves(axes, evo.compare(tmp_path), "risk")
    assert len({line.get_color() for line in axes.lines}) == 20
