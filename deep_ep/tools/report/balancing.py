"""What spare slots have done for the busiest rank, or would do for it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.balance import MIN_ROWS_ON_NVLINK
from deep_ep.balance.search import choose_moves, rows_by_rank
from deep_ep.tools.report.layers import FORWARD_DISPATCHES, Layer, calls_by_layer, completed, follows_counts, name_layer
from deep_ep.tools.report.runs import Run, is_complete, routes_to_experts
from deep_ep.tracing.ring import Array

ESTIMATED_SLOTS = 2
_SAMPLED_CALLS = 32  # An estimate plans for this many calls, spread over the run.
_LEAST_GAIN = 1.05  # The text leaves out an estimate whose `before` is less than this many times its `after`.


@dataclass
class Balancing:
    name: str  # That of a layer, or of an operation for calls outside layers.
    is_estimate: bool  # The run did not balance.
    calls: int  # The dispatches that the figures are about. In a run that balanced only some, it is those.
    # The busiest rank's rows in each call, over the mean rank's. Both are summed over the calls.
    before: float | None  # This and `copies` are None if the plans were made on the device.
    after: float
    copies: float | None  # The mean for one call, over all ranks.

    @property
    def is_worth_showing(self) -> bool:
        return not self.is_estimate or self.before is None or self.before >= _LEAST_GAIN * self.after


def _busiest_over_mean(loads: Array) -> float:
    """`loads` is `[calls, ranks]`."""
    return float(loads.max(1).sum() / loads.mean(1).sum()) if loads.any() else 1.0


def _of_all_ranks(run: Run, calls: Array) -> Array:
    """Returns the calls that every rank has recorded, as `[calls, ranks]`."""
    return calls.compress(is_complete(calls).all(0) & (len(run.members) == run.header.ranks), 1).T


def _measure(name: str, calls: Array, loads: Array) -> Balancing:
    before, after = _busiest_over_mean(loads["peers"]["rows"]), _busiest_over_mean(calls["expert_rows"])
    return Balancing(name, False, len(calls), before, after, float(loads["tokens"].mean()))


def _guess_totals(call: Array) -> list[int]:
    """A record has only its rank's rows and those of its busiest expert. The others are taken to share the rest."""
    totals = []
    for experts, rows, busiest in call[["experts", "expert_rows", "busiest_rows"]].tolist():
        rest = rows - busiest
        totals += [busiest, *((rest + index) // (experts - 1) for index in range(experts - 1))]
    return totals


def _estimate(run: Run, name: str, calls: Array) -> Balancing:
    hosts = [member.host for member in run.members]
    nodes, after, copies = [hosts.index(host) for host in hosts], [], []
    # A fixed step could follow a period of the run, such as its layers, and so see only one of them.
    sample = np.random.default_rng(0).choice(calls, min(len(calls), _SAMPLED_CALLS), replace=False)
    for totals in map(_guess_totals, sample):
        moves = choose_moves(totals, nodes, ESTIMATED_SLOTS, MIN_ROWS_ON_NVLINK)
        after.append(rows_by_rank(totals, len(nodes), moves))
        copies.append(len(moves))
    before = _busiest_over_mean(sample["expert_rows"])
    return Balancing(name, True, len(calls), before, _busiest_over_mean(np.array(after)), float(np.mean(copies)))


def measure_balancing(run: Run, layers: list[Layer]) -> list[Balancing]:
    """It needs the files of all ranks."""
    found = []
    for layer, (buffer, number, calls) in zip(layers, calls_by_layer(run), strict=True):
        name, loads = name_layer(layer, layers), run.loads.get(buffer)
        planned = _of_all_ranks(run, completed(calls.compress(follows_counts(calls), 1), *FORWARD_DISPATCHES))
        if len(planned) and loads is not None and len(own := loads[loads["layer"] == number]):
            found.append(_measure(name, planned, own))
        elif len(balanced := _of_all_ranks(run, completed(calls, Operation.BALANCED_DISPATCH))):
            found.append(Balancing(name, False, len(balanced), None, _busiest_over_mean(balanced["expert_rows"]), None))
        elif len(forward := _of_all_ranks(run, completed(calls, *FORWARD_DISPATCHES))):
            found.append(_estimate(run, name, forward))
    others = run.calls.compress(routes_to_experts(run.calls) & (run.calls["layer"] == 0).all(0), 1)
    for operation in run.waits_ns:
        if len(calls := _of_all_ranks(run, completed(others, Operation(operation)))):
            found.append(_estimate(run, str(Operation(operation)), calls))
    return found
