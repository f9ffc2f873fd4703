"""`ElasticBuffer`'s calls. Each looks up its plan, or checks its arguments and makes one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from deep_ep._backends.normal import ExpandedRows, Grouping, OutputOptions, Payload, Route, RouteInputs, RouteShape
from deep_ep._common import checks, limits
from deep_ep._common.signature import Operation, Signature
from deep_ep._plan import arguments, weights
from deep_ep._plan.keys import fastest_key_of
from deep_ep._plan.normal import NormalCalls, Plan, Scheduling
from deep_ep._runtime.endpoint import Endpoint
from deep_ep.events import EventOverlap

_WAITS_IN_GRAPH = "do_cpu_sync is not False; in a CUDA graph it must be, since the host cannot wait there"


class Routing(NamedTuple):
    """The sizes and options from which a dispatch makes a new route, as the caller gave them."""

    num_experts: object
    num_max_tokens_per_rank: object
    expert_alignment: object
    do_handle_copy: bool
    do_cpu_sync: bool
    operation: Operation | None = None  # It replaces the call's usual name.
    layer: int = 0  # The number of the `deep_ep.nn` layer that makes the call, on which ranks must agree.
    max_rows: int | None = None  # The rows to make room for without a wait, if the caller ensures that no more come.


class ElasticCalls:
    def __init__(self, endpoint: Endpoint, sums_on_sender: bool) -> None:
        self._endpoint, self._sums_on_sender = endpoint, sums_on_sender
        self._key_of = fastest_key_of(endpoint.backend)
        self.normal = NormalCalls(endpoint)

    def planned_dispatch(
        self, x: Any, indices: Any, topk_weights: Any, totals: Any, routing: Routing, options: OutputOptions
    ) -> tuple[Plan, Payload, RouteInputs]:
        """Returns the first arguments of `NormalCalls.dispatch`, or of its deferred form."""
        endpoint, parts = self._endpoint, arguments.parts_of(x)
        key = self._key_of((*parts, indices, topk_weights, totals), *routing, *options, type(x).__name__)
        plan = endpoint.plans.get(key) or endpoint.remember(
            key, self._plan_dispatch(x, indices, topk_weights, totals, routing, options)
        )
        return plan, Payload(parts[0], None, topk_weights, *parts[1:]), RouteInputs(indices, None, None, totals)

    def cached_dispatch(
        self, x: Any, topk_weights: Any, route: Route, expanded_rows: int, options: OutputOptions, when: Scheduling
    ) -> tuple[Payload, EventOverlap]:
        """Sends other rows along the route of an earlier dispatch."""
        endpoint, parts = self._endpoint, arguments.parts_of(x)
        key = self._key_of((*parts, topk_weights), "cached dispatch", *options, route.shape, type(x).__name__)
        plan = endpoint.plans.get(key) or endpoint.remember(
            key, self._plan_cached_dispatch(x, topk_weights, route, options)
        )
        payload = Payload(parts[0], None, topk_weights, *parts[1:])
        return self.normal.dispatch_along(plan, route, payload, expanded_rows if options.expand else route.rows, when)

    def combine(
        self,
        x: Any,
        route: Route,
        topk_weights: Any,
        bias: Any,
        when: Scheduling,
        factors: torch.Tensor | None = None,
    ) -> tuple[Payload, EventOverlap]:
        """`factors`, if given, multiply the expanded rows."""
        endpoint, terms, shape = self._endpoint, () if bias is None else arguments.parts_of(bias), route.shape
        key = self._key_of((x, topk_weights, factors, *terms), "combine", shape, route.rows)
        plan = endpoint.plans.get(key) or endpoint.remember(
            key, self._plan_combine(x, route, topk_weights, bias, factors)
        )
        expanded = ExpandedRows(self._sums_on_sender, factors) if _grouping(shape).expanded else None
        biases = terms and [term for term in terms if term is not None]
        return self.normal.combine(plan, route, Payload(x, None, topk_weights), biases, when, expanded)

    def _plan_dispatch(
        self,
        x: object,
        topk_idx: object,
        topk_weights: object,
        totals: object,
        routing: Routing,
        options: OutputOptions,
    ) -> Plan:
        endpoint, payload = self._endpoint, arguments.rows_payload(x)
        ranks, tokens, device = endpoint.ranks, len(payload.rows), payload.rows.device
        endpoint.backend.accept("x", device)
        local = checks.expert_count("num_experts", routing.num_experts, ranks) // ranks
        indices = checks.topk_idx(topk_idx, tokens, device)
        most = checks.integer("num_max_tokens_per_rank", routing.num_max_tokens_per_rank, 0, limits.MAX_ROWS // ranks)
        if tokens > most:
            raise ValueError(
                f"x has {tokens} tokens, but num_max_tokens_per_rank is {most}; pass the maximum over all ranks"
            )
        checks.optional_target("cumulative_local_expert_recv_stats", totals, local, torch.int32, device)
        alignment = checks.integer("expert_alignment", routing.expert_alignment, 1, limits.MAX_ALIGNMENT)
        # The worst case: every token of every rank names as many local experts as it can, and all experts need padding.
        most_rows = limits.round_up(ranks * most * min(indices.size(1), local) + (alignment - 1) * local, alignment)
        if most_rows > limits.MAX_ROWS:
            raise ValueError(
                f"num_max_tokens_per_rank is {most}, which could make {most_rows} expanded rows; the most is "
                f"{limits.MAX_ROWS}"
            )

        copies = bool(routing.do_handle_copy) and indices.is_contiguous()  # Any others are copied before the call.
        grouping = Grouping(most, alignment, options.expand, routing.max_rows or most_rows, copies)
        fixed_rows = None if routing.do_cpu_sync else routing.max_rows or ranks * most
        shape = RouteShape(endpoint.id, device, tokens, local, indices.size(1), indices.dtype, fixed_rows, grouping)
        payload = self._with_weights(payload, topk_weights, shape)
        shape = shape._replace(traced_layer=endpoint.traced_layer(routing.layer))
        name = routing.operation or (Operation.EXPANDED_DISPATCH if options.expand else Operation.COMPACT_DISPATCH)
        return Plan(
            self._dispatch_signature(name, payload, shape, routing.layer),
            device,
            arguments.need_copies([payload.rows], [indices, payload.weights]),
            options,
            shape,
            _WAITS_IN_GRAPH if routing.do_cpu_sync else None,
        )

    def _plan_cached_dispatch(self, x: object, topk_weights: object, route: Route, options: OutputOptions) -> Plan:
        payload = arguments.rows_payload(x)
        self._endpoint.backend.accept("x", device := payload.rows.device)
        arguments.check_handle(route, self._endpoint.id, device)
        arguments.check_same_tokens(payload.rows, route)
        payload = self._with_weights(payload, topk_weights, route.shape)
        name = Operation.CACHED_EXPANDED_DISPATCH if options.expand else Operation.CACHED_DISPATCH
        signature = self._dispatch_signature(name, payload, route.shape, route.shape.buffer_id.number)
        return Plan(signature, device, arguments.need_copies([payload.rows], [payload.weights]), options)

    def _plan_combine(
        self, x: object, route: Route, topk_weights: object, bias: object, factors: torch.Tensor | None
    ) -> Plan:
        rows = checks.tensor("x", x, ("rows", "hidden"), arguments.SUMMABLE_TYPES)
        self._endpoint.backend.accept("x", rows.device)
        arguments.check_handle(route, self._endpoint.id, rows.device)
        shape, expanded, has_weights = route.shape, _grouping(route.shape).expanded, topk_weights is not None
        checks.hidden_size("x", rows.size(1), rows.element_size())
        payload = Payload(rows) if expanded else arguments.combine_payload(rows, route, None)
        if has_weights:
            weights.check(topk_weights, rows, route, expanded)
        biases = arguments.biases(bias, rows, shape.tokens)
        self._check_room(payload, shape)
        if factors is not None:
            checks.tensor("weights", factors, (len(rows),), (torch.float32,), rows.device)

        name = Operation.EXPANDED_COMBINE if expanded else Operation.COMBINE
        summed = expanded and self._sums_on_sender
        signature = arguments.signature(name, payload, origin=shape.buffer_id.number)
        signature = signature._replace(capacity=int(summed), cast=int(has_weights)).in_layer(shape.traced_layer)
        multiplies = factors is not None and not summed
        return Plan(
            signature, rows.device, has_weights or multiplies or arguments.need_copies([rows, *biases], [factors])
        )

    def _with_weights(self, payload: Payload, topk_weights: object, shape: RouteShape) -> Payload:
        """Adds the weights to a dispatch's payload, and checks that the buffer can carry the result."""
        if topk_weights is not None:
            checked = checks.tensor(
                "topk_weights", topk_weights, (shape.tokens, shape.topk), (torch.float32,), shape.device
            )
            payload = payload._replace(weights=checked)
        self._check_room(payload, shape)
        return payload

    def _check_room(self, payload: Payload, shape: RouteShape) -> None:
        # A combine brings a token one row from each rank or, if it is expanded, one for each top-k column.
        parts = max(self._endpoint.ranks, shape.topk if _grouping(shape).expanded else 0)
        size = self._endpoint.options.num_nvl_bytes
        arguments.check_room("num_bytes", size, payload, parts, "ElasticBuffer.get_buffer_size_hint")

    def _dispatch_signature(self, operation: Operation, payload: Payload, shape: RouteShape, origin: int) -> Signature:
        signature = arguments.signature(
            operation, payload, shape.local_experts * self._endpoint.ranks, origin, shape.index_dtype
        )
        sizes = {
            "topk": shape.topk,
            "capacity": _grouping(shape).tokens_per_rank,
            "cast": int(payload.weights is not None),
        }
        return signature._replace(**sizes).in_layer(shape.traced_layer)


def _grouping(shape: RouteShape) -> Grouping:
    assert shape.grouping is not None
    return shape.grouping
