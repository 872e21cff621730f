"""microgpt as an organism."""

import socket
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ecology import Ecology, InputError
from evo.config import Config
from evo.corpora import prose
from evo.corpora.empirical import held_out_ecology
from evo.corpora.mixtures import CorpusSettings, with_world_scores
from evo.errors import RunFailed
from evo.organisms.built_in import BuiltIn
from evo.organisms.interface import Arrays, Distilling
from evo.organisms.microgpt import native, routes, samples
from evo.organisms.microgpt.kernel import Kernel, Sequences
from evo.organisms.microgpt.model import CONTEXT, PADDING, MicroGPT
from evo.organisms.microgpt.tasks import BalanceChecking, CodeValidation, Prose, Scorer, Task
from evo.organisms.microgpt.torch_kernel import TorchKernel
from evo.organisms.microgpt.trainer import MicroGPTStacks, MicroGPTTrainer
from evo.population.traits import Traits
from evo.settings import validated
from evo.trainers.models import Models
from evo.trainers.trainer import Trainer

_TASKS: dict[str, type[Prose] | type[CodeValidation]] = {
    "prose": Prose,
    "code-validation": CodeValidation,
    "balance-checking": BalanceChecking,
}
_SHAPING = ("width", "layers")
_GPU_FROM_WEIGHTS = 2**21
"""In a generation's models together: 86 of the default size. An estimate, for a host with 16 cores."""
_NO_NATIVE = (
    'task.kernel is "native", but evo-ecology was installed on {host} without its C kernel: '
    "install a C compiler there and reinstall, or make a new run or a fork with --set task.kernel=torch"
)


class MicroGPTSettings(CorpusSettings):
    kind: Literal["prose", "code-validation", "balance-checking"] = "prose"
    layers: int = Field(2, ge=1, le=64)
    # Whole vector registers: a ragged end of a tensor is rounded differently, and would depend on the stack.
    width: int = Field(32, ge=16, le=4096, multiple_of=16)
    heads: int = Field(4, ge=1)
    init_sd: float = Field(0.08, gt=0)
    # Stored with the run, as the kernels round differently. A GPU always computes in torch.
    kernel: Literal["native", "torch"] = Field(
        default_factory=lambda: "native" if native.library() else "torch"
    )

    # None, so that a stored run without these keys has an equal config.
    experts: int | None = Field(None, ge=1, le=64)
    active_experts: int | None = Field(None, ge=1)
    fixed_shape: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _experts_take_torch(cls, given: Any) -> Any:
        return {"kernel": "torch"} | given if isinstance(given, dict) and given.get("experts") else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.kind != "prose" and self.worlds:
            raise ValueError("only the prose task has worlds")
        if (self.active_experts or 0) > (self.experts or 0):
            raise ValueError("active_experts needs at least as many experts")
        if self.experts and self.kernel == "native":
            raise ValueError('experts need kernel = "torch"')
        return self


