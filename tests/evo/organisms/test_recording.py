"""A recorded step of a stack: repeating it gives the bits of calling the loss, or it is not repeated."""

import gc
import itertools
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import evo
from evo.engine import inspection, worker
from evo.organisms.changes import is_same, marks_of
from evo.organisms.seeding import seed_globals_with
from evo.organisms.stacking import recording
from evo.organisms.stacking.repeating import Repeater, Trust
from evo.organisms.stacking.stack import Stack
from tests import own, support
from tests.evo.organisms import idioms
from tests.evo.organisms.stacking import SETTINGS, above

ROWS, STEPS, CPU = 3, 8, torch.device("cpu")


class Model(nn.Module):
    def __init__(self, then, *layers):
        super().__init__()
        self.first, self.layers, self.then = nn.Linear(8, 8), nn.Sequential(*layers), then
        self.calls, self.notes, self.clock = 0, {"calls": [0]}, types.SimpleNamespace(calls=0)
        self.ticks = torch.zeros(())
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        return self.then(self, self.layers(self.first(x)))


def trained(build, *, records, trust=None, between=lambda stack, step: None):
    """The bytes of the weights and buffers, the steps at which the loss was called, and the obstacle."""
    torch.manual_seed(0)
    HIDDEN.clear()
    stack, called = Stack({row: build() for row in range(ROWS)}, ROWS), []

    def loss(model, x):
        called.append(step)
        return model(x.mul_(0.5)).float().square().mean()

    repeater, batch = (
        Repeater(stack, loss, STEPS, types.SimpleNamespace(), trust or Trust()),
        torch.empty(ROWS, 4, 6, 8),
    )
    for step in range(STEPS):
        seed_globals_with(step, CPU)
        batch.normal_()
        between(stack, step)
        gradients = repeater.gradients(batch) if records else stack.gradients(loss, batch)
        for leaf, gradient in zip(stack.leaves, gradients, strict=True):
            leaf.detach().sub_(0 if gradient is None else gradient.clamp(-1, 1) / 10)
    assert stack.weights.isfinite().all()
    return (
        [t.double().numpy().tobytes() for t in (stack.weights, *stack.untrained)],
        called,
        repeater.obstacle,
    )


def layered(*makers):
    return lambda: Model(lambda model, y: y, *(make() for make in makers))


def ending(then):
    return lambda: Model(then)


def with_constants(model, y):
    total = torch.tensor([1.0, 2.0])
    total += 1
    return y[..., :2] * total + torch.eye(6)[:, :2] + torch.arange(2)


def with_a_teacher(model, y):
    with torch.inference_mode():
        fixed = torch.rand_like(y[0]).T.reshape(-1).to(torch.float64).sum()
    return y * fixed.clone()


def in_place(model, y):
    z = torch.zeros_like(y)
    z[:, 1:] += y[:, :-1]
    model.mean.lerp_(y.detach().mean(), 0.1)
    return z.relu_() + y - model.mean.clone()


def with_own_statistics(model, y):
    mean, variance = y.new_zeros(6), y.new_ones(6)
    y = functional.batch_norm(y, mean, variance, training=True)
    model.mean.lerp_((mean * variance).sum(), 0.1)
    return y.sin()


def shrinking():
    def before(layer, x):
        with torch.no_grad():
            layer.weight.mul_(0.9)

    model = Model(lambda model, y: y)
    model.first.register_forward_pre_hook(before)
    return model


def recurrent():
    model = Model(lambda model, y: model.lstm(y)[0])
    model.lstm = nn.LSTM(8, 4, 2, dropout=0.2)
    return model


def with_an_inference_tensor():
    model = Model(lambda model, y: y + model.offset)
    with torch.inference_mode():
        model.offset = torch.arange(8.0)
    return model


REPEATED = {
    "weights in place": shrinking,
    "inference tensor": with_an_inference_tensor,
    "norms": layered(lambda: nn.BatchNorm1d(6), lambda: nn.LayerNorm(8), lambda: nn.GroupNorm(2, 6)),
    "instance norm": layered(lambda: nn.InstanceNorm1d(6, track_running_stats=True), lambda: nn.RMSNorm(8)),
    "dropouts": layered(nn.Dropout, nn.AlphaDropout, nn.Dropout1d, nn.PReLU, nn.GELU, nn.SiLU, nn.GLU),
    "convolutions": layered(
        lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        lambda: nn.MaxPool2d(2),
        lambda: nn.ConvTranspose2d(4, 2, 2, 2),
        lambda: nn.AdaptiveAvgPool2d(3),
    ),
    "transformer": layered(lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True)),
    "recurrent": recurrent,
    "distributions": ending(lambda model, y: torch.distributions.Normal(y, 1.0, False).rsample()),
    "bfloat16": lambda: Model(lambda model, y: (y.bfloat16() @ y.bfloat16().mT).softmax(-1)),
    "choices": ending(lambda model, y: y.topk(3)[0].sum(-1) + y.sort()[0][..., 0] + y.max(-1)[0].cumsum(1)),
    "indices": ending(lambda model, y: y[:, torch.randint(6, (5,))] + y[0, y[0, :5].argmax(1) % 6]),
    "classes": ending(lambda model, y: functional.cross_entropy(y, y.argmin(1), label_smoothing=0.1)),
    "joins": ending(lambda model, y: torch.cat([*y.chunk(2, -1)[::-1], y.roll(1, 1).flip(0)], -1).var(1)),
    "noise": ending(lambda model, y: y * torch.randn_like(y) + (torch.rand(8) < y.sigmoid())),
    "constants": ending(with_constants),
    "inference mode": ending(with_a_teacher),
    "in place": ending(in_place),
    "statistics of its own": ending(with_own_statistics),
}


