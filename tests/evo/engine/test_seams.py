"""What each seam promises to the features that pass through it."""

import contextlib
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import evo
from evo.config import Config
from evo.engine.births import Batch, Birth, Parent
from evo.engine.loop import Loop
from evo.population.plan import Breeding, Candidates, plan_generation
from evo.storage import individuals
from evo.storage.backends import lease
from evo.storage.run import StoredRun
from evo.storage.writer import Writer
from evo.worker.local import LocalWorkers
from evo.worker.steps import STEPS, steps_of
from evo.worker.worker import Worker
from tests import support


def test_the_plan_of_a_generation_follows_from_the_last_table_and_the_seed(evolved):
    run = evolved(**{"selection.scheme": "truncation", "selection.elites": 1})
    config, rows = StoredRun(run).config, support.genealogy(run)
    breeding, last = Breeding(config.seed, 6, config.traits, config.selection), None
    for generation in range(6):
        born = rows[6 * generation : 6 * generation + 6]
        plan = plan_generation(breeding, generation, last)
        assert [planned.traits["alpha"] for planned in plan] == [row["trait_alpha"] for row in born]
        if generation:
            assert [planned.parent_slot for planned in plan] == [row["parent_id"] % 6 for row in born]
            assert [planned.role for planned in plan] == ["elite", *["survivor"] * 3, *["child"] * 2]
        risks = np.array([row["risk"] for row in born])
        last = Candidates(risks, [{"alpha": row["trait_alpha"]} for row in born])


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("founder", "build train evaluate_before_mutation"),
        ("child", "inherit go_on_from_last train evaluate_before_mutation add_noise evaluate"),
        ("survivor", "inherit go_on_from_last train evaluate_before_mutation"),
        ("elite", "inherit evaluate_before_mutation"),
    ],
)
def test_a_births_role_and_settings_choose_its_steps(role, names):
    config = Config.model_validate(support.tiny(**{"evaluation.before_mutation": True}))
    taken = steps_of(Birth(role, {}, parent=None if role == "founder" else Parent(0, 0, "")), config)
    assert [step.__name__ for step in STEPS if step in taken] == [*names.split(), "take_checkpoint"]


def test_a_worker_does_a_birth_under_the_settings_of_its_generation(evolved, tmp_path):
    original = evolved(**{"checkpoint.keep_every": 1})
    fork = StoredRun(evo.fork(original, 3, tmp_path / "fork", overrides={"development.steps": 7}))
    assert [fork.record.settings_at(g).config.development.steps for g in range(6)] == [2, 2, 2, 2, 7, 7]
    rows = support.genealogy(original)
    row = rows[18]
    parent = Parent(2, rows[row["parent_id"]]["slot"], rows[row["parent_id"]]["weights_sha256"])
    held = lease.Lease(fork)
    try:
        worker = Worker(held.writer, torch.device("cpu"), lambda: None)
        worker.develop(Batch([Birth("child", {"alpha": row["trait_alpha"]}, 18, 3, 0, parent)]))
        (stored,) = worker.checkpoints.stored([0]).result()
    finally:
        held.release("stopped")
    assert stored.sha256 == row["weights_sha256"]


class MemoryStore:
    """Named bytes in a dict, over a new run's folder."""

    fences_all = True

    def __init__(self, folder, scratch):
        self.folder, self.scratch = folder, scratch
        self.files, self.unflushed = {}, set()

    def exists(self, name):
        return name in self.files or bool(self.list(name))

    def list(self, prefix, start=""):
        under = [name.removeprefix(f"{prefix}/") for name in [*self.files] if name.startswith(f"{prefix}/")]
        return sorted({name.partition("/")[0] for name in under if name >= start})

    def open(self, name):
        if name not in self.files:
            raise FileNotFoundError(name)
        return pa.PythonFile(io.BytesIO(self.files[name]), mode="r")

    def local(self, name):
        if name not in self.files:
            return self.folder / name
        (copy := self.scratch / name.replace("/", "-")).write_bytes(self.files[name])
        return copy

    def fetched(self, name):
        return contextlib.nullcontext(self.local(name))

    def sizes(self, prefix):
        return {name: len(held) for name, held in self.files.items() if name.startswith(f"{prefix}/")}

    def free_bytes(self):
        return 10**12

    def writer(self, epoch):
        return self

    def create(self, name, contents):
        file = self.scratch / name.replace("/", "-")
        contents(file) if callable(contents) else file.write_bytes(contents)
        self.unflushed.add(name)
        self.files[name] = file.read_bytes()

    def create_all(self, files):
        self.unflushed |= files.keys()
        self.files |= files

    def flush(self, prefix):
        self.unflushed -= {name for name in [*self.unflushed] if name.startswith(f"{prefix}/")}

    def replace(self, name, contents):
        if name.startswith("individuals/"):
            named = set(map(support.own_file, pq.read_table(io.BytesIO(contents)).to_pylist()[-6:]))
            assert named <= set(self.files) - self.unflushed, "a commit came before its weights were durable"
        self.files[name] = contents

    def delete(self, name):
        for key in [*self.files]:
            if f"{key}/".startswith(f"{name}/"):
                del self.files[key]

    def append(self, name, contents):
        self.files[name] = self.files.get(name, b"") + contents


def test_the_loop_and_the_worker_touch_a_run_through_its_store_alone(evolved, tmp_path):
    settings = {"population.inherit": "base", "selection.elites": 1, "checkpoint.keep_last": 1}
    in_folder = evolved(**settings)
    run = StoredRun(evo.create(support.tiny(**settings), tmp_path / "other"))
    before = set(run.path.rglob("*"))
    run.store = store = MemoryStore(run.path, tmp_path)
    writer = Writer(run, epoch=1)
    Loop(writer, LocalWorkers(run, Worker(writer, torch.device("cpu"), lambda: None))).run()

    table = pa.concat_tables(individuals.blocks(run)).drop_columns(list(individuals.TIMES))
    assert table.to_pylist() == support.genealogy(in_folder)
    weights = {path.relative_to(in_folder).as_posix() for path in in_folder.rglob("*.safetensors")}
    assert {name for name in store.files if name.startswith("weights/")} == weights
    assert set(run.path.rglob("*")) == before
