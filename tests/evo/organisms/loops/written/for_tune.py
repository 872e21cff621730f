import os
import tempfile

import torch
from learner import Learner
from ray import tune


class Class(tune.Trainable):
    def setup(self, config, offset=0):
        self.learner, self.offset = Learner(config["lr"]), offset

    def step(self):
        inner = {"iteration": self.iteration + self.offset, **self.config.get("net", {})}
        return self.learner.step() | {"info": inner, "note": "text", "timesteps_this_iter": 8}

    def save_checkpoint(self, checkpoint_dir):
        return self.learner.state()

    def load_checkpoint(self, checkpoint):
        self.learner.restore(checkpoint, self.config.get("mistake"))


def function(config):
    learner = Learner(config["lr"])
    if not config.get("never_loads") and (checkpoint := tune.get_checkpoint()):
        with checkpoint.as_directory() as folder:
            learner.restore(torch.load(os.path.join(folder, "state.pt")), config.get("mistake"))  # noqa: PTH118
    assert tune.get_context().get_trial_id()
    while learner.count < config.get("last", 1000):
        metrics = learner.step()
        if learner.count % config.get("every", 1):
            tune.report(metrics)
            continue
        with tempfile.TemporaryDirectory() as folder:
            torch.save(learner.state(), os.path.join(folder, "state.pt"))  # noqa: PTH118
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


with_offset = tune.with_resources(tune.with_parameters(Class, offset=100), {"cpu": 1})
