"""Traits that shape the model: a child keeps the overlap, and the rest is as built."""

import pytest
import torch

import evo
from evo.runs.verify import verify
from evo.storage.run import StoredRun
from evo.storage.stacks import read_individual
from tests import own, support
from tests.evo.runs.combinations import METHOD, SHAPED

SETTINGS = {
    "generations": 3,
    "population.size": 6,
    "traits.width": {"kind": "integer", "low": 2, "high": 12, "sigma": 3},
    "traits.depth": {"kind": "choice", "choices": [1, 2], "initial": 1, "resample": 0.5},
}


def overlap(one, other):
    return tuple(slice(min(sizes)) for sizes in zip(one.shape, other.shape, strict=True))


def test_a_child_has_its_parents_overlap_in_its_weights_and_moments(tmp_path):
    settings = SETTINGS | {"founders.steps": 3, "development.steps": 0, "optimizer.inherit": True}
    run = own.evolved(tmp_path, SHAPED, **settings)
    rows, kinds = support.genealogy(run), set()
    for row in rows[6:]:
        child, parent = (read_individual(StoredRun(run), one) for one in (row, rows[row["parent_id"]]))
        assert child.weights["first.weight"].shape == (row["trait_width"], 4)
        for name, tensor in child.weights.items():
            if (given := parent.weights.get(name)) is None:
                kinds.add("new")
                assert not any(name in key for key in child.optimizer)
                continue
            assert torch.equal(tensor[overlap(tensor, given)], given[overlap(tensor, given)])
            kinds.add((tensor.numel() > given.numel()) - (tensor.numel() < given.numel()))
            if name == "first.bias":
                assert (tensor[len(given) :] == 0.25).all()
            if (moment := parent.optimizer.get(key := f"AdamW/{name}/1")) is not None:
                expected = torch.zeros_like(tensor)
                expected[overlap(tensor, given)] = moment[overlap(tensor, given)]
                assert torch.equal(child.optimizer[key], expected)
                kinds.add("moment")
    assert kinds == {"new", "moment", -1, 0, 1}


@pytest.mark.slow
def test_a_donor_of_another_shape_gives_its_overlap(tmp_path):
    run = own.evolved(tmp_path, SHAPED, **SETTINGS, **{"development.steps": 0, "reproduction.parents": 2})
    for row in support.genealogy(run)[6:]:
        child, parent, donor = (
            own.tensors(run, k)["first.weight"] for k in (row["id"], row["parent_id"], *row["donor_ids"])
        )
        all_three, both = min(map(len, (child, parent, donor))), min(len(child), len(parent))
        torch.testing.assert_close(child[:all_three], (parent[:all_three] + donor[:all_three]) / 2)
        assert torch.equal(child[all_three:both], parent[all_three:both])


@pytest.mark.parametrize(
    "more",
    [
        {"optimizer.inherit": True, "selection.elites": 1},
        {"population.inherit": "base"},
        {"reproduction": {"parents": 2, "method": "distil"}},
        {"reproduction": {"parents": 3, "method": "crossover"}},
    ],
)
@pytest.mark.slow
def test_such_a_run_trains_forks_replays_exports_and_starts_another(tmp_path, more):
    run = own.evolved(tmp_path, SHAPED, METHOD, **SETTINGS, **more)
    evo.evolve(fork := evo.fork(run, 1, tmp_path / "fork"))
    assert support.genealogy(fork) == support.genealogy(run) and not verify(run).problems
    assert evo.replay(run, 20)["equal"]
    support.in_process("export", run, "best", "--out", tmp_path / "export")
    assert evo.evaluate(tmp_path / "export")[0]["metric_loss"] == evo.open_genealogy(run).best()["risk"]
    start = {"founders.checkpoints": f"{run}:best", "founders.steps": 0, "generations": 0}
    second, best = own.evolved(tmp_path / "second", SHAPED, **SETTINGS | start), own.tensors(run, "best")
    for founder in range(6):
        mine, given = own.tensors(second, founder)["first.weight"], best["first.weight"]
        assert torch.equal(mine[overlap(mine, given)], given[overlap(mine, given)])


def test_another_parameter_of_build_gets_no_traits(tmp_path):
    run = own.evolved(
        tmp_path,
        "def build(self, width=3): return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 1))",
        **SETTINGS,
    )
    assert own.tensors(run, 7)["0.weight"].shape == (3, 4)
