"""A route of the native kernels. Most of its arrays share one allocation (csrc/host/route_arrays.hpp).

Even a view takes microseconds to make, so such an array becomes a tensor only when it is first read.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from deep_ep._backends.normal import Route, RouteShape


def _view(allocation: torch.Tensor, address: int, *size: int) -> torch.Tensor:
    offset = (address - allocation.data_ptr()) // allocation.itemsize
    return allocation.as_strided(size, (*size[1:], 1), offset)


class NativeRoute(Route):
    arrays: Any  # The module's `RouteArrays`, which holds the addresses within `memory`.
    request_id = 0  # Identifies the counts that the host still has to wait for, or is 0.
    # What a later expanded dispatch sends, if the route was made for compact rows. See `Choice` in csrc.
    choices: torch.Tensor | None = None

    def __init__(self, shape: RouteShape, rank: int, memory: torch.Tensor) -> None:
        self.shape, self._rank, self.rows, self.per_expert = shape, rank, shape.fixed_rows or 0, []
        self.outbound = self.inbound = memory

    @functools.cached_property
    def rank_prefix(self) -> torch.Tensor:  # type: ignore[override]
        ranks = len(self.shape.buffer_id.node_of)
        return _view(self.outbound, self.arrays.rank_prefix, ranks, ranks)

    @functools.cached_property
    def source_prefix(self) -> torch.Tensor:  # type: ignore[override]
        """A route with a grouping has a tensor of its own instead."""
        return self.rank_prefix.select(1, self._rank)

    @functools.cached_property
    def source_tokens(self) -> torch.Tensor:  # type: ignore[override]
        return _view(self.inbound, self.arrays.source_tokens, self.rows)

    @functools.cached_property
    def local(self) -> torch.Tensor:  # type: ignore[override]
        return _view(self.inbound.view(torch.bool), self.arrays.local, self.rows, self.shape.topk)
