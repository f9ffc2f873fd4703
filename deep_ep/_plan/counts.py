"""Counts each expert's tokens and shares such counts with all ranks, without a wait on the host."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from deep_ep._backends.normal import Payload, RouteInputs, RouteShape
from deep_ep._common.signature import Operation
from deep_ep._plan import arguments
from deep_ep._plan.normal import NormalCalls, Plan, Scheduling


def count_ids(indices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns how often each expert is named, and how many ids are out of range or repeated within their token."""
    ids = indices.sort(1).values.long()
    is_bad = (ids < -1) | (ids >= experts)
    is_bad[:, 1:] |= (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)
    bins = torch.where(is_bad, 0, ids + 2).flatten()  # The first two are for bad ids and for -1.
    # `bincount` would make the host wait.
    tally = bins.new_zeros(experts + 2).index_add_(0, bins, torch.ones_like(bins))
    return tally[2:], tally[0]


def share(calls: NormalCalls, when: Scheduling, values: Tensor, experts: int, layer: int, checksum: int = 0) -> Tensor:
    """Returns every rank's int64 vector of `values`, as the rows of a matrix. The host does not wait.

    It is a compact dispatch of one row to all ranks. They must agree on `experts`, on `checksum`, and on `layer`, which
    is as in `Routing`.
    """
    endpoint, ranks, device = calls.endpoint, calls.endpoint.ranks, values.device
    ours = Payload(functional.pad(values, (0, len(values) % 2))[None])
    signature = arguments.signature(Operation.EXPERT_COUNTS, ours, experts, layer)._replace(capacity=checksum)
    route = RouteShape(endpoint.id, device, 1, 1, 0, torch.int64, ranks)
    plan = Plan(signature.in_layer(endpoint.traced_layer(layer)), device, False, route=route)
    to_all = RouteInputs(None, values.new_ones(1, ranks, dtype=torch.bool), values.new_zeros(ranks, dtype=torch.int32))
    return calls.dispatch(plan, ours, to_all, when)[0].rows[:, : len(values)]
