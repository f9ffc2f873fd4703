"""Point-to-point messages on the caller's process group, with a deadline that leaves the group usable.

Collectives would not do: they cannot say which rank is absent, and they could pair up with the caller's own.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import datetime
import json
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import errors

Messages = Mapping[int, Sequence[torch.Tensor]]  # By peer, in order.

_FOREVER = datetime.timedelta(days=365)
_GRACE_SECONDS = 0.25
_FRAME_BYTES = 4096

# Tags are 31 bits: | 1 | channel | call |. The top bit keeps clear of the small numbers that callers use.
_CHANNEL_BITS, _CALL_BITS = 16, 14
CHANNELS = 1 << _CHANNEL_BITS


def make_tag(channel: int, call: int) -> int:
    return (CHANNELS | channel % CHANNELS) << _CALL_BITS | call % (1 << _CALL_BITS)


class _Waiters:
    """Waits for gloo transfers in helper threads.

    A gloo wait ignores Ctrl-C, and if it times out it closes the links to healthy peers too. So the helpers wait
    without a limit, and the caller keeps the deadline.
    """

    def __init__(self, transfers: Mapping[int, Sequence[dist.Work]]) -> None:
        self.pending = set(transfers)
        self.lost: list[int] = []
        self.threads: list[threading.Thread] = []
        self._queue = collections.deque(transfers.items())
        self._settled = threading.Event()

    def wait(self, seconds: float) -> None:
        self._start_helper()
        if not self._settled.wait(seconds):
            # That helper is stuck on one peer. One more for each of the rest tells which of those are absent too.
            for _ in range(len(self._queue)):
                self._start_helper()
            self._settled.wait(_GRACE_SECONDS)

    def _start_helper(self) -> None:
        self.threads.append(threading.Thread(target=self._help, name="deep_ep mailbox", daemon=True))
        self.threads[-1].start()

    def _help(self) -> None:
        while True:
            try:
                peer, works = self._queue.popleft()
            except IndexError:
                return
            try:
                for work in works:
                    work.wait(_FOREVER)
            except RuntimeError:
                self.lost.append(peer)
            self.pending.discard(peer)
            if self.lost or not self.pending:
                self._settled.set()


# Transfers that were given up on. They are kept, because gloo may yet complete them.
_abandoned: list[tuple[dist.ProcessGroup, _Waiters]] = []


@atexit.register
def _end_helpers() -> None:
    """A helper that woke up while Python shuts down would abort the process, so now is the time to close the links."""
    for group, waiters in _abandoned:
        for peer in list(waiters.pending):
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, make_tag(0, -1)).wait(datetime.timedelta(milliseconds=1))
        for thread in waiters.threads:
            thread.join(1)


class Mailbox:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.timeout = timeout
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        # gloo carries host memory and has tags. NCCL carries GPU memory, and pairs messages up by their order alone.
        self.has_tags = torch.device("cpu") in group._device_types
        self.device = torch.device("cpu") if self.has_tags else torch.device("cuda", torch.cuda.current_device())

    def exchange(self, operation: str, tag: int, sends: Messages, receives: Messages) -> None:
        """Sends contiguous tensors, and fills others. Both sides must know the sizes; empty ones do not travel."""
        outgoing = {peer: [t.to(self.device) for t in tensors if t.numel()] for peer, tensors in sends.items()}
        targets = {peer: [t for t in tensors if t.numel()] for peer, tensors in receives.items()}
        incoming = {
            peer: [t if t.device == self.device else torch.empty_like(t, device=self.device) for t in tensors]
            for peer, tensors in targets.items()
        }
        peers = [peer for peer in self.peers if outgoing.get(peer) or incoming.get(peer)]
        if not peers:
            return
        if self.has_tags:
            self._exchange_tagged(operation, tag, peers, outgoing, incoming)
        else:
            self._exchange_in_order(operation, peers, outgoing, incoming)
        for peer, tensors in targets.items():
            for target, received in zip(tensors, incoming[peer], strict=True):
                if received is not target:
                    target.copy_(received)

    def gather(self, operation: str, tag: int, value: Any) -> list[Any]:
        """Every rank's `value`, which must be short as JSON."""
        frames = torch.empty(self.size, _FRAME_BYTES, dtype=torch.uint8, device=self.device)
        ours = torch.frombuffer(bytearray(json.dumps(value).ljust(_FRAME_BYTES).encode()), dtype=torch.uint8)
        frames[self.rank] = ours
        if self.has_tags:
            self.exchange(
                operation, tag, {peer: [ours] for peer in self.peers}, {peer: [frames[peer]] for peer in self.peers}
            )
        else:
            # Messages between all pairs would have NCCL set aside GPU memory for each.
            dist.all_gather(list(frames), ours.to(self.device), group=self.group)
        return [json.loads(frame.tobytes()) for frame in frames.cpu().numpy()]

    def _exchange_tagged(self, operation: str, tag: int, peers: list[int], sends: Messages, receives: Messages) -> None:
        transfers: dict[int, list[dist.Work]] = {}
        lost = []
        for peer in peers:
            try:
                transfers[peer] = [self.group.recv([t], peer, tag) for t in receives.get(peer, ())]
                transfers[peer] += [self.group.send([t], peer, tag) for t in sends.get(peer, ())]
            except RuntimeError:
                lost.append(peer)

        waiters = _Waiters(transfers)
        try:
            if not lost:
                waiters.wait(self.timeout)
        finally:
            absent = sorted(waiters.pending)
            if absent:
                _abandoned.append((self.group, waiters))
        if lost := sorted(lost + waiters.lost):
            raise errors.PeerTimeoutError(f"{operation} lost the connection to {errors.name_ranks(lost)}", lost)
        if absent:
            raise errors.timed_out(operation, absent, self.timeout)

    def _exchange_in_order(self, operation: str, peers: list[int], sends: Messages, receives: Messages) -> None:
        batch = [
            dist.P2POp(post, tensor, dist.get_global_rank(self.group, peer), self.group)
            for peer in peers
            for post, messages in ((dist.irecv, receives), (dist.isend, sends))
            for tensor in messages.get(peer, ())
        ]
        deadline = time.monotonic() + self.timeout
        for work in dist.batch_isend_irecv(batch):
            work.wait()  # Holds up the stream, not the host.
        while self.device.type == "cuda" and not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                raise errors.timed_out(operation, peers, self.timeout)  # A batch does not tell which of them is absent.
            time.sleep(0)
