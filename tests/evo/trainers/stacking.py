"""An evo.Stacked for `tests.own`, with dropout, BatchNorm, frozen, tied and idle weights."""

import torch

from evo.trainers.stack.operations import replacing_operations, unfused
from evo.trainers.stack.table import Call, Table, tensors_of

ABOVE = """
class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.idle = nn.Parameter(torch.ones(3))

    def forward(self, x):
        if self.training:
            self.seen = self.seen + x.detach().mean()
        return x

class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(7, 6, padding_idx=1), nn.Linear(6, 7)
        self.layer = nn.TransformerEncoderLayer(6, 2, 5, DROPOUT, "gelu", batch_first=True)
        self.head.weight = self.words.weight

    def forward(self, x):
        return self.head(self.layer(self.words((x.abs() * 2).long().clamp(max=6)))).mean((1, 2))[:, None]

class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice = nn.Sequential(inner := nn.Linear(4, 4), nn.Tanh(), inner)
        self.words = nn.Embedding(3, 4, padding_idx=-1)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        y = (self.twice(x) / self.scale + self.words(x.sign().long() + 1).mean(1)).view(-1, 2, 2)
        if self.training:
            self.scale = self.scale + y.detach().abs().mean()
        return nn.functional.scaled_dot_product_attention(y, y, y, None, DROPOUT, True).mean((1, 2))[:, None]

MODELS = {
    "odd": Odd,
    "mlp": lambda: nn.Sequential(
        nn.Linear(4, 7, bias=False), nn.BatchNorm1d(7), nn.GELU(), nn.Dropout(DROPOUT), Tracking(),
        nn.Linear(7, 3).requires_grad_(False), nn.Tanh(), nn.Linear(3, 1),
    ),
    "cnn": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.SiLU(),
        nn.Dropout2d(DROPOUT), nn.Flatten(), nn.Linear(12, 1),
    ).to(memory_format=torch.channels_last),
    "transformer": Reader,
}

class Plain(evo.Stacked):
    stack_evaluation = True

    def build(self):
        return MODELS[MODEL]()

    def draw_batch(self, traits, rng):
        x = rng.standard_normal((9, 4), dtype="float32") + JITTER * torch.randn(9, 4).numpy()
        return {"x": x[::-1], "more": (traits["scale"],)}

    def batch_loss(self, model, batch):
        return (model(batch["x"]) - batch["more"][0] * batch["x"].sum(1, keepdim=True)).square().mean()

    def evaluation_batches(self):
        return torch.linspace(-2, 2, 44).sin().view(11, 4).split(8)

    def batch_metrics(self, model, x):
        errors = (model(x)[:, 0] - x.sum(1)).square()
        return {"loss": errors, "near": errors < 1, "worst": errors.max()}
"""
SETTINGS = {
    "population.size": 5,
    "traits.lr": {"kind": "log", "low": 0.003, "high": 0.03},
    "traits.weight_decay": {"low": 0.0, "high": 1.0},
    "traits.scale": {"low": 0.5, "high": 1.5},
    "optimizer": {"inherit": True, "clip_norm": 2.0, "eps": 1e-4},
    "development": {"steps": 3, "schedule": "cosine"},
    "mutation.weight_sigma": 0.01,
    "selection": {"scheme": "truncation", "elites": 1, "fraction": 0.4},
    "evaluation.before_mutation": True,
}


def called(models, function, batch):
    """Returns a function's result for each model as a row of one table, and that table's leaves."""
    table = Table(models[0], len(models), torch.device("cpu"))
    for row, model in enumerate(models):
        table.put(row, tensors_of(model))
    with unfused(models[0]), replacing_operations():
        return table.call_rows(Call(function, models[0]), table.tensors(), batch, "different")[0], list(
            table.leaves
        )


def above(model="mlp", noise=0.0):
    return f"MODEL, DROPOUT, JITTER = {model!r}, {noise}, {noise}\n{ABOVE}"
