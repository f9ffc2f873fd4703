"""Point-to-point messages on the caller's process group, with a deadline that leaves the group usable.

Collectives would not do: they cannot skip a rank or say which is absent, and they could pair up with the caller's own.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import datetime
import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from deep_ep import errors
from deep_ep._backends import background
from deep_ep._common import torch_private

T = TypeVar("T")
TensorsByPeer = Mapping[int, Sequence[torch.Tensor]]  # By peer, in order.
Transfers = Mapping[int, Sequence[Future[Any]]]  # By peer.
Watch = Callable[[Transfers], contextlib.AbstractContextManager[object]]  # Wraps the wait for them.

_FOREVER = datetime.timedelta(days=365)
_GATHER_BYTES = 4096
_ALL_FRAMES_WORDS, _MIN_FRAME_WORDS = 8192, 128  # int64. Each peer's envelope is a share of the first.
NO_BODY = torch.empty(0, dtype=torch.int32, device="cpu")

# Tags are 31 bits: | 1 | channel | number |. The top bit keeps clear of the small numbers that callers use.
_CHANNELS, _NUMBER_BITS = 1 << 16, 14


def make_tag(channel: int, number: int) -> int:
    return (_CHANNELS | channel % _CHANNELS) << _NUMBER_BITS | number % (1 << _NUMBER_BITS)


class Message(NamedTuple):
    """A message whose size the receiver does not know. It learns that from an envelope, whose size is fixed.

    A body that fits travels in the envelope, since one more message costs far more than those bytes.
    """

    header: Sequence[int]
    body: torch.Tensor = NO_BODY  # int32


def _unpack(frame: torch.Tensor, header_words: int) -> tuple[Message, torch.Tensor]:
    """The letter, and the part of its body that is still to come."""
    *header, length = frame[: header_words + 1].tolist()
    room = frame[header_words + 1 :].view(torch.int32)
    if length > len(room):
        body = room.new_empty(length)
        return Message(header, body), body
    return Message(header, room[:length]), room[:0]


class PointToPoint:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.timeout = timeout
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        # gloo carries host memory and has tags. NCCL carries GPU memory, and pairs messages up by their order alone.
        self.has_tags = torch_private.carries_cpu_tensors(group)
        self.device = torch.device("cpu") if self.has_tags else torch.device("cuda", torch.cuda.current_device())

    def exchange(
        self,
        operation: str,
        tag: int,
        sends: TensorsByPeer,
        receives: TensorsByPeer,
        watch: Watch = contextlib.nullcontext,
    ) -> None:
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
            transfers = {
                peer: [self._start(peer, tag, outgoing.get(peer, ()), incoming.get(peer, ()))] for peer in peers
            }
            with watch(transfers):
                if error := self.wait(operation, transfers, stop_at_loss=True):
                    raise copy.copy(error)  # `error` would form a cycle with this frame, and keep the buffer alive.
        else:
            self._exchange_in_order(operation, peers, outgoing, incoming)
        for peer, tensors in targets.items():
            for target, received in zip(tensors, incoming[peer], strict=True):
                if received is not target:
                    target.copy_(received)

    def gather(self, operation: str, tag: int, value: Any) -> list[Any]:
        """Every rank's `value`, which must be short as JSON."""
        frames = torch.empty(self.size, _GATHER_BYTES, dtype=torch.uint8, device=self.device)
        ours = torch.frombuffer(bytearray(json.dumps(value).ljust(_GATHER_BYTES).encode()), dtype=torch.uint8)
        frames[self.rank] = ours
        if self.has_tags:
            self.exchange(
                operation, tag, {peer: [ours] for peer in self.peers}, {peer: [frames[peer]] for peer in self.peers}
            )
        else:
            # Messages between all pairs would have NCCL set aside GPU memory for each.
            dist.all_gather(list(frames), ours.to(self.device), group=self.group)
        return [json.loads(frame.tobytes()) for frame in frames.cpu().numpy()]

    def send_message(self, peer: int, tag: int, message: Message) -> Future[None]:
        """Needs tags. Done once the peer has taken it."""
        return self._start(peer, tag, [part for part in self._pack(message) if part.numel()], ())

    def receive_message(self, peer: int, tag: int, header_words: int) -> Future[Message]:
        """Needs tags. It goes on in the background, so the sender is never held up by what this rank does next."""

        def receive() -> Message:
            frame = self._new_frame()
            self.group.recv([frame], peer, tag).wait(_FOREVER)
            message, rest = _unpack(frame, header_words)
            if rest.numel():
                self.group.recv([rest], peer, tag).wait(_FOREVER)
            return message

        return self._in_background(peer, receive)

    def swap_messages(
        self, operation: str, tag: int, messages: Mapping[int, Message], watch: Watch = contextlib.nullcontext
    ) -> dict[int, Message]:
        """Waits for a letter from each peer that we have one for. `watch` sees the wait for the envelopes."""
        ours = {peer: self._pack(message) for peer, message in messages.items()}
        theirs = {peer: [self._new_frame()] for peer in messages}
        self.exchange(operation, tag, {peer: [frame] for peer, (frame, _) in ours.items()}, theirs, watch)
        opened = {peer: _unpack(frame, len(messages[peer].header)) for peer, (frame,) in theirs.items()}
        sends, receives = ({peer: [rest] for peer, (_, rest) in each.items()} for each in (ours, opened))
        self.exchange(operation, tag, sends, receives)
        return {peer: message for peer, (message, _) in opened.items()}

    def wait(self, operation: str, transfers: Transfers, stop_at_loss: bool) -> errors.PeerTimeoutError | None:
        """Waits up to the time-out. Returns an error that names the peers whose transfers failed or did not end."""
        until = concurrent.futures.FIRST_EXCEPTION if stop_at_loss else concurrent.futures.ALL_COMPLETED
        done, pending = concurrent.futures.wait(
            [f for futures in transfers.values() for f in futures], self.timeout, until
        )
        lost = [peer for peer, futures in transfers.items() if any(f in done and f.exception() for f in futures)]
        absent = [peer for peer, futures in transfers.items() if peer in lost or not pending.isdisjoint(futures)]
        if lost and stop_at_loss:
            return errors.PeerTimeoutError(f"{operation} lost the connection to {errors.name_ranks(lost)}", lost)
        return errors.timed_out(operation, absent, self.timeout) if absent else None

    def _new_frame(self) -> torch.Tensor:
        words = max(_ALL_FRAMES_WORDS // self.size, _MIN_FRAME_WORDS)
        return torch.zeros(words, dtype=torch.int64, device=self.device)

    def _pack(self, message: Message) -> tuple[torch.Tensor, torch.Tensor]:
        """The envelope, | header | the body's length | room |, and what must follow it."""
        frame, words, body = self._new_frame(), [*message.header, len(message.body)], message.body
        frame[: len(words)] = frame.new_tensor(words)
        room = frame[len(words) :].view(torch.int32)
        if len(body) > len(room):
            return frame, body.to(self.device)
        room[: len(body)].copy_(body)
        return frame, room[:0]

    def _start(
        self, peer: int, tag: int, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]
    ) -> Future[None]:
        """Posts from this thread, so that messages with one tag keep their order. gloo is faster with sends first."""
        try:
            works = [self.group.send([t], peer, tag) for t in sends]
            works += [self.group.recv([t], peer, tag) for t in receives]
        except RuntimeError as error:
            lost: Future[None] = Future()
            lost.set_exception(error.with_traceback(None))
            return lost

        def wait() -> None:
            for work in works:
                work.wait(_FOREVER)

        return self._in_background(peer, wait)

    def _in_background(self, peer: int, job: Callable[[], T]) -> Future[T]:
        def close_links() -> None:
            with contextlib.suppress(RuntimeError):  # A wait that times out is the only way to make gloo do so.
                unsent = self.group.recv([torch.empty(1, device=self.device)], peer, make_tag(0, -1))
                unsent.wait(datetime.timedelta(milliseconds=1))

        return background.submit(job, close_links)

    def _exchange_in_order(
        self, operation: str, peers: list[int], sends: TensorsByPeer, receives: TensorsByPeer
    ) -> None:
        batch = [
            dist.P2POp(post, tensor, dist.get_global_rank(self.group, peer), self.group)
            for peer in peers
            for post, tensors_by_peer in ((dist.irecv, receives), (dist.isend, sends))
            for tensor in tensors_by_peer.get(peer, ())
        ]
        deadline = time.monotonic() + self.timeout
        for work in dist.batch_isend_irecv(batch):
            work.wait()  # Holds up the stream, not the host.
        while self.device.type == "cuda" and not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                raise errors.timed_out(operation, peers, self.timeout)  # A batch does not tell which of them is absent.
            time.sleep(0)
