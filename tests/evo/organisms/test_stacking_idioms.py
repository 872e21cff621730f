"""What people write in a loss or an optimiser: a stack does as the plain loop, or says that it does not."""

import copy
import itertools
import json
import textwrap

import numpy as np
import pytest
import torch
from torch import nn

import evo
from evo.engine import worker
from evo.organisms.stacking.stack import Stack
from tests import own, support
from tests.evo.organisms.stacking import above

ABOVE = """
from collections import deque

class Plain(evo.Stacked):
    def build(self):
        return nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(), nn.Linear(6, 1))

    def draw_batch(self, traits, rng):
        return rng.standard_normal((8, 4), dtype="float32")

    def batch_loss(self, model, x):
        return (model(x) - x.sum(1, keepdim=True).sin()).square().mean()

    def evaluation_batches(self):
        return torch.linspace(-2, 2, 48).sin().view(12, 4).split(8)

def built(**attributes):
    model = Plain.build(None)
    for name, value in attributes.items():
        setattr(model, name, value)
    return model

def hooked(optimizer, hook):
    optimizer.register_step_post_hook(torch.no_grad()(lambda *_: hook()))
    return optimizer
"""
SETTINGS = {
    "generations": 1,
    "population.size": 3,
    "traits.k": {"low": 0.1, "high": 0.9, "grid": [0.2, 0.8, 0.4]},
    "development": {"steps": 6, "lr": 0.02},
    "optimizer.clip_norm": 0.5,
}
SAME = {
    "a penalty on what trains": """
    def build(self): return built(frozen=nn.Parameter(torch.ones(2), requires_grad=False))
    def batch_loss(self, model, x):
        penalty = sum(p.square().sum() for p in model.parameters() if p.requires_grad)
        return Plain.batch_loss(self, model, x) + penalty
    """,
    "a refilled batch": """
    def draw_batch(self, traits, rng):
        return vars(self).setdefault("room", torch.empty(8, 4)).fill_(traits["k"])
    """,
    "a batch reshaped in place": """
    def batch_loss(self, model, x): return Plain.batch_loss(self, model, x.unsqueeze_(0)[0])
    def evaluation_batches(self): return [np.eye(4, dtype="float32")]
    def batch_metrics(self, model, x): return {"loss": Plain.batch_loss(self, model, x), "count": len(x)}
    """,
    "a counter": """
    def build(self): return built(calls=0)
    def batch_loss(self, model, x):
        model.calls += model.training
        return Plain.batch_loss(self, model, x * (1 + model.calls / 5))
    """,
    "a term kept in an attribute": """
    def batch_loss(self, model, x):
        model.term = model[0](x).square().mean()
        return Plain.batch_loss(self, model, x) + model.term
    """,
    "caches": """
    def build(self):
        model = built(table=None)
        model.register_buffer("late", None, persistent=False)
        model.register_buffer("growing", torch.empty(0), persistent=False)
        return model
    def batch_loss(self, model, x):
        if model.table is None:
            model.table, model.late, model.growing = torch.arange(12.0).sin().split(4)
            model.register_buffer("new", torch.ones(4), persistent=False)
        return Plain.batch_loss(self, model, x + model.table + model.late + model.growing + model.new)
    """,
    "a layer that a trait freezes": """
    def optimizer(self, model, traits):
        model[0].requires_grad_(traits["k"] > 0.5)
        return torch.optim.Adam(model.parameters())
    """,
    "an optimiser of one layer": """
    def optimizer(self, model, traits): return torch.optim.SGD(model[2].parameters())
    """,
    "an average that the optimiser keeps": """
    def build(self):
        pair = [nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)) for _ in range(2)]
        return nn.ModuleList([pair[0], pair[1].requires_grad_(False)])
    def batch_loss(self, model, x): return Plain.batch_loss(self, model[not model.training], x)
    def optimizer(self, model, traits):
        def follow():
            for new, old in zip(*(half.state_dict().values() for half in model)):
                old.copy_(old + traits["k"] * (new - old))
        return hooked(torch.optim.Adam(model[0].parameters()), follow)
    """,
    "a padded encoder": """
    def build(self):
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 5, 0.0, batch_first=True), 1)
    def optimizer(self, model, traits): return torch.optim.SGD(model.parameters())
    def batch_loss(self, model, x):
        padding = (torch.arange(len(x)) > 1 + (x[0, 0] > 0))[None]
        return model(x[None], src_key_padding_mask=padding)[0, :2, 0].square().mean()
    """,
    "counters that change in place": """
    def build(self):
        return built(counts={"a": [0]}, steps=torch.zeros(()), seen=np.zeros(1), last=deque([], 2))
    def batch_loss(self, model, x):
        if model.training:
            model.counts["a"][0] += 1
            model.steps.add_(1), np.add(model.seen, 1, out=model.seen), model.last.append(model.seen.item())
        total = model.counts["a"][0] + model.steps + model.seen.item() + sum(model.last)
        return Plain.batch_loss(self, model, x * (1 + total / 20))
    """,
    "a counter that the optimiser reads": """
    def build(self): return built(steps=0)
    def batch_loss(self, model, x):
        model.steps += model.training
        return Plain.batch_loss(self, model, x)
    def optimizer(self, model, traits):
        return hooked(torch.optim.Adam(model.parameters()), lambda: model[0].bias.add_(model.steps / 10))
    """,
    "a hook's features, and a history": """
    def build(self):
        features, model = {}, built(history=[])
        model.features = features
        model[0].register_forward_hook(lambda _, x, y: features.update(first=y))
        return model
    def batch_loss(self, model, x):
        loss = Plain.batch_loss(self, model, x) + model.features["first"].square().mean()
        model.history += [loss.detach()] * 20
        return loss + len(model.history) / 100
    def optimizer(self, model, traits): return torch.optim.Adam(model.parameters())
    """,
    "caches behind a flag": """
    def build(self):
        model = built(is_ready=False)
        model.register_buffer("rates", torch.arange(4.0))
        model.register_buffer("mask", None, persistent=False)
        return model
    def batch_loss(self, model, x):
        if not model.is_ready:
            model.is_ready, model.turned = True, (model.rates.cos(),)
            model.mask = torch.empty(4, 4).fill_(1.0).triu_()
            model.prior, model.last = torch.distributions.Normal(0.0, 1.0), nn.Tanh()
        y = model[2](model.last(model[0](x @ model.mask + model.turned[0])))
        return -model.prior.log_prob(y).mean()
    """,
    "a state that is carried on": """
    def build(self): return built(state=torch.zeros(6))
    def batch_loss(self, model, x):
        hidden = model[0](x) + (model.state if model.training else 0)
        model.state = hidden.detach().mean(0)
        return (model[2](hidden) - 1).square().mean()
    """,
    "a map left by build": """
    def build(self): model = built(); model.seen = model[0](torch.ones(4)).detach(); return model
    """,
    "weight_norm on a GRU": """
    def build(self): return nn.utils.parametrizations.weight_norm(nn.GRU(4, 3), "weight_hh_l0")
    def batch_loss(self, model, x): return (model(x)[0] - x[:, :3]).square().mean()
    """,
    "a derivative by the input": """
    def batch_loss(self, model, x):
        force = torch.func.grad(lambda x: x.square().sum())(x)
        slope = torch.func.vmap(torch.func.jacrev(lambda x: model(x).tanh()))(x)[:, 0]
        return (slope - force).square().mean()
    """,
    "channels last": """
    def build(self):
        layers = nn.Conv2d(1, 4, 2), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.Conv2d(4, 1, 1)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)
    def batch_loss(self, model, x): return (model(x.repeat(1, 3).view(-1, 1, 3, 4)) - 1).square().mean()
    def optimizer(self, model, traits): return torch.optim.SGD(model.parameters())
    """,
    "a model that knows its organism": """
    def build(self): return built(owner=self)
    def batch_loss(self, model, x):
        self.unread = iter(i for i in "abc")
        return Plain.batch_loss(model.owner, model, x)
    """,
    "a sparse graph": """
    def build(self): return built(edges=torch.ones(6, 6).triu().to_sparse())
    def batch_loss(self, model, x): return model[2](torch.sparse.mm(model.edges, model[0](x).T).T).std()
    def optimizer(self, model, traits): return torch.optim.SGD(model.parameters())
    """,
    "an LSTM": """
    def build(self): return nn.LSTM(4, 3, 2)
    def batch_loss(self, model, x): return (model(x)[0] - x[:, :3]).square().mean()
    """,
}


