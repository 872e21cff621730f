import itertools
import shutil

import numpy as np
import pytest

from evo.corpora import prose
from evo.corpora.empirical import corpus_ecology
from evo.corpora.splits import split


def spelt(row):
    return "".join((prose.LETTERS + "|")[token] for token in row if token != prose.PADDING)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  It's 5 o'clock,\n\tRabbit-hole! ", "its oclock rabbithole"),
        ("Œuvre naïve, Straße, Łódź, e\u0301te\u0301", "oeuvre naive strasse lodz ete"),
        ("Мир και 5 € © 😀\xa0end", "mir kai end"),
        ("soft\xadly", "softly"),
        ("中文", "zhongwen"),
    ],
)
def test_letters(text, expected):
    assert prose.letters(text) == expected


def test_a_chunk_ends_after_a_space_and_the_next_starts_five_before():
    text = "the quick brown fox jumps over the lazy dog and then runs far away"
    chunks = [text[start:end] for start, end in prose.chunk_spans(text)]
    assert chunks == ["the quick brown fox jumps ", "umps over the lazy dog and ", " and then runs far away"]


@pytest.mark.parametrize("spaces", [0, 0.02, 0.2])
def test_chunks_cover_any_text(spaces):
    rng = np.random.default_rng(0)
    text = prose.letters("".join(np.where(rng.random(5000) < spaces, " ", "x")))
    spans = prose.chunk_spans(text)
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    assert all(0 < end - start <= 30 for start, end in spans)
    assert all(after[0] == before[1] - 5 > before[0] for before, after in itertools.pairwise(spans))


def test_no_held_out_character_or_chunk_is_trained_on(tmp_path):
    rng = np.random.default_rng(1)
    text = " ".join("".join(rng.choice(list(prose.LETTERS), rng.integers(2, 9))) for _ in range(4000))
    (tmp_path / "a.txt").write_text(text)
    spans = {f"|{text[a:b].replace(' ', '')}|": range(a, b) for a, b in prose.chunk_spans(text)}
    world = prose.read_worlds([tmp_path], seed=3)["a"]
    trained, held = (
        {i for row in part for i in spans[spelt(row)]} for part in (world.training, world.held_out)
    )
    assert not trained & held
    assert len(world.held_out) / len(spans) == pytest.approx(0.2, abs=0.01)
    assert len(world.training) / len(spans) > 0.75


@pytest.mark.parametrize("seed", range(10))
def test_the_split_against_a_literal_one(seed):
    rng = np.random.default_rng(seed)
    starts = np.cumsum(rng.integers(1, 12, 200))
    tokens = rng.integers(20, size=(200, 2)).astype(np.int8)
    training, held = split(starts, starts + 10, tokens, 5, rng)
    assert len(set(held)) == 40
    assert list(held) != sorted(held)
    assert list(training) == [
        piece
        for piece in range(200)
        if all(abs(starts[piece] - starts[h]) >= 10 and (tokens[piece] != tokens[h]).any() for h in held)
    ]


def test_a_split_depends_on_the_seed_but_not_on_other_worlds(corpus):
    among_all = prose.read_worlds([corpus], 0)["south"].held_out
    assert np.array_equal(prose.read_worlds([corpus], 0, ["south"])["south"].held_out, among_all)
    assert not np.array_equal(prose.read_worlds([corpus], 1, ["south"])["south"].held_out, among_all)


def test_the_ecology_counts_the_token_after_each_prefix(corpus, tmp_path):
    folder = shutil.copytree(corpus, tmp_path / "texts")
    found = corpus_ecology(folder, seed=2)
    assert found.worlds == ("north", "south", "west")
    for w, world in enumerate(prose.read_worlds([folder], 2).values()):
        chunks = [spelt(row)[1:] for row in world.held_out]
        for c, length in enumerate((3, 5, 8)):
            following = [chunk[length] for chunk in chunks if len(chunk) > length]
            expected = [following.count(token) / len(following) for token in prose.LETTERS + "|"]
            np.testing.assert_allclose(found.probs[w, c], expected)
