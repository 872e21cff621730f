"""microgpt's trainer, which hands a group of lives to the run's kernel."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from evo.organisms.microgpt import samples
from evo.organisms.microgpt.kernel import Sequences, by_parameter, in_rows
from evo.organisms.microgpt.torch_kernel import TorchKernel
from evo.trainers.trainer import Life, Trainer

if TYPE_CHECKING:
    from evo.organisms.microgpt.organism import MicroGPTOrganism


class MicroGPTTrainer(Trainer):
    organism: "MicroGPTOrganism"
    cannot_compile = "microgpt has kernels of its own"

    def train(self, lives: Sequence[Life]) -> None:
        organism, config = self.organism, self.organism.config
        by_shape = defaultdict(list)
        for life in lives:
            if self.models.is_shaped:
                life.optimizer_state = in_rows(life.optimizer_state, life.model)
            if life.teachers:  # Under either kernel, it trains alone and in torch.
                kernel = TorchKernel(
                    organism.device, organism.heartbeat, imitation=config.reproduction.imitation
                )
                kernel.train([life], config.optimizer, self._draw)
            else:
                by_shape[tuple(life.model.shapes.values())].append(life)
        for alike in by_shape.values():
            organism.kernel.train(alike, config.optimizer, self._draw)
        for life in lives if self.models.is_shaped else ():
            life.optimizer_state = by_parameter(life.optimizer_state, life.model)

    def _draw(self, life: Life, count: int) -> Sequences:
        organism = self.organism
        sequences = organism.task.draw(life.traits, life.rng, count)
        if life.speaker is not None:
            heard = life.rng.random(count) < organism.config.development.sampled_share
            sequences[heard] = samples.sampled(organism.kernel, life.speaker, int(heard.sum()), life.rng)
        return sequences
