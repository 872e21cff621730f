"""What a stack cannot do as the plain loop is refused with its cause, or warned of."""

import json

import pytest

import evo
from tests import own, support
from tests.evo.organisms.idioms import ABOVE, SAME, SETTINGS, evolved
from tests.evo.organisms.stacking import above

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
    """: "scale of the model differs: put a trait into the batch",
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
    """
    def build(self): shift = torch.randn(4); return built(shifted=lambda x: x + shift)
    def batch_loss(self, model, x): return model(model.shifted(x)).sum()
    """: "shifted of the model differs",
    """
    def build(self): return built(teacher=State([nn.Linear(4, 1).requires_grad_(False)]))
    def batch_loss(self, model, x): return (model(x) - model.teacher.value[0](x)).sum()
    """: "teacher of the model differs",
    """
    def build(self): return built(deep=State([[torch.ones(())]]))
    def batch_loss(self, model, x): return model(x * model.deep.value[0][0]).sum()
    def optimizer(self, model, traits):
        steps = iter(range(99))
        change = lambda: next(steps) == 4 and traits["k"] > 0.5 and model.deep.value[0][0].add_(1)
        return hooked(torch.optim.Adam(model.parameters()), change)
    """: "deep of the model differs",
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
    """: "negative_slope of 1 differs: put a trait into the batch",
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
    """
    def draw_batch(self, traits, rng): return np.ones((8, 4), "f" if traits["k"] < 0.5 else "d")
    """: "batch is torch.float32 or torch.float64",
    """
    def draw_batch(self, traits, rng): return np.ones((8 if traits["k"] < 0.5 else 1, 4), "f")
    """: r"batch is of shape \[8, 4\] or \[1, 4\]",
    """
    def batch_loss(self, model, x): model.schedule.step(); return model(x).sum()
    def optimizer(self, model, traits):
        model.schedule = torch.optim.lr_scheduler.StepLR(made := torch.optim.Adam(model.parameters()), 4)
        return made
    """: r"a rate is set outside .* let optimizer\(\) return a scheduler",
    "def draw_batch(self, traits, rng): return torch.eye(4).to_sparse()": "gives a sparse tensor",
    """
    def build(self): return built(seen=torch.zeros(int(torch.randint(1, 99, ()))))
    def batch_loss(self, model, x): return model(x).sum() / len(model.seen)
    """: "seen of the model differs",
    "def batch_loss(self, m, x): m[0].bias.requires_grad = False; return m(x).sum()": "sets requires_grad",
    """
    def build(self): model = built(); model.scales = [model[2].bias]; return model
    def batch_loss(self, model, x): return model(x * model.scales[0].detach()).sum()
    """: "takes 2.bias from a list",
    """
    def build(self): return built(shares=np.zeros(100))
    def batch_loss(self, model, x): model.shares += 1; return model(x).sum()
    """: "shares of the model differs",
    """
    def build(self): order = np.random.permutation(9); return built(picked=lambda x: x[order % 8])
    """: "picked of the model differs",
    """
    def batch_loss(self, model, x):
        model.last = type("Dots", (dict,), {"__getattr__": dict.__getitem__})(y=model(x))
        return model.last.y.sum()
    """: "last .* cannot be copied",
    """
    def build(self): return nn.ModuleList([last := built(), built(), last])
    def batch_loss(self, model, x): return model[2](x).sum()
    def optimizer(self, model, traits):
        model[2] = model[traits["k"] > 0.5]
        return torch.optim.Adam(model.parameters())
    """: "2 is not always the same one of its modules",
}
IN_OPTIMIZER = {
    "model.state.value = k": "state of the model differs",
    "model.last = torch.relu if k > 0.5 else torch.tanh": "last of the model differs",
    "model.last = lambda y: y * k": "last of the model differs",
    "model.last = lambda y: y * traits['k']": "last of the model differs",
    "act = torch.relu if k > 0.5 else torch.tanh; model.last = lambda y: act(y)": "last of the model differs",
    "shifts = (int(9 * k),); model.last = lambda y: y.roll(shifts)": "last of the model differs",
    "model.part = slice(int(9 * k))": "part of the model differs",
    "if k > 0.5: model.append(nn.Tanh())": "3 is not always a Tanh",
    "if k > 0.5: model.extra = 1.0": "extra of the model differs",
    "hook = lambda: setattr(model.state, 'value', min(1.0, model.state.value + k))": "state of the model",
    "hook = lambda: setattr(model, 'steps', model.steps % (2 if k > 0.5 else 3))": "steps of the model",
    "model.register_buffer('k', torch.tensor(k), persistent=False)": "adds a tensor or a hook",
    "model.register_forward_hook(lambda _, x, y: y * k)": "adds a tensor or a hook",
    "if k > 0.5: model[0].bias.register_hook(torch.neg)": "0.bias has a hook on its gradient",
}
REFUSED |= {
    f"""
    def build(self): return built(state=State(), last=abs, steps=0)
    def batch_loss(self, model, x):
        model.steps += 1
        return model.last(model(x)).sum()
    def optimizer(self, model, traits):
        k, hook = traits["k"], lambda: None
        {line}
        return hooked(torch.optim.Adam(model.parameters()), hook)
    """: cause
    for line, cause in IN_OPTIMIZER.items()
}


