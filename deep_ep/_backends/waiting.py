"""Waits for transfers on a gloo group, and decides whom to blame if they do not end.

The rules are those of the kernels, which csrc/kernels/heartbeat.cuh explains. A rank in a long wait sends heartbeats,
and each one restarts its peers' time-out for that rank, up to an overall limit. A rank that gives up tells its peers
why, so that they name the rank at fault and not the messenger.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from deep_ep import errors
from deep_ep._backends.connections import Connections
from deep_ep._backends.status import Cause, Notice
from deep_ep._common import limits
from deep_ep._common.tensors import is_out_of_memory

Transfers = Mapping[int, Sequence[Future[Any]]]  # For each peer, the futures of its transfers.

# A wait is long after two polls' time. Short time-outs have more frequent polls: a heartbeat takes up to two.
_POLL_SECONDS = 0.1
# gloo keeps a few bytes for each probe until the group is destroyed, so they are rarer than polls.
_POLLS_PER_PROBE = 5


class Step(NamedTuple):
    """The step of a call that some transfers belong to."""

    operation: str  # The name of the call, for errors.
    # The peers that take part, each with a number on which both ranks agree: the scope of notices between them. A
    # notice says that a rank makes no more calls in that scope. With `NO_SCOPE` none is sent or heeded.
    scopes: Mapping[int, int]
    # Whether it waits for the peers to begin the call. The late ones then get no heartbeats: if they are waiting too,
    # they are in a different call, and both sides should time out as soon as possible.
    is_opening: bool = True
    # Whether the caller goes on without the absent peers. The wait then lasts until all others have arrived.
    masks: bool = False


def announce(connections: Connections, scopes: Mapping[int, int], notice: Notice) -> None:
    for peer, scope in scopes.items():
        with contextlib.suppress(RuntimeError):  # A peer that has gone need not know.
            connections.status[peer].announce(scope, notice)


def wait(connections: Connections, step: Step, transfers: Transfers, timeout: float) -> errors.PeerTimeoutError | None:
    """Waits for the transfers. If some fail or take too long, returns an error that names the ranks at fault."""
    rank, since_ns = connections.group.rank(), time.monotonic_ns()
    poll_seconds = min(_POLL_SECONDS, timeout / limits.HEARTBEATS_PER_TIMEOUT / 2)
    until = concurrent.futures.ALL_COMPLETED if step.masks else concurrent.futures.FIRST_EXCEPTION
    late, lost, polls = dict(transfers), set[int](), 0
    closed: set[int] = set()
    notices: dict[int, Notice] = {}

    while True:
        # What the last poll has found counts only if the peer is still late after this wait. Its transfers may have
        # ended before it exited or failed. The same goes for the deadline, in case this rank was itself stopped.
        seconds = poll_seconds if polls else 2 * poll_seconds
        now_ns = time.monotonic_ns() + int(seconds * 1e9)
        done, pending = concurrent.futures.wait([f for futures in late.values() for f in futures], seconds, until)
        lost.update(peer for peer, futures in late.items() if any(_has_failed(f) for f in futures if f in done))
        late = {peer: futures for peer, futures in late.items() if not pending.isdisjoint(futures)}
        if not late and not lost:
            return None

        lost |= closed & late.keys()
        late = {peer: futures for peer, futures in late.items() if peer not in lost}
        failed = [peer for peer in late if peer in notices]
        overdue = [peer for peer in late if now_ns >= _deadline_ns(connections, peer, since_ns, timeout)]
        if step.masks:
            if late.keys() <= {*failed, *overdue}:
                return errors.timed_out(step.operation, sorted({*lost, *late}), timeout)
        elif lost or failed or overdue:
            if failed:
                notice = notices[failed[0]]
            else:
                notice = Notice(Cause.LOST_CONNECTION if lost else Cause.TIMEOUT, rank, sorted(lost or overdue))
            announce(connections, step.scopes, notice)
            return _explain(step.operation, notice, rank, timeout)

        closed = _poll(connections, step, late, probe=polls % _POLLS_PER_PROBE == 0)
        heard = {peer: connections.status[peer].notices.get(step.scopes[peer]) for peer in late}
        notices = {peer: notice for peer, notice in heard.items() if notice is not None}
        polls += 1


def _has_failed(future: Future[Any]) -> bool:
    """Whether a finished transfer lost its connection. If its helper thread ran out of memory, this raises instead."""
    if (error := future.exception()) is not None and is_out_of_memory(error):
        raise copy.copy(error)
    return error is not None


def _deadline_ns(connections: Connections, peer: int, since_ns: int, timeout: float) -> float:
    alive_ns = connections.status[peer].last_alive_ns(since_ns)
    return min(alive_ns + timeout * 1e9, since_ns + limits.MAX_TIMEOUTS * timeout * 1e9)


def _poll(connections: Connections, step: Step, late: Collection[int], probe: bool) -> set[int]:
    """Sends heartbeats and reads the peers' status. Returns the peers whose connections were found closed."""
    closed = set()
    for peer in step.scopes:
        try:
            connections.status[peer].poll(send_heartbeat=not (step.is_opening and peer in late))
            if probe and peer in late:
                connections.probe(peer)
        except RuntimeError:
            closed.add(peer)
    return closed


def _explain(operation: str, notice: Notice, rank: int, timeout: float) -> errors.PeerTimeoutError:
    cause, reporter, ranks = notice
    if cause in (Cause.OUT_OF_MEMORY, Cause.BROKEN_OFF):
        return errors.broken_off(operation, reporter, out_of_memory=cause is Cause.OUT_OF_MEMORY)
    subject = operation if reporter == rank else f"{operation} stopped because rank {reporter}"
    if cause is Cause.LOST_CONNECTION:
        return errors.PeerTimeoutError(f"{subject} lost the connection to {errors.name_ranks(ranks)}", ranks)
    if reporter == rank:
        return errors.timed_out(operation, ranks, timeout)
    return errors.timed_out_elsewhere(operation, reporter, ranks, timeout)
