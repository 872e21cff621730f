"""Large models, written as a user would write them."""

import time
from pathlib import Path

import numpy as np
import torch

import evo


class Sleeper(evo.Organism):
    """It sleeps where a GPU would work, and notes each sleep's start and end."""

    class Settings(evo.Settings):
        log: str
        width: int = 16
        frozen: int = 0
        """Numbers that are the same for all, and do not train."""
        seconds: float = 0

    def build(self):
        model = torch.nn.Linear(self.settings.width, self.settings.width)
        if self.settings.frozen:
            table = torch.randn(self.settings.frozen, generator=torch.Generator().manual_seed(0))
            model.table = torch.nn.Parameter(table, requires_grad=False)
        return model

    def train(self, lives):
        for life in lives:
            started = time.time()
            time.sleep(self.settings.seconds * life.traits.get("batch_size", 1))
            with Path(self.settings.log).open("a") as log:
                log.write(f"{started} {time.time()}\n")
            life.model.bias.detach().add_(torch.randn(self.settings.width))

    def evaluate(self, model, traits):
        return {"loss": model.bias[:16].square().mean().sqrt()}


class Language(evo.Organism):
    """distilgpt2 on random tokens: with LoRA from PEFT, or trained whole."""

    class Settings(evo.Settings):
        model: str = "distilbert/distilgpt2"
        rank: int = 4

    def build(self):
        import peft
        import transformers

        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(self.settings.model)
        if self.settings.rank:
            adapter = peft.LoraConfig(r=self.settings.rank, target_modules=["c_attn"], fan_in_fan_out=True)
            model = peft.get_peft_model(model, adapter)
        return model.train()

    def loss(self, model, traits, rng):
        tokens = torch.from_numpy(rng.integers(1000, size=(2, 32))).to(self.device)
        return torch.nn.functional.cross_entropy(
            model(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
        )

    def evaluate(self, model, traits):
        return {"loss": self.loss(model, traits, np.random.default_rng(0))}
