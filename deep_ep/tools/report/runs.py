"""Reads a folder of traces, one file at a time, and lines up each call's records from all ranks."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.errors import name_ranks
from deep_ep.tools.formatting import printable
from deep_ep.tools.report.files import find_traces
from deep_ep.tracing.format import Header, read_contents
from deep_ep.tracing.ring import FIRST_SPAN, SECOND_SPAN, Array, record_type

LOW_LATENCY = (Operation.LOW_LATENCY_DISPATCH, Operation.LOW_LATENCY_COMBINE)

# CALL is a record without its per-peer fields, which would not fit in memory for a whole run. Operation 0 stands for a
# call that a rank did not record.
_KEPT = [field for field in record_type(1).descr if field[0] != "peers"]
CALL = np.dtype([*_KEPT, ("waited_for", "i2"), ("outside_ns", "f4")])
_CALL_NUMBER_BITS = 40
_CACHED_CALLS = 500  # Calls are summed this many at a time, so that their records stay in the CPU's cache.

Progress = Callable[[int, int], None]  # Called with the bytes read so far, and the total.


@dataclass
class TracedRank:
    """A rank whose trace files were found."""

    rank: int
    job_rank: int
    host: str
    closed: bool = True
    stalled_seconds: int = 0


class FileState(NamedTuple):
    closed: bool
    stalled_seconds: int


class Series(NamedTuple):
    """The calls that one buffer made in one mode, within one file of each rank and with no reset between them."""

    buffer: int
    columns: slice  # Where they are in `Run.calls`.
    files: dict[int, FileState]  # By rank. A rank whose file is missing has no entry.


@dataclass
class Run:
    """All that one group has traced under one label."""

    header: Header  # The header of the run's first file.
    members: list[TracedRank]
    calls: Array  # Has dtype CALL and shape [members, calls]. The calls of one operation are in order.
    series: list[Series]  # In the order of their columns.
    # Both map an operation to its mean for one call, as an array of shape [members, ranks].
    waits_ns: dict[int, Array]
    sent_bytes: dict[int, Array]
    loads: dict[int, Array]  # The LOADS records of each buffer.

    @property
    def ranks(self) -> list[int]:
        return [member.rank for member in self.members]


def is_complete(calls: Array) -> Array:
    routed, moved = (calls["end_ns"][..., span] > 0 for span in (FIRST_SPAN, SECOND_SPAN))
    return (moved | routed & (calls["operation"] == Operation.BARRIER)) & (calls["failed"] == 0)


def routes_to_experts(calls: Array) -> Array:
    """For each call of all ranks, whether it has routed rows to the model's own experts, and not to spare slots."""
    routes = (calls["expert_rows"] > 0) & (calls["operation"] < Operation.EXPERT_COUNTS)
    return np.asarray(routes.any(0))


def first_start(calls: Array) -> Array:
    starts = calls["start_ns"]
    return np.where(starts[..., FIRST_SPAN] > 0, starts[..., FIRST_SPAN], starts[..., SECOND_SPAN])


def clip_limit(values: Array) -> float:
    """Returns the 95th percentile. Means clip their values to it, so that one slow first call cannot dominate."""
    return float(np.percentile(values, 95, method="lower"))


def clipped_means(values: Array, valid: Array) -> Array:
    """Returns each row's mean over its valid values, clipped by `clip_limit`. It is NaN if the row has none."""
    rows = (row[chosen] for row, chosen in zip(values, valid, strict=True))
    return np.array([np.minimum(row, clip_limit(row)).mean() if len(row) else np.nan for row in rows], float)


def _summarize(records: Array) -> Array:
    """Converts one file's records to the dtype CALL."""
    calls = np.zeros(len(records), CALL)
    for name, *_ in _KEPT:
        calls[name] = records[name]
    waits = records["peers"]["waited_ns"]
    calls["waited_for"] = np.where(records["waited_ns"].any(-1), waits.argmax(-1), -1)

    # outside_ns is the time before each of a call's spans, in which the rank did other work.
    starts, ends = records["start_ns"].ravel(), records["end_ns"].ravel()
    order = np.flatnonzero(starts)[np.argsort(starts[starts != 0])]
    outside = np.zeros(len(starts))
    outside[order[1:]] = starts[order[1:]] - np.maximum.accumulate(np.maximum(starts, ends)[order[:-1]])
    calls["outside_ns"] = outside.reshape(-1, 2).clip(0).sum(1)
    return calls


