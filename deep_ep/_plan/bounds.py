"""Finds out, without a wait on the host, whether each rank's rows will fit the bound that it has set.

`HybridEPBuffer`'s non-blocking calls, and layers with `max_rows`, do this before they dispatch. All ranks get the same
answer, so the sources can leave out what does not fit. Every token that is then sent takes at least one row, so the
bound also holds for the compact rows of the route.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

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


def exchange(
    endpoint: Endpoint,
    when: Scheduling,
    counts: Tensor,
    bound: int,
    multiple: int = 1,
    has_bad_input: Tensor | None = None,
    layer: int = 0,
) -> Loads:
    """Shares this rank's int64 `counts` for each expert. Its own experts' rows are padded to `multiple`.

    It is a compact dispatch of one row to all ranks. `layer` is as in `Routing`.
    """
    ranks, experts, device = endpoint.ranks, len(counts), counts.device
    flag = counts.new_zeros(1) if has_bad_input is None else has_bad_input[None]
    sizes, padding = (counts.new_full((1,), each) for each in (bound, multiple)), counts.new_zeros((experts + 3) % 2)
    ours = Payload(torch.cat([counts, *sizes, flag, padding])[None])
    signature = arguments.signature(Operation.EXPERT_COUNTS, ours, experts, layer).in_layer(
        endpoint.traced_layer(layer)
    )
    plan = Plan(signature, device, False, route=RouteShape(endpoint.id, device, 1, 1, 0, torch.int64, ranks))
    to_all = RouteInputs(None, counts.new_ones(1, ranks, dtype=torch.bool), counts.new_zeros(ranks, dtype=torch.int32))
    theirs = NormalCalls(endpoint).dispatch(plan, ours, to_all, when)[0].rows
    all_counts, (bounds, multiples, flags) = theirs[:, :experts], theirs[:, experts : experts + 3].unbind(1)
    # A failed call returns -1 throughout, which must not be divided by or taken for an overflow.
    padded = pad_counts(all_counts.sum(0).view(ranks, -1), multiples.clamp(min=1)[:, None])
    return Loads(all_counts, padded, bounds, flags.clamp(min=0))


def count_ids(indices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns how often each expert is named, and how many ids are out of range or repeated within their token."""
    ids = indices.sort(1).values.long()
    is_bad = (ids < -1) | (ids >= experts)
    is_bad[:, 1:] |= (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)
    bins = torch.where(is_bad, 0, ids + 2).flatten()  # The first two are for bad ids and for -1.
    tally = bins.new_zeros(experts + 2).index_add_(
        0, bins, torch.ones_like(bins)
    )  # `bincount` would make the host wait.
    return tally[2:], tally[0]
