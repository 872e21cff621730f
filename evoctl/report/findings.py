"""The summary of a run's statistics, in sentences."""

from typing import Any


def findings(summary: dict[str, Any]) -> list[str]:
    risk = summary["risk"]
    if not summary["generations"]:
        return ["There has been no selection yet."]
    parts = {"selection": risk["selection"], "development and mutation": risk["transmission"]}
    if risk["mutation"] is not None:
        parts = {name: risk[name] for name in ("selection", "development", "mutation")}
    split = ", ".join(f"{value:+.3g} by {name}" for name, value in parts.items() if value is not None)
    if risk["price"] is not None and risk["selection"] is not None:
        luck = risk["selection"] - risk["price"]
        split += (
            f". Of selection's part, fitness gave {risk['price']:+.3g} and the luck of the draw {luck:+.3g}"
        )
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
    if summary["traits"] and summary["tested_generations"] < summary["generations"]:
        lines.append(f"The tests of the traits take the first {summary['tested_generations']:,} generations.")
    return lines + trait_verdicts(summary)


def trait_verdicts(summary: dict[str, Any]) -> list[str]:
    """Where the settings have changed, one for each stretch."""
    return [
        f"Generations {stretch['first']} to {stretch['last']}: {trait['verdict']}"
        for stretch in summary["stretches"]
        for trait in stretch["traits"].values()
    ] or [trait["verdict"] for trait in summary["traits"].values()]
