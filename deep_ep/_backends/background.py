"""Runs blocking gloo waits in helper threads.

A gloo wait ignores Ctrl-C, and if it times out it closes the connections to healthy peers too. So helper threads wait
without a time limit, and the caller applies its deadline to their futures. `ThreadPoolExecutor` cannot be used: Python
joins its threads at exit, and a thread that waits for an absent peer never ends.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 1.0  # A thread that has had no job for this long ends.
_JOIN_SECONDS = 1.0


class Helpers:
    """A pool of daemon threads. It adds a thread whenever none is idle, so no job waits behind another."""

    def __init__(self) -> None:
        self.unfinished: set[Future[Any]] = set()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        # One item for each idle thread. Ctrl-C could leave a `Semaphore` locked, but not a list.
        self._idle: list[None] = []

    def submit(self, job: Callable[[], T]) -> Future[T]:
        # The thread is found first, so that Ctrl-C cannot leave a job in the queue without one.
        if not self._claim_idle_thread():
            thread = threading.Thread(target=self._serve, name="deep_ep helper", daemon=True)
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        future: Future[T] = Future()
        self.unfinished.add(future)
        self._jobs.put((future, job))
        return future

    def stop(self) -> None:
        """Ends each thread after its job, and waits a short time for that."""
        threads, deadline = self._threads, time.monotonic() + _JOIN_SECONDS
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            if thread is not threading.current_thread():  # The garbage collector may call this in any thread.
                thread.join(deadline - time.monotonic())

    def _claim_idle_thread(self) -> bool:
        try:
            self._idle.pop()
        except IndexError:
            return False
        return True

    def _next_job(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        while True:
            try:
                return self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._claim_idle_thread():  # Otherwise `submit` is counting on this thread.
                    return None

    def _serve(self) -> None:
        while item := self._next_job():
            future, job = item
            try:
                result, error = job(), None
            except Exception as caught:
                result, error = None, caught.with_traceback(None)
            del item, job  # Free the job's tensors before the future wakes the caller, which may then exit.
            self.unfinished.discard(future)
            future.set_exception(error) if error else future.set_result(result)
            self._idle.append(None)  # Not earlier: if Ctrl-C has left the future locked, this thread never gets here.
            del future, result, error
