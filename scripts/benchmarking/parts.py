"""Each part yields rows of the table."""

import ctypes
import math
import multiprocessing
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import ray
import torch

import actors
import evo
from benchmarking import pbt, plain
from benchmarking.work import (
    CORES,
    EVALUATED,
    INIT_SD,
    RATE,
    ROOT,
    SIZE,
    STEPS,
    WARM_UP,
    Bench,
    commit_times,
    duration,
    medians,
    per_generation,
    ratio,
    row,
)
from evo.config import Optimizer
from evo.engine.births import Birth, Measurement, Outcome, Parent
from evo.organisms.interface import Life
from evo.organisms.microgpt import native
from evo.organisms.microgpt.kernel import Kernel
from evo.organisms.microgpt.model import MicroGPT
from evo.organisms.microgpt.stack import TorchKernel
from evo.runs.driver import drive, in_process
from evo.storage.folder_writer import sync
from evo.storage.weights import Checkpoint

CPU = torch.device("cpu")


def _kernels() -> dict[str, Kernel]:
    found: dict[str, Kernel] = {"torch": TorchKernel(CPU, lambda: None)}
    if library := native.library():
        found["native"] = native.NativeKernel(library, lambda: None)
    return found


def _floor(bench: Bench) -> Kernel:
    kernel, built = native.NativeKernel(native.library(), lambda: None), bench.folder / "floor.so"
    flags = re.findall(r'"(-[\w=+-]+)"', (ROOT / "setup.py").read_text())
    variant = Path(native.__file__).with_name("c") / f"{kernel._variant}.c"
    source = Path(__file__).with_name("floor.c")
    subprocess.run(
        ["cc", *flags, "-shared", "-fPIC", f'-DVARIANT="{variant}"', source, "-lm", "-o", built], check=True
    )
    kernel._library, kernel._variant = ctypes.CDLL(str(built)), "floor"
    return kernel


