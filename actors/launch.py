"""Joining a Ray cluster, or starting a private one that stays on loopback and calls nobody."""

import logging
import os
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray.exceptions import AuthenticationError

from ecology import InputError
from evo.errors import RunFailed

_REAL_HOME = "EVO_REAL_HOME"


@contextmanager
def cluster(
    address: str | None = None, *, cpus: int | None = None, gpus: int | None = None
) -> Iterator[None]:
    """Be connected to Ray within the block. Runs that are evolved in it share the connection.

    A connection that exists already is used as it is. Without an address, a Ray job joins its own cluster,
    and anything else starts a private Ray with `cpus` and `gpus` (by default the machine's).
    """
    if ray.is_initialized():
        yield
    elif is_private(address):
        with (
            tempfile.TemporaryDirectory(
                prefix="evo-", dir=_short_temp(), ignore_cleanup_errors=True
            ) as folder,
            _private(Path(folder), cpus, gpus),
        ):
            yield
    else:
        try:
            _join(address or "auto")
            yield
        finally:
            ray.shutdown()


def is_private(address: str | None) -> bool:
    return address is None and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ


@contextmanager
def private_environment(folder: Path) -> Iterator[None]:
    """Ray's processes that start within the block bind 127.0.0.1 and send no report and no metadata request.

    Ray asks cloud metadata addresses which provider it runs on, even with reports off, unless its home
    folder has an autoscaler config. So it gets a home in `folder` that has an empty one.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with suppress(RuntimeError):  # The user's own token, as for any local Ray, if their home can hold one.
        ensure_token_if_auth_enabled()
        (folder / ".ray").symlink_to(Path.home() / ".ray")
    settings = {
        "HOME": str(folder),
        _REAL_HOME: str(Path.home()),
        "RAY_TMPDIR": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",  # One report is sent in any case, unless this is no URL.
        "RAY_enable_metrics_collection": "0",  # Nobody reads them, and they would go through an HTTP proxy.
        "RAY_worker_niceness": "0",  # By default any other program on the machine starves the workers.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # Whatever its name says, it holds on Linux too.
    }
    reachable, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with _environment(settings):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = reachable


def restore_home() -> None:
    """In a worker of a private Ray, let an organism find the user's own caches and settings."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[_REAL_HOME]


def check_listening(address: str) -> None:
    """Ray would try a dead address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        raise InputError(f"the Ray address must be auto or HOST:PORT, not {address!r}") from None
    try:
        socket.create_connection((parts.hostname, port), timeout=10).close()
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error.strerror or error}") from error


@contextmanager
def _private(folder: Path, cpus: int | None, gpus: int | None) -> Iterator[None]:
    driver = psutil.Process()
    others = set(driver.children())
    with ExitStack() as stack:
        try:
            with private_environment(folder):
                _init("local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False)
        except Exception as error:  # Ray raises a plain one when a busy machine makes its start time out.
            raise RunFailed(f"Ray could not be started: {error}") from error
        finally:
            own = set(driver.children()) - others
            stack.callback(_shut_down, own)
        pids = [str(process.pid) for process in _with_descendants(own)]
        reaper = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), str(folder), *pids]
        # In a session of its own, which Ctrl-C does not reach.
        waiting = subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True)
        stack.enter_context(waiting)
        stack.callback(waiting.kill)
        yield


def _shut_down(own: set[psutil.Process]) -> None:
    """Workers and agents would notice only later that their Ray is gone."""
    processes = _with_descendants(own)
    try:
        ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in processes:
        with suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def _join(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"{address} is not a head's HOST:PORT; a Jobs address (http://HOST:8265) goes with --detach"
        )
    if address != "auto":
        check_listening(address)
    try:
        _init(address)
    except (ConnectionError, AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error


def _init(address: str, **options: Any) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray.init(address, logging_level=logging.ERROR, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put in a handler of its own.


def _short_temp() -> str:
    """Ray's sockets lie deep in its folder, and a socket's path has at most 107 bytes."""
    return os.environ.get("RAY_TMPDIR", "/tmp")


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
