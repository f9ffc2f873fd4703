"""Compact calls whose route comes from a boolean matrix, for interfaces that make one call out of several of them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from deep_ep._backends.base import Backend, Call, Layout, Payload, Route
from deep_ep._common.signature import Operation
from deep_ep._plan import arguments


class CompactCalls:
    """The caller has checked the arguments, and holds a call scope. Results are allocated on that scope's stream.

    It also wraps all steps in `Backend.communicating`, so that peers learn of an exception between two of them.
    """

    def __init__(self, backend: Backend, num_sms: int, **agreed: int) -> None:
        """`agreed` are further fields of the signature, on which all ranks must agree."""
        self._backend, self._num_sms, self._agreed = backend, num_sms, agreed

    def route_and_dispatch(
        self, operation: Operation, payload: Payload, layout: Layout, fixed_rows: int | None, ids: Tensor | None = None
    ) -> tuple[Payload, Route]:
        """`ids` are expert ids, which are only checked."""
        call, normal = self._call(operation, payload), self._backend.normal
        with self._backend.communicating(str(operation)):
            route = normal.route(call, layout, ids, None if fixed_rows is None else max(fixed_rows, 1))
            return normal.dispatch(call, route, arguments.aligned_payload(payload)), route

    def dispatch(self, operation: Operation, payload: Payload, route: Route) -> Payload:
        with self._backend.communicating(str(operation)):
            return self._backend.normal.dispatch(
                self._call(operation, payload), route, arguments.aligned_payload(payload)
            )

    def combine(self, operation: Operation, rows: Tensor, route: Route, bias: Sequence[Tensor] = ()) -> Tensor:
        payload, terms = Payload(arguments.aligned_rows(rows)), list(map(arguments.aligned_rows, bias))
        with self._backend.communicating(str(operation)):
            return self._backend.normal.combine(self._call(operation, payload), route, payload, terms).rows

    def _call(self, operation: Operation, payload: Payload) -> Call:
        return Call(arguments.signature(operation, payload)._replace(**self._agreed), self._num_sms)


def layout_of(membership: Tensor, per_expert: Tensor | None = None) -> Layout:
    """`membership` is bool `[tokens, ranks]`. Without `per_expert`, each rank has one expert, without rows."""
    per_rank = membership.sum(0).int()
    return Layout(per_rank, per_rank * 0 if per_expert is None else per_expert.int(), membership.contiguous())
