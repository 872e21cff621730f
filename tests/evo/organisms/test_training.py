"""Users' own training code does what its author wrote."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import evo
from evo.config import Config
from evo.organisms.optimizers import AuthorsOptimizer
from evo.organisms.seeding import seed_globals
from evo.randomness import stream
from tests import own, support

ALONE = {"population.size": 1}
CPU = torch.device("cpu")
CONVNET = """
def build(self):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4).eval(), nn.ReLU())
    neck = nn.Sequential(nn.Conv2d(4, 4, 2), nn.Flatten())
    head = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))
    return nn.Sequential(backbone, neck, head).to(memory_format=torch.channels_last)

def optimizer(self, model, traits):
    groups = [{"params": part.parameters(), "lr": lr} for part, lr in zip(model, (0, 0.0025, 0.01))]
    groups[1]["weight_decay"] = 0
    return torch.optim.AdamW(groups, fused=True)

def loss(self, model, traits, rng):
    x = torch.from_numpy(rng.standard_normal((8, 3, 5, 5), dtype="float32"))
    return (model(x) - x.mean((1, 2, 3))[:, None]).square().mean()

def evaluate(self, model, traits):
    return {"loss": self.loss(model, traits, np.random.default_rng(0))}
"""


def equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def author(members):
    """The class's methods, for a loop that knows nothing of the engine."""
    names = {}
    exec(own.PLAIN + "class Mine(Plain):\n" + members.replace("\n", "\n    "), names)
    return object.__new__(names["Mine"])


def test_a_run_of_one_equals_a_bare_loop_with_groups_a_frozen_batchnorm_dropout_and_a_schedule(tmp_path):
    schedule = {"steps": 5, "lr": 0.01, "schedule": "cosine", "schedule_over": "run", "warmup": 3}
    settings = {
        "development": schedule,
        "optimizer": {"inherit": True, "weight_decay": 0.1, "clip_norm": 1.0},
    }
    run = own.evolved(tmp_path, CONVNET, generations=3, **ALONE, **settings)

    mine = author(CONVNET)
    seed_globals(stream(0, "build"), CPU)
    model = mine.build()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = mine.optimizer(model, {})
    optimizer.param_groups[0]["weight_decay"] = optimizer.param_groups[2]["weight_decay"] = 0.1
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 3, 1) * (1 + math.cos(math.pi * step / 20)) / 2
    )
    for generation in range(4):  # Only the seeds know of generations.
        rng = stream(0, "train", generation)
        seed_globals(stream(0, "dropout", generation), CPU)
        for _ in range(5):
            mine.loss(model, {}, rng).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    trained = own.tensors(run, 3)
    assert equal(trained, model.state_dict())
    assert [name for name in start if torch.equal(start[name], trained[name])] == [
        name for name in start if name.startswith("0.")
    ]


