"""Compact calls whose route comes from a boolean matrix, for interfaces that make one call out of several of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_ep._backends.normal import Payload, Route, RouteInputs, RouteShape
from deep_ep._common import limits
from deep_ep._common.signature import Operation
from deep_ep._plan import arguments
from deep_ep._plan.normal import NormalCalls, Plan, Scheduling
from deep_ep._runtime.endpoint import Endpoint


class CompactCalls:
    """The caller has checked the arguments, and holds a call scope whose stream it has made the current one.

    It also wraps all steps in `Backend.communicating`, so that peers learn of an exception between two of them.
    """

    def __init__(self, endpoint: Endpoint, num_sms: int, traced_layer: int = 0, **agreed: int) -> None:
        """`agreed` are further fields of the signature, on which all ranks must agree."""
        self._endpoint, self._normal, self.ranks = endpoint, NormalCalls(endpoint), endpoint.ranks
        self._when, self._traced_layer, self._agreed = Scheduling(num_sms), traced_layer, agreed

    def route_and_dispatch(
        self, operation: Operation, payload: Payload, inputs: RouteInputs, fixed_rows: int | None
    ) -> tuple[Payload, Route]:
        """The indices of `inputs` are only checked."""
        endpoint, (ids, _, per_expert, _), rows = self._endpoint, inputs, payload.rows
        assert per_expert is not None
        columns = (0, torch.int64) if ids is None else (ids.size(1), ids.dtype)
        room = None if fixed_rows is None else max(fixed_rows, 1)
        shape = RouteShape(endpoint.id, rows.device, len(rows), len(per_expert) // endpoint.ranks, *columns, room)
        return self._normal.dispatch(self._plan(operation, payload)._replace(route=shape), payload, inputs, self._when)[
            :2
        ]

    def dispatch(self, operation: Operation, payload: Payload, route: Route) -> Payload:
        return self._normal.dispatch_along(self._plan(operation, payload), route, payload, route.rows, self._when)[0]

    def combine(self, operation: Operation, rows: Tensor, route: Route, bias: Sequence[Tensor] = ()) -> Tensor:
        return self._normal.combine(self._plan(operation, Payload(rows)), route, Payload(rows), bias, self._when)[
            0
        ].rows

    def _plan(self, operation: Operation, payload: Payload) -> Plan:
        signature = arguments.signature(operation, payload)._replace(**self._agreed).in_layer(self._traced_layer)
        return Plan(signature, payload.rows.device, prepares=True)


def routed_by(membership: Tensor, per_expert: Tensor | None = None, ids: Tensor | None = None) -> RouteInputs:
    """`membership` is bool `[tokens, ranks]`. Without `per_expert`, each rank has one expert, without rows."""
    counts = membership.new_zeros(membership.size(1), dtype=torch.int32) if per_expert is None else per_expert.int()
    return RouteInputs(ids, membership, counts)


def as_rows(matrices: list[Tensor]) -> Tensor:
    """Puts the matrices' bytes side by side, in aligned rows of int32."""
    parts = [each.new_empty(each.shape).copy_(each).view(torch.uint8) for each in matrices]
    padding = parts[0].new_zeros(len(parts[0]), -sum(each.size(1) for each in parts) % limits.ROW_ALIGNMENT)
    return torch.cat([*parts, padding], 1).view(torch.int32)
