"""The checkpoint that a birth starts from."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from evo.population.traits import TraitValues, founder_traits
from evo.randomness import stream
from evo.storage.run import starting_weights
from evo.storage.weights import Checkpoint
from evo.trainers.curves import Curves
from evo.trainers.life import under_way
from evo.trainers.trainer import Life, Trainer
from evo.worker.work import Work


def starting_checkpoint(work: Work) -> Checkpoint:
    birth, config = work.birth, work.config
    if birth.parent and birth.update:
        return _derived(work, (birth.parent.ticket or birth.parent.sha256, birth.update), _moved_centre)
    if birth.parent:
        return work.checkpoint_of(birth.parent)
    if config.selection.scheme == "es":
        return _derived(work, "first centre", _first_centre)
    if birth.is_founder and config.founders.checkpoints:
        return work.checkpoints.named(starting_weights(config, birth.slot), needed_until=0)
    if config.population.inherit == "base":
        return work.checkpoints.named(work.instance.settings.base)
    return _derived(work, "first weights", _first_weights)


def _derived(work: Work, key: object, make: Callable[[Work, Trainer, Life], None]) -> Checkpoint:
    """Return a state that all births of a generation start from. Each worker makes it once."""

    def made() -> Checkpoint:
        trainer, life = work.trainer.alone, replace(work.life, slot=0, step_hooks=[])
        make(work, trainer, life)
        return trainer.states([life], [None])[0]

    return work.checkpoints.derived(key, made)


def _first_weights(work: Work, trainer: Trainer, life: Life) -> None:
    """They are those that the founder in slot 0 would have by itself."""
    config = work.config
    life.traits = TraitValues(founder_traits(config.traits, config.seed, 0))
    trainer.build(life, 0, stream(config.seed, "build"))


def _first_centre(work: Work, trainer: Trainer, life: Life) -> None:
    """It is the founder that slot 0 would be under another scheme."""
    config = work.config
    if config.founders.checkpoints:
        trainer.load([life], [work.checkpoints.named(starting_weights(config, 0), needed_until=0)])
    else:
        _first_weights(work, trainer, life)
    life.stage, life.rng, life.curves = config.founders, stream(config.seed, "train"), Curves()
    life.learning_rates = config.learning_rates(config.founders, 0, life.traits)
    if len(life.learning_rates):
        with under_way([life]), trainer.averaging([life]) if config.evaluation.average else nullcontext():
            trainer.train([life])


def _moved_centre(work: Work, trainer: Trainer, life: Life) -> None:
    assert work.birth.parent and work.birth.update
    trainer.load([life], [work.checkpoint_of(work.birth.parent)])
    trainer.add_noise_of(
        life, work.birth.update.seed, work.birth.parent.generation, work.birth.update.coefficients
    )
