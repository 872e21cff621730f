"""The corpora by name, and their statistics."""

from functools import cache
from typing import Literal

from evo.organisms.canonicaliser.events import Events
from evo.organisms.canonicaliser.grammar import Grammar
from evo.organisms.canonicaliser.sums import Sums

GrammarName = Literal["events", "sums"]


@cache
def grammar_named(name: GrammarName) -> Grammar:
    return Events() if name == "events" else Sums()