def _cpu_seconds(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    def timed(job: Callable[[], object]) -> float:
        started = time.process_time()
        job()
        return time.process_time() - started

    return medians({name: partial(timed, job) for name, job in jobs.items()}, rounds)


def kernels(bench: Bench) -> Iterator[str]:
    task, rng, steps = bench.task, np.random.default_rng(0), bench.scaled(STEPS)
    sequences = task.draw({}, rng, steps)
    models = [plain.Plain(task.vocabulary) for _ in range(SIZE)]
    shape = (task.vocabulary, plain.WIDTH, plain.LAYERS, plain.HEADS)
    lives = [Life(MicroGPT(*shape, INIT_SD), {}, rng, np.full(steps, RATE), {}) for _ in range(SIZE)]

    def one_at_a_time() -> None:
        for model in models:
            model.learn(sequences)

    training: dict[str, Callable[[], object]] = {"plain loop": one_at_a_time}
    evaluation: dict[str, Callable[[], object]] = {
        "plain loop": partial(task.evaluate, models[0].losses, EVALUATED // 2)
    }
    for name, kernel in _kernels().items():
        losses = partial(kernel.losses, lives[0].model)
        training[f"{name} kernel"] = partial(kernel.train, lives, Optimizer(), lambda *_: sequences)
        evaluation[f"{name} kernel"] = partial(task.evaluate, losses, EVALUATED // 2)
    if native.library():
        training["native kernel's floor"] = partial(
            _floor(bench).train, lives, Optimizer(), lambda *_: sequences
        )
    trained = _cpu_seconds(training, bench.scaled(11))
    for name, seconds in trained.items():
        yield row(f"Training step, {name}", duration(seconds / SIZE / steps))
    for name in (f"{kernel} kernel" for kernel in _kernels()):
        yield ratio(f"Plain loop ÷ {name}", trained["plain loop"] / trained[name], at_least=4)
    if floor := trained.get("native kernel's floor"):
        yield ratio("Native step ÷ its floor", trained["native kernel"] / floor, at_most=1.5)
    for name, seconds in _cpu_seconds(evaluation, bench.scaled(51)).items():
        yield row(f"Evaluated sequence, {name}", duration(seconds / EVALUATED))


def generation(bench: Bench) -> Iterator[str]:
    def count(timed: int) -> int:
        return WARM_UP + bench.scaled(timed)

    yield row("Generation, plain loop, 1 core", duration(per_generation(plain.evolve(bench.task, count(4)))))

    def on_ray(kernel: str) -> float:
        run = bench.new_run(count(40 if kernel == "native" else 20), {"task.kernel": kernel})
        actors.evolve(run, workers=CORES)
        return per_generation(commit_times(run))

    jobs = {"tuned": lambda: pbt.timed(plain.Subject(bench.task), count(10), bench.new_folder())}
    with actors.cluster(cpus=CORES, gpus=0):
        ours = medians(jobs | {name: partial(on_ray, name) for name in _kernels()}, bench.scaled(3))
    tuned, computing = ours.pop("tuned")
    yield row("Generation, Ray Tune's PBT", duration(tuned))
    yield row("… of which each core spends on the models", duration(computing))
    for name, seconds in ours.items():
        yield row(f"Generation, {name} kernel, {CORES} Ray workers", duration(seconds))
    has_avx512 = native.library() and native.library().most_lanes() == 16
    for name, seconds in ours.items():
        yield ratio(
            f"Ray Tune ÷ {name} kernel",
            tuned / seconds,
            at_least=12 if name == "native" and has_avx512 else 4,
        )


def workers(bench: Bench) -> Iterator[str]:
    steps, seconds = bench.scaled(1500), {}
    with actors.cluster(cpus=CORES, gpus=0):
        for count in (1, CORES):
            run = bench.new_run(WARM_UP + bench.scaled(5 * count), {"development.steps": steps})
            actors.evolve(run, workers=count)
            seconds[count] = per_generation(commit_times(run))
            name = f"Generation of {steps:,} steps, {count} Ray worker{'s' * (count > 1)}"
            yield row(name, duration(seconds[count]))
    yield ratio(f"1 worker ÷ {CORES} workers", seconds[1] / seconds[CORES], at_least=1.7)


def _evolve_here(run: Path) -> None:
    drive(run, in_process, generations=None, redis=None, private_redis=False)


def _evolve_apart(run: Path) -> int:
    """In a fresh process. Returns its peak of resident memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future, peak = pool.submit(_evolve_here, run), 0
        process = psutil.Process(multiprocessing.active_children()[0].pid)
        while not wait([future], 0.1).done:
            peak = max(peak, process.memory_info().rss)
        future.result()
        return peak


def population(bench: Bench) -> Iterator[str]:
    # Timing starts when the first weights are due for pruning, and all but the best's are pruned.
    warm_up, each = 2, {}
    for size, timed in ((bench.scaled(100), bench.scaled(20)), (bench.scaled(1000), bench.scaled(2))):
        run = bench.new_run(warm_up + timed, {"population.size": size, "checkpoint.keep_every": 0})
        peak = _evolve_apart(run)
        seconds = per_generation(commit_times(run), warm_up)
        each[size] = seconds / size
        yield row(f"Individual at K = {size:,}, in-process", duration(each[size]))
        yield row("… the process's peak memory", f"{peak / 1e6:.0f} MB")
        waiting = evo.open_genealogy(run).status()["time_shares"]["waiting"]
        yield row("… the worker's wait for selection, per generation", duration(waiting * seconds))
    small, large = each
    yield ratio(f"K = {large:,} ÷ K = {small:,}", each[large] / each[small], at_most=1.2)


@ray.remote
class _Idle:
    def develop(self, births: list[Birth]) -> list[Outcome]:
        return [Outcome(Measurement({"loss": 0.0})) for _ in births]


def limits(bench: Bench) -> Iterator[str]:
    """The other costs behind the estimate for many GPUs."""
    calls = bench.scaled(1000)
    birth = Birth("child", {"alpha": 0.5}, parent=Parent(0, 0, "0" * 64))
    with actors.cluster(cpus=CORES, gpus=0):
        idle = _Idle.remote()  # type: ignore[attr-defined]

        def dispatch() -> None:
            ray.get([idle.develop.remote([birth]) for _ in range(calls)])

        yield row(
            "Sending a birth and taking its outcome, CPU",
            duration(_cpu_seconds({"": dispatch}, 3)[""] / calls),
        )

    weights, path = torch.randn(bench.scaled(125_000_000)), bench.folder / "large.safetensors"
    write = read = math.inf
    for _ in range(3):
        path.unlink(missing_ok=True)
        started = time.perf_counter()
        Checkpoint({"weights": weights}).write(path)
        sync(path)
        written = time.perf_counter()
        Checkpoint.read(path)
        write, read = min(write, written - started), min(read, time.perf_counter() - written)
    yield row(f"Checkpoint of {weights.nbytes / 1e6:.0f} MB: hash, write and sync", duration(write))
    yield row("… read from the page cache and check", duration(read))
