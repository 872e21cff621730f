"""Real faults on a real cluster. Each run must end as if nothing had happened."""

import json
import os
import signal

import psutil
import pytest

import evo
from tests import support
from tests.actors import rig

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with rig.nodes(gpus=[1, 1]) as nodes:
        yield nodes


def test_a_run_survives_the_loss_of_each_of_its_parts(cluster, subject, redis_server):
    run = subject(generations=10_000, **{"resources.silent_seconds": 6})
    options = "--address", cluster.address, "--redis", redis_server.url
    run.start(*options)
    run.advance()

    def recovers(fault, notice):
        before = len(run.notices())
        fault()
        run.until(lambda: any(notice in text for text in run.notices()[before:]))
        run.advance()

    def signalling_a_lineage_actor(number):
        run.until(lambda: len(run.lineage_actors()) == 2)
        return lambda: os.kill(min(run.lineage_actors()), number)

    recovers(signalling_a_lineage_actor(signal.SIGKILL), "died")
    # A frozen actor is silent and late at once, and either may be noticed first.
    recovers(signalling_a_lineage_actor(signal.SIGSTOP), "Replacing the lineage actor")
    recovers(redis_server.kill, "is not updated")
    recovers(redis_server.start, "caught up")
    run.until(lambda: len(run.lineage_actors()) == 2)
    recovers(lambda: run.switch("crawl-once"), "another worker was faster")
    run.until(lambda: len(run.lineage_actors()) == 2)
    run.switch("unfit-once")  # For the actor that replaces the next.
    recovers(lambda: run.switch("device-error-once"), "Not using a new lineage actor: this worker is unfit")
    recovers(lambda: os.kill(run.selection_actor(), signal.SIGKILL), "Replacing the selection actor")

    recovers(lambda: cluster.kill(cluster.workers[0]), "died")
    assert len(run.lineage_actors()) == 1
    new_node = cluster.add(gpus=1).node_id[:8]
    run.until(lambda: new_node in {node for node, _ in run.lineage_actors().values()})

    # The selection actor outlives its driver, frozen, and wakes up when the run has another.
    leftover = psutil.Process(run.selection_actor())
    leftover.suspend()
    run.driver.kill()
    run.driver.wait()
    assert json.loads(support.in_process("status", run.path, "--json"))["state"] == "interrupted"
    run.resume(*options, more=20)
    run.until(lambda: run.state == "running")
    if not rig.is_gone(leftover.pid):
        leftover.resume()
    run.advance()
    assert rig.is_gone(leftover.pid)

    redis_server.client().flushall()
    run.finish()
    assert support.genealogy(run.path) == run.undisturbed()
    assert evo.open_genealogy("run", redis_server.url).table() == evo.open_genealogy(run.path).table()
    support.in_process("verify", run.path, "--redis", redis_server.url)


def test_a_stuck_worker_is_replaced_but_retries_are_bounded(cluster, subject):
    limits = {"resources.silent_seconds": 6, "resources.stall_seconds": 8, "resources.retries": 1}
    run = subject(generations=10_000, **limits)
    run.start("--address", cluster.address, "--workers", 1)
    run.advance()
    os.kill(min(run.lineage_actors()), signal.SIGSTOP)
    run.until(lambda: any("has not answered" in text for text in run.notices()))
    run.advance()
    run.switch("hang-once")
    run.until(lambda: any("no progress" in text for text in run.notices()))
    run.advance()
    run.switch("die")
    assert "the worker of individual" in run.ended(1)
    status = json.loads(support.in_process("status", run.path, "--json"))
    assert status["state"] == "failed"
    assert "lost 2 times" in status["error"]
    assert "exited with status 1" in status["error"]  # On another node than the selection actor's.

    run.switch("die", on=False)
    run.switch("slow", on=False)
    assert evo.evolve(run.path, generations=run.generation + 3) == "finished"
    assert support.genealogy(run.path) == run.undisturbed()
