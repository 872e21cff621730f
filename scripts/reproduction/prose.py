"""B, D and E: microgpt on translations of one text."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import evo
from ecology import query
from evo.corpora.files import world_files
from evo.engine.behaviour import induced_partition
from evo.genealogy.statistics import Z_95, by_quantity, floats
from evo.storage.run import StoredRun
from reproduction.experiment import Experiment, Finding, listed

_LANGUAGES = ("en", "fr", "de", "it", "fi")
_EVERY = 1_000_000


class _Published(NamedTuple):
    """By number of languages."""

    floors: list[float]
    merged: list[float]
    classes: str
    excess: str
    tau: str


_STATIC = {
    "alice": _Published(
        [2.811, 2.741, 2.714, 2.614],
        [0.0640, 0.0781],
        "1.0, 1.4, 1.0, 2.0",
        "0.000, 0.038, 0.078, 0.091",
        "0.0108",
    ),
    "manifesto": _Published(
        [2.769, 2.690, 2.671], [0.0410, 0.0779], "1.0, 1.4, 1.0", "0.000, 0.025, 0.078", "0.0133"
    ),
}


def long_training(corpus: Path, worlds: tuple[str, ...], models: int) -> dict[str, Any]:
    """Independent models on one split of the text: founders, and no generation after them."""
    return {
        "generations": 0,
        "population.size": models,
        "task.corpus": corpus,
        "task.worlds": worlds,
        "founders.steps": 15_000,
        "founders.one_world": False,
        "evaluation.sequences": None,
    }


class Static(Experiment):
    letter, title, needs = "B", "Static optimality", ("alice",)

    def create(self) -> list[Path]:
        self.runs: dict[str, dict[int, Path]] = {}
        for name, sizes in {"alice": (1, 2, 3, 5), "manifesto": (1, 2, 3)}.items():
            corpus = self.setup.corpora.get(name)
            # Project Gutenberg has the Manifesto in English alone.
            if name == "alice" or (corpus and set(_LANGUAGES[:3]) <= set(world_files([corpus]))):
                self.runs[name] = {
                    size: self.run(
                        f"{name}-{size}",
                        "languages",
                        long_training(corpus, _LANGUAGES[:size], 5) | {"ecology.prefixes": _EVERY},
                    )
                    for size in sizes
                }
        return [run for runs in self.runs.values() for run in runs.values()]

    def findings(self, figure: Figure) -> list[Finding]:
        counts, losses = figure.subplots(1, 2)
        findings = []
        for index, (name, runs) in enumerate(self.runs.items()):
            sizes, folders = list(runs), [StoredRun(run) for run in runs.values()]
            exact = [query(folder.ecology(), "summary") for folder in folders]
            models = [evo.open_genealogy(run).table() for run in runs.values()]
            classes = [floats(table, "metric_classes").mean() for table in models]
            excess = [floats(table, "metric_excess") for table in models]
            published = _STATIC[name]
            of, exact_classes = (
                f"{name.title()}, {listed(sizes, 0)} languages:",
                [e["classes"] for e in exact],
            )
            findings += [
                Finding.near(f"{of} exact classes", sizes, exact_classes, 0, 0),
                Finding.near(f"{of} entropy floor", published.floors, [e["floor"] for e in exact], 0.04, 3),
                Finding.near(
                    f"{name.title()}, 2, 3 languages: excess of merging all",
                    published.merged,
                    [e["max_excess"] for e in exact[1:3]],
                    0.012,
                    4,
                ),
                Finding(f"{of} mean classes of 5 models", published.classes, listed(classes, 1)),
                Finding(f"{of} their mean exact excess", published.excess, listed(np.mean(excess, 1), 3)),
                Finding(f"{name.title()}: τ on English", published.tau, f"{folders[0].tau():.4f}"),
                Finding(f"{name.title()}: JS from sampling alone", "", f"{exact[-1]['noise']:.4f}"),
            ]
            colour = f"C{index}"
            counts.plot(sizes, exact_classes, "o-", color=colour, label=f"{name.title()}, exact")
            counts.plot(sizes, classes, "s--", color=colour, label=f"{name.title()}, models")
            losses.plot(
                sizes, [e["max_excess"] for e in exact], color=colour, label=f"{name.title()}, all merged"
            )
            losses.plot(sizes, excess, "o", color=colour, alpha=0.4)
        counts.set(title="Classes", xlabel="languages", xticks=[1, 2, 3, 5], yticks=range(1, 6))
        losses.set(title="Exact excess of each model's partition", xlabel="languages", xticks=[1, 2, 3, 5])
        counts.legend()
        losses.legend()
        return findings


class WrightFisher(Experiment):
    letter, title, needs = "D", "Wright-Fisher selection", ("alice",)

    def create(self) -> list[Path]:
        everything = {"task.corpus": self.setup.corpora["alice"], "evaluation.sequences": None}
        self.runs = evo.create_study(
            "languages", self.folder / "population", overrides=self.setup.scaled("languages", everything)
        )
        return self.runs

    def findings(self, figure: Figure) -> list[Finding]:
        quantities = evo.compare(self.runs)[0]["quantities"]
        risk, classes = quantities["risk"], quantities["metric_classes"]
        steps = [by_quantity(evo.open_genealogy(run).statistics())["risk"].slice(1) for run in self.runs]
        z = np.concatenate([table["z"].drop_null().to_numpy() for table in steps])
        rms, coverage = np.sqrt(np.mean(z**2)), np.mean(np.abs(z) <= Z_95)

        course, residuals, told = figure.subplots(1, 3)
        for column, label in (("selection", "drawn"), ("price", "expected (Price)")):
            totals = np.mean([np.cumsum(floats(table, column)) for table in steps], axis=0)
            course.plot(range(len(totals) + 1), [0, *totals], label=label)
        course.set(title="Risk by selection, summed", xlabel="generation", ylabel="nats")
        course.legend()
        residuals.hist(z, np.arange(-4, 4.1, 0.5), density=True, color="lightgrey")
        line = np.linspace(-4, 4, 100)
        residuals.plot(line, np.exp(-(line**2) / 2) / np.sqrt(2 * np.pi))
        residuals.set(title="Standardised residuals", xlabel="z")
        counts = {"our τ": self._classes(None), "the published τ": self._classes(0.0028)}
        for colour, (label, by_seed) in zip(("C0", "C1"), counts.items(), strict=True):
            told.plot(by_seed.T, color=colour, linewidth=1)[0].set_label(label)
        told.set(title="Mean classes, by seed", xlabel="generation")
        told.legend()

        ends = [risk["first"]["mean"], risk["last"]["mean"]]
        return [
            Finding.near("Mean risk: founders, last generation", [2.934, 2.690], ends, 0.04, 3),
            Finding(
                "Founders' mean risk, by seed", "2.926, 2.956, 2.921", listed(risk["first"]["values"], 3)
            ),
            Finding(
                f"rms z over {len(z)} generations",
                "1.05",
                f"{rms:.2f}",
                "0.85 to 1.15",
                bool(0.85 <= rms <= 1.15),
            ),
            Finding(
                "Coverage of the 95% band", "0.96", f"{coverage:.2f}", "at least 0.9", bool(coverage >= 0.9)
            ),
            Finding(
                "Mean classes: generation 1, last",
                "2.47, 3.13",
                listed([classes["curve"][1]["mean"], classes["last"]["mean"]], 2),
            ),
            Finding("τ, by seed", "0.0028", listed([StoredRun(run).tau() for run in self.runs], 4)),
            *(
                Finding(f"Those at {label}, by seed", "", ", ".join(f"{m[1]:.2f} → {m[-1]:.2f}" for m in own))
                for label, own in counts.items()
            ),
        ]

    def _classes(self, tau: float | None) -> np.ndarray:
        """Their mean [seed, generation], from the stored distances. By default at each run's own τ."""
        means = []
        for path in self.runs:
            run, table = StoredRun(path), evo.open_genealogy(path).table()
            worlds, size = run.ecology().worlds, run.config.population.size
            induced = (
                induced_partition(worlds, own, tau or run.tau()) for own in table["distances"].to_pylist()
            )
            means.append(np.reshape([classes for _, classes in induced], (-1, size)).mean(1))
        return np.array(means)