class MicroGPTOrganism(BuiltIn, Distilling):
    Settings = MicroGPTSettings
    settings: MicroGPTSettings
    training_settings = frozenset({"train_weights", "init_sd", "kernel"})
    learns_from_samples = True
    _cores = 1

    def prepare(self, rng: np.random.Generator) -> Arrays:
        if self.settings.kind == "prose":
            return Prose.prepare(self.settings, self.config.seed)
        return CodeValidation.prepare(self.settings, rng)

    def check(self) -> None:
        self.settings.check(self.config, self.worlds)
        self.config.check_trait_range("alpha", 0, 1)
        if self.is_shaped:
            self._check_shapes()
        if (
            self.settings.kernel == "native"
            and self.config.resources.device != "cuda"
            and not native.library()
        ):
            raise InputError(_NO_NATIVE.format(host="this machine"))

    @cached_property
    def kernel(self) -> Kernel:
        def heartbeat() -> None:
            self.heartbeat()  # Looked up late, as a worker sets its own.

        if self._is_in_torch:
            return TorchKernel(self.device, heartbeat)
        if library := native.library():
            cores = max(self._cores, self.config.resources.threads)
            return native.NativeKernel(library, heartbeat, cores=cores)
        raise RunFailed(_NO_NATIVE.format(host=socket.gethostname()))

    @cached_property
    def task(self) -> Task:
        return self._kind(self.settings, self.data)

    @property
    def _kind(self) -> type[Prose] | type[CodeValidation]:
        """Building and sampling go by this alone, so that they need no data."""
        return _TASKS[self.settings.kind]

    @property
    def is_shaped(self) -> bool:
        return not (self.settings.fixed_shape or self.config.traits.keys().isdisjoint(_SHAPING))

    @property
    def _is_in_torch(self) -> bool:
        return self.settings.kernel == "torch" or self.device.type != "cpu"

    @property
    def has_stacks(self) -> bool:
        return self._is_in_torch and not self.is_shaped

    def trainer(self, models: Models, rows: int, cores: int) -> Trainer:
        self._cores = cores
        return MicroGPTStacks(self, models, rows) if rows else MicroGPTTrainer(self, models)

    @classmethod
    def gains_by_gpu(cls, config: Config) -> bool:
        """A GPU's step takes about as long for any number of small models, so it takes many to gain."""
        settings = cls.Settings.model_validate(config.task)
        is_alone = not (settings.fixed_shape or config.traits.keys().isdisjoint(_SHAPING))
        weights = 12 * settings.layers * settings.width**2 * (settings.experts or 1)
        least = _GPU_FROM_WEIGHTS if settings.kernel == "native" else _GPU_FROM_WEIGHTS / 8
        return weights * (1 if is_alone else config.population.size) >= least

    @staticmethod
    def batch_loss(model: MicroGPT, sequence: torch.Tensor) -> torch.Tensor:
        return model.token_losses(sequence[None]).sum() / (sequence[1:] != PADDING).sum()

    def _check_shapes(self) -> None:
        if self.settings.experts:
            raise InputError("task.experts cannot be combined with the traits width and layers")
        for name, trait in (
            (name, self.config.traits[name]) for name in _SHAPING if name in self.config.traits
        ):
            if trait.type is not int or (name == "width" and not trait.choices):
                kind = '"choice", with multiples of 16' if name == "width" else '"integer"'
                raise InputError(f"traits.{name} needs kind = {kind}")
            for value in trait.choices or trait.bounds:
                try:
                    validated(MicroGPTSettings, self.config.task | {name: value})
                except InputError as error:
                    raise InputError(f"traits.{name}: {error}") from None

    def build(self, traits: Traits | None = None) -> MicroGPT:
        settings, traits = self.settings, traits or {}
        return MicroGPT(
            self._kind.vocabulary,
            traits.get("width", settings.width),
            traits.get("layers", settings.layers),
            settings.heads,
            settings.init_sd,
            experts=settings.experts or 0,
            active=settings.active_experts or bool(settings.experts),
            by_head=self.is_shaped,
        )

    def evaluate(self, model: MicroGPT, traits: Traits) -> Mapping[str, Any]:
        chosen = self.config.evaluation
        metrics = self.loss_metrics(partial(self.kernel.losses, model))
        if self.is_shaped:
            metrics["parameters"] = sum(weight.numel() for weight in model.weights)
        if self.settings.experts and self.worlds:
            first = {world: sequences[: chosen.sequences] for world, sequences in self._held_out.items()}
            metrics |= routes.route_metrics(model, first)
        if chosen.samples:
            rng = np.random.default_rng(np.random.randint(2**31))
            metrics |= samples.against_the_real(
                samples.sampled(self.kernel, model, chosen.samples, rng), self._held_out
            )
        return metrics

    def loss_metrics(self, losses: Scorer) -> dict[str, Any]:
        """Return those metrics that follow from a model's losses on the held-out sequences."""
        chosen = self.config.evaluation
        metrics = self.task.evaluate(losses, chosen.sequences, chosen.resample)
        return dict(with_world_scores(metrics, self.config, self.worlds))

    @property
    def metrics(self) -> Collection[str]:
        settings = self.settings
        losses = self.task.evaluate(lambda sequences: np.zeros(sequences[..., 1:].shape), limit=1)
        names = list(with_world_scores(losses, self.config, self.worlds))
        names += ["parameters"] if self.is_shaped else []
        if settings.experts and self.worlds:
            names += routes.route_names(self.worlds, settings.layers, settings.experts)
        return names + (["sample_js", "sample_entropy"] if self.config.evaluation.samples else [])

    @property
    def worlds(self) -> Sequence[str]:
        return list(self._held_out)

    @property
    def training_worlds(self) -> Sequence[str]:
        return self.settings.training_worlds(self.worlds)

    def ecology(self) -> Ecology:
        if not self.worlds:
            raise InputError('ecology.measure needs task.kind = "prose"')
        return held_out_ecology(self._held_out)

    def predictions(
        self, model: MicroGPT, world: str, lengths: Sequence[int], limit: int
    ) -> Iterable[NDArray[np.floating]]:
        sequences = self._held_out[world]
        chosen = [np.flatnonzero(prose.long_enough(sequences, length))[:limit] for length in lengths]
        # The model is causal, so one pass over the longest prefix answers for all.
        prefixes = sequences[: max(rows[-1] for rows in chosen) + 1, : max(lengths) + 2]
        after = self.kernel.predictions(model, prefixes)
        return [after[rows, length] for rows, length in zip(chosen, lengths, strict=True)]

    def sample(self, model: MicroGPT, prompt: str, tokens: int, temperature: float) -> str:
        """The model knows only short chunks, so a text is a series of them, one to a line."""
        alphabet = self._kind.alphabet
        boundary = len(alphabet)
        text = "".join(
            c for c in (prose.letters(prompt) if self._kind is Prose else prompt.lower()) if c in alphabet
        )
        chunk = [boundary, *map(alphabet.index, text[-CONTEXT // 2 :])]
        for _ in range(tokens):
            scores = model(torch.tensor([chunk], device=self.device))[0, -1, : boundary + 1]
            likely = (scores - scores.max()).div(max(temperature, 1e-30)).softmax(-1)
            token = int(torch.multinomial(likely, 1))
            text += alphabet[token : token + 1]
            chunk.append(token)
            if token == boundary or len(chunk) > prose.CHUNK:
                text, chunk = text + "\n", [boundary]
        return text

    @property
    def _held_out(self) -> Mapping[str, Sequences]:
        return self.task.held_out if isinstance(self.task, Prose) else {}
