"""One call of a layer with spare slots: the ranks share their counts, make the same plan, and follow it."""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep._common import checks, limits, torch_private
from deep_ep._plan.arguments import SUMMABLE_TYPES
from deep_ep._plan.balancing import BalancingCalls, WeightTransfer
from deep_ep._plan.bounds import count_ids
from deep_ep.balance import MIN_ROWS_ON_NVLINK, MIN_ROWS_ON_PCIE, BalancePlan, plan_balance
from deep_ep.errors import MismatchError
from deep_ep.nn.copies import Copies, can_drop_copies
from deep_ep.nn.copyable import Copyable
from deep_ep.nn.dispatcher import Dispatched, Dispatcher

RunExperts = Callable[[Any, Dispatched], Tensor]  # Runs experts on their rows, and returns the weighted results.

_BITS = 31  # The ranks exchange int32.


class Options(NamedTuple):
    spare_slots: int
    min_rows: int  # 0 leaves it to the link.


class _Status(NamedTuple):
    """What a rank sends along with its counts."""

    spare_slots: int
    min_rows: int
    experts: int  # A checksum of their description.
    has_nvlink: int
    drops_copies: int
    trained: int  # A bit for each place in an expert's list of tensors. Places that are `_BITS` apart share one.


def checked_options(spare_slots: object, min_rows: object, local_experts: int = 0) -> Options:
    return Options(
        checks.integer("spare_slots", spare_slots, 0, limits.MAX_LOCAL_EXPERTS - local_experts),
        0 if min_rows is None else checks.integer("min_rows", min_rows, 1, limits.MAX_ROWS),
    )


def run_balanced(
    dispatcher: Dispatcher,
    options: Options,
    experts: Copyable,
    own: object,
    run: RunExperts,
    *batch: Tensor,
    weighs: bool = False,
) -> Tensor:
    """Dispatches a batch of `x`, indices and weights, runs the experts and combines. `own` is what `run` takes.

    With `weighs` the combine applies the weights, and otherwise `run` must.
    """
    x, indices, weights = batch
    with torch_private.outside_torch_modes():
        calls = dispatcher._balancing_calls(x, indices, weights)
        statuses, counts = _share_counts(calls, dispatcher.num_experts, indices, _status(calls, options, experts))
        plan = None if counts is None else _plan(calls, counts, statuses)
    if plan is None:
        dispatched = dispatcher.dispatch(x, indices, weights)
        return dispatcher.combine(run(own, dispatched), dispatched.handle, dispatched.weights if weighs else None)

    with torch_private.outside_torch_modes():
        rerouted = plan.reroute(indices, calls.endpoint.rank)
        transfer = WeightTransfer(calls, plan.experts, dispatcher.num_local_experts, x.device)
        bits = functools.reduce(operator.or_, (each.trained for each in statuses))
        kinds = enumerate(each.dtype for each in experts.tensors_of(0))
        trained = [place for place, dtype in kinds if bits >> place % _BITS & 1 and dtype in SUMMABLE_TYPES]
    dispatched = dispatcher._dispatch(x, rerouted, weights, options.spare_slots)
    for_own, for_copies = _split(dispatched, dispatcher.num_local_experts, transfer.used_slots)
    copies = Copies(transfer, experts, trained, fetch_again=any(each.drops_copies for each in statuses))
    results = copies.run(dispatched.handle[0], lambda: run(own, for_own), lambda each: run(each, for_copies))
    return dispatcher.combine(results, dispatched.handle, dispatched.weights if weighs else None)


def _status(calls: BalancingCalls, options: Options, experts: Copyable) -> _Status:
    checksum = zlib.crc32(repr(list(experts.description.values())).encode()) >> 1
    places = {place % _BITS for place, needed in enumerate(experts.needs_gradients()) if needed}
    return _Status(*options, checksum, calls.endpoint.has_nvlink, can_drop_copies(), sum(1 << each for each in places))


def _share_counts(
    calls: BalancingCalls, experts: int, indices: Tensor, status: _Status
) -> tuple[list[_Status], Tensor | None]:
    """Returns all ranks' statuses and counts. There are no counts if any rank has an invalid or repeated expert id."""
    own_counts, own_bad = count_ids(indices, experts)
    header = torch.tensor(status).to(indices.device, non_blocking=True)
    gathered = calls.gather(torch.cat([header, own_bad[None], own_counts]).int())
    headers, bad, counts = gathered.split([len(status), 1, experts], 1)

    statuses = [_Status(*each) for each in headers.tolist()]
    for rank, theirs in enumerate(statuses):
        _check_agreement(statuses[0], theirs, rank)
    return statuses, None if bad.any() else counts


def _check_agreement(first: _Status, other: _Status, rank: int) -> None:
    for name in Options._fields:
        if (a := getattr(first, name)) != (b := getattr(other, name)):
            raise MismatchError(
                f"ranks disagree on the layer: {name} is {a or None} on rank 0 and {b or None} on rank {rank}"
            )
    if first.experts != other.experts:
        raise MismatchError(
            f"spare_slots is set, but the experts of ranks 0 and {rank} are not alike. They must have the same types, "
            "shapes and dtypes, the same mode (train or eval), and the same numbers and strings in attributes whose "
            "names do not start with _"
        )


def _plan(calls: BalancingCalls, counts: Tensor, statuses: list[_Status]) -> BalancePlan | None:
    """Returns None if no row is to move."""
    for_link = MIN_ROWS_ON_NVLINK if all(each.has_nvlink for each in statuses) else MIN_ROWS_ON_PCIE
    spare_slots, min_rows, *_ = statuses[0]
    plan = plan_balance(counts, spare_slots, min_rows=min_rows or for_link, nodes=calls.endpoint.id.node_of)
    copies = int(plan.rows.count_nonzero())
    calls.trace_loads(counts.sum(0).view(len(counts), -1).sum(1).tolist(), copies)
    return plan if copies else None


def _split(dispatched: Dispatched, local_experts: int, used_slots: int) -> tuple[Dispatched, Dispatched]:
    """Returns the rows for the rank's own experts, and those for its copies."""
    rows, weights, counts, handle = dispatched
    parts = counts[:local_experts], counts[local_experts : local_experts + used_slots]
    sizes = [sum(each.tolist()) for each in parts]
    own, copied = (
        Dispatched(*each, handle) for each in zip(rows.split(sizes), weights.split(sizes), parts, strict=True)
    )
    return own, copied
