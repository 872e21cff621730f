"""Scoring kept individuals again, perhaps under other settings. The run is only read."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ecology import InputError
from evo.config import Config, differences
from evo.corpora.mixtures import CorpusSettings
from evo.errors import RunFailed
from evo.genealogy.queries import Individual
from evo.locations import Located, located
from evo.organisms import loading
from evo.organisms.blame import blaming
from evo.organisms.interface import Organism
from evo.population.traits import TraitValues, traits_in
from evo.runs.create import prepared_anew
from evo.runs.definition import overridden
from evo.runs.export import built, find_model, lacks_data
from evo.runs.task import with_task
from evo.settings import validated
from evo.storage import task_secrets
from evo.storage.run import StoredRun
from evo.storage.task_secrets import Secrets, with_secrets
from evo.trainers.process import reproducible
from evo.worker.device import DeterministicMode, choose_device, needs_deterministic_mode
from evo.worker.evaluation import measure

_FREE = (
    "task.",
    "evaluation.sequences",
    "evaluation.resample",
    "resources.device",
    "resources.threads",
    "seed",
)


def evaluate(
    run: Located,
    individuals: Individual | Iterable[Individual] = "best",
    *,
    overrides: Mapping[str, Any] | None = None,
    replay: bool = False,
) -> list[dict[str, Any]]:
    """For each individual, its `id` and each `metric_*` that the organism's `evaluate` gives now.

    `overrides` has dotted keys. If one changes the `[task]`, the data is prepared anew, outside the run.
    `run` may also be a folder from `evoctl export`. With `replay`, weights that were not kept are made again.
    """
    path = located(run)
    wanted = (
        list(individuals)
        if isinstance(individuals, Iterable) and not isinstance(individuals, str)
        else [individuals]
    )
    if not wanted:
        return []
    # A wrong id should be refused before any long work.
    found = [find_model(path, individual, replay) for individual in wanted]
    stored = found[0][0]
    # All are scored as the latest of them was, in its era and on its cases, so that they can be compared.
    latest = max(row["generation"] for _, row, _ in found)
    in_force = stored.config.at(latest).model_copy(update={"eras": ()})
    stored = StoredRun(stored.path, stored.record.model_copy(update={"config": in_force}))
    stored.check_inputs([stored.record.code])
    kind = loading.stored(stored.config.organism, stored.code)
    config, secrets = _config(stored, kind, overrides or {})
    is_as_stored = config.resources == stored.config.resources
    resources = loading.with_device(stored).resources if is_as_stored else config.resources
    device, mode, scores = choose_device(resources), DeterministicMode(), []
    with (
        _data(stored, kind, config, secrets) as data,
        reproducible(device, config.resources.threads),
    ):
        for _, row, weights in found:
            with blaming(f"individual {row['id']} could not be evaluated", stored.code, RunFailed):
                # One for each, in case its code changes the data.
                organism = loading.instance(kind, with_secrets(config, kind.Settings, secrets), data, device)
                loading.give_functions(organism, [stored.code, Path.cwd()])
                model = built(stored, row, weights(), organism)[1]
                traits = TraitValues(traits_in(row, config.traits))
                job = partial(measure, organism, model, traits, latest)
                metrics = mode.run(job, is_needed=needs_deterministic_mode(device, config.resources))[
                    0
                ].metrics
            scores.append({"id": row["id"]} | {f"metric_{name}": metrics[name] for name in sorted(metrics)})
    return scores


def _config(run: StoredRun, kind: type[Organism], overrides: Mapping[str, Any]) -> tuple[Config, Secrets]:
    config = validated(Config, overridden(run.config.model_dump(mode="json"), overrides))
    secrets = task_secrets.of_run(run.record.id)
    if config.task != run.config.task:
        config, secrets = with_task(config, kind, config.task, secrets)
    if idle := [key for key in differences(run.config, config) if not key.startswith(_FREE)]:
        raise InputError(
            f"{idle[0]} plays no part in an evaluation, which takes task.*, {', '.join(_FREE[1:])}"
        )
    return config.model_copy(
        update={"ecology": config.ecology.model_copy(update={"measure": False})}
    ), secrets


@contextmanager
def _data(run: StoredRun, kind: type[Organism], config: Config, secrets: Secrets) -> Iterator[Path]:
    """The run's own data folder, unless `prepare` may depend on a setting that has changed."""
    changed = [key for key in config.task if config.task[key] != run.config.task.get(key)]
    is_built_in = config.organism in loading.BUILT_IN
    unread = {*kind.training_settings, *(["evaluation_weights"] if is_built_in else [])}
    if not (changed := [key for key in changed if key not in unread]):
        if lacks_data(run):
            raise InputError(f"{run.path} was exported without its data: evaluate the run, or --set a task.*")
        if is_built_in and isinstance(task := kind.Settings.model_validate(config.task), CorpusSettings):
            task.check(config, loading.open_organism(run, torch.device("cpu")).worlds)
        yield run.data
        return
    # With the run's seed, so that what was held out stays held out.
    with prepared_anew(kind, config.model_copy(update={"seed": run.config.seed}), secrets) as organism:
        yield organism.folder
