"""A short form of scripts/simulate, and proof that it can fail."""

import pytest

from evo.engine import commits, dispatch
from evo.storage import retention
from evo.storage.backends.bucket.fence import Fence
from evo.storage.backends.bucket.store import BucketWriter
from tests.simulation.trial import STORES, Violation, simulate


@pytest.mark.parametrize("kind", STORES)
@pytest.mark.parametrize("faults", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_runs_come_through_every_fault(tmp_path, kind, faults):
    done, _, passed_over = simulate(kind, faults, tmp_path)
    assert done.total() >= faults and len(done) >= 5 and (passed_over or faults < 1000)


@pytest.mark.parametrize("kind", STORES)
def test_a_seed_fixes_all_that_happens(tmp_path, kind):
    assert simulate(kind, 1, tmp_path, first_seed=3) == simulate(kind, 1, tmp_path, first_seed=3)


def prune_before_the_commit(monkeypatch):
    commit = commits.Committer._commit

    def reordered(self, *given):
        last = self._state.generation
        retention.prune(self._writer, [last], last + 1, self._state.best)
        commit(self, *given)

    monkeypatch.setattr(commits.Committer, "_commit", reordered)


def keep_the_children_of_a_lost_parent(monkeypatch):
    drop = dispatch.Dispatcher._drop

    def only_the_oldest(self, jobs):
        oldest = min((job.birth.generation for job in jobs), default=0)
        drop(self, [job for job in jobs if job.birth.generation == oldest])

    monkeypatch.setattr(dispatch.Dispatcher, "_drop", only_the_oldest)


def commit_past_the_fence(monkeypatch):
    monkeypatch.setattr(
        Fence, "replace", lambda self, name, contents: self._bucket.swap(name, contents, "always")
    )


def delete_what_is_not_committed(monkeypatch):
    monkeypatch.setattr(BucketWriter, "fences_all", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("folder", prune_before_the_commit),
        ("folder", keep_the_children_of_a_lost_parent),
        ("bucket", prune_before_the_commit),
        ("bucket", commit_past_the_fence),
        ("bucket", delete_what_is_not_committed),
    ],
)
def test_a_mistake_is_found_and_its_seed_is_named(tmp_path, monkeypatch, kind, mistake):
    mistake(monkeypatch)
    with pytest.raises(Violation, match=rf"seed \d+ on a {kind}: "):
        simulate(kind, 10_000, tmp_path)
