"""What a query is: checked arguments, an estimate of its work, and an answer of plain JSON values."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ecology.documents import Names, Number, Numbers
from ecology.errors import InputError
from ecology.model import Ecology, world_indices
from ecology.partitions import parse_partition

MAX_PAIRWISE_WORLDS = 2000
# Work is counted in table entries visited. A value in an answer, and a step of a Python loop, cost more.
VALUE_WORK = 500
STEP_WORK = 10_000

Answer = dict[str, Any]


def _listed(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else value


FromArray = BeforeValidator(_listed)
NonNegative = Annotated[Number, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[
    int, BeforeValidator(lambda v: int(v) if isinstance(v, np.integer) else v), Field(strict=True)
]
PartitionArgument = Annotated[
    str | Annotated[list[Names], Field(fail_fast=True)],
    Field(description="Cells of worlds, as lists or as text such as a,b|c."),
]
Group = Annotated[str | Names, Field(description="A world, or several: a list, or text such as a,b.")]


class Query(BaseModel):
    """A subclass's fields are a query's arguments, and its docstring is the query's help."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    name: ClassVar[str]

    worlds: Group | None = Field(None, description="Ask about these worlds only; their prior is rescaled.")
    prior: Annotated[Numbers, FromArray] | None = Field(None, description="Another prior, in world order.")
    context_weights: Annotated[Numbers, FromArray] | None = Field(
        None, description="Other context weights, in context order."
    )

    def work(self, ecology: Ecology) -> float:
        """About how many table entries the answer visits. Raises InputError past a limit of worlds."""
        raise NotImplementedError

    def answer(self, ecology: Ecology) -> Answer:
        raise NotImplementedError


@dataclass(frozen=True)
class Question:
    """A checked query with the ecology that it is about."""

    ecology: Ecology
    query: Query
    work: float

    def answer(self) -> Answer:
        answer: Answer = _plain(self.query.answer(self.ecology))
        return answer


def _plain(value: Any) -> Any:
    """Lists for arrays, and None for infinity, so that Python sees what JSON can carry."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if np.isfinite(value).all() else _plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def group_names(ecology: Ecology, group: str | list[str]) -> list[str]:
    """Text that is a world's name means that world, commas or not."""
    if isinstance(group, str):
        cells = [[group]] if group in ecology.worlds else parse_partition(group)
        if len(cells) > 1:
            raise InputError(f"{group!r} is a partition. Give one world, or several joined by commas.")
        return cells[0]
    if not group:
        raise InputError("A list of worlds cannot be empty.")
    return group


def group_indices(ecology: Ecology, group: str | list[str]) -> list[int]:
    return world_indices(ecology, group_names(ecology, group))


def row_size(ecology: Ecology) -> int:
    return len(ecology.contexts) * len(ecology.tokens)


def pass_work(ecology: Ecology) -> float:
    """One visit to every world's table, with a line of answer for each world and context."""
    worlds, contexts, _ = ecology.probs.shape
    return 2 * ecology.probs.size + STEP_WORK * worlds + VALUE_WORK * contexts


def pairs_work(ecology: Ecology) -> float:
    worlds = len(ecology.worlds)
    if worlds > MAX_PAIRWISE_WORLDS:
        raise InputError(
            f"This query compares all pairs, which is limited to {MAX_PAIRWISE_WORLDS:,} worlds; "
            f"there are {worlds:,}. Choose some with `worlds`."
        )
    return pass_work(ecology) + worlds**2 * (row_size(ecology) + 10)
