"""The paper's definitions, literally, in 100-digit arithmetic; and awkward ecologies to try them on."""

import itertools
from functools import cache

import mpmath
import numpy as np
import pytest

from ecology import Ecology

mp = mpmath.mp.clone()
mp.dps = 100


def made(probs, prior=None, weights=None):
    worlds, contexts, tokens = np.shape(probs)
    return Ecology(
        worlds=[f"w{i}" for i in range(worlds)],
        contexts=[f"c{i}" for i in range(contexts)],
        tokens=[f"t{i}" for i in range(tokens)],
        probs=probs,
        prior=prior,
        context_weights=weights,
    )


def plain(seed, worlds, contexts=2, tokens=3):
    return made(np.random.default_rng(seed).dirichlet(np.ones(tokens), (worlds, contexts)))


def awkward(seed, worlds=4, contexts=3, tokens=3):
    """The seed's bits add zeros, disjoint supports, equal worlds, an unweighted context, uneven priors."""
    rng = np.random.default_rng(seed)
    probs = rng.dirichlet(np.ones(tokens), (worlds, contexts))
    prior, weights = rng.dirichlet(np.ones(worlds)), rng.dirichlet(np.ones(contexts))
    a, b, c = rng.permutation(worlds)[:3]
    if seed & 1:
        probs[(rng.random(probs.shape) < 0.5) & (probs < probs.max(axis=-1, keepdims=True))] = 0
    if seed & 2:
        probs[a], probs[b, :, 0], probs[b, :, 1] = np.eye(tokens)[0], 0, probs[b, :, 1] + 0.1
    if seed & 4:
        probs[c] = probs[b]
    if seed & 8:
        weights[0], probs[c, 0] = 0, rng.dirichlet(np.ones(tokens))
    if seed & 16:
        prior = 10.0 ** -rng.uniform(0, 30, worlds)
    return made(probs / probs.sum(axis=-1, keepdims=True), prior / prior.sum(), weights / weights.sum())


def close(expected, rel=1e-11):
    """Relative, however small the value: only the rounding of 100 digits is forgiven."""
    return pytest.approx(np.array(expected, dtype=float), rel=rel, abs=1e-80)


def names(cells):
    return [[f"w{w}" for w in cell] for cell in cells]


def indices(partition):
    return [[int(name[1:]) for name in cell] for cell in partition]


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [[items[0]], *rest]
        for i, cell in enumerate(rest):
            yield [[items[0], *cell], *rest[:i], *rest[i + 1 :]]


def halves(cell):
    for size in range(1, len(cell)):
        for half in itertools.combinations(cell[1:], size):
            yield [w for w in cell if w not in half], list(half)


def entropy(p):
    return -sum(x * mp.log(x) for x in p if x)


def cross_entropy(p, q):
    return -sum(x * mp.log(y) for x, y in zip(p, q, strict=True) if x)


class Literal:
    def __init__(self, ecology):
        self.p = [[[mp.mpf(x) for x in row] for row in world] for world in ecology.probs.tolist()]
        prior = [mp.mpf(x) for x in ecology.prior.tolist()]
        self.prior = [x / sum(prior) for x in prior]
        self.weights = {c: mp.mpf(x) for c, x in enumerate(ecology.context_weights.tolist()) if x}
        self.worlds = list(range(len(prior)))
        self._js = cache(lambda *groups: self.average(lambda c: self.js_in(groups, c)))
        self.cell_terms = cache(
            lambda cell: (self.mass(cell) * self.js(*zip(cell)), entropy([self.mass(cell)]))
        )

    def mass(self, cell):
        return sum(self.prior[w] for w in cell)

    def mixture(self, cell, c):
        columns = zip(*([self.prior[w] * x for x in self.p[w][c]] for w in cell), strict=True)
        return [sum(column) / self.mass(cell) for column in columns]

    def average(self, of_context):
        return sum(weight * of_context(c) for c, weight in self.weights.items())

    def js_in(self, groups, c):
        union = [w for group in groups for w in group]
        whole, parts = self.mixture(union, c), [self.mixture(group, c) for group in groups]
        kls = [cross_entropy(part, whole) - entropy(part) for part in parts]
        return sum(self.mass(g) * kl for g, kl in zip(groups, kls, strict=True)) / self.mass(union)

    def js(self, *groups):
        return self._js(*map(tuple, groups))

    def floor(self):
        return self.average(lambda c: sum(self.prior[w] * entropy(self.p[w][c]) for w in self.worlds))

    def loss(self, cells, decoder=None):
        def in_context(c):
            guesses = (
                [self.mixture(cell, c) for cell in cells] if decoder is None else [q[c] for q in decoder]
            )
            pairs = zip(cells, guesses, strict=True)
            return sum(self.prior[w] * cross_entropy(self.p[w][c], q) for cell, q in pairs for w in cell)

        return self.average(in_context)

    def excess(self, cells):
        return sum(self.cell_terms(tuple(cell))[0] for cell in cells)

    def complexity(self, cells):
        return sum(self.cell_terms(tuple(cell))[1] for cell in cells)

    def objective(self, cells, beta):
        return self.excess(cells) + beta * self.complexity(cells)

    def threshold(self, a, b):
        share = self.mass(a) / self.mass(a + b)
        return self.js(a, b) / entropy([share, 1 - share])

    def hellinger(self, a, b):
        rows = lambda c: zip(self.p[a][c], self.p[b][c], strict=True)  # noqa: E731
        return self.average(lambda c: sum((mp.sqrt(x) - mp.sqrt(y)) ** 2 for x, y in rows(c)) / 2)

    def quotient(self):
        classes = {tuple(v for v in self.worlds if self.hellinger(w, v) == 0) for w in self.worlds}
        return sorted(map(list, classes))

    def points(self):
        """Every partition's (complexity, excess, cells)."""
        return [(self.complexity(p), self.excess(p), sorted(p)) for p in partitions(self.worlds)]

    def path(self):
        """From the quotient, always to the simpler partition whose objective is the first to catch up."""
        points, cells = self.points(), self.quotient()
        steps, complexity, excess = [(0, cells)], self.complexity(cells), 0
        while points := [point for point in points if point[0] < complexity - 1e-80]:
            crossings = [((e - excess) / (complexity - h), h, e, p) for h, e, p in points]
            beta, complexity, excess, cells = min(crossings)
            if len(steps) > 1 and beta <= steps[-1][0] * (1 + 1e-10):
                steps.pop()
            steps.append((beta, cells))
        return steps
