"""Puts all ranks' calls on one clock, for the timeline and the Perfetto trace.

Ranks stop waiting at the same moment, when the last of them arrives. The offset between two clocks is therefore the
median difference between those moments. It is estimated again every few calls, since clocks drift.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.tools.report.runs import Run, first_start, is_complete
from deep_ep.tracing.ring import SECOND_SPAN, Array

_CALLS_PER_OFFSET = 64
_NAMES = {operation.value: str(operation) for operation in Operation}


class Interval(NamedTuple):
    """A time during which one rank either waits or transfers, within one call."""

    rank: int
    call: str
    sequence: int
    layer: int  # 0 if no layer of `deep_ep.nn` made the call.
    start_us: float
    end_us: float
    waiting: bool
    waited_for: int | None


class Timeline:
    def __init__(self, run: Run) -> None:
        self._run = run
        calls = run.calls
        self._complete = is_complete(calls) & (calls["start_ns"][..., SECOND_SPAN] > 0)
        self._reference = int(self._complete.sum(1).argmax())
        self._origins = np.where(calls["operation"] > 0, first_start(calls), np.iinfo(np.int64).max).min(1)
        # The calls' indices in the order of time. Calls that the reference rank lacks come last.
        starts = first_start(calls[self._reference])
        self.order: Array = np.argsort(np.where(starts > 0, starts, np.iinfo(np.int64).max), kind="stable")

    def _releases(self, member: int, places: Array) -> Array:
        """Returns when a rank stopped waiting in each of these calls, in nanoseconds since its first call."""
        calls = self._run.calls[member].take(places)
        return (
            calls["start_ns"][:, SECOND_SPAN] - self._origins[member] + calls["waited_ns"][:, SECOND_SPAN].astype(float)
        )

    def _aligned(self, member: int, times: Array) -> Array:
        """Converts nanoseconds on one rank's clock to microseconds on the reference rank's."""
        shared = self.order[(self._complete[member] & self._complete[self._reference])[self.order]]
        own = times - self._origins[member]
        if not len(shared):
            return own / 1e3
        ours = self._releases(member, shared)
        pairs = np.stack([ours, ours - self._releases(self._reference, shared)])
        size = min(len(shared), _CALLS_PER_OFFSET)
        moments, offsets = np.median(pairs[:, len(shared) % size :].reshape(2, -1, size), 2)
        return (own - np.interp(own, moments, offsets)) / 1e3

    def start_us(self, member: int, places: Array) -> Array:
        """Returns when a rank began the calls at these indices, on the reference rank's clock."""
        return self._aligned(member, first_start(self._run.calls[member].take(places)))

    def intervals(self, places: Array) -> Iterator[Interval]:
        """Yields the intervals of the calls at these indices. A call that has not ended is shown waiting to the end."""
        members = []
        for member, row in enumerate(self._run.calls):
            calls = row.take(places[row["operation"][places] > 0])
            times = np.stack([calls["start_ns"], calls["end_ns"]])
            members.append((calls, np.where(times > 0, self._aligned(member, times), np.nan)))
        times = np.concatenate([times.ravel() for _, times in members])
        horizon = np.nanmax(times) + (np.nanmax(times) - np.nanmin(times)) / 10 + 1

        for rank, (calls, (starts, ends)) in zip(self._run.ranks, members, strict=True):
            released = np.minimum(starts + calls["waited_ns"] / 1e3, ends)
            bounds = np.stack([starts, *np.nan_to_num([released, ends], nan=horizon)], -1).tolist()
            about = calls[["operation", "sequence", "layer", "waited_for"]].tolist()
            for (operation, sequence, layer, waited_for), spans in zip(about, bounds, strict=True):
                name, peer = _NAMES[operation], None if waited_for < 0 else waited_for
                for start, release, end in spans:  # The start of an absent span is NaN.
                    if start < release:
                        yield Interval(rank, name, sequence, layer, start, release, True, peer)
                    if start <= release < end:
                        yield Interval(rank, name, sequence, layer, release, end, False, None)
