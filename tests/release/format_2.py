"""Makes the fixtures of format 2, which between them use all that it added.

python -m tests.release.format_2 tests/fixtures/format-2
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import evo
from tests import language, support

KEPT = {"checkpoint": {"keep_last": 1, "keep_every": 0}}
BRED = {
    "organism": "bred:Bred",
    "generations": 2,
    "population": {"size": 6, "islands": 2, "migration": {"every": 2}},
    "development": {"steps": 2, "lr": 0.05, "schedule": "cosine", "on_error": "record"},
    "optimizer": {"inherit": True},
    "traits": {
        "kind": {"kind": "choice", "choices": [["sound"], ["frail"]], "grid": [["sound"]] * 2 + [["frail"]]}
    },
    "reproduction": {"parents": 2, "method": "crossover", "mate": "complementary"},
    "selection": {"scheme": "rank", "sharing": "cases", "elites": 1},
    "eras": [{"start": 2, "every": 2, "set": {"reproduction.method": "bred:halfway"}}],
    "checkpoint": {"keep": "parents", "keep_every": 0},
}
SHAPED = KEPT | {
    "generations": 1,
    "population.size": 2,
    "task.corpus": "texts",
    "task.width": 16,
    "traits.layers": {"kind": "integer", "low": 1, "high": 2, "initial": 1},
    "development.sampled_share": 0.5,
    "evaluation": {"sequences": 4, "samples": 20, "resample": True},
    "ecology": {},
    "selection": {"scheme": "pareto", "objectives": {"loss": "min", "parameters": "min"}},
}
EXPERTS = KEPT | {
    "generations": 1,
    "population.size": 2,
    "task": {"corpus": "texts", "width": 16, "layers": 1, "experts": 2},
    "reproduction": {"parents": 2, "method": "distil"},
    "evaluation.sequences": 4,
    "ecology": {},
}


def make():
    code = Path(shutil.copy(Path(__file__).with_name("bred.py"), "."))
    evo.evolve(evo.create(BRED, "bred"))
    code.write_text(code.read_text().replace("size=4", "size=5"))
    evo.amend("bred", overrides={"development.lr": 0.02, "generations": 3}, update_code=True)
    evo.evolve("bred")
    evo.evolve(evo.fork("bred", 3, "fork", overrides={"generations": 4, "population.size": 8}))
    evo.evolve(evo.create(BRED, "started", overrides={"founders.checkpoints": "bred:best", "generations": 0}))
    texts = support.write_corpus(Path("texts"))
    for name, overrides in (("shaped", SHAPED), ("experts", EXPERTS)):
        evo.evolve(evo.create("languages", name, overrides=overrides))
    model = language.write_model(Path.cwd() / "model", texts)
    language.evolved(Path("adapter"), model, **KEPT | {"generations": 1, "population.size": 2})


def answers(run):
    """What a later release must answer too."""
    genealogy = evo.open_genealogy(run)
    best = genealogy.best()
    return {
        "columns": genealogy.table().column_names,
        "individuals": genealogy.table().num_rows,
        "best": {key: best[key] for key in ("id", "risk", "weights_sha256")},
        "line": [row["id"] for row in genealogy.ancestors("best")],
    }


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make()
        runs = sorted(record.parent for record in Path().glob("*/run.json"))
        for run in runs:
            shutil.copytree(run, out / run, ignore=shutil.ignore_patterns("events.log", "__pycache__"))
            for holder in (out / run).glob("writers/*/holder.json"):  # It names the machine.
                holder.write_text(json.dumps(json.loads(holder.read_text()) | {"host": "host"}))
            for file in (out / run).rglob("*.json"):
                file.write_text(file.read_text().replace(f"{folder}/", "").replace(f'"{folder}"', "null"))
        (out / "answers.json").write_text(json.dumps({run.name: answers(run) for run in runs}, indent=1))
