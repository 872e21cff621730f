"""What a run's last lines say: what happened, and what to type next."""

import shlex
from pathlib import Path

from evo.runs.view import RunView
from evoctl.progress import finite_risks, trait_means


def closing_summary(path: Path, state: str, report: Path | None) -> str:
    run, typed = RunView(path), shlex.quote(str(path))
    reached, total = run.loop_state(), run.config.generations
    if reached.last is None or reached.best is None:
        return f"{path} stopped before its founders were trained. Go on with: evoctl resume {typed}"
    if state != "finished":
        lines = [f"{path} stopped at generation {reached.generation} of {total}."]
    elif reached.generation < total:
        lines = [f"{path} finished at generation {reached.generation} of {total}, on a plateau."]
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
    if report:
        lines.append(f"  report: {report}")
    steps = {
        f"evoctl lineage ancestors {typed} best": "where the best model came from",
        f"evoctl stats {typed}": "whether selection or drift moved the traits",
    }
    if state != "finished":
        steps = {f"evoctl resume {typed}": "go on"} | steps
    elif reached.on_plateau:
        fork = f"evoctl fork {typed} --at {reached.generation} --out {shlex.quote(f'{path}-further')}"
        steps[f"{fork} --set stopping.patience=null"] = "go past the plateau"
    else:
        steps[f"evoctl resume {typed} --generations {max(2 * total, 1)}"] = "evolve further"
    width = max(map(len, steps))
    return "\n".join([*lines, "Next:", *(f"  {step:{width}}  # {why}" for step, why in steps.items())])
