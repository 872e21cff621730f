"""The summary of a run's statistics, in sentences."""

from typing import Any

from evo.genealogy.statistics import Z_95


def findings(summary: dict[str, Any]) -> list[str]:
    risk = summary["risk"]
    if not summary["generations"]:
        return ["There has been no selection yet."]
    parts = {"selection": risk["selection"], "development and mutation": risk["transmission"]}
    if risk["mutation"] is not None:
        parts = {name: risk[name] for name in ("selection", "development", "mutation")}
    split = ", ".join(f"{value:+.3g} by {name}" for name, value in parts.items() if value is not None)
    ends = " to ".join(
        "an undefined value" if risk[end] is None else f"{risk[end]:.5g}" for end in ("first", "last")
    )
    lines = [
        f"Mean risk went from {ends}: {split}.",
        f"The effective population size was {summary['effective_size']:.3g} (harmonic mean).",
    ]
    if risk["draws"]:
        lines.append(
            f"Parents against their odds: rms z {risk['rms_z']:.2f} and 95% coverage {risk['coverage']:.2f} "
            f"in {risk['draws']} generations (fair draws give about 1 and 0.95)."
        )
    if not summary["independent"]:
        lines.append(
            "With elites or truncation, parents are not independent draws: such generations have no exact sd "
            "or z, and drift is that of a Wright-Fisher population of the same size."
        )
    traits = summary["traits"].values()
    lines += [trait["verdict"] for trait in traits]
    if any(abs(trait["drift_z"] or 0) > Z_95 for trait in traits):
        lines.append(
            "A trait can also ride along with a winning line: other seeds show whether it is the cause."
        )
    return lines
