"""What a run's last lines say: what happened, and what to type next."""

import shlex
from collections.abc import Iterator

from evo.genealogy.averages import average, finite_risks
from evo.genealogy.queries import open_genealogy
from evo.genealogy.snapshot import Snapshot
from evo.locations import Location
from evo.runs.status import RunView, described_times
from evo.studies.luck import lead_within_noise
from evoctl.output import shown
from evoctl.report.findings import early_end, findings

_TOPICS = ("copies", "front", "verdicts", "diverged", "errors")


def closing_summary(path: Location, state: str, report: Location | None, logged: int) -> str:
    """`logged` is the offset in the run's log at which this start began."""
    run, typed = RunView(path), shlex.quote(str(path))
    genealogy, total = open_genealogy(path), run.config.generations
    if (snapshot := genealogy.snapshot()) is None:
        return f"{path} stopped before its founders were trained. Go on with: evoctl resume {typed}"
    how = early_end(snapshot, {"state": state, "generation": snapshot.last})
    if state != "finished":
        lines = [f"{path} stopped at generation {snapshot.last} of {total}."]
    elif how:
        lines = [f"{path} finished at generation {snapshot.last} of {total}, {how}."]
    else:
        lines = [f"{path} finished at generation {total}."]
    lines += [f"  {line}" for line in _first_last_and_best(snapshot)]
    if luck := lead_within_noise(snapshot):
        lines.append(
            f"  its lead of {luck.lead:.2g} over the last generation's median is within the noise between "
            f"siblings (sd {luck.noise:.2g}), so it may be luck"
        )
    lines += [f"  {line}" for line in findings(snapshot, _TOPICS)]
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
    if luck:
        again = f"evoctl evaluate {typed} --top {run.config.checkpoint.keep_best} --repeats 10"
        steps = {again: "score the best few again"} | steps
    if snapshot.objectives:
        steps = {f"evoctl lineage front {typed}": "the models that nobody dominates"} | steps
    if state != "finished":
        steps = {f"evoctl resume {typed}": "go on"} | steps
    else:
        reached = run.loop_state()
        further = [] if reached.early_end else [f"--generations {max(2 * total, 1)}"]
        rules = {"stopping.target": reached.at_target, "stopping.patience": reached.on_plateau}
        further += [f"--set {key}=null" for key, holds in rules.items() if holds]
        steps[f"evoctl resume {typed} {' '.join(further)}"] = "evolve further"
    width = max(map(len, steps))
    return "\n".join([*lines, "Next:", *(f"  {step:{width}}  # {why}" for step, why in steps.items())])


def _first_last_and_best(run: Snapshot) -> Iterator[str]:
    ends, goal, best = (run.generation(0), run.generation(run.last)), run.goal, run.winner
    is_strategy = run.record.has_members_at(0) and run.record.has_members_at(run.last)
    risks = (
        generation["risk"][0].as_py() if is_strategy else finite_risks(generation).mean()
        for generation in ends
    )
    shifted = " (across changes of the evaluation ecology)" if run.history.evaluation_shifts else ""
    if not run.record.config.evaluation.opponents:  # In self-play, generations have no common scale.
        course = " -> ".join(_number(goal.sign * risk) for risk in risks)
        yield f"{'centre' if is_strategy else 'mean'} {goal.name}: {course}{shifted}"
    traits = run.record.config.traits
    for name, trait in () if is_strategy else traits.items():
        (kind, first), (last_kind, final) = (average(generation, name, trait) for generation in ends)
        yield f"{kind} {name}: {first} -> {final}{f' ({last_kind})' * (last_kind != kind)}"
    place = f"individual {best['id']} of generation {best['generation']}"
    scores = {goal.name: goal.sign * best["risk"]} | {name: best[f"metric_{name}"] for name in run.objectives}
    yield f"best: {place}, {', '.join(f'{name} {_number(score)}' for name, score in scores.items())}"
    if traits:
        yield "its traits: " + ", ".join(f"{name} {shown(best[f'trait_{name}'])}" for name in traits)


def _number(value: float) -> str:
    """Four decimals would show a small risk as 0."""
    return f"{value:.4f}" if 0.01 <= abs(value) < 1e9 else shown(float(value) + 0)
