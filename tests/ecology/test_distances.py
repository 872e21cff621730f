"""Pairwise queries, in one ecology and across two."""

import itertools
import tracemalloc

import numpy as np
import pytest

from ecology import Ecology, InputError, query
from ecology.documents import from_document
from tests.ecology.literal import Literal, awkward, close, made, names, plain

PAIRS = list(itertools.combinations(range(4), 2))


def matrix(distance, count=4):
    return np.array([[float(distance(a, b)) for b in range(count)] for a in range(count)])


@pytest.mark.parametrize("seed", range(32))
def test_distances_and_the_kernel(seed):
    ecology = awkward(seed)
    literal = Literal(ecology)
    sigma = matrix(literal.hellinger)
    assert np.array(query(ecology, "distances")["distances"]) == close(sigma)
    js = query(ecology, "distances", measure="js")["distances"]
    assert np.array(js) == close(matrix(lambda a, b: literal.js([a], [b])))

    answer = query(ecology, "kernel", k=2)
    roots = np.sqrt(ecology.probs * ecology.context_weights[:, None]).reshape(4, -1)
    roots -= ecology.prior @ roots
    assert np.array(answer["kernel"]) == pytest.approx(roots @ roots.T / 2, abs=1e-12)
    points = np.array(answer["embedding"])
    assert np.square(points[:, None] - points).sum(axis=-1) == pytest.approx(sigma, abs=1e-12)
    assert answer["rank"] == len(literal.quotient()) - 1
    ranked = [sorted((np.sqrt(sigma[w, v]), v) for v in range(4) if v != w) for w in range(4)]
    assert list(answer["neighbours"].values()) == names([[v for _, v in row[:2]] for row in ranked])
    assert answer["neighbourhood_margin"] == pytest.approx(min(r[2][0] - r[1][0] for r in ranked), abs=1e-12)


def test_one_world():
    ecology = plain(0, worlds=1)
    assert query(ecology, "kernel")["neighbourhood_margin"] is None
    assert query(ecology, "distances")["margin"] is None
    assert len(query(ecology, "path")["steps"]) == len(query(ecology, "rate-distortion")["points"]) == 1


def two(seed):
    base, other = awkward(seed), awkward(seed + 101, contexts=2, tokens=4)
    return base, made(other.probs, base.prior, other.context_weights)


@pytest.mark.parametrize("seed", range(32))
def test_a_mixture_interpolates_and_rescues_gap_pairs(seed):
    base, other = two(seed)
    own, probed = matrix(Literal(base).hellinger), matrix(Literal(other).hellinger)

    def mixed(alpha):
        return from_document(query(base, "mixture", other=other, alpha=alpha))

    sigma = np.array(query(mixed(0.3), "distances")["distances"])
    assert sigma == pytest.approx(0.7 * own + 0.3 * probed, abs=1e-12)
    assert mixed(0.3).floor == pytest.approx(0.7 * base.floor + 0.3 * other.floor, abs=1e-12)
    for epsilon in (0.0, 0.2):
        answer = query(base, "gap-pairs", other=other, epsilon=epsilon, alpha=0.3)
        gaps = [pair for pair in PAIRS if own[pair] <= epsilon < probed[pair]]
        assert sorted(entry["pair"] for entry in answer["pairs"]) == names(gaps)
        assert sorted(answer["rescued"]) == names(pair for pair in gaps if sigma[pair] > epsilon)
        for entry in answer["pairs"]:
            at_threshold = query(mixed(entry["alpha_star"]), "distances", worlds=entry["pair"])["margin"]
            assert at_threshold == pytest.approx(epsilon, abs=1e-12)


@pytest.mark.parametrize("seed", range(32))
def test_a_specialist_loses_at_least_its_bound(seed):
    base, other = two(seed)
    literal = Literal(other)
    for given in (None, [[0, 1, 3], [2]]):
        cells = given or Literal(base).quotient()
        answer = query(base, "off-ecology", other=other, partition=given and names(given))
        merged = [pair for cell in cells for pair in itertools.combinations(cell, 2)]
        bounds = {pair: literal.excess([pair]) for pair in merged if literal.hellinger(*pair)}
        assert sorted(entry["pair"] for entry in answer["pairs"]) == names(sorted(bounds))
        assert [entry["bound"] for entry in answer["pairs"]] == close(sorted(bounds.values(), reverse=True))
        assert answer["lower_bound"] == close(max(bounds.values(), default=0))
        assert answer["other_excess"] == close(literal.excess(cells))
        assert answer["lower_bound"] <= answer["other_excess"] * (1 + 1e-12)
        assert all(
            query(each, "excess", partition=answer["generalist"])["excess"] == 0 for each in (base, other)
        )


def test_two_ecologies_are_matched_by_name():
    base = Ecology.from_counts(worlds="ab", contexts="c", tokens="xy", counts=[[[1, 2]], [[3, 4]]])
    other = Ecology.from_counts(worlds="ba", contexts="d", tokens="zx", counts=[[[5, 6]], [[7, 8]]])
    mixed = query(base, "mixture", other=other, alpha=0.25)
    assert (mixed["contexts"], mixed["context_weights"], mixed["tokens"]) == (
        ["c", "d"],
        [0.75, 0.25],
        list("xyz"),
    )
    assert mixed["counts"] == [[[1, 2, 0], [8, 0, 7]], [[3, 4, 0], [6, 0, 5]]]
    assert query(base, "mixture", other=base, alpha=1)["contexts"] == ["base/c", "other/c"]


def test_two_ecologies_must_share_worlds_and_prior():
    base = plain(0, 3)
    with pytest.raises(InputError, match="first ecology lacks 'w3'"):
        query(base, "gap-pairs", other=plain(1, 4))
    with pytest.raises(InputError, match="other ecology lacks 'w2'"):
        query(base, "gap-pairs", other=plain(1, 2), worlds="w1,w2")
    assert query(base, "gap-pairs", other=plain(1, 4), worlds="w0,w1") == {"pairs": []}
    uneven = made(base.probs, [0.5, 0.25, 0.25])
    with pytest.raises(InputError, match="different priors"):
        query(base, "mixture", other=uneven, alpha=0.5)
    assert query(base, "mixture", other=uneven, alpha=0.5, prior=[0.2, 0.3, 0.5])["prior"] == [0.2, 0.3, 0.5]


@pytest.mark.parametrize(
    ("name", "arguments", "tables"),
    [
        ("excess", {"partition": names([range(24)]), "prior": [1 / 24] * 24}, 0.5),
        ("distances", {}, 0.5),
        ("distances", {"measure": "js"}, 0.5),
        ("summary", {}, 1.5),
    ],
)
def test_memory_does_not_grow_with_the_pairs(name, arguments, tables):
    ecology = plain(0, worlds=24, contexts=200, tokens=100)
    query(plain(0, 24), name, **arguments)
    tracemalloc.start()
    try:
        query(ecology, name, **arguments)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < tables * ecology.probs.nbytes