class OffEcology(Experiment):
    letter, title, needs = "E", "Off-ecology", ("alice",)

    def create(self) -> list[Path]:
        corpora = self.setup.corpora
        self.further = [corpora[name] for name in ("alice", "voynich") if name in corpora]
        settings = long_training(corpora["alice"], _LANGUAGES[:3], 10) | {"ecology.measure": False}
        self.generalists = self.run("generalists", "languages", settings)
        specialists = evo.create_specialists(self.generalists, self.folder / "specialists", self.further)
        return [self.generalists, *specialists]

    def findings(self, figure: Figure) -> list[Finding]:
        groups = evo.probe(self.generalists, self.further, specialists=self.folder / "specialists")["groups"]
        names = ["+".join(group["worlds"]) for group in groups]
        losses, js, above = ([group[key] for group in groups] for key in ("loss", "js", "above_specialist"))

        loss, disagreement = figure.subplots(1, 2)
        loss.plot(names, [group["losses"] for group in groups], "o", color="C0", alpha=0.4)
        loss.plot(
            names, [group["specialist_loss"] for group in groups], "k_", markersize=30, label="specialists"
        )
        loss.set(title="Loss of each model", ylabel="nats", xlim=(-0.5, len(groups) - 0.5))
        loss.legend(markerscale=0.4)
        disagreement.bar(names, js)
        disagreement.set(title="JS between models", ylabel="nats")

        on, count = f"on {', '.join(names)}", len(groups)
        return [
            Finding.near(f"Loss {on}", [2.36, 2.87, 3.65][:count], losses, 0.2, 2),
            Finding(f"Above the specialists {on}", "0.33, 0.83", listed(above, 2)),
            Finding(
                f"JS between models {on}",
                listed([0.0018, 0.0028, 0.0063][:count], 4),
                listed(js, 4),
                "rising",
                js == sorted(js),
            ),
        ]
