"""Making a run folder that stands alone: config, code, data and ecology."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import ecology
from ecology import InputError
from evo import selection
from evo.config import Config
from evo.corpora.files import digest
from evo.corpora.mixing import CorpusSettings
from evo.devices import reproducible, seed_globals
from evo.errors import RunFailed
from evo.lineages import described
from evo.organisms import loading
from evo.organisms.interface import Organism
from evo.plan import Plan, Source, differences, load_plan
from evo.randomness import stream
from evo.storage.folder import Record, RunFolder, new_run, write_arrays, write_files


def create(
    config: Source,
    out: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    organism: type[Organism] | None = None,
    exist_ok: bool = False,
) -> Path:
    """Make a run in `out`, ready to evolve, and return its path.

    `config` is a preset's name, a TOML file or a dict; `overrides` has dotted keys. With `exist_ok`, a run
    that is already there is accepted if its config is the same.
    """
    plan, out = load_plan(config, overrides, organism), Path(out)
    if exist_ok and RunFolder.exists(out):
        if changed := differences(RunFolder(out).config, plan.config):
            listed = "; ".join(
                f"{key} is {old!r} there and {new!r} here" for key, (old, new) in changed.items()
            )
            raise InputError(f"{out} holds a run with another config: {listed}")
        return out
    with new_run(out, Record(config=plan.config)) as draft:
        try:
            _fill(draft, plan)
        except InputError:
            raise
        except Exception as error:
            cause = described(error, plan.code_root or draft.code)
            raise InputError(f"the organism {plan.config.organism} could not be prepared: {cause}") from error
    return out


def prepared(kind: type[Organism], config: Config, data: Path) -> Organism:
    """An organism on the CPU, with its data written into the folder `data`."""
    organism = kind(config, data, cpu := torch.device("cpu"))
    with reproducible(cpu, config.resources.threads):
        seed_globals(stream(config.seed, "prepare globals"), cpu)
        write_arrays(data, organism.prepare(stream(config.seed, "prepare")))
    return organism


def _fill(draft: RunFolder, plan: Plan) -> None:
    config = plan.config
    write_files(draft.code, loading.code_files(plan.organism, config.organism, plan.code_root))
    organism = prepared(plan.organism, config, draft.data)
    organism.check()
    if isinstance(task := organism.settings, CorpusSettings) and task.corpus:
        draft.record = draft.record.model_copy(update={"corpus_sha256": digest(task.corpus, task.worlds)})
    if (known := organism.metrics) is not None:
        measured = ["classes", "excess"] * config.ecology.measure
        try:
            selection.risk(config.selection, dict.fromkeys([*known, *measured], 0.0))
        except RunFailed as error:
            raise InputError(str(error)) from None
    if config.founders.one_world and not organism.worlds:
        raise InputError("founders.one_world needs a task with worlds of text")
    if config.ecology.measure:
        ecology.save(organism.ecology(), draft.ecology_file)
    elif config.selection.form == "linear" and config.selection.ceiling is None:
        raise InputError("the default selection.ceiling needs ecology.measure = true")
