"""Which file holds an individual's checkpoint: one of its own, or that of a run of neighbouring slots.

Either name ends in a hash of its individuals' weights. So a repeated birth that came out differently cannot
replace a file, and the table tells which files are its own without one being opened.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from evo.storage import individuals
from evo.storage.hashes import DamagedCheckpoint, sha256_of
from evo.storage.individuals import Row
from evo.storage.run import StoredRun, generation_weights, weights_name
from evo.storage.stack_files import StackFile
from evo.storage.writer import Writer

_STACK = re.compile(r"(\d+)-(\d+)-\w+\.safetensors$")


def stack_name(generation: int, first: int, hashes: Sequence[str | None]) -> str:
    digest = sha256_of(" ".join(map(str, hashes)).encode())[:16]
    return f"{generation_weights(generation)}/{first:05d}-{first + len(hashes) - 1:05d}-{digest}.safetensors"


def stack_slots(name: str) -> range:
    """Return the slots in a stack's file. For any other file the range is empty."""
    match = _STACK.search(name)
    return range(int(match[1]), int(match[2]) + 1) if match else range(0)


def count(names: Iterable[str]) -> int:
    """Return how many checkpoints these files hold."""
    return sum(len(stack_slots(name)) or 1 for name in names)


def listed(run: StoredRun, generation: int) -> set[str]:
    prefix = generation_weights(generation)
    return {f"{prefix}/{file}" for file in run.store.list(prefix)}


def by_slot(generation: pa.Table, names: set[str]) -> dict[int, str]:
    """Return the file among `names` for each slot of a generation that has one. Its own comes first."""
    number, hashes = generation["generation"][0].as_py(), generation["weights_sha256"].to_pylist()
    files: dict[int, str] = {}
    for name in sorted(names, key=lambda name: (len(stack_slots(name)), name)):
        slots = stack_slots(name)
        if slots and name == stack_name(number, slots.start, hashes[slots.start : slots.stop]):
            files |= dict.fromkeys(slots, name)
    own = {slot: weights_name(number, slot, sha256) for slot, sha256 in enumerate(hashes) if sha256}
    return files | {slot: name for slot, name in own.items() if name in names}


def by_id(run: StoredRun, rows: Iterable[Row]) -> dict[int, str]:
    """Return the files of those of these individuals whose weights are there."""
    generations, files = defaultdict(list), dict[int, str]()
    for row in (row for row in rows if row["weights_sha256"]):
        generations[row["generation"]].append(row)
    for generation, members in generations.items():
        own = {row["id"]: weights_name(generation, row["slot"], row["weights_sha256"]) for row in members}
        names = listed(run, generation)
        if not names.issuperset(own.values()):
            # A listing can miss both files, while a live run takes a row out of its stack.
            names |= listed(run, generation)
        if any(map(stack_slots, names)):
            slots = by_slot(individuals.read_generation(run, generation), names)
            files |= {row["id"]: slots[row["slot"]] for row in members if row["slot"] in slots}
        else:
            files |= {key: name for key, name in own.items() if name in names}
    return files


class Finder:
    """Finds individuals, whose rows need not be committed. It holds the stack's file that it read last."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._held: dict[str, StackFile] = {}

    def find(self, individual: Mapping[str, Any]) -> str | tuple[StackFile, int]:
        """Return the name that its own file has or would have, or else a stack and its checked row in that.

        Raises DamagedCheckpoint.
        """
        run = self._run
        generation, slot, sha256 = (individual[key] for key in ("generation", "slot", "weights_sha256"))
        own, damage = weights_name(generation, slot, sha256), None

        def stacks() -> Iterator[str]:
            yield from [name for name in self._held if name.startswith(generation_weights(generation))]
            yield from () if run.store.exists(own) else sorted(listed(run, generation))

        for name in (name for name in stacks() if slot in stack_slots(name)):
            try:
                if name not in self._held:
                    with run.store.fetched(name) as path:
                        self._held = {name: StackFile.read(path, run.path / name)}
                index = stack_slots(name).index(slot)
                self._held[name].check(index, sha256, run.path / name)
                return self._held[name], index
            except DamagedCheckpoint as error:  # Another attempt at the birth may have made this file.
                damage = error
        if damage and not run.store.exists(own):  # A live run may have just taken the row out.
            raise damage
        return own


def keep_only(writer: Writer, generation: pa.Table, slots: set[int]) -> None:
    """Remove a generation's checkpoints but for these slots'. Those leave a stack that is not kept whole."""
    run, number = writer.run, generation["generation"][0].as_py()
    names = listed(run, number)
    files = by_slot(generation, names)
    kept = {files[slot] for slot in slots & files.keys()}
    for name in sorted(name for name in kept if not slots.issuperset(stack_slots(name))):
        with suppress(DamagedCheckpoint):  # Then the file stays as it is, for `verify` to name.
            with run.store.fetched(name) as path:
                file = StackFile.read(path, name)
            taken = {}
            for index, slot in enumerate(stack_slots(name)):
                if slot in slots and files[slot] == name:
                    file.check(index, sha256 := generation["weights_sha256"][slot].as_py(), name)
                    taken[weights_name(number, slot, sha256)] = file.layout.own_file(file.rows[index], sha256)
            writer.store.create_all(taken)
            kept = kept - {name} | taken.keys()
    if any(map(stack_slots, names - kept)):  # Also for what a writer took out just before it was lost.
        writer.store.flush(generation_weights(number))
    for name in sorted(names - kept):
        writer.store.delete(name)
