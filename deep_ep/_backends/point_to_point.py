"""Point-to-point transfers on the caller's process group, with a deadline that leaves the group usable.

The bootstrap and the `collective` backend communicate through these. Collective operations would not work: they cannot
skip a rank or say which one is absent, and they could pair up with the caller's own collectives.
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
TensorsByPeer = Mapping[int, Sequence[torch.Tensor]]  # For each peer, its tensors in the order in which they travel.
Transfers = Mapping[int, Sequence[Future[Any]]]  # For each peer, the futures of its transfers.
Watch = Callable[[Transfers], contextlib.AbstractContextManager[object]]  # Wraps a wait, so that tracing can time it.

_FOREVER = datetime.timedelta(days=365)
_GATHER_BYTES = 4096
# Sizes in int64 words. A frame gets an equal part of the first for each rank, but no less than the second.
_ALL_FRAMES_WORDS, _MIN_FRAME_WORDS = 8192, 128
NO_BODY = torch.empty(0, dtype=torch.int32, device="cpu")

# A tag has 31 bits: | 1 | channel | number |. Each buffer has its own channels, and the number tells a channel's calls
# apart. The top bit keeps these tags clear of the small ones that the caller may use on the same group.
_CHANNELS, _NUMBER_BITS = 1 << 16, 14


def make_tag(channel: int, number: int) -> int:
    return (_CHANNELS | channel % _CHANNELS) << _NUMBER_BITS | number % (1 << _NUMBER_BITS)


class Message(NamedTuple):
    """A header of a length that both sides know, and a body of a length that only the sender knows.

    gloo aborts if more arrives than the receiver expects. So a message starts with a frame of a fixed size, which holds
    the header and the body's length. A body that fits travels in the frame too, because a second transfer costs far
    more than those bytes. A longer body follows the frame.
    """

    header: Sequence[int]
    body: torch.Tensor = NO_BODY  # int32


def _unpack(frame: torch.Tensor, header_words: int) -> tuple[Message, torch.Tensor]:
    """Returns the message in a frame, and the tensor to receive its body into, which is empty if the body fitted."""
    *header, length = frame[: header_words + 1].tolist()
    room = frame[header_words + 1 :].view(torch.int32)
    if length > len(room):
        body = room.new_empty(length)
        return Message(header, body), body
    return Message(header, room[:length]), room[:0]


class PointToPoint:
    """Sends tensors and messages between the ranks of one group. `operation` arguments name the call in errors."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.timeout = timeout
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        # gloo carries host memory and matches transfers by tag. NCCL carries GPU memory, and matches them only by their
        # order.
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
        """Sends the contiguous tensors in `sends`, fills those in `receives`, and waits until all are done.

        Both sides must know the sizes. Empty tensors are skipped. `watch` is used only on a group with tags.
        """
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
                    # Raising `error` itself would form a cycle with this stack frame, and keep the buffer alive.
                    raise copy.copy(error)
        else:
            self._exchange_in_order(operation, peers, outgoing, incoming)
        for peer, tensors in targets.items():
            for target, received in zip(tensors, incoming[peer], strict=True):
                if received is not target:
                    target.copy_(received)

    def gather(self, operation: str, tag: int, value: Any) -> list[Any]:
        """Returns every rank's `value`, in rank order. As JSON, a value must fit in `_GATHER_BYTES`."""
        texts = torch.empty(self.size, _GATHER_BYTES, dtype=torch.uint8, device=self.device)
        ours = torch.frombuffer(bytearray(json.dumps(value).ljust(_GATHER_BYTES).encode()), dtype=torch.uint8)
        texts[self.rank] = ours
        if self.has_tags:
            self.exchange(
                operation, tag, {peer: [ours] for peer in self.peers}, {peer: [texts[peer]] for peer in self.peers}
            )
        else:
            # Transfers between all pairs of ranks would make NCCL set aside GPU memory for each pair.
            dist.all_gather(list(texts), ours.to(self.device), group=self.group)
        return [json.loads(text.tobytes()) for text in texts.cpu().numpy()]

    def send_message(self, peer: int, tag: int, message: Message) -> Future[None]:
        """Starts to send a message. The future is done once the peer has taken it. The group must have tags."""
        return self._start(peer, tag, [part for part in self._pack(message) if part.numel()], ())

    def receive_message(self, peer: int, tag: int, header_words: int) -> Future[Message]:
        """Starts to receive a message. The group must have tags.

        A helper thread receives both the frame and the body, so the sender is never held up by what this rank does
        next.
        """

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
        """Sends each peer in `messages` its message, and waits for one from each of them.

        `watch` wraps only the wait for the frames.
        """
        ours = {peer: self._pack(message) for peer, message in messages.items()}
        theirs = {peer: [self._new_frame()] for peer in messages}
        self.exchange(operation, tag, {peer: [frame] for peer, (frame, _) in ours.items()}, theirs, watch)
        opened = {peer: _unpack(frame, len(messages[peer].header)) for peer, (frame,) in theirs.items()}
        sends, receives = ({peer: [rest] for peer, (_, rest) in each.items()} for each in (ours, opened))
        self.exchange(operation, tag, sends, receives)
        return {peer: message for peer, (message, _) in opened.items()}

    def wait(self, operation: str, transfers: Transfers, stop_at_loss: bool) -> errors.PeerTimeoutError | None:
        """Waits up to the time-out. Returns an error that names the peers whose transfers failed or did not end.

        With `stop_at_loss` it returns as soon as a connection is lost, and names only the lost peers.
        """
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
        """Returns the frame, | header | the body's length | room for the body |, and the body if it did not fit."""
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
        """Starts transfers with one peer, and leaves only the wait for them to a helper thread.

        Starting them in this thread keeps transfers with the same tag in order. Sends go first, because gloo is faster
        that way.
        """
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
        """Runs `job` in a helper thread. If it is still waiting at exit, closing gloo's connections ends it."""

        def close_connections() -> None:
            # The only way to make gloo close its connections is a wait that times out.
            with contextlib.suppress(RuntimeError):
                unsent = self.group.recv([torch.empty(1, device=self.device)], peer, make_tag(0, -1))
                unsent.wait(datetime.timedelta(milliseconds=1))

        return background.submit(job, close_connections)

    def _exchange_in_order(
        self, operation: str, peers: list[int], sends: TensorsByPeer, receives: TensorsByPeer
    ) -> None:
        """Does the transfers of `exchange` on a group without tags, as one batch."""
        batch = [
            dist.P2POp(post, tensor, dist.get_global_rank(self.group, peer), self.group)
            for peer in peers
            for post, tensors_by_peer in ((dist.irecv, receives), (dist.isend, sends))
            for tensor in tensors_by_peer.get(peer, ())
        ]
        deadline = time.monotonic() + self.timeout
        for work in dist.batch_isend_irecv(batch):
            work.wait()  # On NCCL this blocks the stream and not the host, so the loop below applies the deadline.
        while self.device.type == "cuda" and not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                raise errors.timed_out(operation, peers, self.timeout)  # A batch does not tell which of them is absent.
            time.sleep(0)