@pytest.mark.filterwarnings(
    "ignore:`torch.jit.script` is deprecated", "ignore:Detected call of `lr_scheduler"
)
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
        (
            """
            def build(self): return built(mean=State())
            def batch_loss(self, model, x):
                model.mean.value = x.mean() if model.training else model.mean.value
                return model(x - model.mean.value).sum()
            """,
            "mean of the model differs",
        ),
    ],
)
def test_what_only_evaluation_cannot_stack_names_its_own_switch(tmp_path, members, cause):
    with pytest.raises(evo.RunFailed, match=f"{cause}.*With stack_evaluation = False"):
        evolved(tmp_path, members, "stack_evaluation = True")


def test_an_error_that_training_brings_about_is_the_users(tmp_path):
    members = """
    def build(self): return nn.ParameterDict({"scale": torch.full((), 0.05)})
    def batch_loss(self, model, x):  # torch.compile, in any earlier test, turns validation off by default.
        return torch.distributions.Normal(0.0, model["scale"], validate_args=True).entropy()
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


def test_a_whole_stack_is_named_by_its_ends(tmp_path):
    ends = r"from individual 0 \(generation 0, slot 0\) to individual 9 \(generation 0, slot 9\)"
    with pytest.raises(evo.RunFailed, match=f"^one of a stack of 10, {ends}, failed: "):
        evolved(tmp_path, "def build(self): return nn.LazyLinear(1)", **{"population.size": 10})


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
    def build(self): shifts = [torch.randn(4)]; return built(shifted=lambda x: x + shifts[0])
    def batch_loss(self, model, x): return Plain.batch_loss(self, model, model.shifted(x))
    """,
}


@pytest.mark.parametrize("members", OTHERWISE.values(), ids=OTHERWISE)
def test_any_other_difference_in_the_gradient_is_warned_of(tmp_path, members):
    (said,) = support.warnings_of(evolved, tmp_path / "stacked", members)
    assert said.startswith("in a stack, a model's gradient is off the plain loop's by")
    assert not support.warnings_of(evolved, tmp_path / "plain", members, "stack_size = 1")


LEAKS = {
    "an object in a closure": """
    def build(self): return built(scaled=lambda x: x)
    def batch_loss(self, model, x): return Plain.batch_loss(self, model, model.scaled(x))
    def optimizer(self, model, traits):
        state = State(traits["k"] > 0.5)
        model.scaled = lambda x: x * (1 + state.value)
        return torch.optim.Adam(model.parameters())
    """,
    "an iterator that evaluation goes on with": """
    def build(self): return built(steps=iter(range(1, 99)))
    def batch_loss(self, model, x): return Plain.batch_loss(self, model, x * next(model.steps))
    """,
    "a hook from the first call": """
    def batch_loss(self, model, x):
        if not model[0]._forward_hooks: model[0].register_forward_hook(lambda _, x, y: y * model.training)
        return Plain.batch_loss(self, model, x)
    def batch_metrics(self, model, x): return {"loss": Plain.batch_loss(self, model, x)}
    """,
    "a scheduler that is read, with noise": """
    def batch_loss(self, model, x): return model(x * torch.rand(4) * model.schedule.get_last_lr()[0]).sum()
    def batch_metrics(self, model, x): return {"loss": Plain.batch_loss(self, model, x)}
    def optimizer(self, model, traits):
        made = torch.optim.SGD(model.parameters(), 0.02)
        model.schedule = torch.optim.lr_scheduler.ExponentialLR(made, traits["k"])
        return made, model.schedule
    """,
}


@pytest.mark.parametrize("members", LEAKS.values(), ids=LEAKS)
def test_any_other_leak_between_rows_is_warned_of_though_the_founders_are_alike(tmp_path, members):
    alike = {"traits.k": {"low": 0.1, "high": 0.9, "initial": 0.2}, "generations": 0}
    (said,) = support.warnings_of(lambda: evolved(tmp_path, members, **alike))
    assert said.startswith("in a stack, an individual's") and "depends on its neighbour" in said


def test_a_metric_that_never_repeats_is_no_leak_and_hides_none(tmp_path):
    timed = """
    def evaluate(self, model, traits): return {"loss": 1.0, "time": __import__("time").perf_counter()}
    """
    assert not support.warnings_of(evolved, tmp_path / "sound", timed)
    (said,) = support.warnings_of(evolved, tmp_path / "leaky", timed + LEAKS["an object in a closure"])
    assert "0.weight depends on its neighbour" in said


def test_the_neighbour_is_never_heard_of_and_needs_steps(tmp_path, recwarn):
    members = """
    def train(self, lives):
        if not len(lives[0].learning_rates): __import__("warnings").showwarning("none", UserWarning, "", 0)
        if any(life.traits["k"] > 0.5 for life in lives): __import__("warnings").warn("far")
        Plain.train(self, lives)
    """
    for steps in (0, 6):
        narrow = {"traits.k": {"low": 0.1, "high": 0.9, "initial": 0.2}, "generations": 0}
        evolved(tmp_path / str(steps), members, **narrow, development={"steps": steps})
    assert not [str(own.message) for own in recwarn if str(own.message) in ("none", "far")]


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
