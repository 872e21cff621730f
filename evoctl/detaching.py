"""Starting a driver that outlives the terminal: a Ray job on a cluster, or else a process of its own."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from ecology import InputError
from evo.runs.status import RunView

_START_SECONDS = 90
HANDOVER = "EVO_HANDOVER"
"""In a Ray job: the token for which its run gives the variables that hold secrets."""
REDIS_URL = "EVO_REDIS_URL"


class _Driver(Protocol):
    def final_output(self) -> str | None:
        """The end of its output, once it is over."""


class _Background:
    def __init__(self, run: RunView, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self._output = run.driver_log
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "evoctl", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    def final_output(self) -> str | None:
        if self._process.poll() is None:
            return None
        return self._output.read_text(errors="replace").strip().rpartition("\n")[2]

    def __str__(self) -> str:
        return f"process {self._process.pid}"


def detach(
    run: RunView, arguments: Sequence[str], address: str | None, redis: str | None, on_ray: bool
) -> str:
    """Have `evoctl ARGUMENTS` run elsewhere, and return who runs it once that has passed its checks."""
    before, offset = run.await_free_lease(), run.notices()[1]
    secrets = run.secrets() | ({REDIS_URL: redis} if redis else {})  # A command line would show them.
    if address is None:
        driver: _Driver = _Background(run, arguments, secrets)
    else:
        from actors.jobs import Job

        environment = {HANDOVER: run.hand_over(json.dumps(secrets))} if secrets else {}
        # The head may have this very interpreter without having it on its PATH.
        python = f'"$(command -v {shlex.quote(sys.executable)} || echo python)"'
        driver = Job(
            address, f"exec {python} -m evoctl {shlex.join([*arguments, '--address', 'auto'])}", environment
        )
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        final_output = driver.final_output()
        if (now := run.lease_status()).epoch > before:
            if now.ending and now.ending.error:
                raise InputError(now.ending.error)
            checked = any(text.startswith("Selection actor") for text in run.notices(offset)[0])
            if now.ending or checked or not on_ray:
                return str(driver)
        if final_output is not None:
            raise InputError(f"{driver} ended at once: {final_output.removeprefix('Error: ')}")
        time.sleep(0.2)
    return f"{driver}, which has not started yet"
