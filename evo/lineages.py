"""A worker's job: inherit, train, mutate, evaluate and save, on one device."""

import math
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from evo import behaviour
from evo.births import Birth, Measurement, Outcome
from evo.devices import reproducible, seed_globals
from evo.errors import RunFailed, WorkerFault
from evo.organisms import loading
from evo.organisms.interface import Life, Organism
from evo.randomness import stream
from evo.storage.folder import RunFolder
from evo.storage.weights import Checkpoint
from evo.storage.writer import Writer
from evo.traits import Traits

# Recent checkpoints stay in memory up to this size, or one alone if it is larger. So a child born where its
# parent was needs no read, and a worker's memory does not grow with the lineages that it hosts.
_CACHE_BYTES = 32 * 2**20
# A tiny checkpoint's Python objects outweigh its tensors.
_CACHE_ENTRIES = 256
# A sync mostly waits. In threads it overlaps the next evaluation, and the disk can merge several.
_SAVERS = 4
_Put = Callable[[Path, Checkpoint], None]


def open_organism(run: RunFolder, device: torch.device) -> Organism:
    return loading.stored(run.config.organism, run.code)(run.config, run.data, device)


def measure(organism: Organism, model: torch.nn.Module, traits: Traits) -> Measurement:
    config = organism.config
    # Everybody is evaluated on the same random numbers, so equal weights have equal metrics.
    seed_globals(stream(config.seed, "evaluate"), organism.device)
    with torch.no_grad():
        reported = organism.evaluate(model.eval(), traits)
        try:
            metrics = {str(name): float(value) for name, value in reported.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"evaluate() must return a dict of single numbers, not {reported!r:.200}"
            ) from error
        if not config.ecology.measure:
            return Measurement(metrics)
        averages = [mean_predictions(organism, model, world) for world in organism.worlds]
    return Measurement(metrics, behaviour.distances(averages))


def mean_predictions(organism: Organism, model: torch.nn.Module, world: str) -> np.ndarray:
    """[prefix length, token]"""
    limit = organism.config.ecology.prefixes
    return behaviour.average(list(organism.predictions(model, world, behaviour.PREFIX_LENGTHS, limit)))


