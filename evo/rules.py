"""What differs between versions of the engine's rules. A run keeps the version that it was made with.

Each flag is a mend that would change an older run's bits. docs/organisms.md tells users of them.
"""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Rules:
    small_integers_mutate: bool = True
    keeps_eval_mode: bool = True
    """In the parts of a model that `build` put in it."""
    follows_own_optimizer: bool = True
    """Its groups' ratios, scheduler and decay. Its state is inherited as it was, and no gradient piles up."""
    inherits_extra_state: bool = True
    isolates_data: bool = True
    """A birth does not see what an earlier one did to `self.data`."""
    reuses_builds: bool = True
    """Frozen tensors are hashed and stored once, and a model is not built anew for each child."""
    traits_shape_models: bool = True
    """`build` gets the traits if it takes them, and microgpt reads `width` and `layers` there."""
    elites_keep_metrics: bool = True
    """They are not evaluated again, unless the settings have changed or the evaluation is resampled."""
    lean_torch_kernel: bool = True
    """On a CPU it computes by microgpt/gradients.py and microgpt/scoring.py, which round differently."""
    pins_rounding: bool = True
    """microgpt's native kernel says which products are fused, so that AVX-512 gives the bits of AVX2."""
    trains_slices: bool = True
    """The default optimiser keeps the fused kernel off a parameter that is a slice."""


RULES = {1: Rules(*[False] * len(fields(Rules))), 2: Rules()}
LATEST = max(RULES)
