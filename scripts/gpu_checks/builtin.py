"""microgpt and the canonicaliser: twice on the device, and against the CPU."""

import numpy as np
import pyarrow as pa

import evo
from evo.runs.verification import verify
from gpu_checks.trial import Findings, Trial, are_equal, evolved, pace, risks

# Rounding differs between devices, and training magnifies that. The founders are comparable.
TOLERANCE = 0.02


def builtin(trial: Trial) -> Findings:
    def quickstart(name: str, device: str = trial.device, size: int = 20) -> pa.Table:
        settings = {"generations": 3, "population.size": size, "resources.device": device}
        return trial.evolved(name, "quickstart", settings)

    first, again, cpu = quickstart("first"), quickstart("again"), quickstart("cpu", "cpu")
    yield f"microgpt on {trial.device}: {pace(again, trial.steps)}"
    yield f"microgpt on a core: {pace(cpu, trial.steps)}"
    yield "training lowers the risk", risks(first)[3].mean() < risks(first)[0].mean()
    yield "two runs are bit-identical", are_equal(first, again)
    gap = np.abs(risks(first)[0] - risks(cpu)[0]).mean()
    yield f"the founders' risks are within {TOLERANCE} of the CPU's (mean gap {gap:.1e})", gap < TOLERANCE

    fork = evo.fork(trial.folder / "first", 2, trial.folder / "moved", overrides={"resources.device": "cpu"})
    gap = np.abs(risks(first)[3] - risks(evolved(fork))[3]).mean()
    yield f"a checkpoint goes on on the CPU as on {trial.device} (mean gap {gap:.1e})", gap < TOLERANCE
    yield "its hashes verify", not verify(fork).problems
    few = quickstart("few", size=7)
    yield (
        "7 lineages train alone as they do among 20",
        few["weights_sha256"][:7] == first["weights_sha256"][:7],
    )

    settings = {"generations": 1, "task.pairs": 1000, "evaluation.sequences": 20}
    settings |= {"development.steps": max(trial.steps // 10, 1), "founders.warmup": 0}
    twins = (trial.evolved(name, "canonicaliser-single", settings) for name in ("one", "two"))
    yield "two runs of the canonicaliser are bit-identical", are_equal(*twins)
