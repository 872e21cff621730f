"""The processes of a simulated run, and the faults that befall them at their calls to the store."""

import random
import threading
from collections import Counter


class Crash(BaseException):
    """The process is dead. So that nothing is cleared up, each later call of it raises this again."""


class World:
    """Only one thread runs at a time: a frozen writer's waits until another wakes it, and waits for it."""

    def __init__(self, seed, faults):
        self.rng, self.left = random.Random(seed), faults
        self.rate = self.rng.choice([0.01, 0.03, 0.1])
        self.done = Counter()
        self.store_speed = self.rng.choice([0.5, 0.1, 0.03])
        """The chance that a worker's turn goes to one of its writes."""
        self.haste = self.rng.choice([0.04, 0.004])
        """The chance at each call that a frozen process wakes, or that a late request takes effect."""
        self.now, self.passed_over = 0.0, 0
        self.frozen = []
        self.check = lambda: None
        """Of the invariants, after each change to the store."""

    def befalls(self, kind, weight=1.0):
        if self.left <= 0 or self.rng.random() >= self.rate * weight:
            return False
        self.left -= 1
        self.done[kind] += 1
        return True

    def sleep(self, seconds):
        """The real pauses have jitter, which the seed does not fix."""
        self.now += 1


class Process:
    """A driver with its workers."""

    def __init__(self, world, work):
        self.world, self.is_dead, self.is_stale, self.error = world, False, False, None
        self.epoch, self.lost = 0, []
        self._turn, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._live, args=(work,), daemon=True)
        self._thread.start()

    def proceed(self):
        """Until it ends or freezes."""
        self._turn.release()
        self._back.acquire()

    def at(self, moment):
        """Called before and after each call to the store."""
        world = self.world
        if self.is_dead or world.befalls(f"crash {moment}", 0.15):
            self.is_dead = True
            raise Crash
        if world.befalls(f"freeze {moment}", 0.1):
            self.is_stale = True
            world.frozen.append(self)
            self._back.release()
            self._turn.acquire()
        elif world.frozen and not self.is_stale and world.rng.random() < world.haste:
            world.frozen.pop(world.rng.randrange(len(world.frozen))).proceed()

    def _live(self, work):
        self._turn.acquire()
        try:
            work(self)
        except BaseException as error:
            self.error = error
        finally:
            self._back.release()
