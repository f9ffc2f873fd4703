"""The figures for one operation of a run. Times are in microseconds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.tools.report.patterns import (
    MIN_CALLS,
    Experts,
    Period,
    Straggler,
    find_period,
    find_stragglers,
    weigh_experts,
)
from deep_ep.tools.report.runs import Run, clip_limit, clipped_means, is_complete
from deep_ep.tracing.ring import Array


@dataclass
class Latency:
    median: float
    p99: float
    most: float


@dataclass
class Figures:
    """Statistics of one operation's completed calls. Means are for one call on one rank."""

    calls: int
    latency_us: Latency
    transfer_us: float
    waiting_us: float
    waited_for: int | None  # The rank that accounts for the most waiting, by being the last to arrive.
    waited_for_share: float  # The fraction of all waiting that this rank accounts for.
    stragglers: list[Straggler]
    tokens: dict[int, float]  # The mean number of tokens on each rank.
    sent_bytes: dict[int, list[int]]  # sent_bytes[a][b] is what rank a sends to rank b.
    waits_us: dict[int, list[float]]  # waits_us[a][b] is how long rank a waits for rank b.
    experts: Experts | None
    period: Period | None


def latencies(calls: Array) -> Array:
    """Returns the time inside each call, without that between a send and its hook. It is NaN for an incomplete call."""
    return np.where(is_complete(calls), (calls["end_ns"] - calls["start_ns"]).sum(-1) / 1e3, np.nan)


def calls_of(run: Run, operation: int) -> Array:
    """Returns the columns of `run.calls` in which at least one rank completed this operation."""
    return run.calls.compress(((run.calls["operation"] == operation) & is_complete(run.calls)).any(0), 1)


def most_waited_for(run: Run, calls: Array) -> tuple[int | None, float]:
    """Returns the rank that accounts for the most waiting, by being the last to arrive, and its share of it all."""
    done = is_complete(calls)
    waiting = calls["waited_ns"].sum(-1)[done] / 1e3
    clipped = np.minimum(waiting, clip_limit(waiting))
    blame = np.bincount(calls["waited_for"][done] + 1, clipped, run.header.ranks + 1)[1:]
    return (int(blame.argmax()), blame.max() / blame.sum()) if blame.any() else (None, 0.0)


def _figures(run: Run, operation: int) -> Figures:
    calls, waits = calls_of(run, operation), run.waits_ns[operation] / 1e3
    latency, done = latencies(calls), is_complete(calls)
    waiting = calls["waited_ns"].sum(-1) / 1e3
    transfer = (latency - waiting).clip(0)
    waited_for, waited_for_share = most_waited_for(run, calls)
    has_pattern = calls.shape[1] >= MIN_CALLS

    def by_rank(rows: Array) -> dict[int, Any]:
        return {rank: row.tolist() for rank, row, valid in zip(run.ranks, rows, done, strict=True) if valid.any()}

    return Figures(
        calls=calls.shape[1],
        latency_us=Latency(*np.percentile(latency[done], [50, 99, 100]).tolist()),
        transfer_us=float(np.nanmean(clipped_means(transfer, done))),
        waiting_us=float(np.nanmean(clipped_means(waiting, done))),
        waited_for=waited_for,
        waited_for_share=waited_for_share,
        stragglers=find_stragglers(run, calls, waits, float(np.median(transfer[done]))) if has_pattern else [],
        tokens=by_rank((calls["tokens"] * done).sum(1) / done.sum(1).clip(1)),
        sent_bytes=by_rank(run.sent_bytes[operation].round().astype(int)),
        waits_us=by_rank(waits.round(1)),
        experts=weigh_experts(run, calls),
        period=find_period(run, latency) if has_pattern else None,
    )


def measure(run: Run) -> dict[str, Figures]:
    return {str(Operation(operation)): _figures(run, operation) for operation in run.waits_ns}
