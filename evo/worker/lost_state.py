"""Naming state on a model that training changes, and that a child would not get."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from evo.organisms import loading
from evo.trainers import handed_on
from evo.trainers.frozen import checksum, is_ordinary
from evo.trainers.snapshots import model_snapshot
from evo.trainers.torch_internals import MODULE_TENSORS
from evo.worker.work import Work


@contextmanager
def watching_attributes(group: Sequence[Work]) -> Iterator[None]:
    """Compare a model after its first step with that at the block's end.

    What the first step sets once, such as a cache or a trait's value, is no state. A look costs a pickle of
    each attribute, so it is taken of the last slot alone, in the generations 0, 1, 2, 4, 8 and so on.
    """
    work, config = group[-1], group[-1].config
    life, birth = work.life, work.birth
    is_due = birth.slot == config.population.size - 1 and birth.generation.bit_count() <= 1
    has_heirs = config.population.inherit == "weights" and config.generations
    if (
        not (is_due and has_heirs and isinstance(life.model, torch.nn.Module))
        or config.organism in loading.BUILT_IN
    ):
        yield
        return
    before = _unsaved(work)

    def after_first_step() -> None:
        if life.steps_taken == 1:
            before.update(_unsaved(work))

    life.step_hooks.append(after_first_step)
    yield
    for name, value in _unsaved(work).items():
        if before.get(name) != value:
            work.warnings.append(
                f"training changes the model's {name}, which a child gets as build() made it: if children "
                "should go on from it, keep it in an evo.HandedOn, or in a persistent buffer"
            )


def _unsaved(work: Work) -> dict[str, object]:
    """Return a snapshot of what no checkpoint has of the model, but for the results of its last pass."""
    model = work.life.model
    saved, kept = model.state_dict().keys(), handed_on.holders(model)
    noted = {}
    for name, value in model_snapshot(model, work.organism, without=kept).items():
        prefix, _, key = name.rpartition(".")
        attribute = vars(model.get_submodule(prefix))[key]
        has_extra_state = f"{prefix}._extra_state".lstrip(".") in saved
        is_computed = isinstance(attribute, torch.Tensor) and attribute.grad_fn is not None
        if not (key == "training" or key in MODULE_TENSORS or has_extra_state or is_computed):
            noted[name] = value
    buffers = {name: one for name, one in model.named_buffers() if name not in saved and is_ordinary(one)}
    return noted | {name: checksum(one) for name, one in buffers.items()}
