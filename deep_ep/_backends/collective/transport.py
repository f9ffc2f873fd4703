"""Carries the messages of low-latency calls, without looking inside their bodies.

It numbers the calls, and handles masks, failures and resets.
"""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from deep_ep import errors
from deep_ep._backends.collective.trace import CallTrace, start_trace
from deep_ep._backends.point_to_point import Message, PointToPoint
from deep_ep._backends.status import NO_SCOPE
from deep_ep._backends.transfers import make_tag
from deep_ep._backends.waiting import Step
from deep_ep._common.signature import Operation, Signature, mismatch
from deep_ep._common.tensors import is_out_of_memory
from deep_ep.tracing.ring import TraceRing

_TAGS_PER_RANGE = 16  # Calls cycle through this many tags, which is more than the calls that can be open at once.


class Outgoing(NamedTuple):
    """What a call sends to one rank."""

    body: torch.Tensor  # int32
    # In a combine, the call number of its dispatch. It is 0 if that dispatch did not accept the target rank's message,
    # and in every dispatch.
    route: int = 0
    rows: int = 0  # The number of rows in the body, for tracing.


@dataclass
class OpenCall:
    """One call, between its send and its receive."""

    signature: Signature
    epoch: int
    number: int
    trace: CallTrace
    incoming: dict[int, Future[Message]] = field(default_factory=dict)
    outgoing: dict[int, Future[None]] = field(default_factory=dict)
    arrived_ns: dict[int, int] = field(default_factory=dict)  # When each peer's message arrived.

    def transfers(self, rank: int) -> list[Future[Any]]:
        return [futures[rank] for futures in (self.incoming, self.outgoing) if rank in futures]


def _record_time(times: dict[int, int], rank: int, _: object) -> None:
    times[rank] = time.monotonic_ns()


def _completed_future(message: Message) -> Future[Message]:
    future: Future[Message] = Future()
    future.set_result(message)
    return future