@pytest.mark.parametrize("build", REPEATED.values(), ids=REPEATED)
def test_repeats_give_the_bits_of_calls(build):
    expected, trust = trained(build, records=False)[0], Trust()
    assert trained(build, records=True, trust=trust) == (expected, [*range(STEPS)], None)
    assert trained(build, records=True, trust=trust) == (expected, [0], None)


HIDDEN = []


def counting(model, y):
    model.calls += 1
    return y * (1 + (model.calls > 4))


def counting_deep(model, y):
    model.notes["calls"][0] += 1
    return y * (1 + (model.notes["calls"][0] > 4))


def counting_in_an_object(model, y):
    model.clock.calls += 1
    return y * (1 + (model.clock.calls > 4))


def counting_in_a_tensor(model, y):
    return y * (1 + (model.ticks.add_(1).tolist() > 4))


def counting_globally(model, y):
    HIDDEN.append(None)
    return y * (1 + (len(HIDDEN) > 4))


READ_ONLY = np.frombuffer(np.arange(8, dtype=np.float32).tobytes(), np.float32)


def hooking(model, y):
    if not model.first._forward_hooks:
        calls = itertools.count()
        model.first.register_forward_hook(lambda module, x, y: y * (1 + (next(calls) > 3)))
    return y


def assigning(model, y):
    model.mean = model.mean + y.detach().mean()
    return y - model.mean


class OutsideTorch(torch.autograd.Function):
    @staticmethod
    def forward(y):
        return torch.from_numpy(np.tanh(y.detach().numpy()))

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return gradient

    @staticmethod
    def vmap(info, dims, y):
        return OutsideTorch.apply(y), dims[0]


CALLED = {
    "attribute": (counting, "set anew"),
    "entry": (counting_deep, "set anew"),
    "object": (counting_in_an_object, "set anew"),
    "tensor": (counting_in_a_tensor, "set anew"),
    "buffer": (assigning, "set anew"),
    "global": (counting_globally, "other gradients"),
    "outside torch": (lambda model, y: OutsideTorch.apply(y), "NumPy array"),
    "read-only array": (lambda model, y: y * torch.from_numpy(READ_ONLY), "NumPy array"),
    "hook": (hooking, "other gradients"),
    "python's draws": (lambda model, y: y * (1 + (random.random() < 0.3)), "generator"),
    "numpy's draws": (lambda model, y: y * (1 + (np.random.rand() < 0.3)), "generator"),
    "value": (lambda model, y: y * model.ticks.item() + y, "_local_scalar_dense"),
    "mask": (lambda model, y: y[..., torch.arange(8) > 3], "index"),
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(("then", "obstacle"), CALLED.values(), ids=CALLED)
def test_a_loss_that_a_recording_would_miss_is_called_at_every_step(then, obstacle):
    expected, trust = trained(ending(then), records=False)[0], Trust()
    for _ in range(2):
        found, called, said = trained(ending(then), records=True, trust=trust)
        assert (found, called) == (expected, [*range(STEPS)]) and obstacle in said


def test_a_change_between_steps_and_a_cache_are_recorded_anew():
    def caching(model, y):
        model.table = model.table if hasattr(model, "table") else torch.arange(8.0)
        return y + model.table

    def between(stack, step):
        stack.model.layers[0].p = 0.5 if step < 5 else 0.1

    def build():
        return Model(caching, nn.Dropout())

    expected = trained(build, records=False, between=between)[0]
    assert trained(build, records=True, trust=Trust(STEPS), between=between) == (expected, [0, 1, 5], None)


def test_a_change_is_seen_through_a_proxy():
    tensor = torch.zeros(2)
    owner = types.SimpleNamespace(seen=weakref.proxy(tensor))
    before = marks_of(owner)
    assert is_same(before, marks_of(owner))
    tensor += 1
    assert not is_same(before, marks_of(owner))


def test_a_longer_birth_is_compared_again():
    expected = trained(ending(counting_globally), records=False)[0]
    assert trained(ending(counting_globally), records=True, trust=Trust(4))[0] == expected


@pytest.mark.slow
def test_a_branch_by_torch_cond():
    build = ending(lambda model, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)))
    assert trained(build, records=True)[0] == trained(build, records=False)[0]


