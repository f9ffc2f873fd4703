"""Point-to-point transfers on the caller's process group, with a deadline that leaves the group usable.

The bootstrap and the `collective` backend communicate through these. Collective operations would not work: they cannot
skip a rank or say which one is absent, and they could pair up with the caller's own collectives.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from deep_ep import errors
from deep_ep._backends import nccl, waiting
from deep_ep._backends.connections import Connections, connections_of
from deep_ep._backends.nccl import TensorsByPeer
from deep_ep._backends.status import Cause, Notice
from deep_ep._backends.transfers import FOREVER, finish, post, post_receive
from deep_ep._backends.waiting import Step, Transfers
from deep_ep._common import torch_private
from deep_ep._common.tensors import upload

Watch = Callable[[Transfers], contextlib.AbstractContextManager[object]]  # Wraps a wait, so that tracing can time it.

# A value travels as JSON, padded with spaces to this size. Its last byte is changed if the sender withdraws it.
_VALUE_BYTES, _WITHDRAWN = 4096, 0
# Sizes in int64 words. A frame gets an equal part of the first for each rank, but no less than the second.
_ALL_FRAMES_WORDS, _MIN_FRAME_WORDS = 8192, 128
NO_BODY = torch.empty(0, dtype=torch.int32, device="cpu")


class Message(NamedTuple):
    """A header of a length that both sides know, and a body of a length that only the sender knows.

    gloo aborts if more arrives than the receiver expects. So a message starts with a frame of a fixed size, which holds
    the header and the body's length. A body that fits travels in the frame too, because a second transfer costs far
    more than those bytes. A longer body follows the frame.
    """

    header: Sequence[int]
    body: torch.Tensor = NO_BODY  # int32


def _unpack(frame: torch.Tensor, header_words: int, device: torch.device) -> tuple[Message, torch.Tensor]:
    """Returns the message in a frame, and the tensor to receive its body into, which is empty if the body fitted."""
    *header, length = frame[: header_words + 1].tolist()
    room = frame[header_words + 1 :].view(torch.int32)
    if length > len(room):
        body = room.new_empty(length, device=device)
        return Message(header, body), body
    return Message(header, room[:length]), room[:0]


def _encode(value: Any) -> bytearray:
    text = json.dumps(value)
    if len(text) >= _VALUE_BYTES:
        raise ValueError(f"a value for the other ranks takes {len(text)} bytes; it must take under {_VALUE_BYTES}")
    return bytearray(text.ljust(_VALUE_BYTES).encode())


def _swap_values(connections: Connections, peer: int, tag: int, ours: bytearray) -> bytearray:
    """Swaps values with one peer, again and again for as long as the peer's has been withdrawn and ours has not."""
    while True:
        theirs = bytearray(_VALUE_BYTES)
        sends, receives = ([torch.frombuffer(text, dtype=torch.uint8)] for text in (ours, theirs))
        works: list[dist.Work] = []
        with connections.posting:
            post(works, connections.group, peer, tag, sends, receives)
        finish(works)
        if theirs[-1] != _WITHDRAWN or ours[-1] == _WITHDRAWN:
            return theirs


