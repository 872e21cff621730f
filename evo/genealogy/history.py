"""The settings that governed a run's generations. Its config alone has only those that are still to come."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from evo.config import Config
from evo.population.eras import Era
from evo.storage.record import Record


@dataclass(frozen=True)
class Period:
    """Consecutive generations that were bred and evaluated under one config."""

    first: int
    last: int
    config: Config


class History:
    def __init__(self, record: Record, last: int) -> None:
        """`last` is the run's last generation so far."""
        self._record, self._last = record, last
        changes = (past.generation + 1 for past in record.past if past.generation < last)
        firsts = sorted({0, *changes, *record.era_starts(last)})
        self.periods = [
            Period(first, end - 1, record.settings_at(first).config)
            for first, end in zip(firsts, [*firsts[1:], last + 1], strict=True)
        ]

    def configs(self, first: int = 1, last: int | None = None) -> list[Config]:
        """Return the configs of these generations, by default of all that have parents."""
        last = self._last if last is None else last
        return [one.config for one in self.periods if max(one.first, first) <= min(one.last, last)]

    def is_selection_off(self, first: int = 1, last: int | None = None) -> bool:
        """Return whether these generations' parents were chosen without regard to a finite risk."""
        if not all(config.selection.is_off for config in self.configs(first, last)):
            return False
        # The scheme "none" keeps every line, so where the population shrinks it keeps the best.
        return not any(
            now.selection.scheme == "none" and now.population.size < before.population.size
            for before, now in pairwise(self.configs(first - 1, last))
        )

    def when(self, holds: Callable[[Config], object]) -> list[range]:
        """Return the stretches of generations, after the founders, whose config meets a condition."""
        stretches: list[range] = []
        for period in (period for period in self.periods if period.last and holds(period.config)):
            joins = stretches and stretches[-1].stop == period.first
            stretches.append(range(stretches.pop().start if joins else max(period.first, 1), period.last + 1))
        return stretches

    @cached_property
    def evaluation_shifts(self) -> list[int]:
        """The generations that an era gave another evaluation ecology than the one before had."""
        return [period.first for period in self.periods[1:] if self._record.shifts_evaluation(period.first)]

    def eras(self) -> Iterator[tuple[int, Era, int]]:
        """Yield each era that has been in force, with its number and its first generation."""
        seen: list[Era] = []
        for period in self.periods:
            for number, era in enumerate(period.config.eras, start=1):
                if era.start <= period.first and era not in seen:
                    seen.append(era)
                    yield number, era, period.first
