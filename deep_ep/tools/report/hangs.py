"""Finds the calls at which a run got stuck or failed, and which ranks caused that."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.tools.report.runs import Run, Series, first_start, is_complete
from deep_ep.tools.report.timeline import Timeline
from deep_ep.tracing.ring import Array, has_ended

_MOST_HANGS = 10  # Only this many of a run's latest hangs are described.
_UNWRITTEN_NS = 1e9  # The file of a rank that was killed may lack the calls of this much time.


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
    layer: int | None  # The number of the `deep_ep.nn` layer that made the call.
    failed: bool  # False if the call is still waiting.
    stuck: list[int]  # The ranks that made the call and did not complete it.
    absent: list[int]  # The ranks that never made the call.
    other_calls: dict[int, str]  # For each rank that made a different call in its place, that call's operation.
    waited_for: int | None
    recovered: bool  # Whether all the stuck ranks have completed a call since.
    last_calls: list[LastCall]  # The last calls of the whole run.


def _last_call(run: Run, rank: int, calls: Array) -> LastCall:
    """Describes a rank's last call. If two are open, that is the one with the latest span, which holds the rank up."""
    if not calls["operation"].any():
        return LastCall(rank, None)
    place = calls["start_ns"].max(-1).argmax()
    call, series = calls[place], next(each for each in run.series if place < each.columns.stop)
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
    return LastCall(rank, name, int(call["sequence"]), state, waited_for, series.files[rank].stalled_seconds)


def _hang_places(run: Run, series: Series) -> Iterator[int]:
    """Yields the index in `run.calls` of the call at which each of the series' hangs began.

    A healthy job also has calls under way, so an unfinished call counts only if its file has stalled or is closed.
    One hang can fail several calls. It is over once a call has succeeded, and one of its ranks took part in that call.
    """
    calls, files = run.calls[:, series.columns], series.files
    at_rest = np.array(
        [rank in files and (files[rank].closed or files[rank].stalled_seconds > 0) for rank in run.ranks]
    )
    troubled = (calls["failed"] != 0) | at_rest[:, None] & ~has_ended(calls)
    first_troubles: dict[int, int] = {}  # For each member in the current hang, the first of its calls to suffer.
    places = np.flatnonzero(troubled.any(0)).tolist()
    for place, following in zip(places, [*places[1:], None], strict=False):
        for member in np.flatnonzero(troubled[:, place]).tolist():
            first_troubles.setdefault(member, place)
        if following is None or is_complete(calls[list(first_troubles), place + 1 : following]).any():
            ((most_common, _),) = collections.Counter(first_troubles.values()).most_common(1)
            yield series.columns.start + most_common
            first_troubles = {}


def _has_gone_on(calls: Array, place: int) -> bool:
    """Whether a rank has completed a call that it began after the failure of the call at `place`."""
    later = first_start(calls) > calls["end_ns"][place].max()
    return bool(calls["failed"][place] and (later & is_complete(calls)).any())


def _is_absent(run: Run, series: Series, member: int, place: int) -> bool:
    """Whether a rank that has no record of the call at `place` held that call up.

    Nothing shows that if its file is missing, or if the others had been completing calls of which it has no record.
    In that case it is masked, or its trace ends early.
    """
    if (file := series.files.get(run.ranks[member])) is None:
        return False
    witness = np.flatnonzero(run.calls["operation"][:, place])[0]
    own, theirs = (run.calls[each, series.columns.start : place] for each in (member, witness))
    since = theirs[np.flatnonzero(own["operation"]).max(initial=-1) + 1 :]
    ages = first_start(run.calls[witness, place]) - first_start(since[is_complete(since)])
    return not (ages > (0 if file.closed else _UNWRITTEN_NS)).any()


def _describe(run: Run, series: Series, place: int, last_calls: list[LastCall]) -> Hang:
    calls, ranks = run.calls[:, place], np.array(run.ranks)
    made = calls["operation"] != 0
    operation = int(np.bincount(calls["operation"][made]).argmax())
    same = calls["operation"] == operation
    stuck = same & ~is_complete(calls)
    named = calls["waited_for"][stuck & (calls["waited_for"] >= 0)]
    return Hang(
        operation=str(Operation(operation)),
        sequence=int(calls["sequence"][same][0]),
        layer=int(calls["layer"][same][0]) or None,
        failed=bool(calls["failed"].any()),
        stuck=ranks[stuck].tolist(),
        absent=[rank for i, rank in enumerate(run.ranks) if not made[i] and _is_absent(run, series, i, place)],
        other_calls={int(ranks[i]): str(Operation(calls["operation"][i])) for i in np.flatnonzero(made & ~same)},
        waited_for=int(np.bincount(named).argmax()) if len(named) else None,
        recovered=all(_has_gone_on(run.calls[member], place) for member in np.flatnonzero(made & ~is_complete(calls))),
        last_calls=last_calls,
    )


def find_hangs(run: Run) -> list[Hang]:
    """Returns the run's hangs, the latest first."""
    found = {place: series for series in run.series for place in _hang_places(run, series)}
    if not found:
        return []
    places, timeline = np.array(list(found)), Timeline(run)
    starts = np.array([timeline.start_us(member, places) for member in range(len(run.members))])
    began = np.where(run.calls["operation"][:, places] != 0, starts, np.inf).min(0)
    latest = places[np.lexsort((places, began))][::-1][:_MOST_HANGS].tolist()
    last_calls = [_last_call(run, rank, own) for rank, own in zip(run.ranks, run.calls, strict=True)]
    return [_describe(run, found[place], place, last_calls) for place in latest]
