"""The one registry of queries. Python, the command line, HTTP and the Ray actor all answer through it."""

from collections.abc import Mapping
from typing import Any

from ecology.documents import validated
from ecology.errors import InputError
from ecology.model import Ecology, varied
from ecology.queries import distances, losses, simplicity, two_ecologies
from ecology.queries.base import Answer, Query, Question, group_names

QUERIES: Mapping[str, type[Query]] = {
    kind.name: kind
    for kind in (
        simplicity.Summary,
        distances.JensenShannon,
        losses.Excess,
        losses.Decoder,
        losses.DecodingGap,
        distances.Distances,
        distances.Kernel,
        simplicity.Quotient,
        simplicity.Split,
        simplicity.Stability,
        simplicity.Optimum,
        simplicity.Path,
        simplicity.RateDistortion,
        two_ecologies.Mixture,
        two_ecologies.GapPairs,
        two_ecologies.OffEcology,
        losses.SampleSize,
    )
}


def prepare(ecology: Ecology, name: str, arguments: object) -> Question:
    """Check a query and estimate its work, without answering it."""
    if name not in QUERIES:
        raise InputError(f"Unknown query {name!r}. The queries are {', '.join(QUERIES)}.")
    asked = validated(QUERIES[name], arguments)
    worlds = None if asked.worlds is None else group_names(ecology, asked.worlds)
    ecology = varied(ecology, worlds, asked.prior, asked.context_weights)
    return Question(ecology, asked, asked.work(ecology))


def query(ecology: Ecology, name: str, /, **arguments: Any) -> Answer:
    """Answer a named query with plain JSON values, in nats. Infinity is None."""
    return prepare(ecology, name, arguments).answer()
