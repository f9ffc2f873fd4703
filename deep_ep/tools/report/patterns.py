"""What can stand out in one operation's calls: a straggler, a hot expert, a period. Times are in microseconds."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from deep_ep.tools.report.runs import Run, clipped_means, first_start, is_complete, routes_to_experts
from deep_ep.tracing.ring import Array

MAX_PERIOD = 128  # The longest period to look for, in calls. A model's layers are the usual cause of one.
MIN_CYCLES = 6
MIN_CALLS = 12  # With fewer calls than this, nothing is reported as a straggler or a period.
_PERIOD_CALLS = 4096  # Only this many of the latest calls are searched for a period.


@dataclass
class Straggler:
    rank: int
    late_by_us: float
    outside_us: float | None  # The straggler's time between calls, or None if its file is missing.
    others_outside_us: float  # The time between calls on the ranks that wait for it.


@dataclass
class HotExpert:
    expert: int
    rank: int
    times_the_mean: float
    share_of_calls: float


@dataclass
class Experts:
    busiest_over_mean: float  # The busiest expert's rows over the mean expert's, as a median over calls.
    hot: HotExpert | None


@dataclass
class Period:
    calls: int
    rank: int | None  # The rank whose latency repeats, or None if it is that of each call's slowest rank.
    medians_us: list[float]  # The median latency at each position of the period, starting from the slowest.


def _is_no_accident(calls: Array, late: Array, ranks: int, at_least: float) -> bool:
    """Whether the `late` ranks are the last to come, in the calls with a long wait, more often than by chance."""
    waits = calls["waited_ns"].sum(-1) / 1e3
    last = np.take_along_axis(calls["waited_for"], waits.argmax(0)[None], 0)[0][waits.max(0) > at_least]
    times, chance = np.isin(last, late).sum(), len(late) / ranks
    return bool(times >= MIN_CYCLES and times - chance * len(last) > 3.3 * np.sqrt(len(last) * chance * (1 - chance)))


def find_stragglers(run: Run, calls: Array, waits: Array, transfer: float) -> list[Straggler]:
    """Finds the ranks that others wait for far longer than they wait themselves.

    To matter, the difference must exceed both the transfer time and a twentieth of the time from one call to the next.
    """
    ranks, size, done = run.ranks, run.header.ranks, is_complete(calls)
    cycle = np.nanmedian(clipped_means(np.diff(first_start(calls)) / 1e3, done[:, 1:] & done[:, :-1]))
    caused = waits.sum(0) / (len(ranks) - np.isin(np.arange(size), ranks)).clip(1)
    own = np.full(size, np.median(waits))  # Ranks without a file are taken to wait for the median time.
    own[ranks] = waits.sum(1) / max(size - 1, 1)
    (late,) = np.nonzero((caused > 3 * own) & (caused - own > max(transfer, cycle / 20)) & (caused > caused.max() / 2))

    prompt = ~np.isin(ranks, late) & done.any(1)
    if not len(late) or not prompt.any() or not _is_no_accident(calls, late, size, caused.max() / 2):
        return []
    outside = clipped_means(calls["outside_ns"] / 1e3, done)
    known = {rank: time for rank, time in zip(ranks, outside.tolist(), strict=True) if not np.isnan(time)}
    others = float(np.median(outside[prompt]))
    return [Straggler(rank, waits[prompt, rank].mean(), known.get(rank), others) for rank in late.tolist()]


def weigh_experts(run: Run, calls: Array) -> Experts | None:
    chosen = routes_to_experts(calls)
    calls = calls[["experts", "expert_rows", "busiest_rows", "busiest_expert"]][:, chosen]
    if not calls.size:
        return None
    mean = calls["expert_rows"].sum(0) / calls["experts"].sum(0).clip(1)
    members = calls["busiest_rows"].argmax(0)
    busiest = calls[members, np.arange(len(members))]
    ratios, owners = busiest["busiest_rows"] / mean, np.array(run.ranks)[members]
    experts = Experts(float(np.median(ratios)), None)

    # With few rows, chance alone gives some expert several times the mean.
    hot = (ratios > 2) & (busiest["busiest_rows"] > mean + 5 * np.sqrt(mean) + 3)
    numbers = owners * busiest["experts"] + busiest["busiest_expert"]
    if hot.any():
        values, counts = np.unique(numbers[hot], return_counts=True)
        chosen = hot & (numbers == values[counts.argmax()])
        if hot.mean() >= 0.25 or chosen.sum() >= max(MIN_CYCLES, len(hot) / MAX_PERIOD):
            expert, rank = int(numbers[chosen][0]), int(owners[chosen][0])
            experts.hot = HotExpert(expert, rank, float(np.median(ratios[chosen])), chosen.mean())
    return experts


def find_period(run: Run, latency: Array) -> Period | None:
    """Finds the shortest period whose positions explain most of the variance of the log latency, on any rank."""
    series = np.vstack([np.fmax.reduce(latency), latency])
    # The first call is often slow, and the last may have been cut off.
    series = series[:, 1:][:, -_PERIOD_CALLS:]
    whose = [rank for rank, row in zip([None, *run.ranks], series, strict=True) if np.isfinite(row).mean() > 0.9]
    series = series[np.isfinite(series).mean(1) > 0.9]
    series = np.where(np.isnan(series), np.nanmedian(series, 1, keepdims=True), series).clip(1e-3)
    logs = np.log(series)
    logs = logs.clip(*np.percentile(logs, [0.5, 99.5], axis=1, keepdims=True))

    lengths = range(2, min(MAX_PERIOD, logs.shape[1] // MIN_CYCLES) + 1)
    if not lengths:
        return None
    explained = np.zeros((len(logs), len(lengths)))
    for column, length in enumerate(lengths):
        cycles = _fold(logs, length)
        within = cycles.var(1, ddof=1).mean(1)
        explained[:, column] = 1 - (within + 1e-9) / (cycles.var((1, 2), ddof=1) + 1e-9)

    for row in (0, explained.max(1).argmax()):
        length = lengths[np.argmax(explained[row] >= 0.9 * explained[row].max())]
        medians = np.median(_fold(series[row], length), 0)
        if explained[row].max() > 0.5 and medians.max() > 1.5 * medians.min():
            return Period(length, whose[row], np.roll(medians, -medians.argmax()).tolist())
    return None


def _fold(series: Array, length: int) -> Array:
    """Cuts the last dimension into whole cycles, giving the shape `[..., cycles, length]`."""
    return series[..., : series.shape[-1] // length * length].reshape(*series.shape[:-1], -1, length)
