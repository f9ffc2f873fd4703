"""Decides when a buffer's memory is freed.

No rank has to wait for its peers first. Once a call has ended on one rank, no peer reads that rank's window for it any
more, and the driver keeps shared memory alive until its last mapping is closed.

But freeing GPU memory, or asking whether a stream is idle, breaks a CUDA graph capture in any thread, and a thread can
see only its own capture. The garbage collector may run in any thread, so it frees a buffer only in the thread that made
that buffer.
"""

from __future__ import annotations

import atexit
import sys
import threading
import warnings
import weakref

from deep_ep._backends.base import Backend
from deep_ep._backends.native import memory
from deep_ep._common.streams import this_thread_captures
from deep_ep._runtime.scheduler import Scheduler

_owners: weakref.WeakSet[BackendOwner] = weakref.WeakSet()
# Buffers that were dropped while their kernels still ran. Freeing waits for those kernels, which may wait for peers.
_dropped: set[BackendOwner] = set()


class BackendOwner:
    """Holds the only lasting reference to a backend. The backend's memory is freed when that reference is cleared."""

    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self.backend: Backend | None = backend
        self._scheduler = scheduler
        self._creating_thread = threading.get_ident()
        _owners.add(self)
        _free_idle()

    def await_calls(self) -> None:
        """Waits for the calls made so far, which their time-outs bound. Ctrl-C fails those that wait for a peer."""
        try:
            self._scheduler.synchronize()
        except KeyboardInterrupt:
            _abandon_all(True)  # This buffer's calls may be queued behind those of another buffer.
            try:
                self._scheduler.synchronize()
            finally:
                _abandon_all(False)
            raise

    def destroy(self) -> None:
        """Frees the backend, also if it raises an error of its last calls."""
        with self._scheduler.lock:
            if self.backend is not None:
                self.await_calls()
                try:
                    self.backend.close()
                finally:
                    self.backend.trace(None)
                    self._scheduler.closed = True
                    self.backend = None
        _free_idle()

    def drop(self, expected_destroy: bool) -> None:
        """The garbage collector calls this. It can run at any point of the program, so this must not wait."""
        if self.backend is None:
            return
        _dropped.add(self)
        if threading.get_ident() == self._creating_thread:
            _free_idle()
        if expected_destroy:
            warnings.warn("a buffer made with explicitly_destroy=True was dropped without destroy()", stacklevel=1)

    def is_idle(self) -> bool:
        return self._scheduler.is_idle()


def _abandon_all(stop: bool) -> None:
    """Sets whether the kernels of all buffers in this process must stop waiting for peers."""
    for owner in list(_owners):
        if (backend := owner.backend) is not None:
            backend.abandon(stop)


@atexit.register
def _exit_promptly() -> None:
    """A program that Ctrl-C has ended should not then wait out the time-outs of its kernels."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        _abandon_all(True)


def _free_idle() -> None:
    """Frees the dropped buffers if all of them are idle. Freeing any one of them waits for the whole GPU."""
    owners = list(_dropped)
    if this_thread_captures() or not all(owner.is_idle() for owner in owners):
        return
    _dropped.difference_update(owners)
    for owner in owners:
        owner.backend = None
    memory.free_deferred()