def evolved(folder, members, more="", **settings):
    return own.evolved(folder, f"{textwrap.dedent(members)}\n{more}", ABOVE, **SETTINGS | settings)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.filterwarnings("error:An output with one or more elements was resized", "error:in a stack")
@pytest.mark.parametrize("members", SAME.values(), ids=SAME)
def test_a_stack_does_as_the_plain_loop_whoever_is_in_it(tmp_path, monkeypatch, members):
    plain = support.genealogy(evolved(tmp_path / "plain", members, "stack_size = 1"))
    for way in ("stack_evaluation = True", "stack_evaluation = False"):
        rows = support.genealogy(evolved(tmp_path / way[19:], members, way))
        assert [row["risk"] for row in rows] == pytest.approx([row["risk"] for row in plain], rel=1e-4)
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_stacks", lambda births, organism: ([birth] for birth in births))
            assert support.genealogy(evolved(tmp_path / f"alone {way[19:]}", members, way)) == rows


REFUSED = {
    "def loss(self, *given): return 2 * Plain.loss(self, *given)": r"would not call its loss\(\)",
    """
    def build(self): model = built(); model.decayed = [model[2].weight]; return model
    def batch_loss(self, model, x): return Plain.batch_loss(self, model, x) + model.decayed[0].sum()
    """: "takes 2.weight from a list",
    "def build(self): return built(order=torch.randperm(9).tolist())": "order of the model differs",
    """
    def build(self): return built(masks={'a': [torch.rand(4)]})
    def batch_loss(self, model, x): return model(x * torch.cat(model.masks['a'])).sum()
    """: "masks of the model differs",
    """
    def batch_loss(self, model, x): return model(x * getattr(model, "scale", 1)).sum()
    def optimizer(self, model, traits):
        model.scale = torch.tensor(traits["k"])
        return torch.optim.Adam(model.parameters())
    """: "scale of the model differs: put its trait into the batch",
    """
    def build(self): return built(scale=torch.ones(()))
    def batch_loss(self, model, x): return model(x * model.scale).sum()
    def optimizer(self, model, traits):
        return hooked(torch.optim.Adam(model.parameters()), lambda: model.scale.mul_(traits["k"]))
    """: "scale of the model differs: put",
    """
    def batch_loss(self, model, x): model.last = model(x).sum(); return model.last
    def optimizer(self, model, traits):
        return hooked(torch.optim.Adam(model.parameters()), lambda: model[0].bias.add_(model.last))
    """: "is used after that has returned",
    """
    def batch_loss(self, model, x):
        return model(x + vars(self).setdefault("shift", torch.empty(4).zero_())).sum()
    """: "a cache on the organism",
    "def batch_loss(self, m, x): m.steps = (i for i in 'a'); return m(x).sum()": "steps .* cannot be copied",
    """
    def build(self):
        model = built()
        model.register_buffer("edges", torch.eye(3).to_sparse(), persistent=False)
        return model
    """: "edges is sparse",
    "def build(self): return torch.jit.script(built())": "compiled by torch.jit",
    "def build(self): m = built(); m[1].register_full_backward_hook(print); return m": "1 has a hook",
    """
    def batch_loss(self, model, x):
        if (y := model(x)).requires_grad: y.register_hook(torch.neg)
        return y.sum()
    """: "puts a hook",
    "def batch_loss(self, model, x): return model(torch.poisson(x.abs())).sum()": "Poisson samples",
    "def batch_loss(self, m, x): return torch.distributions.Gamma(m(x).exp(), 1).rsample().sum()": "gamma",
    """
    def optimizer(self, model, traits):
        model[1].negative_slope = traits["k"]
        return torch.optim.Adam(model.parameters())
    """: "negative_slope of 1 differs: put its trait into the batch",
    """
    def optimizer(self, model, traits):
        change = lambda: setattr(model[1], "negative_slope", traits["k"])
        return hooked(torch.optim.Adam(model.parameters()), change)
    """: "negative_slope of 1 differs",
    """
    def optimizer(self, model, traits):
        model[1] = nn.Tanh() if traits["k"] > 0.5 else nn.Sigmoid()
        return torch.optim.Adam(model.parameters())
    """: "1 is not always a Sigmoid",
    """
    def build(self): return built(last=nn.Linear(1, 1).requires_grad_(False))
    def optimizer(self, model, traits): return torch.optim.Adam(model.requires_grad_().parameters())
    """: r"trains last.weight, which build\(\) has frozen",
    """
    def optimizer(self, model, traits):
        model[2] = nn.Linear(6, 1)
        return torch.optim.Adam(model.parameters())
    """: "replaces 2.weight",
    """
    def draw_batch(self, traits, rng): return {"x": torch.ones(8, 4), "share": max(0, 0.5 - traits["k"])}
    def batch_loss(self, model, batch): return model(batch["x"]).sum()
    """: r"batch\['share'\] is torch.float32 or torch.int64",
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(("members", "cause"), REFUSED.items(), ids=range(len(REFUSED)))
def test_a_limit_of_stacks_fails_the_run_and_never_selects(tmp_path, members, cause):
    with pytest.raises(evo.RunFailed, match=f"cannot be stacked, as .*{cause}.*stack_size = 1"):
        evolved(tmp_path, members, **{"development.on_error": "record"})


def test_activation_checkpointing_is_named(tmp_path):
    members = """
    def batch_loss(self, model, x):
        from torch.utils.checkpoint import checkpoint
        return checkpoint(model, x, use_reentrant=False).sum()
    """
    with pytest.raises(evo.RunFailed, match=r"cannot be stacked, as .*activation checkpointing"):
        evolved(tmp_path, members)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ("def batch_metrics(self, model, x): return {'loss': model(x).mean().item()}", r"\.item\(\)"),
        (SAME["a penalty on what trains"] + SAME["a layer that a trait freezes"], "which parameters train"),
    ],
)
def test_what_only_evaluation_cannot_stack_names_its_own_switch(tmp_path, members, cause):
    with pytest.raises(evo.RunFailed, match=f"{cause}.*With stack_evaluation = False"):
        evolved(tmp_path, members, "stack_evaluation = True")


