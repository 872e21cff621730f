"""Published against measured, as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from reproduction.claims import Claim
from reproduction.experiment import Experiment, Finding

_VERDICTS = {True: "yes", False: "**no**", None: ""}


@dataclass(frozen=True)
class Row:
    experiment: Experiment
    findings: Sequence[Finding | Claim]
    runs: int
    seconds: float
    cpu_seconds: float


def markdown(rows: Sequence[Row], scale: float) -> str:
    results = [
        [row.experiment.letter, f.quantity, f.published, f.measured, f.expected, _VERDICTS[f.holds]]
        for row in rows
        for f in row.findings
        if isinstance(f, Finding)
    ]
    claims = [
        [row.experiment.letter, *astuple(c)] for row in rows for c in row.findings if isinstance(c, Claim)
    ]
    costs = [
        [f"{r.experiment.letter}. {r.experiment.title}", r.runs, round(r.cpu_seconds), round(r.seconds)]
        for r in rows
    ]
    costs.append(["All", *(sum(line[column] for line in costs) for column in (1, 2, 3))])
    parts = [
        "# The paper's experiments",
        f"**A trial at scale {scale:g}: its models are not the paper's.**" * (scale != 1),
        "In nats. ± is a 95% interval over seeds.",
        _table(["", "Quantity", "Published", "Measured", "Expected", "Holds"], results) if results else "",
        _table(["", "Quantity", "Measured", "The paper predicts", "Verdict"], claims) if claims else "",
        "Times are sums over an experiment's runs, which may have overlapped, and over all sittings.",
        _table(["Experiment", "Runs", "CPU seconds", "Clock seconds"], costs),
        *(f"![{row.experiment.title}]({row.experiment.letter}.png)" for row in rows),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = (
        [str(cell).replace("|", r"\|") for cell in line] for line in (header, ["---"] * len(header), *lines)
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
