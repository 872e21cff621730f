"""The second corpus (v2): two clauses, whose canonical form adds their counts and sorts their agents."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from evo.organisms.canonicaliser import lexicon
from evo.organisms.canonicaliser.grammar import (
    ALL_NAMES,
    PAST,
    SYNONYMS,
    Factor,
    Grammar,
    Mask,
    Meaning,
    Rows,
    Templates,
    Tokens,
    Vocabulary,
    fixed_words,
    hashed_out,
    records,
    sometimes,
    two_names,
    two_values,
)
from evo.organisms.canonicaliser.lexicon import HANDLING_VERBS, NAMES, OBJECTS, VERBS

_COUNT1, _COUNT2 = "COUNT1 UNITS1", "COUNT2 UNITS2"
FAMILIES = {
    "active": f"AGENT1 FILLER VERB {_COUNT1} OBJECT and AGENT2 VERB {_COUNT2} OBJECT .",
    "passive": f"{_COUNT1} OBJECT BE FILLER PARTICIPLE by AGENT1 and {_COUNT2} by AGENT2 .",
    "subordinate": f"while AGENT1 VERB {_COUNT1} OBJECT , AGENT2 FILLER VERB {_COUNT2} more .",
    "respective": f"AGENT1 and AGENT2 FILLER PLURAL_VERB {_COUNT1} and {_COUNT2} OBJECT respectively .",
    "topicalisation": f"as for OBJECT , AGENT1 FILLER VERB {_COUNT1} and AGENT2 another {_COUNT2} .",
}
_CANONICAL = ["FIRST and SECOND VERB TENS ONES OBJECT .", "FIRST together VERB TENS ONES OBJECT ."]
COUNTS = range(2, 50)
LARGE_TOTAL = 80
_FIRST_VERB = len(lexicon.SOCIAL_VERBS)
_DIGITS = tuple("0123456789")
_NOUNS = tuple(noun for noun, _ in OBJECTS)
_TENSED = tuple(form for concept in HANDLING_VERBS for form in (concept[0].past, concept[0].present))


def _total(rows: Rows) -> NDArray[np.int64]:
    total: NDArray[np.int64] = rows["count1"].astype(np.int64) + rows["count2"]
    return total


def _sorted_agents(rows: Rows) -> NDArray[Any]:
    return np.sort([rows["agent1"], rows["agent2"]], axis=0)


class Sums(Grammar):
    factors: ClassVar = {
        "verb": Factor("meaning", two_values("verb", ["carry", "buy"], first=_FIRST_VERB)),
        "agent1": Factor("meaning", two_values("agent1", NAMES), holds_names=True),
        "agent2": Factor("meaning", two_values("agent2", NAMES), holds_names=True),
        "count1": Factor("meaning", two_values("count1", ["2", "3"], first=2)),
        "count2": Factor("meaning", two_values("count2", ["2", "3"], first=2)),
        "object": Factor("meaning", two_values("object", _NOUNS)),
        "tense": Factor("meaning", two_values("tense", ["past", "present"])),
        "family": Factor("surface", two_values("family", list(FAMILIES))),
        "verb_synonym": Factor("surface", two_values("verb_synonym", ["first", "second"])),
        "object_synonym": Factor("surface", two_values("object_synonym", ["first", "second"])),
        "number_style": Factor("surface", two_values("number_style", ["digits", "words"])),
        "filler": Factor("surface", two_values("filler", lexicon.FILLERS, first=1)),
        "mood": Factor("inert", two_values("mood", ["first", "second"])),
        "narrator": Factor("inert", two_values("narrator", ["first", "second"])),
    }
    parts = ("agents", "together", "verb", "tense", "total", "tens", "ones", "object")
    held_out_splits = ("large_totals", "agent_pairs", "self_pairs")

    def __init__(self) -> None:
        other_nouns = [noun for _, noun in OBJECTS]
        # "thirty seven" is two words here, which shows a small model the tens and units that it must add.
        spelt = [lexicon.NUMBER_WORDS[count].partition("-")[::2] for count in range(COUNTS.stop)]
        numbers = [[(str(count), "") for count in range(COUNTS.stop)], spelt]
        self.vocabulary = words = Vocabulary(
            [*NAMES, *_TENSED, *_DIGITS, *_NOUNS, *fixed_words(_CANONICAL)],
            [
                *(form for concept in HANDLING_VERBS for verb in concept for form in astuple(verb)),
                *other_nouns,
                *(word for style in numbers for count in COUNTS for word in style[count] if word),
                *lexicon.FILLERS,
                *fixed_words(FAMILIES.values()),
                *["were", "are"],
            ],
        )
        self._surfaces = Templates(FAMILIES.values(), words, "surface")
        self._canonical = Templates(_CANONICAL, words, "canonical")
        self._verbs = words.verb_forms(_FIRST_VERB)
        self._names = words[NAMES]
        self._objects = np.stack([words[_NOUNS], words[other_nouns]])
        self._numbers = np.array([[words[style[count]] for count in COUNTS] for style in numbers])
        self._held_pairs = np.array([[hashed_out(a, b) for b in NAMES] for a in NAMES])

    def draw(self, count: int, rng: np.random.Generator, names: NDArray[Any] = ALL_NAMES) -> Rows:
        verb = rng.integers(_FIRST_VERB, len(VERBS), count)
        agent, other = two_names(rng, names, count)
        return records(
            verb=verb,
            agent1=agent,
            agent2=np.where(rng.random(count) < 0.15, agent, other),
            count1=rng.integers(COUNTS.start, COUNTS.stop, count),
            count2=rng.integers(COUNTS.start, COUNTS.stop, count),
            object=rng.integers(len(OBJECTS), size=count),
            tense=rng.integers(2, size=count),
            family=rng.integers(len(FAMILIES), size=count),
            verb_synonym=rng.integers(SYNONYMS[verb]),
            object_synonym=rng.integers(2, size=count),
            number_style=rng.integers(2, size=count),
            filler=sometimes(rng, 0.3, len(lexicon.FILLERS), count),
            mood=rng.integers(lexicon.MOODS, size=count),
            narrator=rng.integers(lexicon.NARRATORS, size=count),
        )

    def legal(self, rows: Rows) -> Mask:
        legal: Mask = rows["verb_synonym"] < SYNONYMS[rows["verb"]]
        return legal

    def held_out(self, rows: Rows) -> NDArray[np.bool_]:
        first, second = _sorted_agents(rows)
        pair = (first != second) & self._held_pairs[first, second]
        every_tenth_self = (first == second) & (first % 10 == 5)
        return np.stack([_total(rows) >= LARGE_TOTAL, pair, every_tenth_self])

    def surface(self, rows: Rows) -> Tokens:
        words, tense = self.vocabulary, rows["tense"]
        base, present, past, participle, _ = self._verbs[rows["verb"], rows["verb_synonym"]].T
        one, other = (
            self._numbers[rows["number_style"], rows[c] - COUNTS.start] for c in ("count1", "count2")
        )
        return self._surfaces.fill(
            rows["family"],
            AGENT1=self._names[rows["agent1"]],
            AGENT2=self._names[rows["agent2"]],
            COUNT1=one[:, 0],
            UNITS1=one[:, 1],
            COUNT2=other[:, 0],
            UNITS2=other[:, 1],
            OBJECT=self._objects[rows["object_synonym"], rows["object"]],
            FILLER=words[["", *lexicon.FILLERS]][rows["filler"]],
            VERB=np.where(tense == PAST, past, present),
            PLURAL_VERB=np.where(tense == PAST, past, base),
            PARTICIPLE=participle,
            BE=words[["were", "are"]][tense],
        )

    def canonical(self, rows: Rows) -> Tokens:
        first, second = _sorted_agents(rows)
        _, present, past, _, _ = self._verbs[rows["verb"], 0].T
        tens, ones = np.divmod(_total(rows), 10)
        digits = self.vocabulary[_DIGITS]
        return self._canonical.fill(
            (first == second).astype(np.intp),
            FIRST=self._names[first],
            SECOND=self._names[second],
            VERB=np.where(rows["tense"] == PAST, past, present),
            TENS=digits[tens] * (tens > 0),
            ONES=digits[ones],
            OBJECT=self._objects[0, rows["object"]],
        )

    def meanings(self, rows: Rows) -> list[Meaning]:
        columns = [*_sorted_agents(rows), rows["verb"], rows["tense"], _total(rows), rows["object"]]
        return [_meaning(*values) for values in np.transpose(columns).tolist()]

    def parse(self, words: Sequence[str]) -> Meaning | None:
        match words:
            case [first, "together", verb, *digits, noun, "."]:
                second = first
            case [first, "and", second, verb, *digits, noun, "."] if first < second:
                pass
            case _:
                return None
        number = len(digits) in (1, 2) and set(digits) <= set(_DIGITS) and digits[0] != "0"
        if not (number and first in NAMES and second in NAMES and verb in _TENSED and noun in _NOUNS):
            return None
        concept, tense = divmod(_TENSED.index(verb), 2)
        agents = NAMES.index(first), NAMES.index(second)
        return _meaning(*agents, _FIRST_VERB + concept, tense, int("".join(digits)), _NOUNS.index(noun))


def _meaning(first: int, second: int, verb: int, tense: int, total: int, noun: int) -> Meaning:
    parts = ((first, second), first == second, verb, tense, total, *divmod(total, 10), noun)
    return dict(zip(Sums.parts, parts, strict=True))