def test_a_parametrized_model_is_let_go():
    made = weakref.WeakSet()

    def normed():
        made.add(layer := nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))
        return layer

    trained(layered(normed), records=True)
    gc.collect()
    assert not made


def test_a_batchs_keys_may_come_in_any_order_and_its_tensors_have_gradients(tmp_path):
    def evolved(name, order, has_gradient):
        members = f"""
        def draw_batch(self, traits, rng):
            batch = {{"x": torch.randn(9, 4, requires_grad={has_gradient}), "y": torch.randn(9, 4)}}
            return dict(list(batch.items())[::{order} if rng.random() < 0.5 else 1])
        def batch_loss(self, model, batch): return (model(batch["x"]) - batch["y"]).square().mean()
        """
        return support.genealogy(
            own.evolved(tmp_path / name, members, above("cnn"), **SETTINGS | {"development.steps": 6})
        )

    assert evolved("odd", -1, True) == evolved("plain", 1, False)


def test_a_large_step_is_not_kept(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_BYTES", 2**12)
    found, called, obstacle = trained(REPEATED["norms"], records=True)
    assert (found, called) == trained(REPEATED["norms"], records=False)[:2] and "MiB" in obstacle


@pytest.mark.parametrize("model", ["cnn", "transformer"])
def test_a_run_has_the_same_bits_with_recordings_without_and_alone(tmp_path, monkeypatch, model):
    def evolved(name, more=""):
        members = f"""
        stack_size = 3
        {more}
        def batch_loss(self, model, batch):
            with open({str(tmp_path / f"{name}.log")!r}, "a") as log: log.write(".")
            return Plain.batch_loss(self, model, batch)
        """
        run = own.evolved(tmp_path / name, members, above(model, 0.2), **SETTINGS | {"development.steps": 6})
        return run, support.genealogy(run), (tmp_path / f"{name}.log").stat().st_size

    monkeypatch.setattr(inspection, "dependence", lambda organism: [])  # Only the births' calls count.
    (run, rows, calls), (_, expected, all_calls) = evolved("on"), evolved("off", "stack_recording = False")
    assert rows == expected and calls < all_calls / 2 and evo.replay(run, 14)["equal"]
    monkeypatch.setattr(worker, "_stacks", lambda births, organism: ([birth] for birth in births[::-1]))
    assert evolved("alone")[1] == expected


@pytest.mark.parametrize("more", ["", "def optimizer(self, m, t): return torch.optim.SGD(m.parameters())"])
def test_a_diverged_row_has_the_bits_of_calls_and_leaves_the_others_their_recording(tmp_path, more):
    def evolved(name, records):
        members = f"""
        stack_size, stack_recording = 3, {records}
        {more}
        def build(self):
            return nn.Sequential(nn.Linear(4, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))
        def draw_batch(self, traits, rng):
            x = Plain.draw_batch(self, traits, rng)
            x[0, 0] = np.nan if traits["k"] == 0.8 and rng.random() < 0.3 else 0
            return x
        def batch_loss(self, model, x):
            with open({str(tmp_path / f"{name}.log")!r}, "a") as log: log.write(".")
            return Plain.batch_loss(self, model, x)
        """
        settings = {"generations": 0, "population.size": 9, "development.steps": 30}
        run = own.evolved(tmp_path / name, members, idioms.ABOVE, **settings, **{"traits.k": grid})
        return run, (tmp_path / f"{name}.log").stat().st_size

    grid = idioms.SETTINGS["traits.k"]
    (run, calls), (plain, all_calls) = evolved("on", True), evolved("off", False)
    assert [repr(row) for row in support.genealogy(run)] == [repr(row) for row in support.genealogy(plain)]
    assert all_calls - calls == 2 * 29 and evo.replay(run, 7)["equal"]


def test_a_users_error_in_a_repeated_step_is_theirs(tmp_path):
    members = """
    def build(self): return nn.Embedding(3, 1)
    def train(self, lives):
        DRAWN.clear()
        Plain.train(self, lives)
    def draw_batch(self, traits, rng):
        DRAWN.append(None)
        return 3 * (len(DRAWN) > 20)
    def batch_loss(self, model, batch): return model(batch).sum()
    """
    with pytest.raises(evo.RunFailed, match="index out of range") as caught:
        own.evolved(tmp_path, members, f"DRAWN = []\n{above()}", **SETTINGS | {"development.steps": 9})
    assert "cannot be stacked" not in str(caught.value)
