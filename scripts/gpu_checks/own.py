"""A user's own model: with frozen tensors, and in stacks."""

import warnings

import pyarrow as pa
from benchmarking.modules import Perceptron, Transformer

import evo
from evo.runs.verification import verify
from evo.runs.view import described_times
from gpu_checks.organisms import Adapted, Recurrent, Small
from gpu_checks.trial import Findings, Trial, are_equal, pace, risks

OWN = {"generations": 2, "population.size": 3, "optimizer.inherit": True, "selection.scheme": "rank"}


def frozen(trial: Trial) -> Findings:
    folder, said = trial.folder, dict[str, list[str]]()

    def adapted(name: str, more: dict[str, object]) -> pa.Table:
        with warnings.catch_warnings(record=True, action="always", category=evo.InputWarning) as caught:
            table = trial.evolved(name, {}, OWN | more, organism=Adapted)
        said[name] = [str(warning.message) for warning in caught]
        return table

    usual = adapted("usual", {})
    shares = evo.open_genealogy(folder / "usual").status()["time_shares"]
    yield f"67 MB frozen: {pace(usual, trial.steps)}; {described_times(shares)}"
    stored = sum(file.stat().st_size for file in (folder / "usual").rglob("*.safetensors"))
    yield f"9 individuals with 67 MB frozen take {stored / 1e6:.0f} MB", stored < 80e6
    tight = adapted("tight", {"resources.checkpoint_mb": 0, "checkpoint.keep": "parents"})
    yield "parents from the store give the bits of parents from memory", are_equal(usual, tight)
    yield "a replay is equal", all(evo.replay(folder / "tight", who)["equal"] for who in (1, 4, 8))

    adapted("spoilt", {"generations": 1, "task.spoil": True, "development.steps": 2})
    spoilt = [evo.load_model(folder / "spoilt", who)[0].weight[0, 0] for who in (0, 2, 5)]
    is_own = spoilt[0] == spoilt[1] and abs(spoilt[2] - spoilt[0] - 2) < 1e-3
    yield "a frozen tensor that training changes is each individual's own", bool(is_own)

    adapted("pooling", {"generations": 0, "task.pool": True})
    adapted("fast", {"task.pool": True, "resources.deterministic": False})
    warned = [any("no deterministic kernel" in text for text in said[name]) for name in ("pooling", "fast")]
    yield "a GPU's operation with no deterministic kernel is named", warned == [trial.device == "cuda", False]
    yield "their hashes verify", not any(verify(folder / name).problems for name in said)


def stacks(trial: Trial) -> Findings:
    def both_ways(organism: type[evo.Stacked], size: int) -> list[pa.Table]:
        settings = OWN | {"generations": 1, "population.size": size, "development.lr": 0.01}
        return [
            trial.evolved(
                f"{organism.__name__} {rows}", {}, settings | {"task.stack": rows}, organism=organism
            )
            for rows in (size, 1)
        ]

    stacked, alone = (risks(table)[-1].mean() for table in both_ways(Small, 64))
    yield (
        f"a stack learns as its lives do alone ({stacked:.2f}, {alone:.2f})",
        abs(stacked / alone - 1) < 0.25,
    )
    yield (
        "one life replays alone as it lived in its stack",
        evo.replay(trial.folder / "Small 64", 100)["equal"],
    )
    with warnings.catch_warnings(record=True, action="always", category=evo.InputWarning) as caught:
        stacked, alone = (risks(table)[0] for table in both_ways(Recurrent, 4))
    gap = abs(stacked / alone - 1).max()
    yield f"an LSTM's founders have the same loss in a stack as alone (off by {gap:.1e})", gap < 0.01
    yield "its gradient is not warned of", not any("in a stack" in str(own.message) for own in caught)
    for organism in (Perceptron, Transformer):
        for way, table in zip(("in one stack", "unstacked"), both_ways(organism, 20), strict=True):
            yield f"{organism.__name__}, {way}: {pace(table, trial.steps)}"
    yield "a transformer replays alone, too", evo.replay(trial.folder / "Transformer 20", 33)["equal"]