@pytest.mark.parametrize(
    ("scheduler", "returned"),
    [
        ("StepLR(optimizer, 2, 0.5)", True),
        ("OneCycleLR(optimizer, 0.05, total_steps=7)", True),
        ("LambdaLR(optimizer, lambda step: step / 6)", True),
        ("CyclicLR(optimizer, 1e-4, 0.05, 3)", True),
        ("CosineAnnealingLR(optimizer, 6)", False),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_scheduler_of_their_own_works(tmp_path, scheduler, returned):
    members = f"""
def optimizer(self, model, traits):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    self.scheduler = torch.optim.lr_scheduler.{scheduler}
    return {"optimizer, self.scheduler" if returned else "optimizer"}

def loss(self, model, traits, rng):
    {"" if returned else "self.scheduler.step()"}
    return Plain.loss(self, model, traits, rng)
"""
    said = own.warnings(tmp_path, members, generations=0, **ALONE, **{"development.steps": 6})
    assert [("does not return" in message) for message in said] == ([] if returned else [True])
    mine, rng = author(members), stream(0, "train")
    seed_globals(stream(0, "build"), CPU)
    model = mine.build()
    mine.optimizer(model, {})
    for _ in range(6):
        mine.loss(model, {}, rng).backward()
        mine.scheduler.optimizer.step()
        model.zero_grad()
        if returned:
            mine.scheduler.step()
    assert equal(own.tensors(tmp_path / "run", 0), model.state_dict())


def test_rates_set_by_hand_on_an_optimiser_without_any_stand():
    model, optimizer = managed(lambda w, b, t: torch.optim.SGD([b], lr=0), {})
    nn.init.zeros_(model.bias)
    for rate in (0.25, 0, 1):
        optimizer.groups[0]["lr"] = rate
        optimizer.step(9.0, lambda: model.bias.sum().backward())
    assert model.bias.item() == -1.25


@pytest.mark.parametrize(
    ("made", "in_loss", "words"),
    [
        (
            "o = SGD(ps, lr=1.0); return [o], [LambdaLR(o, lambda step: 0.01)]",
            "pass",
            "to 0.01 times the run's",
        ),
        ("self.o = SGD(ps); return self.o", "self.o.param_groups[0]['lr'] = 0.01", "to 10 times the run's"),
        (
            "return SGD([{'params': ps[:1]}, {'params': ps[1:], 'lr': 1}], lr=traits['lr'])",
            "pass",
            "are scaled",
        ),
        ("return SGD(ps)", "traits['weight_decay']", "its optimiser gets it too"),
        ("return SGD(ps, lr=traits['lr'], weight_decay=traits['weight_decay'])", "pass", None),
    ],
)
def test_rates_or_decay_that_the_author_cannot_have_meant_are_reported_once(tmp_path, made, in_loss, words):
    members = f"""
    def optimizer(self, model, traits): ps = list(model.parameters()); {made}
    def loss(self, model, traits, rng): {in_loss}; return Plain.loss(self, model, traits, rng)
    """
    above = "from torch.optim import SGD\nfrom torch.optim.lr_scheduler import LambdaLR\n"
    traits = {name: {"low": 0.001, "high": 0.002} for name in ("lr", "weight_decay")}
    said = own.warnings(tmp_path, members, above, traits=traits, **{"development.lr": 0.001})
    assert [words in message for message in said] == ([True] if words else [])


def test_a_scheduler_that_needs_a_metric_is_refused_with_the_way(tmp_path):
    members = """
    def optimizer(self, model, traits):
        optimizer = torch.optim.SGD(model.parameters())
        return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    """
    with pytest.raises(evo.RunFailed, match=r"ReduceLROnPlateau needs a metric.*step it yourself in loss"):
        own.evolved(tmp_path, members)


def managed(make, traits, **settings):
    model = nn.Linear(2, 1)
    return model, AuthorsOptimizer(lambda m, t: make(m.weight, m.bias, t), model, traits, Config(**settings))


@pytest.mark.parametrize(
    ("rates", "steps"),
    [((0, None), (0, 0.5)), ((1e-4, 1e-2), (0.005, 0.5)), ((3, 3), (0.5, 0.5)), ((0, 0), (0.5, 0.5))],
)
def test_groups_keep_their_ratios_with_the_fastest_at_the_runs_rate(rates, steps):
    def make(weight, bias, _):
        groups = zip((weight, bias), rates, strict=True)
        return torch.optim.SGD([{"params": [p]} | ({} if lr is None else {"lr": lr}) for p, lr in groups])

    model, optimizer = managed(make, {})
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    for _ in range(2):
        optimizer.step(0.5, lambda: model(torch.ones(2)).sum().backward())
    assert (-model.weight[0, 0].item() / 2, -model.bias.item() / 2) == pytest.approx(steps)


SGD, ADAMW, OFF = torch.optim.SGD, torch.optim.AdamW, {"weight_decay": 0}


@pytest.mark.parametrize(
    ("make", "decays"),
    [
        (lambda w, b, t: SGD([w, b]), [0.2]),
        (lambda w, b, t: SGD([{"params": [w]}, {"params": [b]} | OFF]), [0.2, 0]),
        (lambda w, b, t: SGD([{"params": [w], "lr": 1}, {"lr": 1, **OFF, "params": [b]}]), [0.2, 0]),
        (lambda w, b, t: torch.optim.Adam([{"params": [w]}, {"params": [b], "lr": 1} | OFF]), [0.2, 0]),
        (lambda w, b, t: ADAMW([{"params": [w]}, {"params": [b]} | OFF]), [0.2, 0]),
        (lambda w, b, t: SGD([{"params": [w], "weight_decay": 1e-4}, {"params": [b]}]), [0.2, 0]),
        (lambda w, b, t: ADAMW([{"params": [w]}, {"params": [b], "weight_decay": 0.005}]), [0.2, 0.1]),
        (lambda w, b, t: SGD([w, b], weight_decay=t["weight_decay"] / 10), [0.02]),
    ],
)
def test_weight_decay_reaches_the_groups_that_were_not_exempted(make, decays):
    _, optimizer = managed(make, {"weight_decay": 0.2})
    assert [group["weight_decay"] for group in optimizer.groups] == pytest.approx(decays)


def test_without_a_trait_the_setting_or_else_the_authors_decay_holds():
    def make(weight, bias, _):
        return SGD([weight, bias], weight_decay=0.3)

    assert managed(make, {})[1].groups[0]["weight_decay"] == 0.3
    assert managed(make, {}, optimizer={"weight_decay": 0.1})[1].groups[0]["weight_decay"] == 0.1


def test_the_trait_weight_decay_shrinks_weights_under_plain_sgd(tmp_path):
    members = """
    def optimizer(self, model, traits): return torch.optim.SGD(model.parameters())
    def loss(self, model, traits, rng): return 0 * Plain.loss(self, model, traits, rng)
    """
    decay = {"traits.weight_decay": {"low": 0, "high": 2, "initial": 2, "sigma": 0}}
    run = own.evolved(tmp_path, members, **ALONE, **decay)
    torch.testing.assert_close(own.tensors(run, 1)["0.weight"], own.tensors(run, 0)["0.weight"] * 0.9**3)


@pytest.mark.parametrize(
    ("built", "batches"),
    [
        ("frozen.eval(); return model", [0, 9]),
        ("return model.eval()", [9, 9]),
        ("return model", [9, 9]),
        ("model.eval()[2].train(); return model", [0, 9]),
    ],
)
def test_a_part_in_eval_mode_stays_so_but_a_whole_model_trains(tmp_path, built, batches):
    members = f"""
    def build(self):
        frozen = nn.BatchNorm1d(8)
        model = nn.Sequential(nn.Linear(4, 8), frozen, nn.BatchNorm1d(8), nn.Linear(8, 1))
        {built}
    """
    last = own.tensors(own.evolved(tmp_path, members, **ALONE), 2)
    assert [last[f"{index}.num_batches_tracked"].item() for index in (1, 2)] == batches
    assert bool(last["1.running_mean"].any()) == bool(batches[0])


COUNTING = (
    """
class Counting(torch.optim.Optimizer):
    """
    + '"""State as optimisers outside torch keep it: Python numbers, a list, and a copy in another type."""'
    + """

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p] or {"steps": 0, "scale": 0.1, "past": [], "sum": p.double() * 0}
            self.state[p] = state
            state["past"].append(p.grad.clone())
            state["sum"] += p.grad.double() / 3
            state["steps"], state["scale"] = state["steps"] + 1, state["scale"] * 0.9
            assert type(state["steps"]) is int and state["sum"].dtype is torch.float64
            p -= (state["scale"] * (state["sum"] + state["past"][0]) / state["steps"]).float()

"""
)


@pytest.mark.parametrize(
    "optimizer", ["torch.optim.AdamW(model.parameters(), fused=True)", "Counting(model.parameters())"]
)
def test_an_inherited_optimiser_goes_on_exactly(tmp_path, optimizer):
    members = f"""
    def build(self): return nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    def optimizer(self, model, traits): return {optimizer}
    def loss(self, model, *_): return model(torch.arange(75.0).view(1, 3, 5, 5).sin()).square().mean()
    def evaluate(self, model, traits): return {{"loss": self.loss(model, traits, None)}}
    """
    settings = ALONE | {"optimizer.inherit": True}
    whole = own.evolved(
        tmp_path / "a", members, COUNTING, generations=0, **settings, **{"development.steps": 9}
    )
    parts = own.evolved(tmp_path / "b", members, COUNTING, generations=1, **settings)
    evo.evolve(parts, generations=2)
    assert equal(own.tensors(whole, 0), own.tensors(parts, 2))


def test_inherited_moments_follow_their_parameter_when_a_trait_changes_the_groups():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    parent = AuthorsOptimizer(lambda m, _: torch.optim.Adam(m.parameters()), model, {}, Config())
    parent.step(0.1, lambda: model(torch.ones(2)).square().sum().backward())
    child = AuthorsOptimizer(lambda m, _: torch.optim.Adam(m[1].parameters()), model, {}, Config())
    child.restore(parent.state())
    assert equal(child.optimizer.state[model[1].weight], parent.optimizer.state[model[1].weight])


def with_state(value, step, read):
    return f"""
class Counter(nn.Linear):
    state = None
    def get_extra_state(self): return {value} if self.state is None else self.state
    def set_extra_state(self, state): self.state = state
    def forward(self, x):
        state = self.state = self.get_extra_state()
        if self.training:
            {step}
        self.count = {read}
        return super().forward(x)

"""


COUNTED = """
def build(self): return Counter(4, 1)
def evaluate(self, model, traits): return Plain.evaluate(self, model, traits) | {"count": model.count}
"""


@pytest.mark.parametrize(
    "module",
    [
        with_state("torch.zeros(())", "state += 1", "state"),
        with_state("torch.zeros(0)", "state = self.state = torch.zeros(len(state) + 1)", "len(state)"),
        with_state("{'n': 0, 3: (None, 'a')}", "state['n'] += 1", "state['n'] * (state[3] == (None, 'a'))"),
        with_state("{'seen': []}", "state['seen'].append(x.sum())", "len(state['seen'])"),
    ],
    ids=["tensor", "growing tensor", "dict", "dict of tensors"],
)
def test_extra_state_is_inherited_and_no_sibling_shares_it(tmp_path, module):
    run = own.evolved(tmp_path, COUNTED, module, generations=1, **{"population.size": 4})
    evo.evolve(run, generations=2)
    assert [row["metric_count"] for row in support.genealogy(run)] == [3] * 4 + [6] * 4 + [9] * 4
    assert evo.evaluate(run, 11)[0]["metric_count"] == 9


def with_tensor(statement):
    return f"def build(self):\n    model = Plain.build(self)\n    {statement}\n    return model"


@pytest.mark.parametrize(
    "statement",
    [
        "model.register_buffer('odd', torch.randn(3).expand(2, 3))",
        "model.register_buffer('odd', torch.randn(()).expand(1))",
        "model.odd = nn.Parameter(torch.randn(3, dtype=torch.complex64))",
        "model.register_buffer('odd', torch.randn(3, dtype=torch.complex64).conj())",
        "model[0] = nn.LazyLinear(8); model[1].unused = nn.LazyLinear(2)",
        "model[0] = nn.utils.spectral_norm(model[0])",
        "model[0] = nn.utils.parametrizations.weight_norm(model[0])",
    ],
)
def test_an_odd_tensor_is_inherited(tmp_path, statement):
    run = own.evolved(tmp_path, with_tensor(statement), **{"development.steps": 0, "founders.steps": 2})
    rows = support.genealogy(run)
    assert rows[0]["weights_sha256"] != rows[1]["weights_sha256"]
    for row in rows[2:]:
        parent = rows[row["parent_id"]]
        assert (row["weights_sha256"], row["risk"]) == (parent["weights_sha256"], parent["risk"])


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("model.register_buffer('odd', torch.eye(3).to_sparse())", "odd is a sparse .* persistent=False"),
        ("model.register_buffer('odd', torch.zeros(2, dtype=torch.complex128))", "odd has the type"),
        ("model.register_buffer('odd', torch.zeros(2, device='meta'))", "odd is on the meta device"),
        ("model[2] = Counter(8, 1)", "2._extra_state holds a set"),
    ],
)
def test_a_tensor_that_cannot_be_stored_is_refused_by_name_before_any_training(tmp_path, statement, cause):
    config = own.write(tmp_path, with_tensor(statement), with_state("{'a': set()}", "pass", "0"))
    with pytest.raises(evo.InputError, match=cause):
        support.in_process("run", config, "--out", tmp_path / "run", "--workers", 0)
    assert not (tmp_path / "run").exists()


