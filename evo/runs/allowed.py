"""What an organism can do, and what may change in the course of a run: by a fork, a resume or an era."""

from collections.abc import Callable, Collection
from pathlib import Path

import torch

from ecology import InputError
from evo.config import Config, differences
from evo.errors import RunFailed
from evo.organisms import loading
from evo.organisms.interface import Distilling, Organism
from evo.population import eras
from evo.rules import Rules
from evo.settings import validated

# These would change the table's columns or what its risk means.
_FIXED = ("organism", "task.", "evaluation.", "ecology.", "selection.risk", "selection.maximize")


def check_able(config: Config, kind: type[Organism]) -> None:
    mating = config.reproduction
    if mating.parents > 1 and mating.method == "distil" and not issubclass(kind, Distilling):
        raise InputError(
            f'reproduction.method = "distil" needs an evo.Distilling, which {config.organism} is not'
        )
    wanted = {
        "development.sampled_share": config.development.sampled_share,
        "evaluation.samples": config.evaluation.samples,
    }
    for key in (key for key, value in wanted.items() if value):
        if not (kind._evo_learns_from_samples and config.task.get("kind", "prose") == "prose"):
            raise InputError(f"{key} is for microgpt's prose task")


def check_change(
    old: Config, new: Config, kind: type[Organism], who: str, also_free: Collection[str] = ()
) -> None:
    """`who` begins a refusal, and `also_free` has more keys of `[task]`."""
    free = {*kind.training_settings, *also_free}

    def is_free(key: str) -> bool:
        if not key.startswith("task."):
            return False
        name = key.split(".")[1]
        # The user's own updated code may bring a key, or drop one.
        comes_or_goes = name not in old.task or name not in new.task
        return name in free or (comes_or_goes and old.organism not in loading.BUILT_IN)

    if old.founders.checkpoints != new.founders.checkpoints:
        raise InputError(f"{who} cannot change founders.checkpoints: they are read when a run is made")
    check_able(new, kind)
    keys = [key for key in differences(old, new) if key.startswith(_FIXED) and not is_free(key)]
    keys += [key for key in differences(old, new) if key in ("population.islands", "selection.sharing")]
    for name in old.traits | new.traits:
        if name not in old.traits or name not in new.traits:
            keys.append(f"traits.{name}")
        elif old.traits[name].type is not new.traits[name].type:
            keys.append(f"traits.{name}.kind")
    if keys:
        message = (
            f"{who} cannot change {', '.join(keys)}: that alters the table's columns or what its risk means"
        )
        if any(key.startswith("task.") for key in keys):
            listed = ", ".join(sorted(free)) or "none"
            message += f". Of [task], only the keys in the organism's training_settings may change: {listed}"
        raise InputError(message)


def check_eras(config: Config, kind: type[Organism]) -> None:
    """All that can be told without the data."""

    def check(own: Config) -> None:
        validated(kind.Settings, own.task, "task.")
        check_change(config, own, kind, "an era", {eras.EVALUATION.removeprefix("task.")})

    if config.eras:
        in_each_era(config, check)


def check_with_data(config: Config, kind: type[Organism], data: Path, rules: Rules) -> None:
    """The organism's own check, in each era."""
    in_each_era(
        config, lambda own: loading.instance(kind, own, data, torch.device("cpu"), rules)._evo_check()
    )


def in_each_era(config: Config, check: Callable[[Config], object]) -> None:
    """Calls `check` with each config that can be in force. A refusal names the era."""
    for generation in eras.telling_generations(config.eras):
        try:
            check(config.at(generation))
        except (InputError, RunFailed) as error:
            if not (number := eras.number(config.eras, generation)):
                raise InputError(str(error)) from error
            raise InputError(f"in era {number}, from generation {generation}: {error}") from error
