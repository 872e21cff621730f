"""The genealogy as a graph: walks that follow donors as well as parents. Tables have everyone, by id."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from evo.genealogy.pedigree import NOBODY, Ids, Pedigree
from evo.population.reproduction import contributions
from evo.storage.individuals import donor_links, parent_ids
from evo.storage.record import Record


def all_ancestry(table: pa.Table, individuals: Ids) -> Ids:
    """These individuals and all from whom anything came to them, in ascending order."""
    pedigree, (children, donors) = Pedigree(parent_ids(table)), donor_links(table)
    inside = np.zeros(len(table), bool)
    inside[individuals] = True
    for generation in list(pedigree.generations())[:0:-1]:
        links = slice(*children.searchsorted([generation.start, generation.stop]))
        inside[pedigree.parents[generation][inside[generation]]] = True
        inside[donors[links][inside[children[links]]]] = True
    return np.flatnonzero(inside)


def founder_contributions(table: pa.Table, record: Record, individual: int) -> dict[int, float] | None:
    """How much of the weights that an individual's line started from and merged in is each founder's.

    Largest first. None if a method on the way does not define that, or a child did not inherit weights.
    """
    parents, (children, donors) = parent_ids(table), donor_links(table)
    born, slots = table["generation"].to_numpy(), table["slot"].to_numpy()
    shares = {individual: 1.0}
    while parents[first := next(iter(shares))] != NOBODY:
        generation, before = int(born[first]), defaultdict[int, float](float)
        config = record.settings_at(generation).config
        if config.population.inherit != "weights":
            return None
        for child, share in shares.items():
            own = donors[slice(*children.searchsorted([child, child + 1]))].tolist()
            parts = contributions(
                config.reproduction.method, len(own), config.seed, generation, int(slots[child])
            )
            if parts is None:
                return None
            for source, part in zip([int(parents[child]), *own], parts, strict=True):
                if part:
                    before[source] += share * part
        shares = before
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
