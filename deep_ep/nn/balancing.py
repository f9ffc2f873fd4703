"""One call of a layer with spare slots: the ranks share their counts, make the same plan, and follow it.

The host normally waits for the counts, and so can skip all the rest if no row is to move. With `max_rows` and stacked
experts it does not wait: the plan is made on the device, and every call makes the same launches.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deep_ep._common import torch_private
from deep_ep._common.streams import is_capturing
from deep_ep._plan.balancing import BalancingCalls
from deep_ep._plan.counts import count_ids
from deep_ep.balance import BalancePlan, plan_balance
from deep_ep.balance.search import rows_by_rank
from deep_ep.errors import DeepEPError
from deep_ep.nn.agreement import Agreement, Options, Status, agree, own_status
from deep_ep.nn.copies import Copies
from deep_ep.nn.copyable import Copyable, StackedExperts
from deep_ep.nn.dispatcher import Dispatched, Dispatcher
from deep_ep.nn.slot_check import check_runs_slots
from deep_ep.nn.slots import JoinedSlots, UsedSlots

RunExperts = Callable[[Any, Dispatched], Tensor]  # Runs experts on their rows.

# For each layer that plans on the device: what the ranks agreed when this one first had a certain status.
_agreements: weakref.WeakKeyDictionary[Dispatcher, dict[Status, Agreement]] = weakref.WeakKeyDictionary()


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
    stays_on_device = dispatcher.max_rows is not None and isinstance(experts, StackedExperts)
    with torch_private.outside_torch_modes():
        calls = dispatcher._balancing_calls(x, indices, weights)
    with torch_private.outside_torch_modes(), calls.failing_together():
        status = own_status(options, experts, dispatcher.max_rows, calls.endpoint.has_nvlink)
        if stays_on_device and status not in _agreements.setdefault(dispatcher, {}):
            _prepare_for_device(calls, dispatcher, status, experts, run, x, indices)
        if stays_on_device:
            agreement = _agreements[dispatcher][status]
            plan = _plan_on_device(calls, dispatcher.num_experts, indices, agreement)
        else:
            agreement, counts = _share_on_host(calls, dispatcher.num_experts, indices, status, experts)
            plan = None if counts is None else _plan_on_host(calls, counts, agreement)

    if plan is None:
        dispatched = dispatcher.dispatch(x, indices, weights)
        results = run(own, dispatched)
    else:
        with torch_private.outside_torch_modes():
            slots = JoinedSlots(calls, experts, plan) if stays_on_device else UsedSlots(calls, experts, plan, x.device)
            copies = Copies(slots, experts, agreement.trained, agreement.fetches_again)
            copies.start_fetch()  # The weights travel while the tokens are rerouted and dispatched.
            rerouted = plan.reroute(indices, calls.endpoint.rank)
        with calls.failing_together():
            dispatched = dispatcher._dispatch(x, rerouted, weights, agreement.spare_slots)
        run_own, for_copies = None, dispatched
        if not stays_on_device:
            for_own, for_copies = _split(dispatched, dispatcher.num_local_experts, slots.count)
            run_own = functools.partial(run, own, for_own)
        results = copies.run(dispatched.handle[0], run_own, lambda each: run(each, for_copies))
    return dispatcher.combine(results, dispatched.handle, dispatched.weights if weighs else None)


def _plan_on_host(calls: BalancingCalls, counts: Tensor, agreement: Agreement) -> BalancePlan | None:
    """Returns None if no row is to move. The GPU is idle meanwhile, so an even batch skips the planner."""
    loads = rows_by_rank(counts.sum(0).tolist(), len(counts))
    is_even = max(loads) - agreement.min_rows < sum(loads) // len(loads)
    plan = None if is_even else _plan(calls, counts, agreement)
    copies = 0 if plan is None else int(plan.rows.count_nonzero())
    calls.trace_loads(loads, copies)
    return plan if copies else None


def _prepare_for_device(
    calls: BalancingCalls, dispatcher: Dispatcher, status: Status, experts: Copyable, run: RunExperts, *batch: Tensor
) -> None:
    """Does what makes the host wait, once for each status. In later calls, the signature proves that ranks agree."""
    x, indices = batch
    if is_capturing(x.device):
        raise DeepEPError(
            "a layer with spare_slots must run once outside a CUDA graph before one captures it, with the same "
            "options, in the same mode, and with the same need for gradients"
        )
    agreement, _ = _share_on_host(calls, dispatcher.num_experts, indices, status, experts)
    if agreement.spare_slots and (size := dispatcher.max_rows):
        weights, no_handle = torch.ones(size, dtype=torch.float32, device=x.device), (x.new_empty(0), 0)
        check_runs_slots(
            experts,
            dispatcher.num_local_experts + agreement.spare_slots,
            x.new_empty(size, x.size(1)),
            lambda module, rows, counts: run(module, Dispatched(rows, weights, counts, no_handle)),
        )
    _agreements[dispatcher][status] = agreement


def _plan_on_device(calls: BalancingCalls, experts: int, indices: Tensor, agreement: Agreement) -> BalancePlan | None:
    """A bad expert id is not counted. So it stays invalid when it is rerouted, and the dispatch reports it."""
    counts = calls.share(count_ids(indices, experts)[0], experts, agreement.checksum)
    return _plan(calls, counts, agreement) if agreement.spare_slots else None


def _share_on_host(
    calls: BalancingCalls, num_experts: int, indices: Tensor, status: Status, experts: Copyable
) -> tuple[Agreement, Tensor | None]:
    """Also returns all ranks' counts, unless any rank has a bad expert id."""
    own_counts, own_bad = count_ids(indices, num_experts)
    header = torch.tensor(status).to(indices.device, non_blocking=True)
    shared = calls.share_on_host(torch.cat([header, own_bad[None], own_counts]), num_experts)
    headers = shared[:, :-num_experts].tolist()
    agreement = agree([Status(*each[:-1]) for each in headers], experts)
    return agreement, None if any(each[-1] for each in headers) else shared[:, -num_experts:]


def _plan(calls: BalancingCalls, counts: Tensor, agreement: Agreement) -> BalancePlan:
    return plan_balance(counts, agreement.spare_slots, min_rows=agreement.min_rows, nodes=calls.endpoint.id.node_of)


def _split(dispatched: Dispatched, local_experts: int, used_slots: int) -> tuple[Dispatched, Dispatched]:
    """Returns the rows for the rank's own experts, and those for its copies. Unused rows go with the last that run."""
    rows, weights, counts, handle = dispatched
    parts = counts[:local_experts], counts[local_experts : local_experts + used_slots]
    first = sum(parts[0].tolist()) if used_slots else len(rows)
    sizes = [first, len(rows) - first]
    own, copied = (
        Dispatched(*each, handle) for each in zip(rows.split(sizes), weights.split(sizes), parts, strict=True)
    )
    return own, copied
