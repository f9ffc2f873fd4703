"""Waits for gloo in helper threads.

A gloo wait ignores Ctrl-C, and if it times out it closes the links to healthy peers too. So helpers wait without a
limit, and the caller keeps the deadline on their futures. `ThreadPoolExecutor` will not do: Python joins its threads at
exit, and one that waits for an absent peer never ends.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_SETTLE_SECONDS = 0.02


class _Helpers:
    """Daemon threads, as many as there have ever been jobs at once."""

    def __init__(self) -> None:
        self.unfinished: dict[Future[Any], Callable[[], None]] = {}  # With the way to interrupt each.
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], T], interrupt: Callable[[], None]) -> Future[T]:
        future: Future[T] = Future()
        self.unfinished[future] = interrupt
        self._jobs.put((future, job))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="deep_ep helper", daemon=True).start()
        return future

    def _serve(self) -> None:
        while True:
            future, job = self._jobs.get()
            try:
                result, error = job(), None
            except Exception as caught:
                result, error = None, caught.with_traceback(None)
            del job  # Its tensors go before the caller can move on, and perhaps exit.
            self._idle.release()
            del self.unfinished[future]
            future.set_exception(error) if error else future.set_result(result)
            del future, result, error


_helpers = _Helpers()
os.register_at_fork(after_in_child=lambda: _Helpers.__init__(_helpers))


def submit(job: Callable[[], T], interrupt: Callable[[], None]) -> Future[T]:
    """Runs `job` at once. If it is still running at exit, `interrupt` must end it."""
    return _helpers.submit(job, interrupt)


@atexit.register
def _interrupt_all() -> None:
    """A helper that woke up inside torch while Python shuts down would abort the process."""
    unfinished = dict(_helpers.unfinished)
    for future, interrupt in unfinished.items():
        if not future.done():
            interrupt()
    concurrent.futures.wait(unfinished, timeout=1)
    # So would one of gloo's own threads that still needs the GIL to drop its last tensors. `destroy_process_group` does
    # not join those while a buffer holds the group.
    time.sleep(_SETTLE_SECONDS)