def test_a_cosine_falls_over_a_birth_or_over_the_run():
    def rates(generation, **development):
        settings = {
            "generations": 2,
            "founders": {"steps": 2},
            "development": {"steps": 3, "lr": 2} | development,
        }
        config = Config.model_validate(settings)
        return list(config.learning_rates(None if generation else config.founders, generation, {}))

    assert rates(1, schedule="cosine") == rates(2, schedule="cosine") == pytest.approx([2, 1.5, 0.5])
    whole = [rate for born in range(3) for rate in rates(born, schedule="cosine", schedule_over="run")]
    assert whole == pytest.approx(1 + np.cos(np.pi * np.arange(8) / 8))
    warmed = [rate for born in range(3) for rate in rates(born, warmup=4, schedule_over="run")]
    assert warmed == [0.5, 1, 1.5, 2, 2, 2, 2, 2]


def test_a_released_run_keeps_its_rules_and_says_so(tmp_path):
    run = own.create(tmp_path, CONVNET, **ALONE)
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(
        json.dumps({k: v for k, v in record.items() if k != "rules"} | {"format": 1})
    )
    said = " ".join(support.warnings_of(evo.evolve, run))
    assert "older rules" in said and "0.1, which build() puts in eval mode" in said and "every group" in said
    fork = evo.fork(run, 2, tmp_path / "fork", overrides={"generations": 3})
    evo.evolve(fork)
    before, after = own.tensors(fork, 2), own.tensors(fork, 3)
    assert after["0.1.num_batches_tracked"] == 12
    assert not torch.equal(before["0.0.weight"], after["0.0.weight"])
