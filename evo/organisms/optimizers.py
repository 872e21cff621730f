"""An organism's optimiser during one life: its rates, its weight decay and its inherited state."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, ReduceLROnPlateau

from evo.config import Config
from evo.population.traits import Traits, TraitValues
from evo.rules import Rules
from evo.storage import nested

State = Mapping[str, torch.Tensor]
MakeOptimizer = Callable[[Any, Traits], Any]
"""`Organism.optimizer`"""
_LEAST_SHARE = 0.1
"""A schedule that stays below this share of the optimiser's rate probably gives absolute rates."""


class Managed(Protocol):
    """An optimiser, as `Organism.train` drives it through a life."""

    def restore(self, saved: State) -> None: ...
    def step(self, rate: float, backward: Callable[[], None]) -> None: ...
    def warnings(self) -> Iterator[str]: ...
    def state(self) -> dict[str, torch.Tensor]: ...


def managed(
    make: MakeOptimizer, model: torch.nn.Module, traits: Traits, config: Config, rules: Rules
) -> "UniformOptimizer":
    kind = AuthorsOptimizer if rules.follows_own_optimizer else UniformOptimizer
    return kind(make, model, traits, config)


class UniformOptimizer:
    """Under the rules of version 1: every group gets the run's rate, and all else is left as it was made."""

    def __init__(self, make: MakeOptimizer, model: torch.nn.Module, traits: Traits, config: Config) -> None:
        watched = TraitValues(traits)
        self.optimizer, self.scheduler = _optimizer_and_scheduler(make(model, watched))
        self.traits_read = watched.read
        if isinstance(traits, TraitValues):
            traits.read |= watched.read
        self.groups: list[dict[str, Any]] = self.optimizer.param_groups
        self._kind = type(self.optimizer).__name__
        held = {id(parameter) for group in self.groups for parameter in group["params"]}
        clipped = model.parameters() if config.optimizer.clip_norm else ()
        self.unzeroed = [p for p in clipped if p.requires_grad and id(p) not in held]
        """The parameters whose gradients count in clipping, and which the optimiser does not zero."""

    @property
    def runs_users_code(self) -> bool:
        """In its steps."""
        made = self.optimizer, self.scheduler or self.optimizer
        is_torchs = all(type(part).__module__.startswith("torch.optim.") for part in made)
        return not is_torchs or any(
            vars(self.optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")
        )

    def step(self, rate: float, backward: Callable[[], None]) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def warnings(self) -> Iterator[str]:
        """Of the steps so far."""
        yield from ()

    def state(self) -> dict[str, torch.Tensor]:
        return {
            f"{self._kind}.{index}.{name}": torch.as_tensor(value)
            for index, state in self.optimizer.state_dict()["state"].items()
            for name, value in state.items()
            if value is not None
        }

    def restore(self, saved: State) -> None:
        """Take over the parent's moments, but not its hyperparameters: those come from the child's traits.

        If a trait has changed the kind of optimiser, the parent's state means nothing to it.
        """
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in saved.items():
            kind, index, name = key.split(".", 2)
            if kind == self._kind:
                state.setdefault(int(index), {})[name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})


