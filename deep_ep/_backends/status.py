"""The status messages of ranks in long waits: heartbeats, and notices that a rank has failed.

Two ranks exchange them in rounds. In each round both send one message and receive one, and a rank that is waiting
starts its next round when it has read the last. So a rank that is never kept waiting sends nothing, and nothing piles
up for it. No thread waits for these messages, because only the peer could end that wait. A receive stays posted
instead, and a waiting rank looks at its memory to see whether the message has arrived.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import threading
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from deep_ep._backends.transfers import STATUS_TAG, finish, post

NO_SCOPE = 0


class Cause(enum.IntEnum):
    TIMEOUT = 1
    LOST_CONNECTION = 2
    OUT_OF_MEMORY = 3
    BROKEN_OFF = 4


class Notice(NamedTuple):
    """Why a rank will make no more calls in some scope. A rank that fails on hearing a notice passes it on."""

    cause: Cause
    reporter: int  # The rank that failed first.
    ranks: list[int]  # The ranks at fault.


class _Header(NamedTuple):
    """A message is int64 words: | this header | the ranks of the notice | -1 up to its fixed size, at least once |."""

    rounds: int  # How many rounds the sender has started. It is kept up to date until the message leaves.
    sent_ns: int  # The sender's clock, which also identifies the message.
    read_ns: int  # The `sent_ns` of the last message that the sender has read from the receiver.
    is_heartbeat: int
    scope: int  # That of the notice, or `NO_SCOPE` if there is none.
    cause: int = 0
    reporter: int = 0


_HEADER_WORDS = len(_Header._fields)


class _Round(NamedTuple):
    sent_ns: int
    ours: torch.Tensor
    theirs: torch.Tensor
    works: list[dist.Work]  # The send and the receive.


class PeerStatus:
    """The status messages to and from one peer. Methods that send raise `RuntimeError` if the connection is closed."""

    def __init__(self, group: dist.ProcessGroup, peer: int) -> None:
        self.notices: dict[int, Notice] = {}  # The peer's, by scope.
        self._group, self._peer = group, peer
        self._lock = threading.Lock()  # Buffers in different threads share this object.
        self._unread: collections.deque[_Round] = collections.deque()
        self._unconfirmed: collections.deque[_Round] = collections.deque()  # Those whose sends may be unfinished.
        self._rounds = self._their_rounds = self._read_ns = 0
        self._announced = NO_SCOPE
        # When the last heartbeat was read, and a time that is known to be before the peer sent it.
        self._heartbeat_ns = self._heartbeat_sent_after_ns = 0

    def poll(self, send_heartbeat: bool) -> None:
        """Reads the messages that have arrived, and asks for the next, or for all that the peer has queued."""
        with self._lock:
            self._read()
            while not self._unread or self._rounds < self._their_rounds:
                self._start_round(send_heartbeat)

    def announce(self, scope: int, notice: Notice) -> None:
        """Sends a notice, which the peer reads if it is kept waiting. Only the first for a scope counts."""
        with self._lock:
            if scope not in (NO_SCOPE, self._announced):
                self._announced = scope
                self._read()
                self._start_round(False, scope, notice)

    def last_alive_ns(self, since_ns: int) -> int:
        """When the peer's last heartbeat was read. One that may have been sent before `since_ns` does not count."""
        return self._heartbeat_ns if self._heartbeat_sent_after_ns >= since_ns else since_ns

    def _start_round(self, is_heartbeat: bool, scope: int = NO_SCOPE, notice: Notice | None = None) -> None:
        header = _Header(self._rounds + 1, time.monotonic_ns(), self._read_ns, is_heartbeat, scope)
        words = [*header._replace(cause=notice.cause, reporter=notice.reporter), *notice.ranks] if notice else [*header]
        ours = torch.tensor(words + [-1] * (_HEADER_WORDS + self._group.size() + 1 - len(words)), device="cpu")
        for earlier in self._unread:
            earlier.ours.numpy()[0] = header.rounds  # gloo reads a send's memory only when the peer asks for it.
        started = _Round(header.sent_ns, ours, torch.zeros_like(ours), [])
        self._unread.append(started)
        try:
            post(started.works, self._group, self._peer, STATUS_TAG, [ours], [started.theirs])
        finally:
            if len(started.works) == 2:
                self._rounds += 1
            else:
                self._unread.pop()

    def _read(self) -> None:
        while self._unread and self._unread[0].theirs[-1] == -1:
            self._unconfirmed.append(self._unread[0])
            arrived = self._unread.popleft()
            with contextlib.suppress(RuntimeError):
                finish(arrived.works[1:])  # This does not block, and makes sure that all words are visible.
            words = arrived.theirs.tolist()
            header, ranks = _Header(*words[:_HEADER_WORDS]), [rank for rank in words[_HEADER_WORDS:] if rank >= 0]
            self._their_rounds, self._read_ns = header.rounds, header.sent_ns
            if header.is_heartbeat:
                self._heartbeat_ns, self._heartbeat_sent_after_ns = time.monotonic_ns(), header.read_ns
            if header.scope != NO_SCOPE:
                self.notices.setdefault(header.scope, Notice(Cause(header.cause), header.reporter, ranks))
            while self._unconfirmed and self._unconfirmed[0].sent_ns <= header.read_ns:
                self._unconfirmed.popleft()
