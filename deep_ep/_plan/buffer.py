"""`Buffer`'s normal-mode calls. Each looks up its plan, or checks its arguments and makes one."""

from __future__ import annotations

from typing import Any

import torch

from deep_ep._backends.normal import Layout, Payload, Route, RouteInputs, RouteShape
from deep_ep._common import checks, limits
from deep_ep._common.signature import Operation
from deep_ep._plan import arguments
from deep_ep._plan.keys import fastest_key_of
from deep_ep._plan.normal import Dispatched, NormalCalls, Plan, Scheduling
from deep_ep._runtime.endpoint import Endpoint
from deep_ep.events import EventOverlap

_WAITS_IN_GRAPH = "num_worst_tokens is 0; in a CUDA graph it must be set, since the host cannot wait there"


class BufferCalls:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._normal = endpoint, NormalCalls(endpoint)
        self._key_of = fastest_key_of(endpoint.backend)

    def layout(
        self, topk_idx: object, num_experts: object, previous_event: object, async_finish: bool
    ) -> tuple[Layout, EventOverlap]:
        endpoint, backend = self._endpoint, self._endpoint.backend
        dense = indices = checks.topk_idx(topk_idx, "tokens")
        backend.accept("topk_idx", indices.device)
        checks.token_count("topk_idx", len(indices), endpoint.ranks)
        experts = checks.expert_count("num_experts", num_experts, endpoint.ranks)
        backend.raise_failure()

        with endpoint.scheduler.scope(indices.device, previous_event, async_finish) as scope:
            if not indices.is_contiguous():
                with scope.streams.current():
                    dense = indices.contiguous()
            layout = backend.normal.layout(scope.streams, dense, experts)
            scope.tensors = [indices], layout
        return layout, scope.event

    def dispatch(self, x: Any, others: tuple[Any, ...], num_worst_tokens: object, when: Scheduling) -> Dispatched:
        """Makes a new route, and sends the tokens along it. `others` are the tensors of `_plan_dispatch`."""
        endpoint, parts = self._endpoint, arguments.parts_of(x)
        key = self._key_of((*parts, *others), "dispatch", type(x).__name__, num_worst_tokens)
        plan = endpoint.plans.get(key) or endpoint.remember(key, self._plan_dispatch(x, num_worst_tokens, *others))
        indices, weights, _, per_expert, membership = others
        payload = Payload(parts[0], indices, weights, *parts[1:])
        return self._normal.dispatch(plan, payload, RouteInputs(indices, membership, per_expert), when)

    def cached_dispatch(
        self, x: Any, indices: object, weights: object, route: Route, when: Scheduling
    ) -> tuple[Payload, EventOverlap]:
        """Sends other rows along the route of an earlier dispatch."""
        endpoint, parts = self._endpoint, arguments.parts_of(x)
        key = self._key_of((*parts, indices, weights), "cached dispatch", type(x).__name__, route.shape)
        plan = endpoint.plans.get(key) or endpoint.remember(key, self._plan_cached_dispatch(x, indices, weights, route))
        return self._normal.dispatch_along(plan, route, Payload(parts[0], None, None, *parts[1:]), route.rows, when)

    def combine(self, x: Any, route: Route, weights: Any, bias: Any, when: Scheduling) -> tuple[Payload, EventOverlap]:
        endpoint, terms = self._endpoint, arguments.parts_of(bias)
        key = self._key_of((x, weights, *terms), "combine", route.shape, route.rows)
        plan = endpoint.plans.get(key) or endpoint.remember(key, self._plan_combine(x, route, weights, bias))
        biases = [term for term in terms if term is not None]
        return self._normal.combine(plan, route, Payload(x, None, weights), biases, when)

    def _plan_dispatch(
        self, x: object, num_worst_tokens: object, topk_idx: object, weights: object, *layout: object
    ) -> Plan:
        endpoint = self._endpoint
        self._check_room(payload := arguments.dispatch_payload(x, topk_idx, weights))
        rows, indices = payload.rows, payload.indices
        _, per_expert, membership, _ = arguments.dispatch_layout(rows, endpoint.ranks, *layout)
        fixed_rows = checks.integer("num_worst_tokens", num_worst_tokens, 0, limits.MAX_ROWS) or None
        if fixed_rows and indices is None:
            raise ValueError(f"num_worst_tokens is {fixed_rows}, which needs topk_idx: its -1 marks the surplus rows")

        columns = (0, torch.int64) if indices is None else (indices.size(1), indices.dtype)
        return Plan(
            arguments.signature(Operation.DISPATCH, payload, len(per_expert)),
            rows.device,
            arguments.need_copies([rows], [indices, payload.weights, per_expert, membership]),
            route=RouteShape(
                endpoint.id, rows.device, len(rows), len(per_expert) // endpoint.ranks, *columns, fixed_rows
            ),
            error_in_graph=None if fixed_rows else _WAITS_IN_GRAPH,
        )

    def _plan_cached_dispatch(self, x: object, topk_idx: object, weights: object, route: Route) -> Plan:
        self._check_room(payload := arguments.dispatch_payload(x, topk_idx, weights))
        arguments.check_handle(route, self._endpoint.id, (rows := payload.rows).device)
        if payload.indices is not None:
            raise ValueError("topk_idx and topk_weights were given; with a handle they must be None")
        arguments.check_same_tokens(rows, route)
        signature = arguments.signature(Operation.CACHED_DISPATCH, payload, origin=route.shape.buffer_id.number)
        return Plan(signature, rows.device, not arguments.is_aligned(rows))

    def _plan_combine(self, x: object, route: Route, weights: object, bias: object) -> Plan:
        rows = checks.tensor("x", x, ("rows", "hidden"), arguments.SUMMABLE_TYPES)
        self._check_room(Payload(rows))
        arguments.check_handle(route, self._endpoint.id, rows.device)
        payload = arguments.combine_payload(rows, route, weights)
        biases = arguments.biases(bias, rows, route.shape.tokens)
        signature = arguments.signature(Operation.COMBINE, payload, origin=route.shape.buffer_id.number)
        return Plan(signature, rows.device, arguments.need_copies([rows, *biases], [payload.weights]))

    def _check_room(self, payload: Payload) -> None:
        """Checks that the rows are on a device that this buffer serves, and that its ring can carry them."""
        endpoint = self._endpoint
        endpoint.backend.accept("x", payload.rows.device)
        size = endpoint.options.num_nvl_bytes
        arguments.check_room("num_nvl_bytes", size, payload, endpoint.ranks, "Config.get_nvl_buffer_size_hint")
