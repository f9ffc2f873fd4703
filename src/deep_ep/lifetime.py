"""When a buffer's memory is freed.

No rank has to wait for its peers first. Once a call has ended on one rank, no peer reads that rank's window for it any
more, and the driver keeps shared memory alive until its last mapping is closed.

But freeing GPU memory, or asking whether a stream is idle, breaks a graph capture in any thread. A thread sees only its
own capture, and the garbage collector strikes in any. So it frees a buffer only in the thread that made it.
"""

from __future__ import annotations

import atexit
import sys
import threading
import warnings
import weakref

from deep_ep.backends.base import Backend
from deep_ep.streams import Scheduler, this_thread_captures

# Dropped but not yet freed, as when their kernels still run. Freeing waits for those, and they may wait for peers.
_lingering: set[Lease] = set()
_retired: list[object] = []  # GPU memory that lost its last user where it could not be freed.
_leases: weakref.WeakSet[Lease] = weakref.WeakSet()


def keep_for(user: object, memory: object) -> None:
    """Holds GPU memory until `user` has gone and it is safe to free. Tracebacks and views can outlast a `Lease`."""
    weakref.finalize(user, _retire, memory, threading.get_ident()).atexit = False


def _retire(memory: object, maker: int) -> None:
    if threading.get_ident() != maker or this_thread_captures():
        _retired.append(memory)


class Lease:
    """Holds the one reference to a backend, whose memory goes when the reference does."""

    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self.backend: Backend | None = backend
        self._scheduler = scheduler
        self._maker = threading.get_ident()
        _leases.add(self)
        _free_idle()

    def await_calls(self) -> None:
        """Their time-outs bound this. Ctrl-C makes those fail that are waiting for a peer."""
        try:
            self._scheduler.synchronize()
        except KeyboardInterrupt:
            _abandon_all(True)  # Ours may be queued behind another buffer's.
            try:
                self._scheduler.synchronize()
            finally:
                _abandon_all(False)
            raise

    def end(self) -> None:
        with self._scheduler.lock:
            if self.backend is not None:
                self.await_calls()
                self.backend.trace(None)
                self._scheduler.closed = True
                self.backend = None
        _free_idle()

    def drop(self, expected_end: bool) -> None:
        """For the garbage collector, which can strike anywhere and so must not wait."""
        if self.backend is None:
            return
        _lingering.add(self)
        if threading.get_ident() == self._maker:
            _free_idle()
        if expected_end:
            warnings.warn("a Buffer made with explicitly_destroy=True was dropped without destroy()", stacklevel=1)

    def is_idle(self) -> bool:
        return self._scheduler.is_idle()


def _abandon_all(stop: bool) -> None:
    for lease in list(_leases):
        if (backend := lease.backend) is not None:
            backend.abandon(normal=stop, low_latency=stop)


@atexit.register
def _exit_promptly() -> None:
    """A program that Ctrl-C has ended should not then wait out the time-outs of its kernels."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        _abandon_all(True)


def _free_idle() -> None:
    """All or none, since freeing anything waits for the whole GPU."""
    leases = list(_lingering)
    if this_thread_captures() or not all(lease.is_idle() for lease in leases):
        return
    _lingering.difference_update(leases)
    for lease in leases:
        lease.backend = None
    _retired.clear()
