"""One seed: a run that is started again and again through its faults, and what must hold throughout."""

import shutil
import traceback
from collections import defaultdict
from unittest.mock import patch

import evo
from evo.engine.loop import Loop
from evo.engine.state import LoopState
from evo.errors import RunFailed
from evo.runs import verify
from evo.storage import individuals, retention, weight_files
from evo.storage.backends.bucket import store as bucket_store
from evo.storage.run import StoredRun
from evo.storage.stacks import read_individual
from evo.storage.writer import Writer
from tests import support
from tests.simulation import stores
from tests.simulation.workers import AtOnce, Workers, wait
from tests.simulation.world import Crash, Process, World

STORES = {"folder": stores.Folder, "bucket": stores.Bucket}


class Violation(AssertionError):
    pass


def simulate(kind, faults, folder, first_seed=0):
    """Trials from this seed on, until they have had as many faults.

    Returns those by kind, the number of trials, and that of the generations that were not written.
    """
    done, seed, passed_over = World(0, 0).done, first_seed, 0
    # The simulator has its own power cuts, and short files make the first commit of each a common one.
    with (
        patch("os.fsync", lambda descriptor: None),
        patch.object(individuals, "BLOCK", 6),
        patch("evo.worker.cache.wait", wait),
        patch.object(bucket_store, "ThreadPoolExecutor", lambda *_: AtOnce()),
    ):
        while done.total() < faults:
            try:
                done += (trial := Trial(kind, seed, folder / "trial")).run()
                passed_over += trial.world.passed_over
            except Exception as error:
                raise Violation(f"seed {seed} on a {kind}: {error}") from error
            finally:
                shutil.rmtree(folder / "trial", ignore_errors=True)
            seed += 1
    return done, seed - first_seed, passed_over


