"""Making a run folder that stands alone: config, code, data and ecology."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import ecology
from ecology import InputError
from evo.population import selection
from evo.config import Config
from evo.corpora.files import digest
from evo.corpora.mixing import CorpusSettings
from evo.engine.devices import reproducible, seed_globals
from evo.errors import RunFailed
from evo.engine.failures import described
from evo.organisms import loading
from evo.organisms.interface import Organism
from evo.runs.definition import Definition, Source, differences, load_definition
from evo.randomness import stream
from evo.storage.record import Record
from evo.storage.run import ECOLOGY, StoredRun
from evo.storage.drafts import new_run
from evo.storage.arrays import write_arrays
from evo.storage.drafts import write_files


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
    definition, out = load_definition(config, overrides, organism), Path(out)
    if exist_ok and StoredRun.exists(out):
        if changed := differences(StoredRun(out).config, definition.config):
            listed = "; ".join(
                f"{key} is {old!r} there and {new!r} here" for key, (old, new) in changed.items()
            )
            raise InputError(f"{out} holds a run with another config: {listed}")
        return out
    with new_run(out, Record(config=definition.config)) as draft:
        try:
            _fill(draft, definition)
        except InputError:
            raise
        except Exception as error:
            cause = described(error, definition.code_root or draft.code)
            raise InputError(f"the organism {definition.config.organism} could not be prepared: {cause}") from error
    return out


def prepared(kind: type[Organism], config: Config, data: Path) -> Organism:
    """An organism on the CPU, with its data written into the folder `data`."""
    organism = kind(config, data, cpu := torch.device("cpu"))
    with reproducible(cpu, config.resources.threads):
        seed_globals(stream(config.seed, "prepare globals"), cpu)
        write_arrays(data, organism.prepare(stream(config.seed, "prepare")))
    return organism


def _fill(draft: StoredRun, definition: Definition) -> None:
    config = definition.config
    write_files(draft.code, loading.code_files(definition.organism, config.organism, definition.code_root))
    organism = prepared(definition.organism, config, draft.data)
    organism.check()
    if isinstance(task := organism.settings, CorpusSettings) and task.corpus:
        draft.record = draft.record.model_copy(update={"corpus_sha256": digest(task.corpus, task.worlds)})
    if (known := organism.metrics) is not None:
        measured = ["classes", "excess"] if config.ecology.measure else []
        try:
            selection.risk(config.selection, dict.fromkeys([*known, *measured], 0.0))
        except RunFailed as error:
            raise InputError(str(error)) from None
    if config.founders.one_world and not organism.worlds:
        raise InputError("founders.one_world needs a task with worlds of text")
    if config.ecology.measure:
        ecology.save(organism.ecology(), draft.path / ECOLOGY)
    elif config.selection.form == "linear" and config.selection.ceiling is None:
        raise InputError("the default selection.ceiling needs ecology.measure = true")
