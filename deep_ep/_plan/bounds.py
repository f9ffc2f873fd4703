"""Finds out, without a wait on the host, whether each rank's rows will fit the bound that it has set.

`HybridEPBuffer`'s non-blocking calls, and layers with `max_rows`, do this before they dispatch. All ranks get the same
answer, so the sources can leave out what does not fit. Every token that is then sent takes at least one row, so the
bound also holds for the compact rows of the route.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._plan.counts import share
from deep_ep._plan.normal import NormalCalls, Scheduling
from deep_ep._plan.routing_maps import pad_counts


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
    calls: NormalCalls,
    when: Scheduling,
    counts: Tensor,
    bound: int,
    multiple: int = 1,
    has_bad_input: Tensor | None = None,
    layer: int = 0,
    experts: int = 0,
) -> Loads:
    """Shares this rank's int64 `counts` for each expert. Its own experts' rows are padded to `multiple`.

    The counts may also be for each rank. `experts` is then the number of experts, for the ranks to compare.
    """
    ranks = calls.endpoint.ranks
    flag = counts.new_zeros(1) if has_bad_input is None else has_bad_input[None]
    ours = torch.cat([counts, *(counts.new_full((1,), each) for each in (bound, multiple)), flag])
    all_counts, rest = share(calls, when, ours, experts or len(counts), layer).split([len(counts), 3], 1)
    bounds, multiples, flags = rest.unbind(1)
    # A failed call returns -1 throughout, which must not be divided by or taken for an overflow.
    padded = pad_counts(all_counts.sum(0).view(ranks, -1), multiples.clamp(min=1)[:, None])
    return Loads(all_counts, padded, bounds, flags.clamp(min=0))
