"""The summary of a run's statistics, in sentences."""

from typing import Any


def findings(summary: dict[str, Any]) -> list[str]:
    risk, lines = summary["risk"], []
    if summary["diverged"]:
        lines.append(
            f"{summary['diverged']:,} of {summary['individuals']:,} individuals diverged or failed: their "
            f"{summary['goal']['name']} is not finite. They had no children, and means leave them out."
        )
    if not summary["generations"]:
        return [*lines, "There has been no selection yet."]
    lines += [
        _course(risk, **summary["goal"]),
        f"The effective population size was {summary['effective_size']:.3g} (harmonic mean).",
    ]
    if shifts := summary["evaluation_shifts"]:
        lines.append(
            f"Eras changed the evaluation ecology {'once' if shifts == 1 else f'{shifts:,} times'}. Risks on "
            "the two sides of such a change cannot be compared, so the parts above leave those steps out, "
            "and the winner is the best since the last."
        )
    if risk["draws"]:
        lines.append(
            f"Parents against their odds: rms z {risk['rms_z']:.2f} and 95% coverage {risk['coverage']:.2f} "
            f"in {risk['draws']} generation{'s' * (risk['draws'] > 1)} (fair draws give about 1 and 0.95)."
        )
    if not summary["independent"]:
        lines.append(
            "With elites or truncation, parents are not independent draws: such generations have no exact sd "
            "or z, and drift is that of a Wright-Fisher population of the same size."
        )
    if summary["traits"] and summary["tested_generations"] < summary["generations"]:
        lines.append(f"The tests of the traits take the first {summary['tested_generations']:,} generations.")
    return lines + verdicts(summary)


def verdicts(summary: dict[str, Any]) -> list[str]:
    """On the risk and on each trait. Where the settings have changed, for each stretch."""

    def of(part: dict[str, Any]) -> list[str]:
        return [one["verdict"] for one in (part["risk"], *part["traits"].values())]

    return [
        f"Generations {stretch['first']} to {stretch['last']}: {verdict}"
        for stretch in summary["stretches"]
        for verdict in of(stretch)
    ] or of(summary)


def _course(risk: dict[str, Any], name: str, sign: int) -> str:
    """How the mean changed, in parts that add up."""
    parts = {}
    if risk["price"] is not None and risk["selection"] is not None:
        # Where all are equally fit, the term is rounding error.
        price = risk["price"] if abs(risk["price"]) > 1e-12 * risk["drift_sd"] else 0
        parts = {"selection (the Price term)": price, "the luck of the draw": risk["selection"] - price}
    if risk["mutation"] is None:
        parts["development and mutation"] = risk["transmission"]
    else:
        parts |= {part: risk[part] for part in ("development", "mutation")}
    split = ", ".join(f"{sign * v + 0:+.3g} by {part}" for part, v in parts.items() if v is not None)
    ends = " to ".join(
        "an undefined value" if risk[end] is None else f"{sign * risk[end] + 0:.5g}"
        for end in ("first", "last")
    )
    return f"Mean {name} went from {ends}: {split}."