def test_an_error_that_training_brings_about_is_the_users(tmp_path):
    members = """
    def build(self): return nn.ParameterDict({"scale": torch.full((), 0.05)})
    def batch_loss(self, model, x): return torch.distributions.Normal(0.0, model["scale"]).entropy()
    """
    with pytest.raises(evo.RunFailed, match="Expected parameter scale") as caught:
        evolved(tmp_path, members)
    assert "cannot be stacked" not in str(caught.value)


ONE_FAILS = {
    "draw": "def draw_batch(self, traits, rng): return np.eye(4, dtype='f') * (1 / (traits['k'] - 0.8))",
    "optimiser": """
    def optimizer(self, model, traits): return torch.optim.SGD(model.parameters(), momentum=0.5 - traits["k"])
    """,
    "step": """
    def optimizer(self, model, traits):
        return hooked(torch.optim.SGD(model.parameters()), lambda: 1 / (traits["k"] - 0.8))
    """,
    "loss": """
    def draw_batch(self, traits, rng): return int(10 * traits["k"])
    def batch_loss(self, model, x): return nn.functional.embedding(x, model[0].weight).sum()
    def evaluation_batches(self): return [0]
    """,
}


@pytest.mark.parametrize("members", ONE_FAILS.values(), ids=ONE_FAILS)
def test_an_error_in_one_row_names_that_individual_and_its_traits(tmp_path, members):
    with pytest.raises(evo.RunFailed, match=r"^individual 1 [^:]*failed: ") as caught:
        evolved(tmp_path, members)
    assert " or " not in str(caught.value).partition(":")[0]
    assert "failed with k = 0.8" in support.in_process("log", tmp_path / "run")


