"""A user's organism, from wherever it was written, reaches processes that have only the run folder."""

import codecs
import importlib
import shutil
import subprocess
import sys
import types

import pytest

import evo
from evo.storage.run import StoredRun
from tests import own, support

ORGANISM = """
from pathlib import Path
import torch, evo
{imports}

class Mine(evo.Organism):
    class Settings(evo.Settings):
        width: int = 2
        table: Path | None = None

    def build(self):
        return torch.nn.Linear(self.settings.width, 1)

    def evaluate(self, model, traits):
        {late}
        return {{"loss": {value}}}
"""
CONFIG = {"generations": 0, "population": {"size": 1}, "development": {"steps": 0}}


def source(value="1", imports="", late="pass"):
    return ORGANISM.format(value=value, imports=imports, late=late)


def project(folder, files, organism="mine:Mine", **more):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return support.write_config(folder / "config.toml", CONFIG | {"organism": organism} | more)


def last_loss(run, generations=None):
    evo.evolve(run, generations=generations)
    return support.genealogy(run)[-1]["metric_loss"]


def kept(run):
    return {path.relative_to(run / "code").as_posix() for path in (run / "code").rglob("*.py")}


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("mine", "early", "late"):
        sys.modules.pop(name, None)


def test_a_run_keeps_what_the_organism_imports_and_outlives_the_originals(tmp_path):
    files = {
        "lab/__init__.py": "",
        "lab/mine.py": source("A + B + late.C", "from early import A\nfrom .near import B", "import late"),
        "lab/near.py": "import numpy\nB = 20",
        "lab/python2.py": "print 'never imported'",
        "lab/.ipynb_checkpoints/mine-checkpoint.py": "",
        "early.py": "A = 100",
        "late.py": "C = 3",
        "unrelated.py": "",
        "numpy/notes.py": "",
    }
    run = evo.create(project(tmp_path / "project", files, "lab.mine:Mine"), tmp_path / "run")
    shutil.rmtree(tmp_path / "project")
    assert kept(run) == {
        "lab/__init__.py",
        "lab/mine.py",
        "lab/near.py",
        "lab/python2.py",
        "early.py",
        "late.py",
    }
    assert last_loss(run.rename(tmp_path / "moved")) == 123


def test_runs_of_an_edited_organism_each_use_their_own_version(tmp_path):
    runs = []
    for version in (1, 2):
        files = {
            "mine.py": source(f"{version} + early.A + late.C", "import early", "import late"),
            "early.py": f"A = {version}0",
            "late.py": f"C = {version}00",
        }
        runs.append(evo.create(project(tmp_path / "project", files), tmp_path / f"run{version}"))
    assert [last_loss(run, total) for total in (0, 1) for run in runs] == [111, 222, 111, 222]


def test_a_module_that_the_caller_has_imported_stays_the_callers(tmp_path):
    project(tmp_path / "project", {"mine.py": source("7")})
    sys.path.insert(0, str(tmp_path / "project"))
    # Not a statement, or every run that stores the package `tests` would look for a module of this name.
    mine = importlib.import_module("mine")

    run = evo.create(CONFIG, tmp_path / "run", organism=mine.Mine)
    assert (kept(run), last_loss(run)) == ({"mine.py"}, 7)
    assert sys.modules["mine"] is mine


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """As Jupyter has it: a __main__ without a file, and the working folder on the path."""
    main = types.ModuleType("__main__")
    (tmp_path / "notebook").mkdir()
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.chdir(tmp_path / "notebook")
    monkeypatch.syspath_prepend(tmp_path / "notebook")
    return vars(main)


@pytest.mark.slow
def test_a_notebooks_class_takes_its_globals_and_neighbours_to_another_process(tmp_path, notebook):
    project(tmp_path / "notebook", {"early.py": "def a(): return 100", "late.py": "C = 3"})
    exec(source("a() + B + late.C", "from early import a\nB = 20", "import late"), notebook)
    run = evo.create(CONFIG, tmp_path / "run", organism=notebook["Mine"], overrides={"task.width": 5})
    shutil.rmtree(tmp_path / "notebook")
    command = [sys.executable, "-c", "import evo; evo.evolve('run')"]
    subprocess.run(command, cwd=tmp_path, env=support.environment(), check=True)
    assert support.genealogy(run)[0]["metric_loss"] == 123


def test_a_run_does_not_freeze_the_notebooks_class(tmp_path, notebook):
    exec(source("VALUE"), notebook)
    runs = []
    for notebook["VALUE"] in (1, 2):
        runs.append(evo.create(CONFIG, tmp_path / f"run{len(runs)}", organism=notebook["Mine"]))
        evo.evolve(runs[-1])
    assert [last_loss(run, 1) for run in runs] == [1, 2]


def test_settings_are_stored_whole_with_paths_from_beside_the_config(tmp_path):
    config = project(tmp_path / "project", {"mine.py": source(), "t.csv": ""}, task={"table": "t.csv"})
    stored = StoredRun(evo.create(config, tmp_path / "run")).config.task
    assert stored == {"width": 2, "table": str(tmp_path / "project" / "t.csv")}


def test_a_module_saved_on_windows_loads(tmp_path):
    saved = codecs.BOM_UTF8 + source("early.A", "import early  # café").replace("\n", "\r\n").encode()
    config = project(tmp_path / "my project", {"mine.py": saved, "early.py": "A = 4"})
    assert last_loss(evo.create(config, tmp_path / "run")) == 4


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (source(), {"organism": "Mine"}, 'give "my_module:MyClass"'),
        (source(), {"organism": "mine.py:Mine"}, 'give "my_module:MyClass"'),
        (source(), {"organism": "mien:Mine"}, "No module named 'mien'"),
        (source(), {"organism": "mine:Yours"}, "no attribute 'Yours'"),
        (source(), {"task.widht": 3}, r"unknown setting task\.widht; the nearest known one is task\.width"),
        (source(), {"task.width": "wide"}, r"task\.width cannot be 'wide'"),
        ("class Mine: pass", {}, r"not a subclass of evo\.Organism"),
        (source().replace("(evo.Settings)", ""), {}, r"Mine\.Settings is not a subclass of evo\.Settings"),
        ("\ndef (", {}, r"SyntaxError.*mine\.py, line 2"),
        ("\n\n1 / 0", {}, r"ZeroDivisionError.*mine\.py, line 3"),
        ("raise SystemExit(2)", {}, r"SystemExit.*mine\.py, line 1"),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_a_wrong_organism_gets_one_message_and_leaves_no_run(tmp_path, text, overrides, message):
    with pytest.raises(evo.InputError, match=message):
        evo.create(project(tmp_path / "project", {"mine.py": text}), tmp_path / "run", overrides=overrides)
    assert [path.name for path in tmp_path.iterdir()] == ["project"]


def test_an_import_in_a_method_never_gets_other_code_than_the_run_has(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "late_helper.py").write_text("LOSS = 1")
    members = (
        "def evaluate(self, model, traits):\n    import late_helper\n    return {'loss': late_helper.LOSS}"
    )
    run = own.create(tmp_path, members)
    (project / "late_helper.py").write_text("LOSS = 2")
    monkeypatch.syspath_prepend(project)
    with pytest.raises(evo.InputError, match="a function imports late_helper"):
        evo.evolve(run)
    sys.path.remove(str(project))
    evo.evolve(run)
    assert {row["metric_loss"] for row in support.genealogy(run)} == {1}
