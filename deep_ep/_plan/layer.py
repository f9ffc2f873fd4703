"""The calls that `deep_ep.nn` makes on an `ElasticBuffer`, besides the public ones."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep import errors
from deep_ep._backends.normal import OutputOptions, Payload, Route
from deep_ep._common import limits, torch_private
from deep_ep._common.signature import Operation
from deep_ep._plan import arguments, bounds
from deep_ep._plan.counts import count_ids
from deep_ep._plan.elastic import ElasticCalls, Routing
from deep_ep._plan.normal import Scheduling
from deep_ep._runtime.endpoint import Endpoint

_EXPANDED = OutputOptions(expand=True)


class Batch(NamedTuple):
    x: arguments.Rows
    indices: Tensor
    weights: Tensor
    experts: int


class LayerCalls:
    """Makes the calls of one layer, whose number all ranks must agree on."""

    def __init__(self, endpoint: Endpoint, calls: ElasticCalls, layer: int, num_sms: int) -> None:
        self.endpoint, self.calls, self.layer, self.when = endpoint, calls, layer, Scheduling(num_sms)
        # The results are sized by the real number of rows or by `max_rows`, so the largest capacity costs nothing.
        self._capacity = limits.MAX_ROWS // limits.MAX_TOPK // endpoint.ranks

    def dispatch(self, batch: Batch, operation: Operation = Operation.EXPANDED_DISPATCH) -> tuple[Payload, Route]:
        """An expanded dispatch, in which the host waits for the number of rows.

        Invalid expert ids on any rank raise on all of them, because a rank that raised alone would leave its peers in
        the rest of the training step.
        """
        routing = Routing(batch.experts, self._capacity, 1, True, True, operation, self.layer)
        planned = self.calls.planned_dispatch(*batch[:3], None, routing, _EXPANDED)
        out, route, _ = self.calls.normal.dispatch(*planned, self.when)
        self.endpoint.finish(None)
        if route.bad_input_rank is not None:
            raise errors.bad_expert_on(route.bad_input_rank)
        return out, route

    def bounded_dispatch(self, batch: Batch, operation: Operation, max_rows: int) -> tuple[Payload, Route, Tensor]:
        """An expanded dispatch into `max_rows` rows, in which the host does not wait.

        Also returns its faults, int64 `[2, ranks]` and the same on all ranks. The first line has the rows that a rank
        needed, if they were too many. The second has its invalid expert ids. Unless all are 0, no token is sent.
        """
        routing = Routing(batch.experts, self._capacity, 1, False, False, operation, self.layer, max_rows)
        plan, payload, inputs = self.calls.planned_dispatch(*batch[:3], None, routing, _EXPANDED)
        with torch_private.outside_torch_modes():
            faults = self._find_faults(batch, max_rows)
            indices = batch.indices.masked_fill(faults.any(), -1).contiguous()
        out, route, _ = self.calls.normal.dispatch(plan, payload, inputs._replace(indices=indices), self.when)
        return out, route, faults

    def combine(self, rows: Tensor, route: Route, weights: Tensor | None) -> Tensor:
        """An expanded combine that multiplies each row by its weight."""
        out, _ = self.calls.combine(rows, route, None, None, self.when, factors=weights)
        return self.endpoint.finish(out.rows)

    def weigh(self, gradients: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """The backward pass for those weights. See `NormalMode.weigh`. `gradients` come from a dispatch."""
        return self.endpoint.backend.normal.weigh(gradients, arguments.aligned_rows(rows), weights.contiguous())

    def _find_faults(self, batch: Batch, max_rows: int) -> Tensor:
        counts, bad_ids = count_ids(batch.indices, batch.experts)
        per_rank = counts.view(self.endpoint.ranks, -1).sum(1)
        loads = bounds.exchange(self.calls.normal, self.when, per_rank, max_rows, 1, bad_ids, self.layer, batch.experts)
        return torch.stack([loads.rows() * loads.overflows(), loads.has_bad_input])
