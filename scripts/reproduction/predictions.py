"""H to M: the protocols, on Alice."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import evo
from evo.genealogy.statistics import Floats
from reproduction.claims import ALIKE, DRIFT, HERITABLE_MIX, LANGUAGES, SEEDS, Claim, Prediction
from reproduction.prose import long_training

Conditions = Mapping[str, Mapping[str, Any]]


def _with_drift(conditions: Conditions) -> Conditions:
    return {**conditions, **{f"{name}-drift": {**own, **DRIFT} for name, own in conditions.items()}}


def _first(holds: Floats) -> Floats:
    """The first place along the last axis, or its length where there is none."""
    return np.where(holds.any(-1), holds.argmax(-1), holds.shape[-1])


class Shortcuts(Prediction):
    letter, title = "H", "Shortcuts"
    methods = ("average", "transfer", "distil")

    def conditions(self) -> Conditions:
        bred = {method: {"reproduction": {"parents": 2, "method": method}} for method in self.methods}
        return _with_drift({"one-parent": {}} | bred)

    def findings(self, figure: Figure) -> list[Claim]:
        goal, claims = self.means("one-parent")[:, -1:], []
        for name in self.methods:
            sooner = _first(self.means(name) <= goal) - _first(self.means("one-parent") <= goal)
            claims += [
                Claim.between(
                    f"`{name}` less one parent: generations to reach its last risk", sooner, high=0
                ),
                Claim.shown("… last risk", self.last(name, "one-parent")),
                Claim.shown("… the same without selection", self.last(f"{name}-drift", "one-parent-drift")),
                Claim.between(
                    "… exact excess", self.last(name, "one-parent", "metric_excess"), -ALIKE, ALIKE
                ),
                Claim.between("… classes", self.last(name, "one-parent", "metric_classes"), -0.5, 0.5),
            ]
        risks, excesses = figure.subplots(1, 2)
        self.draw(risks, "Mean risk")
        self.draw(excesses, "Mean exact excess", "metric_excess")
        risks.legend(ncols=2)
        return claims


class FrequencyDependence(Prediction):
    letter, title = "I", "Frequency dependence"

    def conditions(self) -> Conditions:
        return {
            name: HERITABLE_MIX | {"selection.sharing": "worlds", "selection.sharing_strength": strength}
            for name, strength in {"none": 0, "mild": 0.25, "strong": 1}.items()
        }

    def findings(self, figure: Figure) -> list[Claim]:
        risks = {name: self.values(name)[:, -1] for name in self.runs}
        # [language, seed, slot]
        losses = {
            n: np.array([self.values(n, f"metric_loss_{w}")[:, -1] for w in LANGUAGES]) for n in self.runs
        }
        specialists = {name: np.nanmin(own, 2).mean(0) for name, own in losses.items()}
        generalist = np.nanmin(risks["none"], 1)
        means, classes = figure.subplots(1, 2)
        self.draw(means, "Mean risk")
        self.draw(classes, "Mean classes", "metric_classes")
        means.legend()
        return [
            Claim.between("Mild sharing less none: last mean risk", self.last("mild", "none"), -ALIKE, ALIKE),
            Claim.between("Strong sharing less none: last mean risk", self.last("strong", "none"), low=ALIKE),
            Claim.shown("… the best model's", np.nanmin(risks["strong"], 1) - generalist),
            Claim.shown("… the best for each language", specialists["strong"] - specialists["none"]),
            Claim.shown("… classes", self.last("strong", "none", "metric_classes")),
            Claim.between(
                "The best without sharing less strong sharing's best for each language",
                generalist - specialists["strong"],
                high=ALIKE,
            ),
        ]


class RedQueen(Prediction):
    letter, title = "J", "Red Queen"
    groups = ({"en": 1, "de": 1}, {"fr": 1, "it": 1})
    periods = (1, 5, 25)

    def conditions(self) -> Conditions:
        def cycle(period: int) -> list[dict[str, Any]]:
            return [
                {"start": turn * period, "every": 2 * period, "set": {"task.evaluation_weights": group}}
                for turn, group in enumerate(self.groups)
            ]

        own = {f"every-{period}": {"eras": cycle(period)} for period in self.periods}
        own |= {"+".join(group): {"task.evaluation_weights": group} for group in self.groups}
        return {name: HERITABLE_MIX | {"generations": 99, "ecology": {}} | one for name, one in own.items()}

    def findings(self, figure: Figure) -> list[Claim]:
        fixed, axes = np.array([self.means("+".join(group)) for group in self.groups]), figure.subplots()
        born, lags, claims = np.arange(fixed.shape[2]), {}, []
        later = born >= len(born) // 2
        for period in self.periods:
            # [seed, generation]: above the population that only ever saw the present ecology.
            lag = self.means(f"every-{period}") - fixed[born // period % 2, :, born].T
            lags[period] = lag[:, later].mean(1)
            starts = born[later & (born % period == 0)] if period <= later.sum() else [0]
            recovery = np.mean([_first(lag[:, start : start + period] < ALIKE) for start in starts], 0)
            name = f"A change every {period}, in the second half: risk above a fixed ecology's"
            is_slow = period == max(self.periods)
            claims += [
                Claim.between(name, lags[period], high=ALIKE) if is_slow else Claim.shown(name, lags[period]),
                Claim.shown(f"… generations until that is below {ALIKE}, at most {period}", recovery),
            ]
            axes.plot(lag.mean(0), label=f"every {period}")
        axes.set(title="Mean risk above that of a fixed ecology", xlabel="generation")
        axes.legend()
        return [
            *claims,
            Claim.between("That risk: the slowest change less the fastest", lags[25] - lags[1], high=0),
        ]


class NicheConstruction(Prediction):
    letter, title = "K", "Niche construction"

    def conditions(self) -> Conditions:
        common = {"generations": 20, "ecology": {}, "evaluation.samples": 100}
        shares = {"real": 0, "half": 0.5, "all": 1}
        return _with_drift(
            {name: common | {"development.sampled_share": share} for name, share in shares.items()}
        )

    def findings(self, figure: Figure) -> list[Claim]:
        claims = []
        for name in ("half", "all"):
            for ending, words in (("", "with"), ("-drift", "without")):
                pair = name + ending, f"real{ending}"
                claims += [
                    Claim.between(
                        f"{name.title()} sampled less none, {words} selection: JS from the real ecology",
                        self.last(*pair, "metric_sample_js"),
                        low=0,
                    ),
                    Claim.shown("… loss on the real text", self.last(*pair)),
                    Claim.shown("… entropy of the samples", self.last(*pair, "metric_sample_entropy")),
                ]
        titles = {
            "risk": "Loss on the real text",
            "metric_sample_js": "JS of the samples",
            "metric_sample_entropy": "Their entropy",
        }
        for axes, (column, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
            self.draw(axes, title, column)
        axes.legend()
        return claims


class Experts(Prediction):
    """As in B, the replicates are the founders of one run. A slot trains on the same text in both."""

    letter, title = "L", "Experts"

    def create(self) -> list[Path]:
        common = long_training(self.setup.corpora["alice"], LANGUAGES, SEEDS) | {"ecology.tau": 0.0108}
        kinds = {"experts": {"task.experts": 4, "task.active_experts": 1}, "dense": {}}
        self.runs = {name: [self.run(name, "languages", common | own)] for name, own in kinds.items()}
        return [run for (run,) in self.runs.values()]

    def findings(self, figure: Figure) -> list[Claim]:
        titles = {"metric_classes": "Classes", "metric_excess": "Exact excess", "risk": "Loss"}
        found = {
            column: np.array([self.values(name, column)[0, 0] for name in self.runs]) for column in titles
        }
        for axes, (column, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
            axes.plot(list(self.runs), found[column], "o-", color="C0", alpha=0.5)
            axes.set(title=title, xmargin=0.3)
        classes, excess, loss = (experts - dense for experts, dense in found.values())
        information = self.values("experts", "metric_route_information")[0, 0]
        return [
            Claim.between("4 experts with 1 active less a dense model: classes", classes, -0.5, 0.5),
            Claim.between("… exact excess", excess, -ALIKE, ALIKE),
            Claim.shown("… loss", loss),
            Claim.shown("Mutual information of route and language", information),
        ]


class ExcessSelection(Prediction):
    """`ecology-fitness`, with less and less training between one selection and the next."""

    letter, title = "M", "Selection on the excess"
    steps = (20, 2, 0)

    def conditions(self) -> Conditions:
        common = {"evaluation.sequences": 10, "selection": {"risk": "excess", "strength": 30.0}}
        chosen = {f"steps-{steps}": common | {"development.steps": steps} for steps in self.steps}
        return chosen | {f"{name}-drift": own | {"selection.strength": 0} for name, own in chosen.items()}

    def findings(self, figure: Figure) -> list[Claim]:
        claims = []
        for steps, axes in zip(self.steps, figure.subplots(1, len(self.steps), sharey=True), strict=True):
            name = f"steps-{steps}"
            totals = [evo.open_genealogy(run).summary()["risk"] for run in self.runs[name]]
            price, drawn = (np.array([own[key] for own in totals]) for key in ("price", "selection"))
            means = self.means(name)
            claims += [
                Claim.between(
                    f"{steps} steps a birth: last excess less the control's",
                    self.last(name, f"{name}-drift"),
                    high=0,
                ),
                Claim.shown("… predicted change: the sum of the Price terms", price),
                Claim.shown("… measured change, from each generation to its drawn parents", drawn),
                Claim.shown(
                    "… measured change, from the founders to the last generation", means[:, -1] - means[:, 0]
                ),
            ]
            self.draw(axes, f"Mean excess, {steps} steps a birth", names=[name, f"{name}-drift"])
            axes.legend()
        return claims