class AuthorsOptimizer(UniformOptimizer):
    """The run sets the scale of the rates and the decay. How they vary by group and step is the author's."""

    def __init__(self, make: MakeOptimizer, model: torch.nn.Module, traits: Traits, config: Config) -> None:
        super().__init__(make, model, traits, config)
        self._traits, self._decays = traits, False
        self._peak = peak_rate(self.groups, self.scheduler)
        self._highest = 0.0
        """Of the rates that the author's code gave a group at any step."""
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._parameters = {
            names.get(id(parameter), f"#{index}"): parameter
            for index, parameter in enumerate(p for group in self.groups for p in group["params"])
        }
        if (decay := run_decay(dict(traits), config)) is not None and "weight_decay" not in self.traits_read:
            for group, share in zip(self.groups, decay_shares(self.optimizer), strict=True):
                if share:
                    group["weight_decay"], self._decays = decay * share, True

    def step(self, rate: float, backward: Callable[[], None]) -> None:
        backward()
        # The run's rate is there only during the step, so a scheduler goes on from the rates that it set.
        groups = self.optimizer.param_groups
        authors = [group.get("lr") for group in groups]
        self._highest = max(self._highest, *(float(own or 0) for own in authors))
        for group, own in zip(groups, authors, strict=True):
            if own is None or not self._highest + self._peak or own == self._peak > 0:
                group["lr"] = rate
            elif self._peak:  # Without one there is nothing to scale by, and rates set by hand stand.
                group["lr"] = float(own) * (rate / self._peak)
        self.optimizer.step()
        for group, own in zip(groups, authors, strict=True):
            group["lr"] = own
        self.optimizer.zero_grad()
        for parameter in self.unzeroed:
            parameter.grad = None
        if self.scheduler:
            self.scheduler.step()

    def warnings(self) -> Iterator[str]:
        if self._peak and not _LEAST_SHARE <= self._highest / self._peak <= 1.001:
            yield (
                f"the organism's own schedule takes the rate to {self._highest / self._peak:.2g} times the "
                "run's at most, as the run's stands for the rate that the optimiser is made with: "
                "make that the schedule's peak"
            )
        if (
            "lr" in self.traits_read
            and "lr" in self._traits
            and self._peak not in (0, dict(self._traits)["lr"])
        ):
            yield (
                "the fastest group of optimizer() does not have the trait lr, so all groups are scaled "
                "until it does: let lr be the fastest rate, and give the others as shares of it"
            )
        if self._decays and "weight_decay" in getattr(self._traits, "read", ()):
            yield (
                "the organism reads the trait weight_decay in training, and its optimiser gets it too: "
                "if that is a penalty of your own, give the trait another name"
            )

    def state(self) -> dict[str, torch.Tensor]:
        """By the parameters' names, as a trait may change which of them a child's optimiser has."""
        tensors: dict[str, torch.Tensor] = {}
        for name, parameter in self._parameters.items():
            if parameter in self.optimizer.state:
                tensors |= nested.packed(f"{self._kind}/{name}", self.optimizer.state[parameter])
        return tensors

    def restore(self, saved: State) -> None:
        states = {
            index: nested.unpacked(key, saved)
            for index, name in enumerate(self._parameters)
            if nested.holds(saved, key := f"{self._kind}/{name}")
        }
        if not states:
            return
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})
        parameters = list(self._parameters.values())
        # torch gives all state the parameter's type, and its fused kernels assume the parameter's strides.
        for index, state in states.items():
            parameter = parameters[index]
            loaded = self.optimizer.state[parameter]
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.ndim:
                    loaded[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                elif isinstance(value, torch.Tensor):
                    loaded[name] = value.to(loaded[name].device)


def peak_rate(groups: list[dict[str, Any]], scheduler: LRScheduler | None) -> float:
    """The fastest group's rate before a scheduler changed it, or the top of a cycle. 0 if there is none."""
    if isinstance(scheduler, CyclicLR):
        return float(max(scheduler.max_lrs))
    return max(float(g.get("max_lr", g.get("initial_lr", g.get("lr"))) or 0) for g in groups)


def run_decay(traits: Traits, config: Config) -> float | None:
    """The weight decay that the run asks for, if it does."""
    decay: float | None = traits.get("weight_decay", config.optimizer.weight_decay or None)
    return decay


def decay_shares(optimizer: Optimizer) -> list[float]:
    """Each group's weight decay over the largest. Where none has any, 1 unless its author set it to 0."""
    decays = [float(group.get("weight_decay") or 0) for group in optimizer.param_groups]
    if largest := max(decays):
        return [decay / largest for decay in decays]
    return [0.0 if _is_exempt(group, optimizer) else 1.0 for group in optimizer.param_groups]


def _is_exempt(group: dict[str, Any], optimizer: Optimizer) -> bool:
    """torch adds a group's missing keys in the order of its defaults, so an early one is the author's."""
    keys, defaults = list(group), list(optimizer.defaults)
    if "weight_decay" not in keys or "weight_decay" not in defaults:
        return True
    earlier_defaults = defaults[: defaults.index("weight_decay")]
    return any(key in earlier_defaults for key in keys[keys.index("weight_decay") :])


def _optimizer_and_scheduler(made: Any) -> tuple[Optimizer, LRScheduler | None]:
    optimizer: Any
    optimizer, scheduler = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    # Lightning's way is a list of each.
    optimizer, scheduler = (
        p[0] if isinstance(p, list) and len(p) == 1 else p for p in (optimizer, scheduler)
    )
    if not hasattr(optimizer, "param_groups") or isinstance(scheduler, Optimizer):
        raise TypeError(
            f"optimizer() must return an optimiser, or one and its scheduler, not a {type(made).__name__}; "
            "for several optimisers, write train()"
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(
            "ReduceLROnPlateau needs a metric, so optimizer() cannot return it: step it yourself in loss(), "
            "or let a trait lr evolve"
        )
    return optimizer, scheduler
