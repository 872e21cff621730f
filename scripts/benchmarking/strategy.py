"""The evolution strategy beside EvoTorch's, on two small networks that are selected on their accuracy.

Each method gets the same evaluations and first weights, and the best of nine settings on a further seed.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn

import evo
from benchmarking.work import Bench, duration, ratio, row
from evo.randomness import stream
from evo.studies.intervals import in_words
from evo.trainers.process import seed_globals

_SIZE, _GENERATIONS, _SEEDS = 31, 65, 10
_TUNING_SEED = 1000
_SETTINGS = list(itertools.product((0.03, 0.1, 0.3), (0.5, 1.5, 4.5)))
"""The noise, and the step as a multiple of it."""

Method = Callable[[str, int, int, float, float], tuple[nn.Module, float]]
"""From a task, a seed, the generations and a setting to the last centre and the seconds."""


@cache
def _data(task: str) -> tuple[torch.Tensor, ...]:
    """Return the inputs and labels that select, and those that test."""
    from sklearn import datasets

    x, y = (
        datasets.load_digits(return_X_y=True)
        if task == "digits"
        else datasets.make_classification(
            1800, 20, n_informative=10, n_classes=4, class_sep=1.5, random_state=0
        )
    )
    order = np.random.default_rng(0).permutation(len(y))
    x, y = torch.tensor((x / x.std())[order], dtype=torch.float32), torch.tensor(y[order])
    return x[:512], y[:512], x[512:], y[512:]


def _network(task: str) -> nn.Module:
    x, y, *_ = _data(task)
    return nn.Sequential(nn.Linear(x.shape[1], 16), nn.Tanh(), nn.Linear(16, int(y.max()) + 1))


def _accuracy(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (model(x).argmax(1) == y).float().mean()


class Classifier(evo.Stacked):
    stack_size = _SIZE

    class Settings(evo.Settings):
        name: str

    def build(self):
        return _network(self.settings.name)

    def evaluation_batches(self):
        return [_data(self.settings.name)[:2]]

    def batch_metrics(self, model, batch):
        return {"accuracy": _accuracy(model, *batch)}


def _here(
    bench: Bench, task: str, seed: int, generations: int, sigma: float, step: float
) -> tuple[nn.Module, float]:
    config = {
        "organism": "benchmarking.strategy:Classifier",
        "task": {"name": task},
        "seed": seed,
        "generations": generations,
        "population": {"size": _SIZE},
        "selection": {"scheme": "es", "risk": "accuracy", "maximize": True},
        "mutation": {"weight_sigma": sigma},
        "es": {"step": step * sigma},
    }
    run, started = evo.create(config, bench.new_folder()), time.perf_counter()
    evo.evolve(run)
    seconds = time.perf_counter() - started
    return evo.load_model(run, generations * _SIZE), seconds


def _evotorch(
    kind: str, task: str, seed: int, generations: int, sigma: float, step: float
) -> tuple[nn.Module, float]:
    import evotorch
    from evotorch.algorithms import PGPE, SNES
    from evotorch.neuroevolution import NEProblem

    evotorch.tools.set_default_logger_config("evotorch", "ERROR", override=True)
    seed_globals(stream(seed, "build"), torch.device("cpu"))
    first, started = _network(task), time.perf_counter()
    score = torch.no_grad(lambda model: _accuracy(model, *_data(task)[:2]))
    problem = NEProblem("max", partial(_network, task), score, seed=seed)
    centre = nn.utils.parameters_to_vector(first.parameters()).detach()
    common = {"popsize": _SIZE + 1, "center_init": centre, "stdev_init": sigma}
    if kind == "SNES":
        searcher = SNES(problem, center_learning_rate=step, **common)
    else:  # ClipUp's step is a length, which its authors set by the noise's.
        length = step * sigma * len(centre) ** 0.5 / 30
        searcher = PGPE(problem, center_learning_rate=length, stdev_learning_rate=0.1, **common)
    searcher.run(generations + 1)
    return problem.make_net(searcher.status["center"]), time.perf_counter() - started


def strategy(bench: Bench) -> Iterator[str]:
    if not find_spec("evotorch"):
        yield row("Evolution strategy", "it needs `pip install evotorch`")
        return
    methods: dict[str, Method] = {"here": partial(_here, bench)}
    methods |= {f"EvoTorch's {kind}": partial(_evotorch, kind) for kind in ("PGPE", "SNES")}
    for task in ("digits", "clusters"):
        results = {name: _tuned(bench, method, task) for name, method in methods.items()}
        ours = results["here"]
        for name, (accuracies, seconds) in results.items():
            yield row(
                f"{task}, {name}: test accuracy; time",
                f"{accuracies.mean():.3f}; {duration(np.median(seconds))}",
            )
            if name != "here":
                yield row("… here less that, paired", in_words(ours[0] - accuracies, "+.3f"))
                yield ratio("… its time ÷ that here", np.median(seconds) / np.median(ours[1]))


def _tuned(bench: Bench, method: Method, task: str) -> np.ndarray:
    """Return the test accuracies and the seconds, by seed."""
    generations, (x, y, *tests) = bench.scaled(_GENERATIONS), _data(task)
    settings = _SETTINGS[: bench.scaled(len(_SETTINGS))]
    best = max(settings, key=lambda one: _accuracy(method(task, _TUNING_SEED, generations, *one)[0], x, y))
    runs = [method(task, seed, generations, *best) for seed in range(bench.scaled(_SEEDS, 2))]
    return np.array([(float(_accuracy(model, *tests)), seconds) for model, seconds in runs]).T
