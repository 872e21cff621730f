"""What a run's last lines say: what happened, and what to type next."""

import shlex

from evo.genealogy.averages import average, finite_risks
from evo.genealogy.queries import open_genealogy
from evo.locations import Location
from evo.runs.status import RunView, described_times
from evoctl.output import shown
from evoctl.report.findings import verdicts


def closing_summary(path: Location, state: str, report: Location | None, logged: int) -> str:
    """`logged` is the offset in the run's log at which this start began."""
    run, typed = RunView(path), shlex.quote(str(path))
    reached, total = run.loop_state(), run.config.generations
    if reached.last is None or reached.best is None:
        return f"{path} stopped before its founders were trained. Go on with: evoctl resume {typed}"
    if state != "finished":
        lines = [f"{path} stopped at generation {reached.generation} of {total}."]
    elif reached.generation < total:
        why = "at its target" if reached.at_target else "on a plateau"
        lines = [f"{path} finished at generation {reached.generation} of {total}, {why}."]
    else:
        lines = [f"{path} finished at generation {total}."]
    founders, last, best = next(run.generations()), reached.last, reached.best
    goal, summary = run.config.selection.goal, open_genealogy(path).summary()
    means = (f"{goal.sign * finite_risks(generation).mean():.4f}" for generation in (founders, last))
    shifted = " (across changes of the evaluation ecology)" if summary["evaluation_shifts"] else ""
    lines.append(f"  mean {goal.name}: {' -> '.join(means)}{shifted}")
    for name, trait in run.config.traits.items():
        (kind, first), (_, final) = (average(generation, name, trait) for generation in (founders, last))
        lines.append(f"  {kind} {name}: {first} -> {final}")
    place = f"individual {best['id']} of generation {best['generation']}"
    lines.append(f"  best: {place}, {goal.name} {goal.sign * best['risk']:.4f}")
    if traits := [f"{name} {shown(best[f'trait_{name}'])}" for name in run.config.traits]:
        lines.append(f"  its traits: {', '.join(traits)}")
    lines += [f"  {line}" for line in verdicts(summary) if reached.generation]
    if summary["diverged"]:
        lines.append(f"  without a finite {goal.name}: {summary['diverged']:,} of {summary['individuals']:,}")
    if "error" in last.column_names and (failed := len(last) - last["error"].null_count):
        lines.append(
            f"  failed: {failed} of the last generation; `evoctl lineage show` gives an individual's error"
        )
    if shares := run.time_shares():
        lines.append(f"  the workers' time: {described_times(shares)}")
    if warned := len(run.warnings(logged)[0]):
        lines.append(f"  warnings: {warned}, above and in `evoctl log {typed}`")
    if report:
        lines.append(f"  report: {report}")
    steps = {
        f"evoctl lineage ancestors {typed} best": "where the best model came from",
        f"evoctl stats {typed}": "whether selection or drift moved the traits",
    }
    if state != "finished":
        steps = {f"evoctl resume {typed}": "go on"} | steps
    else:
        further = [] if reached.early_end else [f"--generations {max(2 * total, 1)}"]
        rules = {"stopping.target": reached.at_target, "stopping.patience": reached.on_plateau}
        further += [f"--set {key}=null" for key, holds in rules.items() if holds]
        steps[f"evoctl resume {typed} {' '.join(further)}"] = "evolve further"
    width = max(map(len, steps))
    return "\n".join([*lines, "Next:", *(f"  {step:{width}}  # {why}" for step, why in steps.items())])
