"""Finds the call at which a run got stuck or failed, and which ranks caused that."""

from __future__ import annotations

import collections
from dataclasses import dataclass

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.tools.report.runs import Run, TracedRank, first_start, is_complete
from deep_ep.tracing.ring import Array, has_ended


@dataclass
class LastCall:
    rank: int
    operation: str | None  # None if the rank has made no call.
    sequence: int | None = None
    # One of "completed", "failed", "waiting" and "half done". A call is half done between a send and its hook, for
    # example.
    state: str | None = None
    waited_for: int | None = None
    stalled_seconds: int = 0


@dataclass
class Hang:
    operation: str
    sequence: int
    failed: bool  # False if the call is still waiting.
    stuck: list[int]  # The ranks that made the call and did not complete it.
    absent: list[int]  # The ranks that never made the call.
    other_calls: dict[int, str]  # For each rank that made a different call in its place, that call's operation.
    waited_for: int | None
    last_calls: list[LastCall]


def _last_call(member: TracedRank, calls: Array) -> LastCall:
    """Describes a rank's last call. If two are open, that is the one with the latest span, which holds the rank up."""
    if not calls["operation"].any():
        return LastCall(member.rank, None)
    call = calls[calls["start_ns"].max(-1).argmax()]
    state = (
        "failed"
        if call["failed"]
        else "completed"
        if is_complete(call)
        else "half done"
        if has_ended(call)
        else "waiting"
    )
    waited_for = None if state == "completed" or call["waited_for"] < 0 else int(call["waited_for"])
    name = str(Operation(call["operation"]))
    return LastCall(member.rank, name, int(call["sequence"]), state, waited_for, member.stalled_seconds)


def _first_trouble(member: TracedRank, calls: Array) -> int | None:
    """Returns the index of a rank's earliest call that failed or got stuck, or None.

    A healthy job also has calls under way, so an unfinished call counts only if the rank has stalled or closed its
    file.
    """
    troubled = calls["failed"] != 0
    if member.stalled_seconds or member.closed:
        troubled |= ~has_ended(calls)
    (places,) = np.nonzero(troubled)
    return int(places[first_start(calls[places]).argmin()]) if len(places) else None


def find_hang(run: Run) -> Hang | None:
    troubles = [_first_trouble(member, calls) for member, calls in zip(run.members, run.calls, strict=True)]
    counts = collections.Counter(sorted(place for place in troubles if place is not None))
    if not counts:
        return None
    ((place, _),) = counts.most_common(1)
    calls, ranks = run.calls[:, place], np.array(run.ranks)
    made = calls["operation"] != 0
    operation = int(np.bincount(calls["operation"][made]).argmax())
    same = calls["operation"] == operation
    stuck = same & ~is_complete(calls)
    named = calls["waited_for"][stuck & (calls["waited_for"] >= 0)]
    return Hang(
        operation=str(Operation(operation)),
        sequence=int(calls["sequence"][same][0]),
        failed=bool(calls["failed"].any()),
        stuck=ranks[stuck].tolist(),
        absent=ranks[~made].tolist(),
        other_calls={int(ranks[i]): str(Operation(calls["operation"][i])) for i in np.flatnonzero(made & ~same)},
        waited_for=int(np.bincount(named).argmax()) if len(named) else None,
        last_calls=[_last_call(member, own) for member, own in zip(run.members, run.calls, strict=True)],
    )
