"""Checkpoints: a model's tensors, and perhaps its optimiser's, in one safetensors file."""

import cmath
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from evo.errors import RunFailed
from evo.rules import LATEST, RULES, Rules
from evo.storage import model_state
from evo.storage.run import StoredRun, weights_of

_OPTIMIZER = "optimizer/"
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64)


class DamagedCheckpoint(RunFailed):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """Contiguous tensors on the CPU. Nobody changes them: a child gets copies."""

    weights: Mapping[str, torch.Tensor]
    optimizer: Mapping[str, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, model: torch.nn.Module, optimizer: Mapping[str, torch.Tensor]) -> Self:
        """It shares memory with a model on the CPU, which must not be trained afterwards."""
        return cls(
            {name: _plain(tensor) for name, tensor in model_state.tensors_of(model).items()},
            {name: _plain(tensor) for name, tensor in optimizer.items()},
        )

    @classmethod
    def read(cls, path: Path, sha256: str | None = None) -> Self:
        """Read a file and check it against its own digests, and against the table's if that is given."""
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                recorded = file.metadata() or {}
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{path} is missing") from error
        except (OSError, SafetensorError) as error:
            raise DamagedCheckpoint(f"{path} is damaged: {error}") from error
        checkpoint = cls(
            {name: tensor for name, tensor in tensors.items() if not name.startswith(_OPTIMIZER)},
            {name.removeprefix(_OPTIMIZER): t for name, t in tensors.items() if name.startswith(_OPTIMIZER)},
        )
        if recorded != checkpoint._digests() or sha256 not in (None, checkpoint.sha256):
            raise DamagedCheckpoint(f"{path} is damaged: its tensors do not have the recorded hash")
        return checkpoint

    @classmethod
    def of_row(cls, run: StoredRun, row: Mapping[str, Any]) -> Self:
        return cls.read(run.store.local(weights_of(row)), row["weights_sha256"])

    def write(self, path: Path) -> None:
        optimizer = {_OPTIMIZER + name: tensor for name, tensor in self.optimizer.items()}
        tensors = {name: t.cpu().contiguous() for name, t in {**self.weights, **optimizer}.items()}
        # The call behind safetensors.torch.save_file, whose checks take longer than a small model's write.
        specs = {
            name: TensorSpec(
                dtype=model_state.dtype_name(t), shape=t.shape, data_ptr=t.data_ptr(), data_len=t.nbytes
            )
            for name, t in tensors.items()
        }
        serialize_file(specs, path, self._digests())
        path.chmod(path.parent.stat().st_mode & 0o666)  # It ignores the umask, and lets only its owner read.

    def load_into(self, model: torch.nn.Module, rules: Rules = RULES[LATEST]) -> None:
        model_state.load(model, self.weights, extra_state=rules.inherits_extra_state)

    def has_nan(self) -> bool:
        # A sum is quicker than a test of each element, but infinities of both signs also make it NaN.
        floats = (tensor for tensor in self.weights.values() if tensor.dtype in _FLOATS)
        return any(cmath.isnan(tensor.sum().item()) and bool(tensor.isnan().any()) for tensor in floats)

    @cached_property
    def sha256(self) -> str:
        return _digest(self.weights)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.weights.values(), *self.optimizer.values()))

    def _digests(self) -> dict[str, str]:
        return {"weights_sha256": self.sha256, "optimizer_sha256": _digest(self.optimizer)}


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, with its elements in order. It is the same memory where that holds already."""
    tensor = tensor.detach().cpu().resolve_conj().contiguous()
    # torch calls one element contiguous whatever its stride, and then cannot view it as bytes.
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.numel() < 2 else tensor


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {model_state.described(tensor)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
