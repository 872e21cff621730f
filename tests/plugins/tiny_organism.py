"""The cheapest organism that still uses every source of randomness, with ways to be slow or to go wrong."""

import os
import time
from pathlib import Path

import torch

import evo
from evo.storage.backends.folder_writer import FolderWriter


class Tiny(evo.Organism):
    class Settings(evo.Settings):
        pause: float = 0
        """Seconds that each step takes."""
        by_hand: bool = False
        """Train with momentum written out: the first use of torch.optim costs a process seconds."""
        rich: bool = False
        """With BatchNorm, and a frozen table."""
        gated_writes: bool = False
        """This process's checkpoints wait for the switch hold-writes. Only for a process of the run's own."""
        switches: str = ""
        """A folder. While it holds a file with one of the names used below, the organism misbehaves."""

    training_settings = frozenset({"pause", "switches"})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        if self.switched("unfit-once", consume=True):
            raise evo.InputError("this worker is unfit")
        if self.settings.gated_writes:
            write = FolderWriter.create_all

            def gated(writer, files):
                while self.switched("hold-writes"):
                    for name in ("register", f"writing-{os.getpid()}"):
                        (Path(self.settings.switches) / name).touch()
                    time.sleep(0.02)
                write(writer, files)

            FolderWriter.create_all = gated

    def build(self):
        if self.settings.rich:
            table = torch.randn(4096, 4, generator=torch.Generator().manual_seed(0)) / 2
            first = torch.nn.Linear(4, 4096, bias=False)
            first.weight = torch.nn.Parameter(table, requires_grad=False)
            rest = (
                torch.nn.AvgPool1d(512),
                torch.nn.BatchNorm1d(8),
                torch.nn.Dropout(0.1),
                torch.nn.Linear(8, 1),
            )
            return torch.nn.Sequential(first, *rest)
        return torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))

    def train(self, lives):
        if not self.settings.by_hand:
            return super().train(lives)
        for life in lives:
            for rate in life.learning_rates:
                self.loss(life.model, life.traits, life.rng).backward()
                for name, weight in life.model.named_parameters():
                    if not weight.requires_grad:
                        continue
                    life.optimizer_state[name] = 0.5 * life.optimizer_state.get(name, 0) + weight.grad
                    weight.detach().sub_(life.optimizer_state[name], alpha=rate)
                    weight.grad = None
                self.heartbeat()
        return None

    def loss(self, model, traits, rng):
        if self.settings.pause:
            time.sleep(self.settings.pause)
        if self.switched("register"):
            with Path(self.settings.switches, "register").open("a") as register:
                register.write(f"{os.getpid()}\n")
        if self.switched("slow"):
            time.sleep(0.05)
        if self.switched("crawl-once", consume=True):
            while self.heartbeat() is None:
                time.sleep(0.1)
        if self.switched("raise"):
            raise ValueError("the switch is on")
        if self.switched("device-error-once", consume=True):
            raise torch.AcceleratorError("the device fell off the bus")
        if self.switched("exhaust"):
            torch.empty(2**60, dtype=torch.uint8)
        if self.switched("die"):
            os._exit(1)
        if self.switched("hang-once", consume=True):
            time.sleep(3600)
        while self.switched("hold"):
            self.heartbeat()
            time.sleep(0.02)
        inputs = torch.from_numpy(rng.standard_normal((8, 4), dtype="float32")).to(self.device)
        return (model(inputs) - traits.get("alpha", 1)).square().mean()

    def evaluate(self, model, traits):
        if self.switched("nan"):
            return {"loss": float("nan")}
        return {"loss": (model(torch.eye(4, device=self.device)) - 1).square().mean()}

    def switched(self, name, consume=False):
        path = Path(self.settings.switches, name)
        if not self.settings.switches or not path.exists():
            return False
        try:
            if consume:
                path.unlink()
        except FileNotFoundError:
            return False
        return True
