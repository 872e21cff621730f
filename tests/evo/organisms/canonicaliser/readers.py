"""Slow readers that get the canonical form from a surface's words alone, with no template."""

from dataclasses import astuple

from evo.organisms.canonicaliser.lexicon import (
    COLOURS,
    LOCATIONS,
    NAMES,
    NUMBER_WORDS,
    OBJECTS,
    QUALITIES,
    VERBS,
)

VERB_OF = {form: (concept[0], verb) for concept in VERBS for verb in concept for form in astuple(verb)}
NOUN_OF = {noun: synonyms[0] for synonyms in OBJECTS for noun in synonyms}
NUMBER_OF = {word: n for n in range(1, 100) for word in (str(n), NUMBER_WORDS[n])}


def tensed_verb(words):
    word = next(word for word in words if word in VERB_OF)
    canonical, used = VERB_OF[word]
    if {"is", "are", "does", "takes"} & set(words):
        return canonical.present
    past = {"was", "were", "did", "took"} & set(words) or word == used.past
    return canonical.past if past else canonical.present


def event(words):
    people = [word for word in words if word in NAMES]
    if "by" in words or words[1] == ",":
        people.reverse()
    place = [word for word in words if word in LOCATIONS]
    return [
        people[0],
        *(["not"] if {"not", "no"} & set(words) else []),
        tensed_verb(words),
        *(str(NUMBER_OF[word]) for word in words if word in NUMBER_OF),
        *people[1:],
        *(NOUN_OF[word] for word in words if word in NOUN_OF),
        *(word for word in words if word in QUALITIES + COLOURS),
        *(["in", "the", *place] if place else []),
        ".",
    ]


def total(words):
    first, second = sorted(word for word in words if word in NAMES)
    return [
        *([first, "together"] if first == second else [first, "and", second]),
        tensed_verb(words),
        *str(sum(NUMBER_OF.get(word, 0) for word in words)),
        next(NOUN_OF[word] for word in words if word in NOUN_OF),
        ".",
    ]
