"""How the selection actor learns that checkpoints are stored."""

import time

import pytest

import actors
from actors.watch import PULSE_SECONDS
from actors.writes import Writes
from evo.engine.births import Birth, Measurement, Outcome, Stored
from evo.errors import RunFailed
from evo.runs.verification import verify
from evo.storage.run import weights_name
from tests import own, support

BIRTHS = [Birth("child", {}, 20 + slot, 2, slot, ticket=7 + slot) for slot in range(3)]
STORED = [Stored(digit * 64, nan_weights=digit == "b") for digit in "abc"]
OUTCOMES = [Outcome(Measurement({}), stored=one) for one in STORED]


class Maker:
    def __init__(self, *answers):
        self.asked, self._answers = [], list(answers)

    def ask_behind(self, method, tickets):
        self.asked.append((method, tickets))

    def answer_behind(self):
        if isinstance(answer := self._answers.pop(0), Exception):
            raise answer
        return answer


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def done(writes, maker, births, outcomes, folder):
    writes.expect(maker, births)
    return writes.of(maker, outcomes, folder)


def write(folder, *slots):
    for slot in slots:
        path = folder / weights_name(2, slot, STORED[slot].sha256)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize("last", range(3))
def test_a_batch_is_stored_once_all_its_files_are_there(tmp_path, clock, last):
    writes, maker = Writes(), Maker()
    written = done(writes, maker, BIRTHS, OUTCOMES, tmp_path)
    write(tmp_path, *{0, 1, 2} - {last})
    writes.look()
    assert not written.done()
    assert writes.patience < 0.01
    write(tmp_path, last)
    writes.look()
    assert (written.result(0), maker.asked, writes.patience) == (STORED, [], PULSE_SECONDS)


def test_the_maker_is_asked_once_about_files_that_do_not_come(tmp_path, clock):
    writes, maker = Writes(), Maker(STORED, RunFailed("the disk is full"))
    first = done(writes, maker, BIRTHS, OUTCOMES, tmp_path)
    second = done(writes, maker, BIRTHS[:1], OUTCOMES[:1], None)
    clock[0] += 1
    writes.look()
    writes.look()
    assert maker.asked == [("stored", [7]), ("stored", [7, 8, 9])]
    writes.take_answer(maker)
    assert (first.done(), second.result(0)) == (False, STORED)
    writes.take_answer(maker)
    assert str(first.exception(0)) == "the disk is full"


@pytest.mark.parametrize(
    ("births", "outcomes"),
    [(BIRTHS, [*OUTCOMES[:2], Outcome(Measurement({}))]), ([Birth("base", {})], OUTCOMES[:1])],
    ids=["one is large or has failed", "the base model"],
)
def test_the_maker_is_asked_at_once_where_a_name_is_not_known(tmp_path, births, outcomes):
    done(Writes(), maker := Maker(), births, outcomes, tmp_path)
    assert maker.asked == [("stored", [birth.ticket for birth in births])]


def test_a_lost_workers_files_do_not_count_when_they_come(tmp_path, clock):
    writes, lost, other = Writes(), Maker(), Maker()
    theirs = done(writes, lost, BIRTHS[:2], OUTCOMES[:2], tmp_path)
    ours = done(writes, other, BIRTHS[2:], OUTCOMES[2:], tmp_path)
    writes.forget(lost)
    write(tmp_path, 0, 1, 2)
    clock[0] += 1
    writes.look()
    assert (theirs.done(), ours.done(), lost.asked) == (False, True, [])


def test_a_file_does_not_count_that_another_attempt_may_have_written(tmp_path, clock):
    writes, slow, double, later = Writes(), Maker(), Maker(), Maker()
    writes.expect(slow, BIRTHS)
    writes.expect(double, BIRTHS[1:2])
    write(tmp_path, 0, 1, 2)
    first = writes.of(slow, OUTCOMES, tmp_path)
    writes.expect(slow, [Birth("child", {}, 23, 3, 0)])
    again = done(writes, later, BIRTHS[:1], OUTCOMES[:1], tmp_path)
    writes.look()
    assert not (first.done() or again.done())
    assert (slow.asked, later.asked) == ([("stored", [7, 8, 9])], [("stored", [7])])


ABOVE = """
import os, time
from evo.engine.checkpoints import Checkpoints
from evo.errors import RunFailed
from evo.storage.folder_writer import FolderWriter

RUN = Path(__file__).parents[2]

def noted(checkpoints, tickets, stored=Checkpoints.stored):
    with open(RUN / "asked", "a") as file:
        print(*(made[0] for ticket, made in checkpoints._writes.items() if ticket in tickets), file=file)
    return stored(checkpoints, tickets)

def troubled(writer, files, write=FolderWriter.create_all):
    generation = int(min(files).split("/")[1])
    if generation == 3:
        time.sleep(0.3)
    if generation == 6 and not (RUN / "died").exists():
        (RUN / "died").touch()
        time.sleep(0.02)
        write(writer, dict([files.popitem()]))
        os.kill(os.getpid(), 9)
    if generation == 31:
        raise RunFailed("the disk is full")
    write(writer, files)

if "default_worker" in sys.argv[0]:
    Checkpoints.stored, FolderWriter.create_all = noted, troubled

"""


@pytest.mark.slow
def test_quick_slow_lost_and_failed_writes_on_the_selection_actors_node(tmp_path):
    settings = {"population.size": 6, "generations": 30, "resources.device": "cpu"}
    run = own.create(tmp_path / "there", above=ABOVE, **settings)
    with actors.cluster(cpus=2, gpus=0):
        actors.evolve(run, workers=2)
        asked = (tmp_path / "there" / "asked").read_text().split()
        with pytest.raises(RunFailed, match="the disk is full"):
            actors.evolve(run, workers=2, generations=40)
    assert (tmp_path / "there" / "died").exists()
    assert asked.count("3") == 6
    assert len(set(asked)) < 30, "however busy the disk, some generation should be seen there in time"
    assert support.genealogy(run) == support.genealogy(
        own.evolved(tmp_path / "here", above=ABOVE, **settings)
    )
    assert verify(run).problems == []
