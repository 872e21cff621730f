"""What a run's last lines say: what happened, and what to type next."""

import shlex

from evo.genealogy.queries import open_genealogy
from evo.locations import Location
from evo.runs.progress import finite_risks, trait_means
from evo.runs.view import RunView, described_times
from evoctl.output import shown
from evoctl.report.findings import trait_verdicts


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
    lines.append(f"  mean risk: {finite_risks(founders).mean():.4f} -> {finite_risks(last).mean():.4f}")
    lines += [
        f"  mean {name}: {first:.3g} -> {trait_means(last)[name]:.3g}"
        for name, first in trait_means(founders).items()
    ]
    lines.append(
        f"  best: individual {best['id']} of generation {best['generation']}, risk {best['risk']:.4f}"
    )
    if traits := [f"{name} {shown(best[f'trait_{name}'])}" for name in run.config.traits]:
        lines.append(f"  its traits: {', '.join(traits)}")
        lines += [
            f"  {line}" for line in trait_verdicts(open_genealogy(path).summary()) if reached.generation
        ]
    if "error" in last.column_names and (failed := len(last) - last["error"].null_count):
        lines.append(
            f"  failed: {failed} of the last generation; `evoctl lineage show` gives an individual's error"
        )
    if shares := run.time_shares():
        lines.append(f"  the workers' time: {described_times(shares)}")
    if warned := len(run.warnings(logged)[0]):
        lines.append(f"  warnings: {warned}, above and in {path / 'events.log'}")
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