def _real_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Returns the group that a stand-in written in Python holds and forwards to. Any other group is returned as it is.

    A stand-in need not forward every method, and `torch.distributed`'s functions accept only groups that they made.
    """
    for held in getattr(group, "__dict__", {}).values():
        is_other_group = isinstance(held, dist.ProcessGroup) and held is not group
        if is_other_group and (held.rank(), held.size()) == (group.rank(), group.size()):
            return _real_group(held)
    return group


class PointToPoint:
    """Sends tensors and messages between the ranks of one group."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        real = _real_group(group)
        self.timeout = timeout
        self.rank: int = real.rank()
        self.size: int = real.size()
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        # gloo carries host memory and matches transfers by tag. NCCL carries GPU memory, and matches them only by their
        # order.
        self.has_tags = torch_private.carries_cpu_tensors(real)
        self.device = torch.device("cpu") if self.has_tags else torch.device("cuda", torch.cuda.current_device())
        # A stand-in may replace its NCCL group between calls to free GPU memory, so that group is looked up each time.
        self.group = real if self.has_tags else group

    @property
    def real_group(self) -> dist.ProcessGroup:
        return _real_group(self.group)

    @functools.cached_property
    def _connections(self) -> Connections:
        return connections_of(self.group)

    def exchange(
        self,
        step: Step,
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
            start = self._connections.start
            transfers = {peer: [start(peer, tag, outgoing.get(peer, ()), incoming.get(peer, ()))] for peer in peers}
            with watch(transfers):
                if error := self.wait(step, transfers):
                    # Raising `error` itself would form a cycle with this stack frame, and keep the buffer alive.
                    raise copy.copy(error)
        else:
            nccl.exchange(self.real_group, outgoing, incoming)
            self._await_stream(step.operation, peers)
        for peer, tensors in targets.items():
            for target, received in zip(tensors, incoming[peer], strict=True):
                if received is not target:
                    target.copy_(received)

    def gather(self, step: Step, tag: int, value: Any) -> list[Any]:
        """Returns every rank's `value`, a small JSON value, in rank order. All peers must be in `step`."""
        if self.has_tags:
            values, error = self.swap_values(step, tag, value)
            if error:
                raise copy.copy(error)
            return [values[rank] for rank in range(self.size)]
        # Transfers between all pairs of ranks would make NCCL set aside GPU memory for each pair.
        texts = torch.empty(self.size, _VALUE_BYTES, dtype=torch.uint8, device=self.device)
        ours = torch.frombuffer(_encode(value), dtype=torch.uint8)
        dist.all_gather(list(texts), ours.to(self.device), group=self.real_group)
        return [json.loads(text.tobytes()) for text in texts.cpu().numpy()]

    def swap_values(self, step: Step, tag: int, value: Any) -> tuple[dict[int, Any], errors.PeerTimeoutError | None]:
        """Swaps a small JSON value with each peer of `step`. The group must have tags.

        Returns the values that came, with this rank's own, and the error of `wait`. Whichever ranks gave up earlier
        attempts with this tag, the next attempt succeeds. That is because gloo reads a send's memory only when the peer
        asks for it. A rank that gives up marks its value as withdrawn, and a peer that gets such a value swaps again.
        """
        ours, connections = _encode(value), self._connections
        values = {self.rank: json.loads(ours)}
        try:
            swaps = {
                peer: connections.helpers.submit(functools.partial(_swap_values, connections, peer, tag, ours))
                for peer in step.scopes
            }
            error = self.wait(step, {peer: [swap] for peer, swap in swaps.items()})
            arrived = [peer for peer, swap in swaps.items() if swap.done() and not swap.exception()]
        finally:
            ours[-1] = _WITHDRAWN
        return values | {peer: json.loads(swaps[peer].result()) for peer in arrived}, error

    def send_message(self, peer: int, tag: int, message: Message) -> Future[None]:
        """Starts to send a message. The future is done once the peer has taken it. The group must have tags."""
        return self._connections.start(peer, tag, [part for part in self._pack(message) if part.numel()], ())

    def receive_message(self, peer: int, tag: int, header_words: int) -> Future[Message]:
        """Starts to receive a message. The group must have tags.

        A helper thread receives both the frame and the body, so the sender is never held up by what this rank does
        next.
        """
        group, frame = self._connections.group, self._new_frame()  # The thread must not keep the group alive.

        def receive() -> Message:
            post_receive(group, peer, tag, frame).wait(FOREVER)
            message, rest = _unpack(frame, header_words, frame.device)
            if rest.numel():
                post_receive(group, peer, tag, rest).wait(FOREVER)
            return message

        return self._connections.helpers.submit(receive)

    def swap_messages(
        self, step: Step, tag: int, messages: Mapping[int, Message], watch: Watch = contextlib.nullcontext
    ) -> dict[int, Message]:
        """Sends each peer in `messages` its message, and waits for one from each of them.

        `watch` wraps only the wait for the frames.
        """
        ours, peers = {peer: self._pack(message) for peer, message in messages.items()}, list(messages)
        if not peers:
            return {}
        # Frames are written and read on the CPU. If NCCL carries them, they all cross to the GPU and back together.
        outgoing = upload(torch.stack([frame for frame, _ in ours.values()]), self.device)
        incoming = torch.empty_like(outgoing)
        sends, receives = (
            {peer: [frame] for peer, frame in zip(peers, frames, strict=True)} for frames in (outgoing, incoming)
        )
        self.exchange(step, tag, sends, receives, watch)
        theirs = zip(peers, incoming.cpu(), strict=True)
        opened = {peer: _unpack(frame, len(messages[peer].header), self.device) for peer, frame in theirs}
        sends, receives = ({peer: [rest] for peer, (_, rest) in each.items()} for each in (ours, opened))
        self.exchange(step._replace(is_opening=False), tag, sends, receives)
        return {peer: message for peer, (message, _) in opened.items()}

    def wait(self, step: Step, transfers: Transfers) -> errors.PeerTimeoutError | None:
        """Waits for the transfers. If some fail or take too long, returns an error that names the ranks at fault."""
        # Without tags, transfers have already ended when they are handed out.
        return waiting.wait(self._connections, step, transfers, self.timeout) if self.has_tags else None

    @torch_private.outside_torch_modes()
    def break_off(self, scopes: Mapping[int, int], out_of_memory: bool) -> None:
        """Tells these peers that this rank makes no more calls in their scopes. Without tags, it cannot."""
        if self.has_tags:
            notice = Notice(Cause.OUT_OF_MEMORY if out_of_memory else Cause.BROKEN_OFF, self.rank, [self.rank])
            waiting.announce(self._connections, scopes, notice)

    def _new_frame(self) -> torch.Tensor:
        words = max(_ALL_FRAMES_WORDS // self.size, _MIN_FRAME_WORDS)
        return torch.zeros(words, dtype=torch.int64, device="cpu")

    def _pack(self, message: Message) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the frame, | header | the body's length | room for the body |, and the body if it did not fit."""
        frame, words, body = self._new_frame(), [*message.header, len(message.body)], message.body
        frame[: len(words)] = frame.new_tensor(words)
        room = frame[len(words) :].view(torch.int32)
        if len(body) > len(room):
            return frame, body.to(self.device)
        room[: len(body)].copy_(body)
        return frame, room[:0]

    def _await_stream(self, operation: str, peers: list[int]) -> None:
        """Applies the deadline to transfers that NCCL has put on the current stream."""
        deadline = time.monotonic() + self.timeout
        while self.device.type == "cuda" and not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                raise errors.timed_out_on_nccl(operation, peers, self.timeout)
            time.sleep(0)
