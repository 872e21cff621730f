import pytest

import evo
from tests import support
from tests.evo.organisms.canonicaliser.small import small_run


@pytest.mark.slow
def test_a_run_stops_on_its_plateau_also_when_resumed_inside_it(tmp_path):
    # The rate falls so fast that the loss soon stops moving.
    settings = {
        "population.size": 1,
        "development.lr_decay": 0.3,
        "stopping.patience": 3,
        "stopping.min_delta": 0.01,
    }
    run = small_run(tmp_path / "run", generations=50, **settings)
    assert evo.evolve(run) == "finished"
    rows = support.genealogy(run)
    record = rows[0]
    for row in rows:
        assert row["generation"] - record["generation"] <= 3
        if row["risk"] < record["risk"] - 0.01:
            record = row
    assert 0 < record["generation"] == rows[-1]["generation"] - 3

    evo.evolve(resumed := small_run(tmp_path / "resumed", generations=len(rows) - 2, **settings))
    evo.evolve(resumed, generations=50)
    assert support.genealogy(resumed) == rows
