"""The two kinds of store, with faults: a real folder, and the real bucket code on objects in memory."""

import hashlib
from contextlib import suppress

from evo.storage.backends.bucket.objects import Conflict, Patient, Unanswered
from evo.storage.backends.bucket.store import BucketStore
from evo.storage.backends.folder import FolderStore


class Intercepted:
    """Each method's call goes through `around(name, call)`."""

    def __init__(self, real, around):
        self._real, self._around = real, around

    def __getattr__(self, name):
        found = getattr(self._real, name)
        if not callable(found):
            return found
        return lambda *given, **more: self._around(name, lambda: found(*given, **more), given)


class Folder:
    """A crash is a power cut: what was created and not flushed may be gone."""

    CHANGES = ("create", "create_all", "flush", "replace", "delete", "begin")

    def __init__(self, world, path):
        self.world, self.path, self.plain = world, path, FolderStore(path)
        self._unflushed = set()

    def store_of(self, process):
        def around(name, call, given):
            if name in ("writer", "keeper"):
                return Intercepted(call(), around)
            process.at("before a call")
            # A synced file that is renamed over a durable one leaves one of the two.
            names = given[:1] if name == "create" else given[0] if name == "create_all" else ()
            new = {made for made in names if not self.plain.exists(made)}
            answer = call()
            self._unflushed |= new
            if name == "flush":
                self._unflushed = {made for made in self._unflushed if made.rpartition("/")[0] != given[0]}
            if name in self.CHANGES:
                self.world.check()
            process.at("after a call")
            return answer

        return Intercepted(self.plain, around)

    def is_durable(self, name):
        return name not in self._unflushed

    def after_crash(self):
        lost = [name for name in sorted(self._unflushed) if self.world.rng.random() < 0.5]
        for name in lost:
            self.plain.remove(name)
        self._unflushed.clear()
        return lost


class MemoryObjects:
    """As S3: the ETag is a hash of the contents."""

    def __init__(self):
        self.objects = {}

    def get(self, key):
        if key not in self.objects:
            raise FileNotFoundError(key)
        return self.objects[key]

    def download(self, key, file):
        file.write_bytes(self.get(key)[0])

    def version(self, key):
        return self.get(key)[1]

    def put(self, key, contents, condition):
        if condition not in ("always", self.objects[key][1] if key in self.objects else "absent"):
            raise Conflict
        self.objects[key] = contents, (hashlib.md5(contents).hexdigest(), None)
        return self.version(key)

    def upload(self, key, file):
        self.put(key, file if isinstance(file, bytes) else file.read_bytes(), "always")

    def children(self, prefix):
        return [key.removeprefix(f"{prefix}/").partition("/")[0] for key in self.keys(prefix)]

    def keys(self, prefix, after="", limit=None):
        under = f"{prefix}/" if prefix else ""
        return {key: held[1] for key, held in self.objects.items() if key.startswith(under) and key > after}

    def sizes(self, prefix):
        return {key: len(self.get(key)[0]) for key in self.keys(prefix)}

    def delete(self, keys):
        for key in keys:
            self.objects.pop(key, None)


class Bucket:
    CHANGES = ("put", "upload", "delete")

    def __init__(self, world, path):
        self.world, self.path, self._memory, self._late = world, path, MemoryObjects(), []
        for file in (file for file in path.rglob("*") if file.is_file()):
            self._memory.upload(file.relative_to(path).as_posix(), file)
        self.plain = BucketStore(Patient(self._memory, "the bucket"))

    def store_of(self, process):
        world, down_until = self.world, 0

        def around(name, call, given):
            nonlocal down_until
            process.at("before a call")
            if self._late and world.rng.random() < world.haste:
                with suppress(Conflict):
                    self._late.pop(0)()
                world.check()
            if world.befalls("outage of minutes", 0.03):
                down_until = world.now + 240
            if world.now < down_until or world.befalls("throttled", 0.2):
                raise Unanswered("simulated")
            if name in self.CHANGES and world.befalls("timed out, and takes effect later"):
                held = [part.read_bytes() if hasattr(part, "read_bytes") else part for part in given]
                self._late.append(lambda: getattr(self._memory, name)(*held))
                raise Unanswered("simulated")
            answer = call()
            if name in self.CHANGES and not str(given[0]).startswith(("writers/", "events", "times")):
                world.check()
            process.at("after a call")
            if world.befalls("lost answer", 1 if name in self.CHANGES else 0.1):
                raise Unanswered("simulated")
            return answer

        bucket = Patient(Intercepted(self._memory, around), "the bucket", lambda: world.now, world.sleep)
        bucket.seconds = 10_000
        return BucketStore(bucket)

    def is_durable(self, name):
        return True

    def after_crash(self):
        return []
