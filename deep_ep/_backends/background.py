"""Runs blocking gloo waits in helper threads.

A gloo wait ignores Ctrl-C, and if it times out it closes the connections to healthy peers too. So helper threads wait
without a time limit, and the caller applies its deadline to their futures. `ThreadPoolExecutor` cannot be used: Python
joins its threads at exit, and a thread that waits for an absent peer never ends.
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

_EXIT_GRACE_SECONDS = 0.02


class _Helpers:
    """A pool of daemon threads. It adds a thread whenever none is idle, so no job waits behind another."""

    def __init__(self) -> None:
        # The future of each unfinished job, and the function that interrupts that job.
        self.unfinished: dict[Future[Any], Callable[[], None]] = {}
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
            del job  # Free the job's tensors before the future wakes the caller, which may then exit.
            self._idle.release()
            del self.unfinished[future]
            future.set_exception(error) if error else future.set_result(result)
            del future, result, error


_helpers = _Helpers()
os.register_at_fork(after_in_child=lambda: _Helpers.__init__(_helpers))


def submit(job: Callable[[], T], interrupt: Callable[[], None]) -> Future[T]:
    """Starts `job` in a helper thread. If the job is still running at exit, calling `interrupt` must end it."""
    return _helpers.submit(job, interrupt)


@atexit.register
def _interrupt_all() -> None:
    """Ends all jobs at exit. A thread that woke up inside torch while Python shuts down would abort the process."""
    unfinished = dict(_helpers.unfinished)
    for future, interrupt in unfinished.items():
        if not future.done():
            interrupt()
    concurrent.futures.wait(unfinished, timeout=1)
    # One of gloo's own threads would also abort the process if it still needed the GIL to drop its last tensors, so
    # give those threads a moment. `destroy_process_group` does not join them while a buffer holds the group.
    time.sleep(_EXIT_GRACE_SECONDS)
