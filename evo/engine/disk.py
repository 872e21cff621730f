"""How much room a run's weights will need."""

from contextlib import suppress

from evo.engine.births import Description
from evo.errors import RunFailed
from evo.storage import retention, weight_files
from evo.storage.run import SHARED, StoredRun, generation_weights
from evo.storage.writer import Writer

_FILE_BYTES = 4096
"""A file takes at least a block."""
_GROWTH = 1.1
"""The forecast is given anew once checkpoints have grown by this factor."""


def most_checkpoints(run: StoredRun, last: int) -> int:
    """Return the most checkpoints that the store must hold beyond those it has at generation `last`."""
    policy, total = run.config.checkpoint, run.config.generations
    # What a former policy keeps as well may stay, so it is not counted on to make room.
    replaceable = [
        generation
        for generation in retention.stored_generations(run)
        if generation <= last and all(one == policy for one in retention.policies(run.record, generation))
    ]

    def kept(committed: int) -> int:
        recent = range(max(committed - policy.keep_last, last) + 1, committed + 1)
        periodic = (
            (recent.start - 1) // policy.keep_every - last // policy.keep_every if policy.keep_every else 0
        )
        return len(recent) + periodic + sum(retention.keeps(policy, old, committed) for old in replaceable)

    # The last two generations are written before either is committed.
    most = max(kept(total), kept(max(total - 2, last)) + min(2, total - last))
    each = 1 if run.config.selection.scheme == "es" else run.config.population.size
    return (most - kept(last)) * each + policy.keep_best  # The best may be in none of them.


class Forecast:
    """Says what the weights will need, from the checkpoints that are really stored.

    A model that has not trained does not show which of its buffers change, or how large its optimiser is.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._each = self._generations = 0
        self._has_warned = False

    def begin(self, description: Description, last: int) -> None:
        """Start on new settings after generation `last`. Warn at once if the untrained model is too large."""
        self._generations = 0
        each = max(description.own_bytes, 0 if description.stack_rows else _FILE_BYTES)
        needed = most_checkpoints(self._writer.run, last) * each
        self._warn_if_short(needed, self._writer.run.store.free_bytes())

    def measure(self, generation: int, committed: int) -> None:
        """Take in a generation that is stored but not committed. It looks at the 1st, 2nd, 4th and so on."""
        self._generations += 1
        if self._generations.bit_count() > 1:
            return
        run = self._writer.run
        with suppress(RunFailed, OSError):  # Nothing depends on it.
            sizes = run.store.sizes(generation_weights(generation))
            each = max(
                (max(size, _FILE_BYTES) // weight_files.count([name]) for name, size in sizes.items()),
                default=0,
            )
            if each <= _GROWTH * self._each:
                return
            needed = most_checkpoints(run, committed) * each
            frozen = sum(run.store.sizes(SHARED).values())
            shared = f", beside {_size(frozen)} frozen and stored once" if frozen else ""
            self._each = each
            self._writer.notice(
                f"The weights will need up to {_size(needed)} more: {_size(each)} an individual{shared}."
            )
            self._warn_if_short(needed, run.store.free_bytes() + sum(sizes.values()))

    def _warn_if_short(self, needed: int, free: float) -> None:
        if needed > free and not self._has_warned:
            self._has_warned = True
            self._writer.warn(
                f"the weights will need up to {_size(needed)} more, and only {_size(free)} are free: "
                'make room, or keep fewer with checkpoint.keep = "parents", keep_every = 0 or keep_last = 1'
            )


def _size(count: float) -> str:
    scale, unit = next(
        (pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB")
    )
    return f"{count / scale:,.1f} {unit}"
