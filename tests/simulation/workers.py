"""Real workers behind the worker seam, whose births and writes happen in an order that the seed chooses."""

import threading
from concurrent.futures import Executor, Future
from weakref import WeakKeyDictionary

import torch

from evo.engine.births import Developed, Failed, Gone
from evo.errors import RunFailed
from evo.worker.worker import Worker

WAITS = WeakKeyDictionary()
"""What stands in for the cache's `wait` in each process."""


def wait(*given, **more):
    WAITS[threading.current_thread()](*given, **more)


class Deferred(Executor):
    def __init__(self):
        self.waiting = []

    def submit(self, job, *given):
        self.waiting.append((future := Future(), job, given))
        return future

    def run(self, index):
        future, job, given = self.waiting.pop(index)
        try:
            future.set_result(job(*given))
        except RunFailed as error:
            future.set_exception(error)


class AtOnce(Executor):
    def submit(self, job):
        (future := Future()).set_result(job())
        return future

    def map(self, job, items):
        return map(job, items)


class Simulated:
    def __init__(self, writer):
        self.writes, self.batch, self.is_alive, self.is_crawling = Deferred(), None, True, False
        self.worker = Worker(writer, torch.device("cpu"), lambda: None, self.writes)


class Workers:
    def __init__(self, process, writer, count):
        self._process, self._world, self._writer, self._count = process, process.world, writer, count
        self._workers, self._polls = [Simulated(writer)], 0

    def now(self):
        return self._world.now

    def ready(self):
        return list(self._workers)

    def start(self, worker, batch, lenders):
        assert worker.batch is None and worker in self._workers
        worker.batch = batch, lenders
        worker.is_crawling = self._count > 1 and self._world.befalls("worker crawls", 0.5)

    def write(self, worker, tickets):
        if not worker.is_alive:
            return Future()
        worker.worker.checkpoints.write(tickets)
        return worker.worker.checkpoints.stored(tickets)

    def poll(self):
        world, rng = self._world, self._world.rng
        world.now += 1
        self._polls += 1
        assert self._polls < 50_000, "the loop makes no progress"
        if len(self._workers) < self._count and rng.random() < 0.3:
            self._workers.append(Simulated(self._writer))
        if not self._workers:
            return []
        worker = rng.choice(self._workers)
        if worker.is_alive and world.befalls("worker lost"):
            worker.is_alive = False  # It is noticed some time later.
        elif not worker.is_alive:
            self._workers.remove(worker)
            return [Gone(worker, "simulated")]
        elif worker.writes.waiting and rng.random() < world.store_speed:
            worker.writes.run(rng.randrange(len(worker.writes.waiting)))
        elif worker.batch and (not worker.is_crawling or rng.random() < 0.02):
            return [self._develop(worker)]
        return []

    def replace(self, worker, reason):
        worker.is_alive = False
        self._workers.remove(worker)

    def _develop(self, worker):
        (batch, lenders), worker.batch = worker.batch, None

        def borrow(ticket):
            lender = lenders.get(ticket)
            reached = lender and lender.is_alive and not self._world.befalls("lender does not answer", 3)
            return lender.worker.checkpoints.lend(ticket) if reached else None

        def wait(tasks, return_when):
            """The worker has no room, and its writes only go on when they are told to."""
            while tasks and not any(task.done() for task in tasks):
                worker.writes.run(self._world.rng.randrange(len(worker.writes.waiting)))

        try:
            WAITS[threading.current_thread()] = wait
            outcomes = worker.worker.develop(batch, borrow)
        except RunFailed as error:
            return Failed(worker, error)
        return Developed(worker, outcomes, worker.worker.checkpoints.stored([b.ticket for b in batch.births]))
