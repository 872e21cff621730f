"""The first corpus (v1): somebody does something to somebody or something, said in one of nine ways."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property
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
from evo.organisms.canonicaliser.lexicon import COLOURS, LOCATIONS, NAMES, OBJECTS, QUALITIES, VERBS

_PATIENT = "DETERMINER QUALITY COLOUR PATIENT"
_PLACE = "PREPOSITION THE LOCATION"
_VERB = "FILLER DO_IF_NOT NOT VERB"
FAMILIES = {
    "active": (0.18, f"AGENT {_VERB} {_PATIENT} {_PLACE} ."),
    "passive": (0.15, f"{_PATIENT} BE_AGREEING FILLER NOT PARTICIPLE by AGENT {_PLACE} ."),
    "cleft": (0.10, f"it BE AGENT who {_VERB} {_PATIENT} {_PLACE} ."),
    "fronted-locative": (0.10, f"{_PLACE} , AGENT {_VERB} {_PATIENT} ."),
    "nominalisation": (0.10, f"the GERUND of {_PATIENT} by AGENT FILLER DO_IF_NOT NOT TAKE place {_PLACE} ."),
    "there-construction": (0.10, f"there BE FILLER A_OR_NO case of AGENT GERUND {_PATIENT} {_PLACE} ."),
    "question": (0.04, f"DO AGENT FILLER NOT BASE {_PATIENT} {_PLACE} ?"),
    "topicalisation": (0.13, f"{_PATIENT} , AGENT {_VERB} {_PLACE} ."),
    "pseudo-cleft": (0.10, f"what AGENT FILLER DO NOT BARE_DO BE BASE {_PATIENT} {_PLACE} ."),
}
_CANONICAL = "AGENT NOT VERB COUNT PATIENT QUALITY COLOUR IN THE LOCATION ."
_FRONTED = list(FAMILIES).index("fronted-locative")
_SOCIAL = len(lexicon.SOCIAL_VERBS)
# A patient is a person or, after the names, a kind of object. In the other lists, 0 is "absent".
_PATIENTS = (*((name, name) for name in NAMES), *OBJECTS)
_DIGITS = ("", "", *map(str, range(2, 100)))
_TENSED = tuple(form for concept in VERBS for form in (concept[0].past, concept[0].present))


def two_people(rows: Rows) -> Mask:
    return rows["patient"] < len(NAMES)


def _thing(rows: Rows) -> Mask:
    return ~two_people(rows)


def _counted(rows: Rows) -> Mask:
    return rows["count"] > 0


def _located(rows: Rows) -> Mask:
    return rows["location"] > 0


class Events(Grammar):
    factors: ClassVar = {
        "verb": Factor("meaning", two_values("verb", ["help", "greet"])),
        "agent": Factor("meaning", two_values("agent", NAMES), holds_names=True),
        "patient": Factor("meaning", two_values("patient", NAMES), holds_names=True),
        "count": Factor("meaning", two_values("count", ["2", "3"], first=2), _counted),
        "adjectives": Factor(
            "meaning", {"big": {"quality": 1, "colour": 0}, "small": {"quality": 2, "colour": 0}}, _thing
        ),
        "location": Factor("meaning", two_values("location", LOCATIONS, first=1)),
        "tense": Factor("meaning", two_values("tense", ["past", "present"])),
        "negation": Factor("meaning", two_values("negation", ["affirmed", "negated"])),
        "family": Factor("surface", two_values("family", list(FAMILIES))),
        "verb_synonym": Factor("surface", two_values("verb_synonym", ["first", "second"])),
        "object_synonym": Factor("surface", two_values("object_synonym", ["first", "second"]), _thing),
        "number_style": Factor("surface", two_values("number_style", ["digits", "words"]), _counted),
        "filler": Factor("surface", two_values("filler", lexicon.FILLERS, first=1)),
        "preposition": Factor("surface", two_values("preposition", lexicon.PREPOSITIONS), _located),
        "mood": Factor("inert", two_values("mood", ["first", "second"])),
        "narrator": Factor("inert", two_values("narrator", ["first", "second"])),
    }
    parts = ("verb", "agent", "patient", "count", "adjectives", "location", "tense", "negation")
    held_out_splits = ("held_out",)

    def __init__(self) -> None:
        patterns = [pattern for _, pattern in FAMILIES.values()]
        nouns, other_nouns = zip(*_PATIENTS, strict=True)
        self.vocabulary = words = Vocabulary(
            [*nouns, *_TENSED, *_DIGITS[2:], *QUALITIES, *COLOURS, *LOCATIONS, "not", "in", "the", "."],
            [
                *(form for concept in VERBS for verb in concept for form in astuple(verb)),
                *other_nouns,
                *lexicon.NUMBER_WORDS[2:],
                *lexicon.FILLERS,
                *lexicon.PREPOSITIONS,
                *fixed_words(patterns),
                *["did", "does", "do", "was", "is", "were", "are", "took", "takes", "take", "a", "no"],
            ],
        )
        self._surfaces = Templates(patterns, words, "surface")
        self._canonical = Templates([_CANONICAL], words, "canonical")
        self._verbs = words.verb_forms()
        self._patients = np.stack([words[nouns], words[other_nouns]])
        self._numbers = np.stack([words[_DIGITS], words[["", "", *lexicon.NUMBER_WORDS[2:]]]])
        optional = {"quality": QUALITIES, "colour": COLOURS, "location": LOCATIONS, "negation": ["not"]}
        self._optional = {column: words[["", *values]] for column, values in optional.items()}

    def draw(self, count: int, rng: np.random.Generator, names: NDArray[Any] = ALL_NAMES) -> Rows:
        # The family comes first and the location follows it, so that the families keep their shares.
        family = rng.choice(len(FAMILIES), count, p=[share for share, _ in FAMILIES.values()])
        verb = rng.integers(len(VERBS), size=count)
        thing = verb >= _SOCIAL
        agent, other = two_names(rng, names, count)
        return records(
            verb=verb,
            agent=agent,
            patient=np.where(thing, rng.integers(len(NAMES), len(_PATIENTS), count), other),
            count=np.where(rng.random(count) < 0.8 * thing, rng.integers(2, 100, count), 0),
            quality=sometimes(rng, 0.5 * thing, len(QUALITIES), count),
            colour=sometimes(rng, 0.5 * thing, len(COLOURS), count),
            location=sometimes(rng, np.where(family == _FRONTED, 1, 0.5), len(LOCATIONS), count),
            tense=rng.integers(2, size=count),
            negation=rng.random(count) < 0.3,
            family=family,
            verb_synonym=rng.integers(SYNONYMS[verb]),
            object_synonym=rng.integers(2, size=count),
            number_style=rng.integers(2, size=count),
            filler=sometimes(rng, 0.3, len(lexicon.FILLERS), count),
            preposition=rng.integers(len(lexicon.PREPOSITIONS), size=count),
            mood=rng.integers(lexicon.MOODS, size=count),
            narrator=rng.integers(lexicon.NARRATORS, size=count),
        )

    def legal(self, rows: Rows) -> Mask:
        described = _counted(rows) | (rows["quality"] > 0) | (rows["colour"] > 0)
        legal: Mask = (
            (two_people(rows) == (rows["verb"] < _SOCIAL))
            & (rows["agent"] != rows["patient"])
            & (_thing(rows) | ~described)
            & (_located(rows) | (rows["family"] != _FRONTED))
            & (rows["verb_synonym"] < SYNONYMS[rows["verb"]])
        )
        return legal

    def held_out(self, rows: Rows) -> NDArray[np.bool_]:
        held: Mask = self._held_combinations[rows["verb"], rows["agent"], rows["patient"]]
        return held[None]

    @cached_property
    def _held_combinations(self) -> Mask:
        table = np.zeros((len(VERBS), len(NAMES), len(_PATIENTS)), bool)
        for index, (verb, *_) in enumerate(lexicon.SOCIAL_VERBS):
            table[index, :, : len(NAMES)] = [[hashed_out(verb.base, a, b) for b in NAMES] for a in NAMES]
        return table

    def surface(self, rows: Rows) -> Tokens:
        words, tense, negated = self.vocabulary, rows["tense"], rows["negation"]
        base, present, past, participle, gerund = self._verbs[rows["verb"], rows["verb_synonym"]].T
        do, be = words[["did", "does"]][tense], words[["was", "is"]][tense]
        number = self._numbers[rows["number_style"], rows["count"]]
        return self._surfaces.fill(
            rows["family"],
            **self._shared_slots(rows),
            PATIENT=self._patients[rows["object_synonym"], rows["patient"]],
            DETERMINER=np.where(_counted(rows), number, words.index["the"] * _thing(rows)),
            PREPOSITION=words[lexicon.PREPOSITIONS][rows["preposition"]] * _located(rows),
            FILLER=words[["", *lexicon.FILLERS]][rows["filler"]],
            VERB=np.where(negated, base, np.where(tense == PAST, past, present)),
            BASE=base,
            PARTICIPLE=participle,
            GERUND=gerund,
            DO=do,
            DO_IF_NOT=do * negated,
            BARE_DO=words[["", "do"]][negated],
            BE=be,
            BE_AGREEING=np.where(_thing(rows), words[["were", "are"]][tense], be),
            TAKE=np.where(negated, words.index["take"], words[["took", "takes"]][tense]),
            A_OR_NO=words[["a", "no"]][negated],
        )

    def canonical(self, rows: Rows) -> Tokens:
        _, present, past, _, _ = self._verbs[rows["verb"], 0].T
        return self._canonical.fill(
            np.zeros(len(rows), np.intp),
            **self._shared_slots(rows),
            VERB=np.where(rows["tense"] == PAST, past, present),
            COUNT=self._numbers[0, rows["count"]],
            PATIENT=self._patients[0, rows["patient"]],
            IN=self.vocabulary.index["in"] * _located(rows),
        )

    def _shared_slots(self, rows: Rows) -> dict[str, NDArray[Any]]:
        slots = {"QUALITY": "quality", "COLOUR": "colour", "LOCATION": "location", "NOT": "negation"}
        return {slot: self._optional[column][rows[column]] for slot, column in slots.items()} | {
            "AGENT": self._patients[0, rows["agent"]],
            "THE": self.vocabulary.index["the"] * _located(rows),
        }

    def meanings(self, rows: Rows) -> list[Meaning]:
        columns = ["agent", "negation", "verb", "tense", "count", "patient", "quality", "colour", "location"]
        return [_meaning(*values) for values in rows[columns].tolist()]

    def parse(self, words: Sequence[str]) -> Meaning | None:
        rest = list(words)

        def take(values: Sequence[str], first: int = 0, absent: int = -1) -> int:
            return first + values.index(rest.pop(0)) if rest and rest[0] in values else absent

        agent, negation = take(NAMES), take(["not"], 1, 0)
        verb, tense = divmod(take(_TENSED), 2)
        count, patient = take(_DIGITS[2:], 2, 0), take([noun for noun, _ in _PATIENTS])
        quality, colour, location = take(QUALITIES, 1, 0), take(COLOURS, 1, 0), 0
        if rest[:2] == ["in", "the"]:
            del rest[:2]
            location = take(LOCATIONS, 1)
        if rest != ["."] or -1 in (agent, verb, patient, location):
            return None
        return _meaning(agent, negation, verb, tense, count, patient, quality, colour, location)


def _meaning(*values: int) -> Meaning:
    agent, negation, verb, tense, count, patient, quality, colour, location = values
    parts = (verb, agent, patient, count, (quality, colour), location, tense, negation)
    return dict(zip(Events.parts, parts, strict=True))