class Lineages:
    def __init__(self, writer: Writer, device: torch.device, heartbeat: Callable[[], None]) -> None:
        self._writer = writer
        self._run = writer.run
        self._config = writer.run.config
        self._device = device
        self._organism = open_organism(writer.run, device)
        self._organism.heartbeat = heartbeat
        self._cache: OrderedDict[Path, Checkpoint] = OrderedDict()
        self._cached_bytes = 0

    def develop(self, births: Sequence[Birth]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        with reproducible(self._device, self._config.resources.threads):
            for stack in self._stacks(births):
                outcomes |= zip((birth.slot for birth in stack), self._develop_stack(stack), strict=True)
        return [outcomes[birth.slot] for birth in births]

    def _stacks(self, births: Sequence[Birth]) -> Iterator[list[Birth]]:
        """Births that train together, in stacks of even size. Elites do not train."""
        yield from ([birth] for birth in births if birth.role == "elite")
        training = [birth for birth in births if birth.role != "elite"]
        count = math.ceil(len(training) / self._organism.stack_size)
        for index in range(count):
            yield training[len(training) * index // count : len(training) * (index + 1) // count]

    def _develop_stack(self, stack: Sequence[Birth]) -> list[Outcome]:
        started = time.perf_counter()
        lives = []
        for birth in stack:
            with self._blaming([birth]):
                lives.append(self._inherit(birth))
        if len(lives[0].learning_rates):
            with self._blaming(stack):
                seed_globals(self._stream("dropout", stack[0]), self._device)
                self._organism.train(lives)
                if self._device.type == "cuda":
                    torch.cuda.synchronize()
        train_seconds = (time.perf_counter() - started) / len(stack)
        outcomes = []
        with self._saving(len(stack)) as put:
            for birth, life in zip(stack, lives, strict=True):
                with self._blaming([birth]):
                    outcomes.append(self._mature(birth, life, train_seconds, put))
        return outcomes

    @contextmanager
    def _saving(self, count: int) -> Iterator[_Put]:
        """Whatever is put within the block is written and synced by its end."""
        if count == 1:  # There is nothing to overlap with.
            yield lambda path, checkpoint: self._writer.put(path, checkpoint.write)
            return
        saves: list[Future[None]] = []
        with ThreadPoolExecutor(_SAVERS, "saver") as savers:
            yield lambda path, checkpoint: saves.append(
                savers.submit(self._writer.put, path, checkpoint.write)
            )
        for save in saves:
            save.result()

    def _inherit(self, birth: Birth) -> Life:
        config = self._config
        seed_globals(self._stream("build", birth), self._device)
        model = self._organism.build()
        optimizer_state = {}
        if start := self._starting_point(birth):
            start.load_into(model)
            if config.optimizer.inherit:
                optimizer_state = {name: tensor.clone() for name, tensor in start.optimizer.items()}
        stage = {"base": config.base, "calibration": config.founders, "founder": config.founders}
        rates = config.learning_rates(stage.get(birth.role), birth.generation, birth.traits)
        return Life(
            model=model.to(self._device).train(),
            traits={**birth.traits, **self._single_world(birth)},
            rng=self._stream("train", birth),
            learning_rates=rates[:0] if birth.role == "elite" else rates,
            optimizer_state=optimizer_state,
        )

    def _starting_point(self, birth: Birth) -> Checkpoint | None:
        if parent := birth.parent:
            path, sha256 = (
                self._run.weights_file(parent.generation, parent.slot, parent.sha256),
                parent.sha256,
            )
        elif self._config.population.inherit == "base" and birth.role != "base":
            path, sha256 = self._run.base_weights, None
        else:
            return None
        if path not in self._cache:
            self._remember(path, Checkpoint.read(path, sha256))
        return self._cache[path]

    def _single_world(self, birth: Birth) -> dict[str, float]:
        """Shares that confine training to one world, for the births that call for it."""
        if birth.role != "calibration" and not (birth.role == "founder" and self._config.founders.one_world):
            return {}
        worlds = self._organism.worlds
        chosen = worlds[0]
        if birth.role == "founder":
            # Dealt in shuffled rounds, as independent draws can leave a world out or double its share.
            trained = self._organism.training_worlds
            deal, place = divmod(birth.slot, len(trained))
            chosen = trained[stream(self._config.seed, "worlds", 0, deal).permutation(len(trained))[place]]
        return {f"share_{world}": float(world == chosen) for world in worlds}

    def _mature(self, birth: Birth, life: Life, train_seconds: float, put: _Put) -> Outcome:
        started = time.perf_counter()
        sigma = self._config.mutation.weight_sigma if birth.role == "child" else 0
        if birth.role == "calibration":
            return Outcome("", self._calibrate(life.model), None, train_seconds, 0)
        measurement, before = Measurement({}), None
        if birth.role != "base":
            if self._config.evaluation.before_mutation:
                before = measure(self._organism, life.model, birth.traits)
            if sigma:
                _add_noise(life.model, sigma, self._stream("noise", birth))
            measurement = (
                before if before and not sigma else measure(self._organism, life.model, birth.traits)
            )
        evaluate_seconds = time.perf_counter() - started
        return Outcome(self._save(birth, life, put), measurement, before, train_seconds, evaluate_seconds)

    def _calibrate(self, model: torch.nn.Module) -> Measurement:
        with torch.no_grad():
            predictions = self._organism.predictions(
                model.eval(),
                self._organism.worlds[0],
                behaviour.PREFIX_LENGTHS,
                behaviour.CALIBRATION_PREFIXES,
            )
            return Measurement(
                {"tau": behaviour.calibrate(list(predictions), stream(self._config.seed, "halves"))}
            )

    def _save(self, birth: Birth, life: Life, put: _Put) -> str:
        checkpoint = Checkpoint.of(life.model, life.optimizer_state if self._config.optimizer.inherit else {})
        path = self._run.weights_file(birth.generation, birth.slot, checkpoint.sha256)
        put(self._run.base_weights if birth.role == "base" else path, checkpoint)
        if self._config.population.inherit == "weights":
            self._remember(path, checkpoint)
        return checkpoint.sha256

    def _remember(self, path: Path, checkpoint: Checkpoint) -> None:
        if path not in self._cache:
            self._cache[path] = checkpoint
            self._cached_bytes += checkpoint.nbytes
        while len(self._cache) > (1 if self._cached_bytes > _CACHE_BYTES else _CACHE_ENTRIES):
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes

    def _stream(self, purpose: str, birth: Birth) -> np.random.Generator:
        if birth.role in ("base", "calibration"):
            purpose = f"{birth.role} {purpose}"
        return stream(self._config.seed, purpose, birth.generation, birth.slot)

    @contextmanager
    def _blaming(self, births: Sequence[Birth]) -> Iterator[None]:
        """Turn an error in the organism's code into a failure that names the individuals and the place."""
        self._organism.heartbeat()
        try:
            yield
        except RunFailed:
            raise
        except Exception as error:
            who = " or ".join(map(str, births))
            self._writer.notice(
                f"{who} failed; events.log has the details.\n{traceback.format_exc().rstrip()}"
            )
            kind = WorkerFault if isinstance(error, torch.AcceleratorError) else RunFailed
            raise kind(f"{who} failed: {described(error, self._run.code)}") from error


def described(error: BaseException, code: Path) -> str:
    """An error in one line, with the last place that it passed in the code under `code`."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(code)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
    exhausted |= "can't allocate memory" in str(error)  # torch's words for it on a CPU
    return f"{'out of memory: ' * exhausted}{type(error).__name__}: {error}{place}"


def _add_noise(model: torch.nn.Module, sigma: float, rng: np.random.Generator) -> None:
    """The noise comes from NumPy, so that it is the same on every device. Frozen parameters get none."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                noise = torch.from_numpy(rng.standard_normal(tuple(parameter.shape), dtype=np.float32))
                parameter.add_(noise.to(parameter), alpha=sigma)
