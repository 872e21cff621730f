"""Real kills at each step of storing behind the training. Each run must end as if nothing had happened."""

import os
import signal

import pytest

import actors
import evo
from evo.runs.verify import verify
from tests import own, support
from tests.actors import rig

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with rig.nodes(gpus=[2, 1]) as nodes:
        yield nodes


@pytest.mark.parametrize(("workers", "keep"), [(1, "parents"), (3, "all")])
def test_kills_while_training_is_a_generation_ahead(cluster, subject, workers, keep):
    run = subject(
        generations=10_000,
        **rig.RICH,
        **{"resources.silent_seconds": 8, "task.gated_writes": True, "checkpoint.keep": keep},
    )
    options = "--address", cluster.address, "--workers", workers
    run.start(*options)
    run.advance()

    def hold_the_writes():
        """Returns a worker that is writing, and is the only one to hold what it made."""
        run.until(lambda: len(run.lineage_actors()) == workers)
        for mark in run.switches.glob("writing-*"):
            mark.unlink()
        (register := run.switches / "register").unlink(missing_ok=True)
        run.switch("hold-writes")
        mark = run.until(lambda: next(run.switches.glob("writing-*"), None))
        # Training goes on meanwhile. The first held write opens the register, so no step is missed.
        run.until(lambda: len(register.read_text().split()) >= 4)
        return int(mark.name.removeprefix("writing-"))

    for number in (signal.SIGKILL, signal.SIGSTOP) if workers > 1 else (signal.SIGKILL,):
        before = len(run.notices())
        os.kill(hold_the_writes(), number)
        run.switch("hold-writes", on=False)
        run.until(lambda: any("Replacing the lineage" in text for text in run.notices()[before:]))  # noqa: B023
        run.advance(3)

    hold_the_writes()
    run.driver.kill()
    run.driver.wait()
    run.switch("hold-writes", on=False)
    assert verify(run.path).problems == []
    run.resume(*options, more=4)
    run.finish()
    assert support.genealogy(run.path) == run.undisturbed()
    assert verify(run.path).problems == []


@pytest.mark.parametrize("size", [8, 2**23], ids=["small", "large"])
def test_parents_come_from_the_worker_that_has_them(cluster, tmp_path, size):
    code = f"""
    def build(self):
        model = Plain.build(self)
        model.ballast = nn.Parameter(torch.rand({size}).bfloat16())
        model.register_buffer("nothing", torch.zeros(0, 3))
        return model

    def train(self, lives):
        from evo.storage.weights import Checkpoint
        import time
        if "default_worker" in sys.argv[0]:
            Checkpoint.read = None
        lives[0].model.ballast.data.add_(torch.rand(1))
        time.sleep(0.2)
    """
    settings = {"population.size": 6, "selection.scheme": "truncation", "resources.device": "cpu"}
    run = own.create(tmp_path / "there", code, **settings)
    actors.evolve(run, workers=2, address=cluster.address)
    assert support.genealogy(run) == support.genealogy(own.evolved(tmp_path / "here", code, **settings))
    assert evo.open_genealogy(run).status()["time_shares"]["training"] > 0