@pytest.mark.parametrize("size", ["0", "-1", "None"])
def test_a_stack_size_below_one_is_refused(tmp_path, size):
    with pytest.raises(evo.InputError, match=f"stack_size must be a number of 1 or more, not {size}"):
        own.create(tmp_path, f"stack_size = {size}", ABOVE)


STASHING = """
def draw_batch(self, traits, rng):
    self.k = traits["k"]
    return Plain.draw_batch(self, traits, rng)
def batch_loss(self, model, x):
    return Plain.batch_loss(self, model, x * self.k if model.training else x)
"""
OTHERWISE = {
    "a trait kept on the organism": STASHING,
    "a test of types, with dropout": """
    def batch_loss(self, model, x):
        penalty = sum(p.square().sum() for p in model.parameters() if isinstance(p, nn.Parameter))
        return Plain.batch_loss(self, model, nn.functional.dropout(x, 0.5, model.training)) + penalty
    """,
    "a closure": """
    def build(self): shift = torch.randn(4); return built(shifted=lambda x: x + shift)
    def batch_loss(self, model, x): return Plain.batch_loss(self, model, model.shifted(x))
    """,
}


@pytest.mark.parametrize("members", OTHERWISE.values(), ids=OTHERWISE)
def test_any_other_difference_in_the_gradient_is_warned_of(tmp_path, members):
    (said,) = support.warnings_of(evolved, tmp_path / "stacked", members)
    assert said.startswith("in a stack, a model's gradient is off the plain loop's by")
    assert not support.warnings_of(evolved, tmp_path / "plain", members, "stack_size = 1")


