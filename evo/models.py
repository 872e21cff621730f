"""Getting an individual back as a torch module."""

from pathlib import Path

import torch

from ecology import InputError
from evo.lineages import open_organism
from evo.organisms.interface import Organism
from evo.storage import retention
from evo.storage.folder import RunFolder
from evo.storage.individuals import Row
from evo.storage.weights import Checkpoint


def restore(run: RunFolder, row: Row, organism: Organism | None = None) -> tuple[Organism, torch.nn.Module]:
    """The run's organism and the row's model, in eval mode, on the organism's device (by default the CPU)."""
    path: Path = run.weights_of(row)
    if not path.exists():
        kept = ", ".join(map(str, retention.whole_generations(run))) or "none"
        raise InputError(
            f"the weights of individual {row['id']} were not kept; "
            f"the run has those of the best individual and of these generations: {kept}"
        )
    organism = organism or open_organism(run, torch.device("cpu"))
    with torch.random.fork_rng([]):
        model = organism.build()
    Checkpoint.read(path, row["weights_sha256"]).load_into(model)
    return organism, model.to(organism.device).eval()
