"""One loop, which knows nothing of evo. Its batches come from its own generator, its dropout from torch's."""

import os
import time
from pathlib import Path

import torch


class Learner:
    def __init__(self, lr):
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr)
        self.data, self.count = torch.Generator().manual_seed(0), 0

    def step(self):
        self.count += 1
        if os.environ.get("HANG_AT") == str(self.count):
            Path(os.environ["HANGING"]).write_text(str(os.getpid()))
            time.sleep(600)
        x = torch.randn(8, 2, generator=self.data)
        loss = (self.model(x) - x.prod(1, keepdim=True)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item(), "count": self.count}

    def state(self):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "data": self.data.get_state(),
            "count": self.count,
        }

    def restore(self, state, mistake=None):
        self.model.load_state_dict(state["model"])
        groups = {} if mistake == "rate" else {"param_groups": self.optimizer.state_dict()["param_groups"]}
        if mistake != "moments":
            self.optimizer.load_state_dict(state["optimizer"] | groups)
        if mistake != "data":
            self.data.set_state(state["data"])
        self.count = state["count"]