class LowLatencyTransport:
    """Sends and receives one buffer's low-latency calls. A reset begins a new epoch, in which calls count from 1.

    gloo cannot cancel a transfer, so one that was abandoned could later match another call that has the same tag. Each
    rank therefore counts the epochs in which it left transfers unfinished. At a reset, each pair of ranks adds up its
    two counts, and moves to the range of tags with that number. A range is also the scope of notices, so an epoch
    in which a rank has failed counts too, and no notice outlasts a reset.
    """

    def __init__(self, p2p: PointToPoint, channel: int, shrink: bool) -> None:
        self.rank = p2p.rank
        self.masked: set[int] = set()
        self.failure: errors.DeepEPError | None = None
        self.ring: TraceRing | None = None
        self._p2p = p2p
        self._channel = channel
        self.shrink = shrink
        # `_unfinished` counts this epoch's calls whose transfers have not all been seen to end, and `_abandoned` counts
        # the earlier epochs that ended with such calls.
        self._epoch = self._calls = self._abandoned = self._unfinished = 0
        self._tag_ranges = [0] * p2p.size  # The range of tags in use with each peer.

    def targets(self) -> list[int]:
        return [rank for rank in range(self._p2p.size) if rank not in self.masked]

    def start_trace(self, signature: Signature, tokens: int) -> CallTrace:
        """Starts the trace record of the call that is about to be sent."""
        return start_trace(self.ring, self._calls + 1, signature, tokens, time.monotonic_ns())

    def send(self, signature: Signature, outgoing: Mapping[int, Outgoing], trace: CallTrace) -> OpenCall:
        """Starts the sends of a call, and also its receives, which go on in the background."""
        p2p = self._p2p
        self._calls += 1
        self._unfinished += 1
        open_call = OpenCall(signature, self._epoch, self._calls, trace)
        messages = {rank: Message((*signature, self._calls, part.route), part.body) for rank, part in outgoing.items()}
        if p2p.rank in messages:
            open_call.incoming[p2p.rank] = _completed_future(messages.pop(p2p.rank))

        if not p2p.has_tags:  # Without tags calls cannot overlap, so the send also waits for the peers' messages.
            answers = p2p.swap_messages(Step(signature.name, {}), make_tag(self._channel, 0), messages)
            open_call.incoming |= {peer: _completed_future(answer) for peer, answer in answers.items()}
            return open_call
        for peer, message in messages.items():
            tag = make_tag(self._channel, self._tag_ranges[peer] * _TAGS_PER_RANGE + self._calls % _TAGS_PER_RANGE)
            open_call.incoming[peer] = p2p.receive_message(peer, tag, len(message.header))
            open_call.incoming[peer].add_done_callback(functools.partial(_record_time, open_call.arrived_ns, peer))
            open_call.outgoing[peer] = p2p.send_message(peer, tag, message)
        return open_call

    def receive(
        self, open_call: OpenCall, route: int, wait_cost: torch.Tensor | None
    ) -> dict[int, torch.Tensor] | None:
        """Waits for the unmasked ranks, and returns the bodies that they sent for `route`, in rank order.

        `route` is as in `Outgoing`. Returns None if there has been a reset since the call was sent.
        """
        if open_call.epoch != self._epoch:
            return None
        self.raise_failure()
        awaited = {rank: open_call.transfers(rank) for rank in open_call.incoming if rank not in self.masked}
        start = time.monotonic_ns()
        with open_call.trace.waiting(awaited):
            error = self._p2p.wait(Step(open_call.signature.name, self._scopes(), masks=self.shrink), awaited)
        if wait_cost is not None:
            now = time.monotonic_ns()
            ends = {rank: open_call.arrived_ns.get(rank, now) for rank in awaited if rank in open_call.outgoing}
            wait_cost += wait_cost.new_tensor([max(ends.get(rank, start) - start, 0) for rank in range(len(wait_cost))])
        if error is None and len(awaited) == len(open_call.incoming):
            self._unfinished -= 1
        self._give_up(error)

        bodies = {}
        for rank in sorted(set(awaited) - self.masked):
            (*signature, number, their_route), body = open_call.incoming[rank].result()
            if number != open_call.number:  # That rank had this one masked for some calls, so it is out of step.
                self._give_up(errors.timed_out(open_call.signature.name, [rank], self._p2p.timeout))
            elif Signature(*signature) != open_call.signature or their_route not in (route, 0):
                self.failure = mismatch(self._p2p.rank, open_call.signature, rank, signature)
                self.raise_failure()
            elif their_route == route:
                bodies[rank] = body
        return bodies

    def reset(self) -> None:
        """Clears any failure and begins a new epoch. On a group with tags, it waits for the unmasked peers."""
        p2p, operation = self._p2p, str(Operation.CLEAN_LOW_LATENCY_BUFFER)
        self._abandoned += self._unfinished > 0 or self.failure is not None
        self._epoch += 1
        self._calls, self._unfinished, self.failure = 0, 0, None
        if not p2p.has_tags:
            return
        # A reset is the way back from the failures that notices tell of, so it heeds none.
        step = Step(operation, dict.fromkeys(self._scopes(), NO_SCOPE), masks=self.shrink)
        try:
            abandoned, error = p2p.swap_values(step, make_tag(self._channel + 1, 0), self._abandoned)
        except KeyboardInterrupt:
            self.failure = errors.DeepEPError(f"an earlier {operation} was broken off by Ctrl-C")
            raise
        for peer, theirs in abandoned.items():
            self._tag_ranges[peer] = self._abandoned + theirs
        self._give_up(error)

    def break_off(self, operation: Operation, error: BaseException) -> None:
        """Fails the mode because a call raised `error` on this rank, and tells the peers, which fail or mask it."""
        # Without tags, a failure could not be told to the peers, which would then pair a reset with their own calls.
        if self.failure is None and self._p2p.has_tags:
            out_of_memory = is_out_of_memory(error)
            cause = "Ctrl-C" if isinstance(error, KeyboardInterrupt) else type(error).__name__
            what = "ran out of memory" if out_of_memory else f"was broken off by {cause}"
            self.failure = errors.DeepEPError(f"an earlier {operation} {what}")
            self._p2p.break_off(self._scopes(), out_of_memory)

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise copy.copy(self.failure)

    def _scopes(self) -> dict[int, int]:
        """The scope of notices for each unmasked peer."""
        return {
            peer: self._channel << 32 | self._tag_ranges[peer] for peer in self._p2p.peers if peer not in self.masked
        }

    def _give_up(self, error: errors.PeerTimeoutError | None) -> None:
        """Handles a time-out, if there was one: masks the absent ranks with `enable_shrink`, and otherwise fails."""
        if error is not None and self.shrink:
            self.masked.update(error.ranks)
        elif error is not None:
            self.failure = error
            self.raise_failure()
