"""A small evo.Stacked for `tests.own`, and what people write in its loss or optimiser."""

import textwrap

from tests import own

ABOVE = """
from collections import deque
from dataclasses import dataclass

@dataclass(slots=True)
class State:
    value: object = 0

class Tap:
    def __init__(self, module):
        self.seen = {"outputs": (outputs := [])}
        self.handle = module.register_forward_hook(lambda _, x, y: outputs.append(y))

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
    "a generator of Python's on the model": """
    def build(self): return built(rng=__import__("random").Random(0))
    def batch_loss(self, model, x): return Plain.batch_loss(self, model, x * model.rng.random())
    def evaluate(self, model, traits): return {"loss": self.batch_loss(model, torch.ones(8, 4))}
    """,
    "odd arrays on the model": """
    def build(self):
        ragged = np.array([np.zeros(2), np.zeros(3)], object)
        return built(unknown=np.full(3, np.nan), ragged=ragged, like=torch.empty(3, device="meta"))
    """,
    "freezing what is frozen": """
    def build(self): return built(frozen=nn.Parameter(torch.ones(2), requires_grad=False))
    def batch_loss(self, m, x): m.frozen.requires_grad = False; return Plain.batch_loss(self, m, x)
    """,
    "the forms of listed parameters": """
    def build(self): model = built(); model.listed = list(model.parameters()); return model
    def batch_loss(self, model, x):
        first = model.listed[0]
        return Plain.batch_loss(self, model, x.to(first.device, first.dtype)) * first.shape[1] / len(first)
    """,
    "a test set that is drawn at its first use": """
    def evaluation_batches(self): return [vars(self).setdefault("test", torch.randn(9, 4))]
    """,
    "a kept batch": """
    def build(self): return built(last=None)
    def batch_loss(self, model, x):
        mixed = x + model.last if model.training and model.last is not None else x
        model.last = x if model.training else None
        return Plain.batch_loss(self, model, mixed)
    def evaluate(self, model, traits): return {"loss": model(torch.ones(4)).square().sum()}
    """,
    "tokens of 16 bits, as an array or a tensor": """
    def draw_batch(self, traits, rng):
        tokens = rng.integers(5, size=(8, 4), dtype="uint16")[::-1]
        return tokens if rng.random() < 0.5 else torch.tensor(tokens.copy())
    def batch_loss(self, model, x): return Plain.batch_loss(self, model, x.float())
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
    "a hook's list within an object": """
    def build(self): model = built(); model.tap = Tap(model[0]); return model
    def batch_loss(self, model, x):
        model.tap.seen["outputs"].clear()
        return Plain.batch_loss(self, model, x) + model.tap.seen["outputs"][-1].square().mean()
    """,
    "a counter in a slot that only evaluation reads": """
    def build(self): return built(state=(State(),))
    def batch_loss(self, model, x):
        model.state[0].value += model.training
        return Plain.batch_loss(self, model, x) + (0 if model.training else model.state[0].value)
    """,
    "tensors that change places": """
    def build(self): return built(turns=list(torch.eye(4).unbind()), counted=(torch.zeros(()),))
    def batch_loss(self, model, x):
        if model.training:
            model.turns.append(model.turns.pop(0)), model.counted[0].add_(0.1)
        return Plain.batch_loss(self, model, x + model.turns[0] + model.counted[0])
    """,
    "an optimiser's own tensor beside a counter": """
    def build(self): return built(state={"steps": 0, "mean": torch.zeros(6)})
    def batch_loss(self, model, x):
        model.state["steps"] += model.training
        return Plain.batch_loss(self, model, x)
    def optimizer(self, model, traits):
        def pull():
            model.state["mean"] = model.state["mean"].lerp(model[0].bias, traits["k"])
            model[0].bias.lerp_(model.state["mean"], 0.5)
        model.optimizer = hooked(torch.optim.Adam(model.parameters(), eps=traits["k"] / 1e3), pull)
        return model.optimizer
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
