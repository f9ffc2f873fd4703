"""The baseline, which is what a user would write without deep-ep: a permute and `all_to_all_single`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from deep_ep.fp8 import quantize_fp8
from deep_ep.tools.bench.batch import Batch
from deep_ep.tools.bench.callers import Caller, DispatchOutput, Suite


class _AllToAllRoute(NamedTuple):
    tokens: torch.Tensor  # The token of each row that this rank sends, sorted by destination.
    sent: list[int]  # The number of rows sent to each rank.
    received: list[int]  # The number of rows received from each rank.
    # Only the expanded layout has the remaining fields.
    weights: torch.Tensor | None = None  # The weight of each row that this rank sends.
    by_expert: torch.Tensor | None = None  # The permutation that sorts the received rows by expert.
    by_source: torch.Tensor | None = None  # Its inverse, which sorts them by source rank again.


class Baseline(Caller):
    """Returns the same results as the suite's deep-ep caller, and is checked in the same way."""

    def __init__(self, suite: Suite, batch: Batch, group: dist.ProcessGroup) -> None:
        super().__init__(suite, batch)
        self._group = group

    def dispatch(self, fp8: bool) -> DispatchOutput:
        batch, (route, counts) = self.batch, self._route()
        if fp8:
            values, scales = quantize_fp8(batch.x) if self.suite.fused else batch.x_fp8
            x: Any = self._scatter(route, values.view(torch.uint8)).view(values.dtype), self._scatter(route, scales)
        else:
            x = self._scatter(route, batch.x)
        if self.suite.fused:
            return DispatchOutput(x, route, counts)
        if route.weights is not None:
            return DispatchOutput(x, route, counts, weights=self._deliver(route, route.weights))
        indices = self._scatter(route, batch.indices) - batch.rank * batch.local_experts
        indices.masked_fill_((indices < 0) | (indices >= batch.local_experts), -1)
        return DispatchOutput(x, route, counts, indices, self._scatter(route, batch.weights))

    def dispatch_again(self, handle: _AllToAllRoute) -> DispatchOutput:
        return DispatchOutput(self._scatter(handle, self.batch.x), handle)

    def combine(self, y: torch.Tensor, handle: _AllToAllRoute) -> torch.Tensor:
        rows = y if handle.by_source is None else y.index_select(0, handle.by_source)
        terms = self._exchange(rows, handle.received, handle.sent)
        if self.suite.fused and handle.weights is not None:
            terms *= handle.weights[:, None].to(terms.dtype)
        return torch.zeros_like(self.batch.x).index_add_(0, handle.tokens, terms)

    def _route(self) -> tuple[_AllToAllRoute, torch.Tensor]:
        """Exchanges token counts with the peers. Returns the route, and the rows for each local expert."""
        batch = self.batch
        per_expert = batch.indices.flatten().bincount(minlength=batch.shape.experts).view(batch.ranks, -1)
        if not self.suite.expanded:
            in_rank = batch.indices.new_zeros(len(batch.x), batch.ranks, dtype=torch.bool)
            in_rank.scatter_(1, batch.indices // batch.local_experts, True)
            ours = torch.column_stack((in_rank.sum(0), per_expert))
            theirs = self._exchange(ours)
            route = _AllToAllRoute(in_rank.t().nonzero()[:, 1], ours[:, 0].tolist(), theirs[:, 0].tolist())
            return route, theirs[:, 1:].sum(0)

        slots, theirs = batch.indices.flatten().argsort(stable=True), self._exchange(per_expert)
        experts = torch.arange(batch.local_experts, device=slots.device).repeat(batch.ranks)
        by_expert = experts.repeat_interleave(theirs.flatten()).argsort(stable=True)
        sent, received, weights = per_expert.sum(1).tolist(), theirs.sum(1).tolist(), batch.weights.flatten()[slots]
        route = _AllToAllRoute(slots // batch.shape.topk, sent, received, weights, by_expert, by_expert.argsort())
        return route, theirs.sum(0)

    def _scatter(self, route: _AllToAllRoute, by_token: torch.Tensor) -> torch.Tensor:
        return self._deliver(route, by_token.index_select(0, route.tokens))

    def _deliver(self, route: _AllToAllRoute, rows: torch.Tensor) -> torch.Tensor:
        arrived = self._exchange(rows, route.sent, route.received)
        return arrived if route.by_expert is None else arrived.index_select(0, route.by_expert)

    def _exchange(
        self, rows: torch.Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> torch.Tensor:
        out = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows, received, sent, self._group)
        return out
