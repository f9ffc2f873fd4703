"""Carries low-latency calls over the mailbox: numbering, masks, failure and resets. It does not look inside them."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from deep_ep import errors
from deep_ep.backends.collective.rendezvous import Rendezvous
from deep_ep.backends.collective.trace import Entry, open_entry
from deep_ep.backends.signature import Operation, Signature, mismatch
from deep_ep.mailbox import Letter, Mailbox, make_tag
from deep_ep.tracing.ring import Ring

_TAGS_PER_LINE = 16  # More than there can be calls open.


class Parcel(NamedTuple):
    body: torch.Tensor  # int32
    route: int = 0  # In a combine, the dispatch that it answers; 0 if that took nothing from this rank.
    rows: int = 0


@dataclass
class Delivery:
    """One call, between its send and its receive."""

    signature: Signature
    epoch: int
    number: int
    entry: Entry
    incoming: dict[int, Future[Letter]] = field(default_factory=dict)
    outgoing: dict[int, Future[None]] = field(default_factory=dict)
    arrived_ns: dict[int, int] = field(default_factory=dict)

    def transfers(self, rank: int) -> list[Future[Any]]:
        return [futures[rank] for futures in (self.incoming, self.outgoing) if rank in futures]


def _note_time(times: dict[int, int], rank: int, _: object) -> None:
    times[rank] = time.monotonic_ns()


def _already(letter: Letter) -> Future[Letter]:
    future: Future[Letter] = Future()
    future.set_result(letter)
    return future


class Courier:
    """A reset begins a new epoch, in which calls count from 1 again.

    gloo cannot take back a message, so one that was given up on could later be taken for another with the same tag.
    Each rank therefore counts such setbacks, and at a reset each pair moves to the line of tags that their sum names.
    """

    def __init__(self, mailbox: Mailbox, channel: int, shrink: bool) -> None:
        self.rank = mailbox.rank
        self.masked: set[int] = set()
        self.failure: errors.DeepEPError | None = None
        self.ring: Ring | None = None
        self._mailbox = mailbox
        self._channel = channel
        self._shrink = shrink
        self._rendezvous = Rendezvous(mailbox, make_tag(channel + 1, 0))
        self._epoch = self._calls = self._setbacks = self._unsettled = 0
        self._lines = [0] * mailbox.size

    def targets(self) -> list[int]:
        return [rank for rank in range(self._mailbox.size) if rank not in self.masked]

    def open_entry(self, signature: Signature, tokens: int) -> Entry:
        """Of the next call."""
        return open_entry(self.ring, self._calls + 1, signature, tokens, time.monotonic_ns())

    def send(self, signature: Signature, parcels: Mapping[int, Parcel], entry: Entry) -> Delivery:
        mailbox = self._mailbox
        self._calls += 1
        self._unsettled += 1
        delivery = Delivery(signature, self._epoch, self._calls, entry)
        letters = {
            rank: Letter((*signature, self._calls, parcel.route), parcel.body) for rank, parcel in parcels.items()
        }
        if mailbox.rank in letters:
            delivery.incoming[mailbox.rank] = _already(letters.pop(mailbox.rank))

        if not mailbox.has_tags:  # Then calls cannot overlap, and the send has to wait.
            answers = mailbox.swap_letters(signature.name, make_tag(self._channel, 0), letters)
            delivery.incoming |= {peer: _already(answer) for peer, answer in answers.items()}
            return delivery
        for peer, letter in letters.items():
            tag = make_tag(self._channel, self._lines[peer] * _TAGS_PER_LINE + self._calls % _TAGS_PER_LINE)
            delivery.incoming[peer] = mailbox.receive_letter(peer, tag, len(letter.header))
            delivery.incoming[peer].add_done_callback(functools.partial(_note_time, delivery.arrived_ns, peer))
            delivery.outgoing[peer] = mailbox.send_letter(peer, tag, letter)
        return delivery

    def receive(self, delivery: Delivery, route: int, wait_cost: torch.Tensor | None) -> dict[int, torch.Tensor] | None:
        """What the unmasked ranks sent along `route`, in rank order; None if the call is from before a reset."""
        if delivery.epoch != self._epoch:
            return None
        self.raise_failure()
        awaited = {rank: delivery.transfers(rank) for rank in delivery.incoming if rank not in self.masked}
        start = time.monotonic_ns()
        with self._fails_on_ctrl_c(delivery.signature.name), delivery.entry.waiting(awaited):
            error = self._mailbox.wait(delivery.signature.name, awaited, stop_at_loss=not self._shrink)
        if wait_cost is not None:
            now = time.monotonic_ns()
            ends = {rank: delivery.arrived_ns.get(rank, now) for rank in awaited if rank in delivery.outgoing}
            wait_cost += wait_cost.new_tensor([max(ends.get(rank, start) - start, 0) for rank in range(len(wait_cost))])
        if error is None and len(awaited) == len(delivery.incoming):
            self._unsettled -= 1
        self._give_up(error)

        bodies = {}
        for rank in sorted(set(awaited) - self.masked):
            (*signature, number, their_route), body = delivery.incoming[rank].result()
            if number != delivery.number:  # It has had us masked, and is out of step.
                self._give_up(errors.timed_out(delivery.signature.name, [rank], self._mailbox.timeout))
            elif Signature(*signature) != delivery.signature or their_route not in (route, 0):
                self.failure = mismatch(self._mailbox.rank, delivery.signature, rank, signature)
                self.raise_failure()
            elif their_route == route:
                bodies[rank] = body
        return bodies

    def reset(self) -> None:
        mailbox, operation = self._mailbox, str(Operation.CLEAN_LOW_LATENCY_BUFFER)
        self._setbacks += self._unsettled > 0
        self._epoch += 1
        self._calls, self._unsettled, self.failure = 0, 0, None
        peers = [peer for peer in mailbox.peers if peer not in self.masked]
        if not mailbox.has_tags:
            return
        with self._fails_on_ctrl_c(operation):
            setbacks = self._rendezvous.meet(peers, self._epoch, self._setbacks)
        for peer, theirs in setbacks.items():
            self._lines[peer] = self._setbacks + theirs
        if absent := [peer for peer in peers if peer not in setbacks]:
            self._give_up(errors.timed_out(operation, absent, mailbox.timeout))

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise copy.copy(self.failure)

    @contextlib.contextmanager
    def _fails_on_ctrl_c(self, operation: str) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.failure = errors.DeepEPError(f"an earlier {operation} was broken off by Ctrl-C")
            raise

    def _give_up(self, error: errors.PeerTimeoutError | None) -> None:
        if error is not None and self._shrink:
            self.masked.update(error.ranks)
        elif error is not None:
            self.failure = error
            self.raise_failure()
