"""A route of the native kernels. Most of its arrays share one allocation (csrc/host/route_arrays.hpp).

Even a view takes microseconds to make, so such an array becomes a tensor only when it is first read.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from deep_ep._backends.base import ExpertGroups, Grouping, Route
from deep_ep._common.tensors import empty


def _view(allocation: torch.Tensor, address: int, *size: int) -> torch.Tensor:
    offset = (address - allocation.data_ptr()) // allocation.itemsize
    return allocation.as_strided(size, (*size[1:], 1), offset)


class NativeRoute(Route):
    def __init__(
        self,
        device: torch.device,
        ranks: int,
        tokens: int,
        local_experts: int,
        rows: int,
        arrays: Any,
        memory: torch.Tensor,
        request_id: int,
    ) -> None:
        self.device, self.ranks, self.tokens, self.local_experts = device, ranks, tokens, local_experts
        self.rows, self.per_expert = rows, []
        self.arrays = arrays  # The module's `RouteArrays`, which holds the addresses within `memory`.
        self.outbound = self.inbound = memory
        self.request_id = request_id  # Identifies the counts that the host still has to wait for, or is 0.

    @functools.cached_property
    def rank_prefix(self) -> torch.Tensor:  # type: ignore[override]
        return _view(self.outbound, self.arrays.rank_prefix, self.ranks, self.ranks)

    @functools.cached_property
    def source_tokens(self) -> torch.Tensor:  # type: ignore[override]
        return _view(self.inbound, self.arrays.source_tokens, self.rows)


class NativeExpertGroups(ExpertGroups):
    # What a later expanded dispatch sends, if the route was made for compact rows. See `Choice` in csrc.
    choices: torch.Tensor | None = None

    def __init__(
        self, grouping: Grouping, counts: torch.Tensor, prefix: torch.Tensor, source_prefix: torch.Tensor
    ) -> None:
        self.grouping, self.counts, self.prefix, self.source_prefix = grouping, counts, prefix, source_prefix

    def add_metadata(self, route: NativeRoute) -> None:
        """Allocates the source metadata, once the route's rows are known."""
        # The route refers to this object, so a reference back would keep its memory until a garbage collection.
        self.rows, self._arrays, self._inbound = route.rows, route.arrays, route.inbound
        self.metadata = empty((route.rows, 2 + self.grouping.indices.shape[1]), torch.int32, route.device)

    @functools.cached_property
    def local(self) -> torch.Tensor:  # type: ignore[override]
        return _view(self._inbound.view(torch.bool), self._arrays.local, self.rows, self.grouping.indices.size(1))
