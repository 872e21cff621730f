"""How much room a run's weights will need."""

from evo.config import Config
from evo.engine.births import Description
from evo.storage.writer import Writer

_FILE_BYTES = 4096
"""A file takes at least a block."""


def needed_bytes(config: Config, description: Description, last: int) -> int:
    """Return the most bytes that come after generation `last`, without the shared file."""
    policy, total = config.checkpoint, config.generations

    def kept(committed: int) -> int:
        recent = range(max(committed - policy.keep_last + 1, 0), committed + 1)
        return len(recent) + (len(range(0, recent.start, policy.keep_every)) if policy.keep_every else 0)

    # The last two generations are written before either is committed.
    most = max(kept(total), kept(max(total - 2, last)) + min(2, total - last))
    individuals = (most - kept(last)) * config.population.size + 1  # The best may be in none of them.
    return individuals * _each(description)


def announce(writer: Writer, description: Description, last: int) -> None:
    config = writer.run.config
    needed, free = needed_bytes(config, description, last), writer.run.store.free_bytes()
    frozen = description.shared_bytes
    shared = f", beside {_size(frozen)} frozen and stored once" if frozen else ""
    each = _size(_each(description))
    writer.notice(f"The weights will need up to {_size(needed)} more: {each} an individual{shared}.")
    if needed > free:
        writer.warn(
            f"the weights will need up to {_size(needed)} more, and only {_size(free)} are free: make room, "
            'or keep fewer with checkpoint.keep = "parents", keep_every = 0 or keep_last = 1'
        )


def _each(description: Description) -> int:
    return max(description.own_bytes, _FILE_BYTES)


def _size(count: float) -> str:
    scale, unit = next(
        (pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB")
    )
    return f"{count / scale:,.1f} {unit}"
