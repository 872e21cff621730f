"""A small GPT-2 under `transformers.Trainer`, as an `evo.Trainable`. A step is ten of the Trainer's.

The Trainer resumes from its own checkpoint, so it skips the rows that the line has read.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers

import evo

UPDATES_A_STEP = 10
transformers.logging.disable_progress_bar()


def countings(count, seed):
    """Return rows that count upwards in strides of 1, 2 or 3."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(32, (count, 1), generator=generator)
    rows = (starts + torch.randint(1, 4, (count, 1), generator=generator) * torch.arange(12)) % 32
    return [{"input_ids": row, "labels": row} for row in rows]


class WithRate(transformers.TrainerCallback):
    """A checkpoint brings back the parent's rate, in the optimiser and in the scheduler."""

    def on_train_begin(self, args, state, control, optimizer, lr_scheduler, **others):
        lr_scheduler.base_lrs = [args.learning_rate] * len(optimizer.param_groups)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] = args.learning_rate


class Counting(evo.Trainable):
    def setup(self, traits):
        shape = {"vocab_size": 32, "n_positions": 12, "n_embd": 32, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
        self.model, self.lr = transformers.GPT2LMHeadModel(config), traits["lr"]
        self.work = tempfile.TemporaryDirectory()
        self.last = Path(self.work.name, "last")

    def step(self):
        updates = (self.steps_done + 1) * UPDATES_A_STEP
        arguments = transformers.TrainingArguments(
            self.work.name,
            max_steps=updates,
            save_steps=UPDATES_A_STEP,
            learning_rate=self.lr,
            lr_scheduler_type="constant",
            use_cpu=self.device.type == "cpu",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            self.model, arguments, train_dataset=countings(512, seed=0), callbacks=[WithRate()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume_from_checkpoint=str(self.last) if self.last.exists() else None)
        shutil.rmtree(self.last, ignore_errors=True)
        Path(self.work.name, f"checkpoint-{updates}").rename(self.last)
        (self.last / "training_args.bin").unlink()  # It names the temporary folder, so a replay would differ.

    def save(self, folder):
        shutil.copytree(self.last, folder, dirs_exist_ok=True)

    def load(self, folder):
        shutil.copytree(folder, self.last)
        self.model = transformers.GPT2LMHeadModel.from_pretrained(self.last)

    @torch.no_grad()
    def evaluate(self):
        rows = torch.stack([row["input_ids"] for row in countings(256, seed=1)]).to(self.model.device)
        return {"loss": self.model.eval()(rows, labels=rows).loss}

    def close(self):
        self.work.cleanup()