@pytest.mark.parametrize("model", ["mlp", "cnn", "transformer", "odd"])
@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_rounding_and_dropout_are_not_warned_of(tmp_path, model, noise):
    settings = {"generations": 0, "traits.scale": {"low": 0.5, "high": 1.5}}
    assert own.warnings(tmp_path, "pass", above(model, noise), **settings) == []


def test_nor_is_autocast(tmp_path):
    members = """
    def build(self):
        layers = (part for _ in range(4) for part in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()))
        return nn.Sequential(nn.Linear(4, 64), *layers, nn.Linear(64, 1))
    def batch_loss(self, model, x):
        with torch.autocast("cpu", torch.bfloat16): return Plain.batch_loss(self, model, x)
    """
    assert not support.warnings_of(evolved, tmp_path, members)


@pytest.mark.slow
def test_check_finds_that_a_row_depends_on_a_later_one(tmp_path):
    config = own.write(tmp_path, STASHING, ABOVE, **SETTINGS)
    found = json.loads(support.in_process("check", config, "--json", status=1))
    assert found["problem"].startswith("a child comes out differently when it is made alone")


def test_each_row_has_its_own_samples_of_a_distribution():
    def loss(model, _):
        normal = torch.distributions.Normal(model["zero"].detach(), 1.0)
        return model["zero"] @ (normal.rsample() + torch.empty(2000).uniform_(-1, 1))

    torch.manual_seed(0)
    stack = Stack({row: nn.ParameterDict({"zero": torch.zeros(2000)}) for row in range(3)}, 3)
    (samples,) = stack.gradients(loss, ())
    assert np.cov(samples) == pytest.approx(np.eye(3) * (1 + 1 / 3), abs=0.15)


LAYERS = [
    (kind, {"num_layers": 2, "bias": bias, "bidirectional": both, "batch_first": not both, **more})
    for kind, more in (
        (nn.LSTM, {}),
        (nn.LSTM, {"proj_size": 2}),
        (nn.GRU, {}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu"}),
    )
    for bias, both in itertools.product((True, False), repeat=2)
]
CELLS = [(nn.LSTMCell, {}), (nn.GRUCell, {}), (nn.RNNCell, {"bias": False, "nonlinearity": "relu"})]


@pytest.mark.parametrize(("kind", "options"), LAYERS + CELLS)
def test_recurrent_layers_have_torchs_gradients(monkeypatch, kind, options):
    def loss(model, x):
        if isinstance(model, nn.RNNCellBase):
            outputs = model(x[1], model(x[0]))
        else:
            model.flatten_parameters()
            outputs = model(x, model(x.flip(0))[1]), model(x[0])
        parts = torch.utils._pytree.tree_leaves(outputs)
        return sum((part.flatten() * torch.arange(part.numel()).sin()).sum() for part in parts)

    # As on a GPU.
    monkeypatch.setattr(
        nn.RNNBase, "flatten_parameters", lambda self: [w.data_ptr() for w in self._flat_weights]
    )
    torch.manual_seed(0)
    models, x = [kind(4, 3, **options).double() for _ in range(2)], torch.randn(2, 3, 5, 4).double()
    found = Stack(dict(enumerate(copy.deepcopy(models))), 2).gradients(loss, x)
    for row, model in enumerate(models):
        expected = torch.autograd.grad(loss(model, x[row]), list(model.parameters()))
        torch.testing.assert_close([gradient[row] for gradient in found], list(expected))


def test_a_recurrent_layer_drops_out_between_its_layers_alone():
    def outputs(model):
        x = torch.ones(2, 5, 4)
        return Stack({0: model}, 2).call(lambda model, x: model(x)[0], x, "different")

    torch.manual_seed(0)
    first, second = outputs(layer := nn.GRU(4, 8, 2, dropout=0.5))
    assert first.all() and not torch.allclose(first, second)
    torch.testing.assert_close(*outputs(layer.eval()))
