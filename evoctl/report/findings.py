"""What a run shows, in sentences. The terminal, the report and the page all take theirs from here.

To add a finding, write a function that yields its sentences for a snapshot, and none where it does not apply.
Give it its place in `TOPICS`, and its literal twin in tests/evoctl/report/test_findings.py.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from evo.genealogy import statistics
from evo.genealogy.snapshot import Snapshot
from evo.genealogy.verdicts import NO_PARENTS_DRAWN
from evoctl.report import breeding, standing


def findings(run: Snapshot, topics: Iterable[str] | None = None) -> list[str]:
    """Return the sentences on these topics, by default on all."""
    return [sentence for topic in topics or TOPICS for sentence in TOPICS[topic](run)]


def early_end(run: Snapshot, status: Mapping[str, Any]) -> str | None:
    """Return how a run finished before its last generation, as in "at its target", if it did."""
    config = run.record.config
    if status["state"] != "finished" or status["generation"] != run.last or run.last >= config.generations:
        return None
    target = config.stopping.target
    is_met = target is not None and run.winner["risk"] <= run.goal.sign * target
    return "at its target" if is_met else "on a plateau"


def left_out(goal: str) -> str:
    """Return what a run's or a study's means do with the models that diverged."""
    return f"The mean {goal} leaves them out, and the means of the traits count them."


def _diverged(run: Snapshot) -> Iterator[str]:
    if count := int(run.diverged.sum()):
        yield (
            f"{count:,} of {len(run.table):,} individuals diverged or failed: their {run.goal.name} is not "
            f"finite, and they had no children. {left_out(run.goal.name)}"
        )


def _errors(run: Snapshot) -> Iterator[str]:
    if "error" in run.table.column_names and len(errors := run.table["error"].drop_null()):
        yield f"{len(errors):,} of them failed. The first error: {errors[0]}"


def _course(run: Snapshot) -> Iterator[str]:
    """Yield how the mean risk changed, in parts that add up."""
    if not run.last:
        yield "There has been no selection yet."
        return
    if run.record.config.evaluation.opponents:
        yield f"The mean {run.goal.name} has no course to tell, as each generation met other opponents."
        return
    rows, shifts = statistics.signed(run.statistics["risk"], run.goal.sign), run.history.evaluation_shifts
    parts = statistics.parts_of_change(rows, shifts)
    split = ", ".join(f"{statistics.net(steps):+.3g} by {name}" for name, steps in parts.items())
    means = (rows["mean"][generation].as_py() for generation in (0, -1))
    ends = " to ".join("an undefined value" if mean is None else f"{mean:.5g}" for mean in means)
    if run.has_selection:
        yield f"Mean {run.goal.name} went from {ends}: {split}."
    else:
        yield f"The {'centre' if run.strategic.all() else 'model'}'s {run.goal.name} went from {ends}."
    if shifts:
        times = "once" if len(shifts) == 1 else f"{len(shifts):,} times"
        yield (
            f"Eras changed the evaluation ecology {times}. "
            "In such a step, what training did cannot be told from what the change did. The winner is the "
            f"best of {standing.compared_generations(run)}."
        )


def _sampling(run: Snapshot) -> Iterator[str]:
    summary, risk = run.summary, run.summary["risk"]
    if summary["effective_size"] is None or not run.has_selection:
        return
    yield f"The effective population size was {summary['effective_size']:.3g} (harmonic mean)."
    if risk["draws"]:
        yield (
            f"Parents against their odds: rms z {risk['rms_z']:.2f} and 95% coverage {risk['coverage']:.2f} "
            f"in {risk['draws']} generation{'s' * (risk['draws'] > 1)} (fair draws give about 1 and 0.95)."
        )
    if not summary["independent"]:
        yield (
            "Where some keep their place for sure, parents are not independent draws: such generations have "
            "no exact sd or z, and drift is that of a Wright-Fisher population of the same size."
        )


def _verdicts(run: Snapshot) -> Iterator[str]:
    """Where the settings have changed, each stretch has its own verdicts."""
    if not run.has_selection:
        yield from [NO_PARENTS_DRAWN] * (not run.record.retrained)
        return
    summary = run.summary
    if summary["traits"] and summary["tested_generations"] < run.last:
        yield f"The tests of the traits take the first {summary['tested_generations']:,} generations."
    for part in summary["stretches"] or ([summary] if run.last else []):
        lead = ""
        if summary["stretches"]:
            first, last = part["first"], part["last"]
            lead = f"Generation {first}: " if first == last else f"Generations {first} to {last}: "
        judged = (part["risk"], *part["objectives"].values(), *part["traits"].values())
        yield from dict.fromkeys(f"{lead}{one['verdict']}" for one in judged)  # A strategy has one for all.


TOPICS: dict[str, Callable[[Snapshot], Iterable[str]]] = {
    "retraining": breeding.retraining,
    "strategy": breeding.strategy,
    "copies": standing.copies,
    "front": standing.front,
    "standing": standing.lead_and_ranks,
    "changes": breeding.changes,
    "eras": breeding.eras,
    "donors": breeding.donors,
    "islands": breeding.islands,
    "scoring": breeding.scoring,
    "diverged": _diverged,
    "errors": _errors,
    "course": _course,
    "strength": breeding.strength,
    "sampling": _sampling,
    "verdicts": _verdicts,
}
