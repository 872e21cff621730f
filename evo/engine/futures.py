"""Waiting for several things without a thread that does nothing else."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def after(
    futures: Collection[Future[Any]], action: Callable[[], Result], executor: Executor | None = None
) -> Future[Result]:
    """The result of `action`, once all have ended and unless this is cancelled first.

    Without an executor it runs in the thread that ends the last.
    """
    result: Future[Result] = Future()
    left, counting = len(futures) + 1, threading.Lock()

    def act() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(action())
            except BaseException as error:
                result.set_exception(error)

    def count(_: object) -> None:
        nonlocal left
        with counting:
            left -= 1
            if left:
                return
        if executor:
            executor.submit(act)
        else:
            act()

    for future in futures:
        future.add_done_callback(count)
    count(None)
    return result
