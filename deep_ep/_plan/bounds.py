"""Finds out, without a wait on the host, whether each rank's rows will fit the bound that it has set.

`HybridEPBuffer`'s non-blocking calls, and layers with `max_rows`, do this before they dispatch. All ranks get the same
answer, so the sources can leave out what does not fit. Every token that is then sent takes at least one row, so the
bound also holds for the compact rows of the route.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deep_ep._backends.normal import Payload, RouteInputs, RouteShape
from deep_ep._common.signature import Operation
from deep_ep._plan import arguments
from deep_ep._plan.normal import NormalCalls, Plan, Scheduling
from deep_ep._plan.routing_maps import pad_counts
from deep_ep._runtime.endpoint import Endpoint


class Loads(NamedTuple):
    """What all ranks are about to send. The tensors are int64, and on the device."""

    counts: Tensor  # [ranks, experts]: each source's tokens for each expert.
    padded: Tensor  # [ranks, local experts]: the rows that each expert needs.
    bounds: Tensor  # [ranks]
    has_bad_input: Tensor  # [ranks]

    def rows(self) -> Tensor:
        """`[ranks]`: the rows that each rank needs."""
        return self.padded.sum(1)

    def overflows(self) -> Tensor:
        """bool `[ranks]`."""
        return self.rows() > self.bounds

    def room(self, source: int) -> Tensor:
        """`[experts]`: how many of this source's tokens for each expert come before the bound. It may be negative."""
        return (self.bounds[:, None] - self.padded.cumsum(1) + self.padded).flatten() - self.counts[:source].sum(0)


def share(endpoint: Endpoint, when: Scheduling, values: Tensor, experts: int, layer: int, checksum: int = 0) -> Tensor:
    """Returns every rank's int64 vector of `values`, as the rows of a matrix. The host does not wait.

    It is a compact dispatch of one row to all ranks, which must agree on the last three. `layer` is as in `Routing`.
    """
    ranks, device = endpoint.ranks, values.device
    ours = Payload(functional.pad(values, (0, len(values) % 2))[None])
    signature = arguments.signature(Operation.EXPERT_COUNTS, ours, experts, layer)._replace(capacity=checksum)
    route = RouteShape(endpoint.id, device, 1, 1, 0, torch.int64, ranks)
    plan = Plan(signature.in_layer(endpoint.traced_layer(layer)), device, False, route=route)
    to_all = RouteInputs(None, values.new_ones(1, ranks, dtype=torch.bool), values.new_zeros(ranks, dtype=torch.int32))
    return NormalCalls(endpoint).dispatch(plan, ours, to_all, when)[0].rows[:, : len(values)]


def exchange(
    endpoint: Endpoint,
    when: Scheduling,
    counts: Tensor,
    bound: int,
    multiple: int = 1,
    has_bad_input: Tensor | None = None,
    layer: int = 0,
) -> Loads:
    """Shares this rank's int64 `counts` for each expert. Its own experts' rows are padded to `multiple`."""
    ranks, experts = endpoint.ranks, len(counts)
    flag = counts.new_zeros(1) if has_bad_input is None else has_bad_input[None]
    ours = torch.cat([counts, *(counts.new_full((1,), each) for each in (bound, multiple)), flag])
    all_counts, rest = share(endpoint, when, ours, experts, layer).split([experts, 3], 1)
    bounds, multiples, flags = rest.unbind(1)
    # A failed call returns -1 throughout, which must not be divided by or taken for an overflow.
    padded = pad_counts(all_counts.sum(0).view(ranks, -1), multiples.clamp(min=1)[:, None])
    return Loads(all_counts, padded, bounds, flags.clamp(min=0))


def count_ids(indices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns how often each expert is named, and how many ids are out of range or repeated within their token."""
    ids = indices.sort(1).values.long()
    is_bad = (ids < -1) | (ids >= experts)
    is_bad[:, 1:] |= (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)
    bins = torch.where(is_bad, 0, ids + 2).flatten()  # The first two are for bad ids and for -1.
    # `bincount` would make the host wait.
    tally = bins.new_zeros(experts + 2).index_add_(0, bins, torch.ones_like(bins))
    return tally[2:], tally[0]