class _Builder:
    """Collects the files of one run, and merges them into a `Run`."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._members: dict[int, TracedRank] = {}
        # For each rank, the keys and the calls of each of its files.
        self._parts: dict[int, list[tuple[Array, Array]]] = collections.defaultdict(list)
        # For each (buffer, part), the state of each rank's file.
        self._files: dict[tuple[int, int], dict[int, FileState]] = collections.defaultdict(dict)
        self._used: set[tuple[int, int]] = set()  # The (buffer, part) pairs that have any calls.
        self._series: dict[tuple[int, ...], int] = {}  # An id for each series of call numbers; see `_keys`.
        # For each (operation, rank), the wait for each peer and the bytes sent to it, summed over calls.
        self._waits: dict[tuple[int, int], Array] = collections.defaultdict(lambda: np.zeros(header.ranks))
        self._bytes: dict[tuple[int, int], Array] = collections.defaultdict(lambda: np.zeros(header.ranks))
        # The LOADS records of each (buffer, part). All ranks write the same, so one file's are enough.
        self._loads: dict[tuple[int, int], Array] = {}

    def add(self, path: Path, header: Header) -> list[str]:
        records, closed, stalled_seconds, flaws, loads = read_contents(path)
        member = self._members.setdefault(header.rank, TracedRank(header.rank, header.job_rank, printable(header.host)))
        member.closed &= closed
        member.stalled_seconds = max(member.stalled_seconds, stalled_seconds)

        self._files[header.buffer, header.part][header.rank] = FileState(closed, stalled_seconds)
        if len(records):
            self._used.add((header.buffer, header.part))
        if len(loads) > len(self._loads.get((header.buffer, header.part), ())):
            self._loads[header.buffer, header.part] = loads

        calls = _summarize(records)
        self._parts[header.rank].append((self._keys(header, calls), calls))
        complete = is_complete(calls)
        for operation in np.unique(calls["operation"][complete]).tolist():
            (chosen,) = np.nonzero(complete & (calls["operation"] == operation))
            most = clip_limit(np.maximum(*calls["waited_ns"][chosen].T))
            for part in np.array_split(chosen, len(chosen) // _CACHED_CALLS + 1):
                peers = records.take(part)["peers"]
                self._waits[operation, header.rank] += np.minimum(peers["waited_ns"], most).sum(0)
                self._bytes[operation, header.rank] += np.einsum(
                    "c,cr->r", calls["row_bytes"][part].astype(float), peers["rows"]
                )
        return flaws

    def _keys(self, header: Header, calls: Array) -> Array:
        """Returns a key for each call, which is equal on all ranks.

        The call number alone is not unique: each mode numbers its own calls, and starts again after a reset.
        """
        keys = calls["sequence"] % (1 << _CALL_NUMBER_BITS)
        for low_latency in (False, True):
            (places,) = np.nonzero(np.isin(calls["operation"], LOW_LATENCY) == low_latency)
            resets = np.flatnonzero(np.diff(calls["sequence"][places]) <= 0) + 1
            for epoch, indices in enumerate(np.split(places, resets)):
                series = self._series.setdefault((header.buffer, header.part, low_latency, epoch), len(self._series))
                keys[indices] += series << _CALL_NUMBER_BITS
        return keys

    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self._header.ranks) if any(rank not in self._files[each] for each in self._used)]

    def finish(self) -> Run:
        ranks = sorted(self._members)
        keys = np.unique(np.concatenate([keys for parts in self._parts.values() for keys, _ in parts]))
        calls = np.zeros((len(ranks), len(keys)), CALL)
        for row, rank in zip(calls, ranks, strict=True):
            for own_keys, own_calls in self._parts.pop(rank):
                row.put(np.searchsorted(keys, own_keys), own_calls)

        complete, waits, sent = is_complete(calls), {}, {}
        for operation in sorted({operation for operation, _ in self._waits}):
            counts = (complete & (calls["operation"] == operation)).sum(1, keepdims=True).clip(1)
            waits[operation] = np.array([self._waits[operation, rank] for rank in ranks]) / counts
            sent[operation] = np.array([self._bytes[operation, rank] for rank in ranks]) / counts
        bounds = np.searchsorted(keys >> _CALL_NUMBER_BITS, np.arange(len(self._series) + 1)).tolist()
        series = [
            Series(buffer, slice(bounds[number], bounds[number + 1]), self._files[buffer, part])
            for (buffer, part, *_), number in self._series.items()
        ]
        loads = {
            buffer: np.concatenate([records for (each, _), records in self._loads.items() if each == buffer])
            for buffer, _ in self._loads
        }
        return Run(self._header, [self._members[rank] for rank in ranks], calls, series, waits, sent, loads)


def read_runs(folder: Path, progress: Progress) -> tuple[list[Run], list[str]]:
    """Returns the runs, oldest first, and the warnings. Groups that made no call are left out, unless none made any."""
    warnings: list[str] = []
    by_run = collections.defaultdict(list)
    for file in find_traces(folder, warnings):
        by_run[file.header.group, file.header.ranks, file.header.label].append(file)

    runs, done, total = [], 0, sum(file.path.stat().st_size for files in by_run.values() for file in files)
    for files in sorted(by_run.values(), key=lambda files: files[0].header.created):
        builder = _Builder(files[0].header)
        for path, name, header in files:
            warnings += [f"{name}: {flaw}" for flaw in builder.add(path, header)]
            progress(done := done + path.stat().st_size, total)
        if absent := builder.missing_ranks():
            warnings.append(f"a file is missing from {name_ranks(absent)} of {files[0].header.ranks}")
        runs.append(builder.finish())
    return [run for run in runs if run.calls.size] or runs, warnings
