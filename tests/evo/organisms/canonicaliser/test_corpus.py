import hashlib
import tracemalloc
from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest

from evo.organisms.canonicaliser import lexicon
from evo.organisms.canonicaliser.corpus import grammar_named, statistics
from evo.organisms.canonicaliser.events import FAMILIES
from evo.organisms.canonicaliser.lexicon import NAMES, VERBS, Verb
from tests.evo.organisms.canonicaliser import readers

EVENTS, SUMS = grammar_named("events"), grammar_named("sums")
both = pytest.mark.parametrize("grammar", [EVENTS, SUMS], ids=["events", "sums"])


def drawn(grammar, count):
    return grammar.draw(count, np.random.default_rng(0))


def words(grammar, rows, target):
    return grammar.vocabulary.read(grammar.render(rows, target))


def hashed_out(text):
    return hashlib.md5(text.encode()).digest()[0] % 20 == 0


def test_no_word_has_two_jobs():
    jobs = [
        *(form for concept in VERBS for verb in concept for form in set(astuple(verb))),
        *(noun for synonyms in lexicon.OBJECTS for noun in synonyms),
        *(name.lower() for name in NAMES),
        *lexicon.QUALITIES + lexicon.COLOURS + lexicon.LOCATIONS + lexicon.FILLERS + lexicon.NUMBER_WORDS,
        *{word for _, pattern in FAMILIES.values() for word in pattern.split()},
    ]
    assert [word for word, count in Counter(jobs).items() if count > 1] == []
    assert list(NAMES) == sorted(NAMES) and len(NAMES) == 100
    assert {len(concept) for concept in VERBS} == {2, 3}
    assert EVENTS.vocabulary.sizes == {"canonical": 3 + 432, "surface": 3 + 947}


def test_verbs_are_inflected():
    assert astuple(Verb.of("carry")) == ("carry", "carries", "carried", "carried", "carrying")
    assert astuple(Verb.of("annoy")) == ("annoy", "annoys", "annoyed", "annoyed", "annoying")
    assert astuple(Verb.of("fix")) == ("fix", "fixes", "fixed", "fixed", "fixing")
    assert astuple(Verb.of("save")) == ("save", "saves", "saved", "saved", "saving")
    assert astuple(Verb.of("hide:hid:hidden:hiding")) == ("hide", "hides", "hid", "hidden", "hiding")


def test_the_nine_families_say_one_meaning():
    rows = np.zeros(9, drawn(EVENTS, 1).dtype)
    values = {"verb": 20, "agent": 4, "patient": 100, "count": 12, "colour": 1, "location": 1, "negation": 1}
    for column, value in (values | {"family": range(9), "number_style": 1}).items():
        rows[column] = value
    assert [" ".join(sentence) for sentence in words(EVENTS, rows, "surface")] == [
        "Alice did not carry twelve red boxes in the garden .",
        "twelve red boxes were not carried by Alice in the garden .",
        "it was Alice who did not carry twelve red boxes in the garden .",
        "in the garden , Alice did not carry twelve red boxes .",
        "the carrying of twelve red boxes by Alice did not take place in the garden .",
        "there was no case of Alice carrying twelve red boxes in the garden .",
        "did Alice not carry twelve red boxes in the garden ?",
        "twelve red boxes , Alice did not carry in the garden .",
        "what Alice did not do was carry twelve red boxes in the garden .",
    ]
    canonical = {" ".join(sentence) for sentence in words(EVENTS, rows, "canonical")}
    assert canonical == {"Alice not carried 12 boxes red in the garden ."}


@both
def test_parsing_a_rendered_meaning_returns_it(grammar):
    rows = drawn(grammar, 10_000)
    assert grammar.legal(rows).all()
    assert [grammar.parse(sentence) for sentence in words(grammar, rows, "canonical")] == grammar.meanings(
        rows
    )


@both
def test_no_other_string_parses_to_the_same_meaning(grammar):
    rng, rows = np.random.default_rng(1), drawn(grammar, 300)
    for sentence, meaning in zip(words(grammar, rows, "canonical"), grammar.meanings(rows), strict=True):
        for at in range(len(sentence)):
            before, word, after = sentence[:at], sentence[at], sentence[at + 1 :]
            other = grammar.vocabulary.words[rng.integers(len(grammar.vocabulary.words))]
            edits = [[], after, [other, *after], [other, word, *after], ["0", word, *after]]
            for edited in (before + edit for edit in [*edits, [*after[:1], word, *after[1:]]]):
                assert edited == sentence or grammar.parse(edited) != meaning, edited
        assert grammar.parse([*sentence, "."]) is None


