"""A and C: exact quantities of finite ecologies, with no model."""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

import numpy as np
from matplotlib.figure import Figure

from ecology import Ecology, query
from evo.corpora.empirical import corpus_ecology
from reproduction.experiment import Experiment, Finding

Partition = list[list[str]]

# The cell that each step of the Commedia's path forms, and its β.
_COMMEDIA = {
    "es pt": 0.0223,
    "es it pt": 0.0281,
    "de en": 0.0558,
    "es fr it pt": 0.0627,
    "de en es fr it pt": 0.0891,
    "de en es fi fr it pt": 0.1390,
}


class Identities(Experiment):
    """Each theorem's side is the product's answer; the other side is summed from the definition of loss."""

    letter, title = "A", "Identities"

    def findings(self, figure: Figure) -> list[Finding]:
        rng = np.random.default_rng(0)
        excesses, advantages = [], []
        for _ in range(24):
            ecology = Ecology(
                worlds="abcd",
                contexts="123",
                tokens="xyz",
                probs=rng.dirichlet(np.ones(3), (4, 3)),
                prior=rng.dirichlet(np.ones(4)),
                context_weights=rng.dirichlet(np.ones(3)),
            )
            floor = _objective(ecology, [[world] for world in ecology.worlds])
            for cells in _partitions(ecology.worlds):
                excess = query(ecology, "excess", partition=cells)["excess"]
                excesses.append((excess, _objective(ecology, cells) - floor))
                for parts, finer in _splits(cells):
                    beta = rng.uniform()
                    advantage = query(ecology, "split", between=parts, beta=beta)["advantage"]
                    advantages.append(
                        (advantage, _objective(ecology, cells, beta) - _objective(ecology, finer, beta))
                    )
        findings = []
        panels = zip(figure.subplots(1, 2), ("Excess loss", "A split's advantage"), strict=True)
        for (axes, title), pairs, unit in zip(
            panels, (excesses, advantages), ("partitions", "splits"), strict=True
        ):
            theorem, direct = np.transpose(pairs)
            axes.plot(theorem, direct, ".", markersize=3)
            axes.set(title=title, xlabel="from Jensen-Shannon", ylabel="from the losses")
            gap = np.abs(theorem - direct).max()
            quantity = f"{title}: largest gap over {len(pairs)} {unit}"
            findings.append(Finding(quantity, "below 1e-15", f"{gap:.1e}", "below 1e-12", bool(gap < 1e-12)))
        return findings


def _objective(ecology: Ecology, cells: Partition, beta: float = 0) -> float:
    """The best decoder's cross-entropy, plus β times the entropy of the cells."""
    total = 0.0
    for cell in cells:
        members = [ecology.worlds.index(world) for world in cell]
        mass = ecology.prior[members].sum()
        joint = np.tensordot(ecology.prior[members], ecology.probs[members], 1)
        total -= ecology.context_weights @ (joint * np.log(joint / mass)).sum(axis=1) + beta * mass * np.log(
            mass
        )
    return total


def _partitions(worlds: Sequence[str]) -> Iterator[Partition]:
    if not worlds:
        yield []
        return
    for cells in _partitions(worlds[:-1]):
        yield [*cells, [worlds[-1]]]
        for joined in cells:
            yield [[*cell, worlds[-1]] if cell is joined else cell for cell in cells]


def _splits(cells: Partition) -> Iterator[tuple[Partition, Partition]]:
    """Each way to cut one cell in two: the two parts, and the partition that results."""
    for cell in cells:
        for size in range(1, len(cell)):
            for leaving in combinations(cell[1:], size):
                parts = [list(leaving), [world for world in cell if world not in leaving]]
                yield parts, [*parts, *(other for other in cells if other is not cell)]


class MergePath(Experiment):
    letter, title, needs = "C", "Merge path", ("commedia",)

    def findings(self, figure: Figure) -> list[Finding]:
        stairs, agreement = figure.subplots(1, 2)
        stairs.set(title="The exact optimum", xlabel="β", ylabel="classes")
        agreement.set(title="Each step's β", xlabel="local prediction", ylabel="global optimum")
        agreement.axline((0, 0), slope=1, color="lightgrey", zorder=0)
        findings = []
        for name in (name for name in ("commedia", "manifesto") if name in self.setup.corpora):
            steps = query(corpus_ecology(self.setup.corpora[name]), "path")["steps"]
            betas, classes = [step["beta"] for step in steps], [len(step["partition"]) for step in steps]
            stairs.step([*betas, 1.15 * betas[-1]], [*classes, 1], where="post", label=name.title())
            local = [step["local"] for step in steps[1:]]
            agreement.plot([guess["beta"] for guess in local], betas[1:], "o")
            formed = {
                " ".join(sorted(cell)): after["beta"]
                for before, after in pairwise(steps)
                for cell in after["partition"]
                if cell not in before["partition"]
            }
            worlds = " ".join(sorted(world for cell in steps[0]["partition"] for world in cell))
            findings += _merges(
                name.title(), formed, _COMMEDIA if name == "commedia" and worlds in _COMMEDIA else {}
            )
            agreeing = f"{sum(guess['agrees'] for guess in local)} of {len(local)}"
            published = "6 of 6" if name == "commedia" else "all but 1, on 7 languages"
            findings.append(
                Finding(f"{name.title()}: steps that the local rule predicts", published, agreeing)
            )
        stairs.legend()
        return findings


def _merges(corpus: str, formed: dict[str, float], published: dict[str, float]) -> list[Finding]:
    """Other languages than the paper's have another path, which is listed without a verdict."""
    findings = []
    for cell in published | formed:
        quantity, measured = (
            f"{corpus}: β at which {cell.replace(' ', '+')} forms",
            f"{formed[cell]:.4f}" if cell in formed else "never",
        )
        if cell in published:
            holds = abs(formed.get(cell, np.inf) - published[cell]) <= 0.015
            findings.append(Finding(quantity, f"{published[cell]:.4f}", measured, "within 0.015", holds))
        else:
            findings.append(Finding(quantity, "", measured))
    return findings
