"""The trial that decides whether an organism may train in stacks.

A stack calls the loss once for all its rows. So whatever the loss reads or writes outside its model's tensors
and its batch, such as an attribute, a closure or a global, would be shared by all. Such an organism trains
unstacked. The trial has the run's seeds, so every worker comes to the same verdict.
"""

from collections.abc import Callable, Sequence

import torch

from evo.population.traits import Traits
from evo.randomness import stream
from evo.storage.weights import bits_of
from evo.trainers import trials
from evo.trainers.faults import Unstackable, is_fault_of_the_device, is_out_of_memory
from evo.trainers.snapshots import snapshot
from evo.trainers.stack import sizes
from evo.trainers.stack.passes import StackPasses, check_unchanged
from evo.trainers.stack.table import check_stackable, tensors_of


def check_model(trainer: StackPasses) -> None:
    """Raise Unstackable unless a table can hold all the models that `build` gives."""
    config, models = trainer.organism.config, trainer.models
    if models.is_shaped:
        raise Unstackable("build() takes the traits")
    check_stackable(models.built(next(trials.founders_traits(config)), stream(config.seed, "trial build")))
    if not models.has_blueprint:
        raise Unstackable(
            "its models differ in more than their parameters and buffers, or cannot be pickled, or a closure "
            "or the organism holds a part of one"
        )


def check_training(trainer: StackPasses, other_state: Callable[[], object]) -> None:
    """Raise Unstackable unless a stack trains as the plain loop does. The organism is spoilt afterwards.

    `other_state` returns a digest of the organism's globals and data.
    """
    organism, config = trainer.organism, trainer.organism.config
    check_model(trainer)
    if not config.most_steps:
        return

    founders = list(trials.founders_traits(config))
    attributes = snapshot(organism, depth=2)
    traits = next((traits for traits in founders if trials.trains_soundly(trainer, traits)), None)
    if traits is None:
        raise Unstackable("none of the first founders gets through a few steps")
    rng = stream(config.seed, "neighbour")
    far = {name: trait.far_from(traits[name], rng) for name, trait in config.traits.items()}
    neighbour = next((own for own in (far, *founders[::-1]) if trials.trains_soundly(trainer, own)), traits)
    check_unchanged(organism, attributes)

    states, weights = [other_state()], []
    trainer.train([trials.sample_life(trainer, traits, steps=1)])  # More steps might undo a change.
    for group in ([traits], [traits, neighbour]):
        weights.append(_trained_bits(trainer, group))
        states.append(other_state())
    if states != states[:1] * 3:
        raise Unstackable("it changes a global, a class attribute or the prepared data")
    if weights[0] != weights[1]:
        raise Unstackable("an individual's weights would depend on its neighbours")

    if not trials.agree(lambda: trainer.alone, lambda: trainer, traits):
        raise Unstackable("a trial gave other weights than the plain loop")


def can_evaluate(trainer: StackPasses, *, only_if_small: bool) -> bool:
    """Return whether a stack can also be evaluated as one, perhaps only where a CPU gains by it."""
    traits = next(trials.founders_traits(trainer.organism.config))
    try:
        if only_if_small and not sizes.has_small_batches(
            trainer.organism, trials.sample_life(trainer.alone, traits).model
        ):
            return False
        with torch.no_grad():
            list(trainer.evaluate([trials.sample_life(trainer, traits)], seed=0))
    except (Exception, SystemExit) as error:
        if is_fault_of_the_device(error) or is_out_of_memory(error):
            raise
        return False
    return True


def _trained_bits(trainer: StackPasses, group: Sequence[Traits]) -> list[bytes]:
    """Train a life with each of these traits in one stack, and return the first one's tensors."""
    lives = [trials.sample_life(trainer, traits, slot=slot) for slot, traits in enumerate(group)]
    trainer.train(lives)
    with trainer.module(lives[0]) as model:
        return [bits_of(tensor) for tensor in tensors_of(model).values()]
