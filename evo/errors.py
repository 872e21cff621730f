"""The ways in which a run ends before its last generation. Bad input is `ecology.InputError`."""


class RunFailed(RuntimeError):
    """The run cannot go on. What it has committed is intact, and the message names the cause."""


class WorkerFault(RunFailed):
    """This process's device or mount has failed, so another worker may well succeed."""


class Fenced(RunFailed):
    """This process writes under an epoch that a newer writer has ended."""

    def __init__(self, message: str = "another writer has taken over this run") -> None:
        super().__init__(message)


class StopRequested(BaseException):
    """Somebody asked the run to stop. Like KeyboardInterrupt, it passes through `except Exception`."""
