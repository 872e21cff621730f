"""Small checkpoints are read and large ones mapped, with the same results."""

import pytest
import torch

from evo.storage.weights import Checkpoint, DamagedCheckpoint, bits_of

TYPES = "float32 float64 float16 bfloat16 float8_e4m3fn complex64 int64 int32 int16 int8 uint8 bool"


@pytest.fixture(params=[1, 2**20], ids=["small", "large"])
def written(request, tmp_path):
    values = torch.rand(30, generator=torch.Generator().manual_seed(0)) * 3
    weights = {
        f"{name} {shape}": values[: torch.Size(shape).numel()].view(shape).to(getattr(torch, name), copy=True)
        for name in TYPES.split()
        for shape in [(), (1,), (0, 3), (2, 3, 5)]
    }
    checkpoint = Checkpoint(weights | {"ballast": torch.ones(request.param)}, {"step": torch.tensor(3.0)})
    checkpoint.write(path := tmp_path / "weights")
    return checkpoint, path


def contents(checkpoint):
    tensors = {**checkpoint.weights, **checkpoint.optimizer}
    return {name: (tensor.dtype, tensor.shape, bits_of(tensor)) for name, tensor in tensors.items()}


def test_every_type_and_shape_comes_back_and_outlives_its_file(written):
    checkpoint, path = written
    read = Checkpoint.read(path, checkpoint.sha256)
    assert read.is_mapped == (checkpoint.nbytes > 2**20)
    own = read.unmapped()
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert contents(own) == contents(checkpoint)


@pytest.mark.parametrize(
    "harm",
    [
        lambda whole: b"",
        lambda whole: whole[:20],
        lambda whole: whole[:-1],
        lambda whole: whole + b"\0",
        lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]),
    ],
    ids=["empty", "cut in the header", "cut in the data", "longer", "one bit"],
)
def test_damage_is_named(written, harm):
    _, path = written
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(DamagedCheckpoint, match="weights is damaged"):
        Checkpoint.read(path)
