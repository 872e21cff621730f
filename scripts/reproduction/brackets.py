"""F and G: selection on a training recipe, judged by bracket balance in Lisp."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from matplotlib.figure import Figure

import evo
from evo.studies.intervals import estimate
from evoctl.output import format_estimate
from evoctl.report.overlay import draw_curves, draw_sweeps
from evoctl.report.style import log_scale
from reproduction.experiment import Experiment, Finding, listed

# Without selection, the course of α does not depend on the models, so a control need not train them.
_UNTRAINED_DRIFT = {
    "selection.strength": 0,
    "development.steps": 0,
    "base.steps": 0,
    "evaluation.sequences": 1,
}


class _Brackets(Experiment):
    needs = ("lisp",)
    preset: str
    alphas: tuple[float, ...]
    sweep_settings: ClassVar[dict[str, int]]
    metric: str
    published_sweep: str
    published_alpha: str
    seeds: int
    """Fixed beforehand, for a power of 80% at the mean and spread that the first three seeds showed."""

    def create(self) -> list[Path]:
        setup, corpus = self.setup, {"task.corpus": self.setup.corpora["lisp"]}
        seeds = 1 if setup.paper_seeds else max(round(self.seeds * setup.scale), 2)
        self.populations = evo.create_study(
            self.preset, self.folder / "population", seeds=seeds, overrides=setup.scaled(self.preset, corpus)
        )
        drift = setup.scaled(self.preset, corpus) | _UNTRAINED_DRIFT
        self.controls = (
            []
            if setup.paper_seeds
            else evo.create_study(self.preset, self.folder / "control", seeds=seeds, overrides=drift)
        )
        settings = setup.scaled(self.preset, corpus | self.sweep_settings)
        settings.pop("generations", None)
        self.sweeps = evo.create_study(
            self.preset,
            self.folder / "sweep",
            seeds=min(seeds, 3),
            sweep=("alpha", self.alphas),
            overrides=settings,
        )
        return self.populations + self.controls + self.sweeps

    def findings(self, figure: Figure) -> list[Finding]:
        swept, conditions = evo.compare(self.sweeps), evo.compare(self.populations)
        conditions += [evo.compare(self.controls)[0] | {"label": "no selection"}] if self.controls else []
        response = [point["mean"] for point in swept[0]["sweep"]["quantities"][f"metric_{self.metric}"]]
        alpha, *controls = (condition["quantities"]["trait_alpha"] for condition in conditions)

        static, course = figure.subplots(1, 2)
        draw_sweeps(static, swept, f"metric_{self.metric}")
        if self.metric == "label_loss" and min(response) > 0:
            log_scale(static)
        draw_curves(course, conditions, "trait_alpha")
        course.set_ylim(0, 1)
        course.legend(loc="lower left")

        name, price = self.metric.replace("_", " ").capitalize(), alpha["price"]
        findings = [
            Finding(
                f"{name} at α = {', '.join(f'{a:g}' for a in self.alphas)}",
                self.published_sweep,
                listed(response, 2),
            ),
            *self.ends(response[0], response[-1]),
            Finding(
                "Mean Price term for α, a generation",
                "",
                format_estimate(price),
                "above 0",
                price["mean"] > 0,
            ),
            Finding(
                "Mean α: founders, last generation",
                self.published_alpha,
                listed([alpha["first"]["mean"], alpha["last"]["mean"]], 2),
            ),
        ]
        tests = [evo.open_genealogy(run).summary()["traits"]["alpha"]["p_value"] for run in self.populations]
        findings.append(Finding("Gene dropping's p for α, by seed", "", listed(tests, 3)))
        for control in controls:
            above = estimate(np.subtract(alpha["last"]["values"], control["last"]["values"]))
            findings += [
                Finding("Last mean α, by seed", "", listed(alpha["last"]["values"], 2)),
                Finding("The same without selection", "", listed(control["last"]["values"], 2)),
                Finding("Last mean α above the control", "", format_estimate(above)),
            ]
        return findings

    def ends(self, at_0: float, at_1: float) -> list[Finding]:
        raise NotImplementedError


class BalanceChecking(_Brackets):
    letter, title, preset, metric = "F", "Balance checking", "balance-checking", "label_loss"
    seeds = 13
    alphas = (0, 0.05, 0.1, 0.25, 0.5, 0.75, 1)
    sweep_settings: ClassVar = {"development.steps": 4000, "evaluation.sequences": 200}
    published_sweep, published_alpha = "25.6, 1.83, 0.81, 0.57, 0.28, 0.36, 0.19", "0.46, 0.92"

    def ends(self, at_0: float, at_1: float) -> list[Finding]:
        return [
            Finding("Label loss at α = 0", "25.6", f"{at_0:.1f}", "above 10", at_0 > 10),
            Finding("Label loss at α = 1", "0.19", f"{at_1:.2f}", "below 0.5", at_1 < 0.5),
        ]


class CodeValidation(_Brackets):
    letter, title, preset, metric = "G", "Code validation", "code-validation", "discrimination"
    seeds = 8
    alphas = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)
    sweep_settings: ClassVar = {"development.steps": 12_000}
    published_sweep, published_alpha = "0.00, 0.46, 0.52, 0.58, 0.71, 0.69, 0.78", "0.47, 0.89"

    def ends(self, at_0: float, at_1: float) -> list[Finding]:
        return [
            Finding(
                "Discrimination at α = 0", "-0.002", f"{at_0:.3f}", "within 0.05 of 0", abs(at_0) <= 0.05
            ),
            Finding("Discrimination at α = 1", "0.78", f"{at_1:.2f}", "above 0.6", at_1 > 0.6),
        ]
