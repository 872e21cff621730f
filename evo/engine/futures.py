"""Waiting for several things without a thread of its own."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def after(futures: Collection[Future[Any]], action: Callable[[], Result]) -> Future[Result]:
    """The result of `action`, which the thread that ends the last future runs, unless this is cancelled."""
    result: Future[Result] = Future()
    left, counting = len(futures) + 1, threading.Lock()

    def count(_: object) -> None:
        nonlocal left
        with counting:
            left -= 1
            is_last = not left
        if is_last and result.set_running_or_notify_cancel():
            try:
                result.set_result(action())
            except BaseException as error:
                result.set_exception(error)
                if not isinstance(error, Exception):  # Ctrl-C must not wait until somebody looks.
                    raise

    for future in futures:
        future.add_done_callback(count)
    count(None)
    return result
