"""Checkpoints: a model's tensors, and perhaps its optimiser's, in one safetensors file."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from evo.errors import RunFailed
from evo.storage.run import StoredRun, weights_of

_OPTIMIZER = "optimizer/"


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
            {name: tensor.cpu().contiguous() for name, tensor in _distinct_tensors(model).items()},
            {name: tensor.detach().cpu().contiguous() for name, tensor in optimizer.items()},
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
            name: TensorSpec(dtype=_dtype(t), shape=t.shape, data_ptr=t.data_ptr(), data_len=t.nbytes)
            for name, t in tensors.items()
        }
        serialize_file(specs, path, self._digests())
        path.chmod(path.parent.stat().st_mode & 0o666)  # It ignores the umask, and lets only its owner read.

    def load_into(self, model: torch.nn.Module) -> None:
        targets = _distinct_tensors(model)
        for name in sorted(targets.keys() | self.weights.keys()):
            built, saved = targets.get(name), self.weights.get(name)
            if built is None or saved is None or (built.shape, built.dtype) != (saved.shape, saved.dtype):
                raise ValueError(
                    f"the saved weights do not fit the model that build() makes: {name} is "
                    f"{_described(saved)} in the checkpoint and {_described(built)} in the model"
                )
            built.copy_(saved)

    @cached_property
    def sha256(self) -> str:
        return _digest(self.weights)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.weights.values(), *self.optimizer.values()))

    def _digests(self) -> dict[str, str]:
        return {"weights_sha256": self.sha256, "optimizer_sha256": _digest(self.optimizer)}


def _distinct_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers. A tied tensor appears once, under its first name; build() ties it again."""
    first: dict[tuple[object, ...], tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict().items():
        memory = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else (name,)
        first.setdefault(memory, (name, tensor))
    return dict(first.values())


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {_described(tensor)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _described(tensor: torch.Tensor | None) -> str:
    return "absent" if tensor is None else f"{_dtype(tensor)}{list(tensor.shape)}"


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
