"""The load and the waiting in each layer of `deep_ep.nn`. Times are in microseconds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.tools.report.operations import most_waited_for
from deep_ep.tools.report.patterns import Experts, weigh_experts
from deep_ep.tools.report.runs import Run, clipped_means, is_complete
from deep_ep.tracing.ring import Array

FORWARD_DISPATCHES = Operation.EXPANDED_DISPATCH, Operation.BALANCED_DISPATCH


@dataclass
class Load:
    """What a layer's forward dispatches brought to the experts."""

    rows: dict[int, float]  # The mean number of rows on each rank.
    busiest_over_mean: float  # The busiest rank's rows over the mean rank's, as a median over dispatches.
    experts: Experts | None


@dataclass
class Waiting:
    """The waiting in a layer's dispatches or in its combines, both forward and backward."""

    calls: int
    waiting_us: float  # The mean for one call on one rank.
    waited_for: int | None
    waited_for_share: float


@dataclass
class Layer:
    buffer: int
    number: int  # A buffer numbers its layers from 1, in the order of their first calls.
    load: Load | None
    # A dispatch waits for what the ranks did before the layer, and a combine waits for the layer's experts.
    dispatches: Waiting | None
    combines: Waiting | None


def completed(calls: Array, *operations: Operation) -> Array:
    return calls.compress((np.isin(calls["operation"], operations) & is_complete(calls)).any(0), 1)


def follows_counts(calls: Array) -> Array:
    """For each call of a layer, whether the one before it has shared the counts for a plan."""
    return np.concatenate([[False], (calls["operation"] == Operation.EXPERT_COUNTS).any(0)[:-1]])


def _first_calls(calls: Array) -> Array:
    """The calls that open a layer's passes, in which ranks wait for what the others did before the layer."""
    opening = Operation.EXPERT_COUNTS, Operation.EXPANDED_DISPATCH, Operation.CACHED_EXPANDED_DISPATCH
    return completed(calls.compress(~follows_counts(calls), 1), *opening)


def _load(run: Run, calls: Array) -> Load | None:
    calls = calls.compress(calls["expert_rows"].any(0), 1)
    if not calls.size:
        return None
    routed, rows = calls["experts"] > 0, calls["expert_rows"].astype(float)
    means = {rank: own[valid].mean() for rank, own, valid in zip(run.ranks, rows, routed, strict=True) if valid.any()}
    return Load(means, float(np.median(rows.max(0) * routed.sum(0) / rows.sum(0))), weigh_experts(run, calls))


def _waiting(run: Run, calls: Array) -> Waiting | None:
    if not calls.size:
        return None
    means = clipped_means(calls["waited_ns"].sum(-1) / 1e3, is_complete(calls))
    return Waiting(calls.shape[1], float(np.nanmean(means)), *most_waited_for(run, calls))


def calls_by_layer(run: Run) -> Iterator[tuple[int, int, Array]]:
    numbers, buffers = run.calls["layer"].max(0), np.zeros(run.calls.shape[1], int)
    for series in run.series:
        buffers[series.columns] = series.buffer
    for buffer, number in np.unique(np.stack([buffers, numbers], 1)[numbers > 0], axis=0).tolist():
        yield buffer, number, run.calls.compress((buffers == buffer) & (numbers == number), 1)


def measure_layers(run: Run) -> list[Layer]:
    return [
        Layer(
            buffer,
            number,
            _load(run, completed(calls, *FORWARD_DISPATCHES)),
            _waiting(run, _first_calls(calls)),
            _waiting(run, completed(calls, Operation.EXPANDED_COMBINE)),
        )
        for buffer, number, calls in calls_by_layer(run)
    ]


def name_layer(layer: Layer, layers: list[Layer]) -> str:
    """Names the buffer too if the run's layers are on several."""
    return f"layer {layer.number}" + f" of buffer {layer.buffer}" * any(each.buffer != layer.buffer for each in layers)
