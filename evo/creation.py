"""Making a run folder that stands alone: config, code, data and ecology."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import ecology
from ecology import InputError
from evo import selection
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


def _fill(draft: RunFolder, plan: Plan) -> None:
    config, cpu = plan.config, torch.device("cpu")
    write_files(draft.code, loading.code_files(plan.organism, config.organism, plan.code_root))
    organism = plan.organism(config, draft.data, cpu)
    with reproducible(cpu, config.resources.threads):
        seed_globals(stream(config.seed, "prepare globals"), cpu)
        write_arrays(draft.data, organism.prepare(stream(config.seed, "prepare")))
    organism.check()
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