@pytest.mark.parametrize(("grammar", "reader"), [(EVENTS, readers.event), (SUMS, readers.total)])
def test_a_surface_has_exactly_one_canonical_form(grammar, reader):
    rows = drawn(grammar, 10_000)
    assert list(map(reader, words(grammar, rows, "surface"))) == words(grammar, rows, "canonical")


@both
def test_each_kind_of_factor_changes_only_what_it_should(grammar):
    rows = drawn(grammar, 5000)
    assert {c for factor in grammar.factors.values() for c in factor.columns} == set(rows.dtype.names)
    for name, factor in grammar.factors.items():
        changed = rows.copy()
        for column in factor.columns:
            changed[column] = rows[column][::-1]
        fit = (changed != rows) & grammar.legal(changed) & factor.applies(rows) & factor.applies(changed)
        surface, canonical = (
            set((grammar.render(rows[fit], target) != grammar.render(changed[fit], target)).any(1).tolist())
            for target in ("surface", "canonical")
        )
        assert (surface, canonical) == ({factor.kind != "inert"}, {factor.kind == "meaning"}), name


@pytest.mark.slow
def test_two_million_pairs_fit_in_memory_keep_their_shares_and_leak_nothing():
    tracemalloc.start()
    rows = EVENTS.sample(2_000_000, np.random.default_rng(0))
    surfaces, canonicals = EVENTS.render(rows, "surface"), EVENTS.render(rows, "canonical")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500e6
    assert [np.count_nonzero(side, axis=1).max() for side in (surfaces, canonicals)] == [20 - 2, 13 - 2]
    shares = [0.18, 0.15, 0.10, 0.10, 0.10, 0.10, 0.04, 0.13, 0.10]
    assert np.bincount(rows["family"]) / len(rows) == pytest.approx(shares, abs=0.001)
    assert np.mean(rows["filler"] > 0) == pytest.approx(0.3, abs=0.002)
    assert not any(map(hashed_out, combinations(rows[rows["patient"] < 100])))


def combinations(rows):
    present = np.zeros((20, 100, 100), bool)
    present[rows["verb"], rows["agent"], rows["patient"]] = True
    return [f"{VERBS[v][0].base}|{NAMES[a]}|{NAMES[p]}" for v, a, p in np.argwhere(present).tolist()]


def test_the_held_out_split_has_only_held_out_combinations():
    assert all(map(hashed_out, combinations(EVENTS.sample(2000, np.random.default_rng(0), "held_out"))))


@pytest.mark.parametrize("split", ["train", "large_totals", "agent_pairs", "self_pairs"])
def test_each_split_of_the_sums_breaks_its_own_rule_alone(split):
    rows = SUMS.sample(20_000 if split == "train" else 1000, np.random.default_rng(0), split)
    for one, other, count1, count2 in rows[["agent1", "agent2", "count1", "count2"]].tolist():
        broken = {
            "large_totals": count1 + count2 >= 80,
            "agent_pairs": one != other and hashed_out("|".join(sorted([NAMES[one], NAMES[other]]))),
            "self_pairs": one == other and NAMES[one] in NAMES[5::10],
        }
        assert broken == {rule: rule == split for rule in broken}


@both
def test_statistics_equal_a_literal_count(grammar):
    rows = drawn(grammar, 3000)[np.random.default_rng(0).integers(3000, size=3000)]
    found = statistics(grammar, rows, parameters=1000)
    sides = {side: list(map(tuple, words(grammar, rows, side))) for side in ("surface", "canonical")}
    for side, sentences in sides.items():
        assert found[side] == {
            "unique": len(set(sentences)),
            "tokens": sum(map(len, sentences)),
            "mean_length": sum(map(len, sentences)) / 3000,
            "max_length": max(map(len, sentences)),
            **{
                f"distinct_{n}_grams": len({s[i : i + n] for s in sentences for i in range(len(s) - n + 1)})
                for n in range(1, 5)
            },
        }
    pairs = list(zip(*sides.values(), strict=True))
    assert found["tokens_per_parameter"] == sum(len(a + b) for a, b in set(pairs)) / 1000
    assert found["rewritten"] == pytest.approx(np.mean([a != b for a, b in pairs]))
