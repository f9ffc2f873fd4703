"""Finds the call at which a run got stuck or failed, and whose doing that was."""

from __future__ import annotations

import collections
from dataclasses import dataclass

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.tools.report.runs import Member, Run, first_start, is_complete
from deep_ep.tracing.ring import Array, has_ended


@dataclass
class LastCall:
    rank: int
    operation: str | None  # None if it has made no call.
    sequence: int | None = None
    state: str | None = None  # "completed", "failed", "waiting" or "half done": between a send and its hook, say.
    waited_for: int | None = None
    stalled_seconds: int = 0


@dataclass
class Hang:
    operation: str
    sequence: int
    failed: bool  # Or else still waiting.
    stuck: list[int]
    absent: list[int]  # Have no such call.
    other_calls: dict[int, str]  # What ranks called in its place.
    waited_for: int | None
    last_calls: list[LastCall]


def _last_call(member: Member, calls: Array) -> LastCall:
    """Of two that are open, the one that holds the rank up."""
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


def _first_trouble(member: Member, calls: Array) -> int | None:
    """In the file of a job that is running well, calls are also under way."""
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