class Trial:
    def __init__(self, kind, seed, folder):
        self.world, self.folder = World(seed, faults=200), folder
        choose = self.world.rng.choice
        organism = choose(["Wobbly", "Wobbly", "WobblyRows"])
        self.config = {"organism": f"wobbly_organism:{organism}", "seed": seed, "generations": 9}
        self.settings = {
            "population.size": choose([2, 3, 4]),
            "population.inherit": choose(["weights", "weights", "weights", "base"]),
            "selection.elites": choose([0, 1]),
            # Under "auto", any other risk changes every birth of the next generation, so that none is reused.
            "selection.strength": choose(["auto", 1, 0]),
            "checkpoint.keep": choose(["all", "parents"]),
            "checkpoint.keep_last": choose([1, 1, 2]),
            "checkpoint.keep_every": choose([0, 0, 4]),
            "checkpoint.unsaved_seconds": choose([0, 60, 10_000, 10_000]),
            "resources.checkpoint_mb": choose([None, None, None, 0.0002]),
            "task.wobble": choose([False, False, True]),
            "development.steps": int(organism == "Wobbly"),
            "mutation.weight_sigma": float(organism != "Wobbly"),
            "resources.retries": 10_000,
        }
        if self.settings["population.inherit"] == "weights" and choose([False, True]):
            self.settings["reproduction"] = {"parents": 2, "method": "wobbly_organism:note_donor"}
        self.path = evo.create(self.config, folder / "run", overrides=self.settings)
        self.store = STORES[kind](self.world, self.path)
        self.stored = StoredRun(self.path, store=self.store.plain)
        self.rows, self.broken, self.processes = [], None, []
        self.files, self.owed, self.tables = None, {}, {}
        self.world.check = self._watch

    def run(self):
        world = self.world
        while not (self.processes and self._has_finished(self.processes[-1])):
            assert len(self.processes) < 500, "the run never ends"
            self.processes.append(process := Process(world, self._drive))
            process.proceed()
            if process.is_dead:
                lost = self.store.after_crash()
                for frozen in world.frozen:  # It outlives the power cut, as on another machine.
                    frozen.lost += lost
            self._raise_what_is_broken()
        world.left = 0
        while world.frozen:
            world.frozen.pop().proceed()
        self._watch()
        self._raise_what_is_broken()
        self._check_result()
        commits = {row["time_committed"] for row in self.rows}
        world.passed_over += self.config["generations"] + 1 - len(commits)
        return world.done

    def _has_finished(self, process):
        return not (process.is_dead or process.is_stale or process.error)

    def _drive(self, process):
        run = StoredRun(self.path, store=self.store.store_of(process))
        keeper = run.store.keeper()
        epoch = keeper.status().epoch + 1
        if not keeper.begin(epoch):  # A writer that was frozen has just won it.
            process.is_stale = True
            return
        writer, process.epoch = Writer(run, epoch), epoch
        Loop(writer, Workers(process, writer, self.world.rng.choice([1, 2, 3])), AtOnce()).run()

    def _raise_what_is_broken(self):
        if self.broken:
            raise self.broken
        newest = self.stored.store.keeper().status().epoch
        for process in self.processes:
            # Whatever a writer reads after it has been replaced may make no sense to it.
            excused = process.is_dead or (
                isinstance(process.error, RunFailed | evo.InputError) and process.epoch < newest
            )
            excused |= any(f"{name} was written and is gone" in str(process.error) for name in process.lost)
            if process.error and not (excused or isinstance(process.error, Crash)):
                raise AssertionError("".join(traceback.format_exception(process.error)[-6:]))

    def _watch(self):
        """An error here must not pass for one of the store's."""
        try:
            self._check_invariants()
        except Exception as error:
            self.broken = self.broken or error

    def _check_invariants(self):
        run = self.stored
        names = individuals.block_names(run)
        files = [run.store.open(name).read() for name in names]
        if files != self.files:
            self.files, rows = files, [row for block in individuals.blocks(run) for row in block.to_pylist()]
            assert rows[: len(self.rows)] == self.rows, "committed rows have changed"
            assert not (problems := list(verify._table_problems(run))), problems
            self.rows, state = rows, LoopState.read(run)
            owed = {row["id"] for row in state.top}
            for generation in range(state.generation + 1):
                owed |= retention.owed_ids(run, generation, state.generation)
            self.owed = defaultdict(set)
            for one in owed:
                self.owed[rows[one]["generation"]].add(rows[one]["slot"])
            self.tables = {number: individuals.read_generation(run, number) for number in self.owed}
        for number, slots in self.owed.items():
            durable = set(filter(self.store.is_durable, weight_files.listed(run, number)))
            lacking = slots - weight_files.by_slot(self.tables[number], durable).keys()
            assert not lacking, f"slots {lacking} of generation {number} are committed but not stored"

    def _check_result(self):
        rows, inherits = self.rows, self.settings["population.inherit"] == "weights"
        assert rows[-1]["generation"] == self.config["generations"]
        for row in rows:
            if retention.has_weights(self.stored, row):
                assert read_individual(self.stored, row).weights["line"][1] == row["risk"]
            if inherits and row["generation"] and row["slot"] >= self.settings["selection.elites"]:
                assert row["metric_started_from"] == rows[row["parent_id"]]["risk"], (
                    "a child of a dropped parent"
                )
            for donor in row.get("donor_ids", ()):
                assert row["metric_donor_had"] == rows[donor]["risk"], "a child of a dropped donor"
        if not self.settings["task.wobble"]:
            twin = StoredRun(evo.create(self.config, self.folder / "twin", overrides=self.settings))
            process = Process(World(0, faults=0), lambda process: self._undisturbed(process, twin))
            process.proceed()
            untimed = [{key: row[key] for key in row if not key.startswith("time_")} for row in rows]
            assert untimed == support.genealogy(twin.path), "it differs from the undisturbed run"

    def _undisturbed(self, process, twin):
        assert twin.store.keeper().begin(1)
        writer = Writer(twin, 1)
        Loop(writer, Workers(process, writer, 1), AtOnce()).run()
