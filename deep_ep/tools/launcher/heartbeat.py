"""Tells a frozen rank from a busy one: a busy rank's background threads still answer.

A short time-out on the process group could not do that. It would also end a job whose rank 0 is drawing a plot.
"""

from __future__ import annotations

import datetime
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from deep_ep.tools.launcher import limits

_BEATS_PER_LIMIT = 10
_LONGEST_PAUSE = 5.0  # Seconds between two beats.


class Heartbeat:
    """Exchanges small messages with each peer, in a thread for each. All ranks must make one, and `stop` it."""

    def __init__(self, give_up: Callable[[str], object]) -> None:
        """`give_up` is called in one of the threads, with the reason, when a peer has not answered in time."""
        self._give_up, self._seconds = give_up, limits.limit(limits.ANSWER).total_seconds()
        # The beats have a group of their own, so that they do not queue behind the command's data.
        self._group: Any = dist.new_group(backend="gloo", timeout=limits.limit(limits.BUSY))
        self._stopping = threading.Event()
        self._asked_at: dict[int, float] = {}  # For each peer that has yet to answer, when it was asked.
        self._threads = [
            threading.Thread(target=self._beat, args=(peer,), name="deep_ep heartbeat", daemon=True)
            for peer in range(dist.get_world_size())
            if peer != dist.get_rank()
        ]
        for thread in self._threads:
            thread.start()

    def silent_ranks(self) -> list[int]:
        """Returns the peers that have used up half of their time to answer."""
        now = time.monotonic()
        return sorted(peer for peer, asked_at in self._asked_at.copy().items() if now - asked_at > self._seconds / 2)

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _beat(self, peer: int) -> None:
        while True:
            self._stopping.wait(min(self._seconds / _BEATS_PER_LIMIT, _LONGEST_PAUSE))
            # A beat says whether it is its sender's last, so both threads of a pair end on the same one.
            ours, theirs = torch.tensor([self._stopping.is_set()]), torch.tensor([False])
            asked_at = self._asked_at[peer] = time.monotonic()
            try:
                for work in (self._group.recv([theirs], peer, 0), self._group.send([ours], peer, 0)):
                    work.wait(datetime.timedelta(seconds=self._seconds))
            except RuntimeError:
                # A lost connection gets its full time too. The main thread usually finds it first, and knows more.
                if not self._stopping.wait(asked_at + self._seconds - time.monotonic()):
                    self._give_up(limits.gave_up(f"rank {peer} has not answered", limits.ANSWER))
                return
            del self._asked_at[peer]
            if ours or theirs:
                return
