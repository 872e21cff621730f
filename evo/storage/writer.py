"""A run, as a process of the current epoch may change it."""

import time

from evo.storage.run import LOG, RECORD, WARNING, StoredRun


class Writer:
    def __init__(self, run: StoredRun, epoch: int) -> None:
        self.run = run
        self.epoch = epoch
        self.store = run.store.writer(epoch)

    def amend(self, **fields: object) -> None:
        """Change fields of the run's record."""
        self.run.record = self.run.record.model_copy(update=fields)
        self.store.replace(RECORD, self.run.record.encoded())

    def notice(self, message: str) -> None:
        """Add a line to the run's log, which whoever follows the run sees. It never raises."""
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n"
        self.store.append(LOG, line.encode(errors="backslashreplace"))

    def warn(self, message: str) -> None:
        """A notice, of one line, that the run's driver raises as an InputWarning."""
        self.notice(WARNING + " ".join(message.splitlines()))
