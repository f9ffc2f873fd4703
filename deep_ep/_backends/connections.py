"""What this package keeps for each gloo group: helper threads, unfinished transfers and the peers' status.

A posted transfer cannot be cancelled, so these belong to the group and not to a buffer. None of them refers to the
group strongly, and all are released when the group is.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

import torch
import torch.distributed as dist

from deep_ep._backends.background import Helpers
from deep_ep._backends.status import PeerStatus
from deep_ep._backends.transfers import PROBE_TAG, finish, post, post_receive

_EXIT_GRACE_SECONDS = 0.02


class Connections:
    """Get a group's one instance with `connections_of`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group: dist.ProcessGroup = weakref.proxy(group)
        self.helpers = Helpers()
        self.posting = threading.Lock()  # Held by a helper thread to post a send and a receive as one step.
        self.status = {peer: PeerStatus(self.group, peer) for peer in range(group.size()) if peer != group.rank()}
        self._interrupted: list[list[dist.Work]] = []  # Transfers that no thread may be waiting for.
        self._probes: dict[int, dist.Work] = {}
        for peer in self.status:
            with contextlib.suppress(RuntimeError):
                self.probe(peer)

    def start(
        self, peer: int, tag: int, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]
    ) -> Future[None]:
        """Starts transfers with one peer, and leaves only the wait for them to a helper thread.

        Starting them in this thread keeps transfers with the same tag in order.
        """
        works: list[dist.Work] = []
        try:
            try:
                post(works, self.group, peer, tag, sends, receives)
            except RuntimeError as error:
                lost: Future[None] = Future()
                lost.set_exception(error.with_traceback(None))
                return lost
            return self.helpers.submit(functools.partial(finish, works))
        except BaseException:
            self._interrupted.append(works)
            raise

    def probe(self, peer: int) -> None:
        """Raises `RuntimeError` if the connection is closed. gloo does not fail a transfer that is half done then.

        It posts a receive that is never matched, and so can be dropped.
        """
        self._probes[peer] = post_receive(self.group, peer, PROBE_TAG, torch.empty(1, device="cpu"))

    def stop_helpers(self) -> None:
        """Ends the helper threads. If any still waits for a peer, this closes all of the group's connections."""
        if self.helpers.unfinished:
            for probe in list(self._probes.values()):
                # The only way to make gloo close them is a wait that times out.
                with contextlib.suppress(RuntimeError):
                    probe.wait(datetime.timedelta(milliseconds=1))
        self.helpers.stop()


_by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, Connections] = weakref.WeakKeyDictionary()
_all: weakref.WeakSet[Connections] = weakref.WeakSet()
_lock = threading.Lock()


def connections_of(group: dist.ProcessGroup) -> Connections:
    with _lock:
        if group not in _by_group:
            _by_group[group] = connections = Connections(group)
            _all.add(connections)
            # A stand-in that hides its real group may go before that group does. No group outlives the default one.
            owner = group if type(group) is dist.ProcessGroup else dist.group.WORLD or group
            weakref.finalize(owner, connections.stop_helpers).atexit = False
        return _by_group[group]


def _forget_helpers() -> None:
    """A forked child has none of its parent's threads, and must not close its parent's connections."""
    for connections in _all:
        connections.helpers = Helpers()


os.register_at_fork(after_in_child=_forget_helpers)


@atexit.register
def _stop_all_helpers() -> None:
    """Ends all jobs at exit. A thread that woke up inside torch while Python shuts down would abort the process."""
    for connections in list(_all):
        connections.stop_helpers()
    # One of gloo's own threads would also abort the process if it still needed the GIL to drop its last tensors, so
    # give those threads a moment. `destroy_process_group` does not join them while a buffer holds the group.
    time.sleep(_EXIT_GRACE_SECONDS)
