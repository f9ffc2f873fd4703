"""`ElasticBuffer`'s calls. Each checks its arguments, opens a call scope on a stream, and calls the backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from deep_ep._backends.base import Call, ExpandedRows, Grouping, OutputOptions, Payload, Route
from deep_ep._common import checks, limits
from deep_ep._common.signature import MAX_TRACED_LAYER, Operation, Signature
from deep_ep._common.streams import is_capturing
from deep_ep._plan import arguments, weights
from deep_ep._plan.arguments import HeldRoute
from deep_ep._plan.keys import key_of
from deep_ep._runtime.endpoint import Endpoint
from deep_ep._runtime.scheduler import CallScope, event_in
from deep_ep.events import EventOverlap


class Scheduling(NamedTuple):
    """The arguments that say when a call runs, and on how many SMs."""

    num_sms: int
    previous_event: object
    previous_event_before_epilogue: object
    asynchronous: bool


class Routing(NamedTuple):
    """The arguments from which a dispatch makes a new route, as the caller gave them."""

    topk_idx: torch.Tensor | None
    num_experts: object
    num_max_tokens_per_rank: object
    expert_alignment: object
    cumulative_local_expert_recv_stats: torch.Tensor | None
    do_handle_copy: bool
    do_cpu_sync: bool
    layer: int = 0  # The number of the `deep_ep.nn` layer that makes the call, on which ranks must agree.


class OutputForm(NamedTuple):
    """The arguments that say how a dispatch lays out its results."""

    expand: bool
    zero_padding: bool
    column_major_scales: bool

    def options(self, expanded_rows: int, first: bool) -> OutputOptions:
        return OutputOptions(expanded_rows if self.expand else None, self.zero_padding, self.column_major_scales, first)


class _DispatchPlan(NamedTuple):
    """What follows from the shapes, types and sizes of a dispatch along a new route, once they are checked."""

    signature: Signature
    capacity: int
    alignment: int
    fixed_rows: int | None  # The compact rows to make room for, or None if the host is to wait for the real number.
    most_expanded_rows: int


class ElasticCalls:
    def __init__(self, endpoint: Endpoint, sums_on_sender: bool) -> None:
        self._endpoint, self._sums_on_sender = endpoint, sums_on_sender
        self._traced_layers: dict[int, int] = {}
        self._deferred: Callable[[], object] | None = None  # Moves the rows of a dispatch that has only its route.

    def traced_layer(self, layer: int) -> int:
        """Turns `Routing.layer` into the number that traces have: its place in the order of the layers' first calls.

        That order is the same on all ranks, provided that a rank asks only once its call can no longer be refused.
        """
        return layer and self._traced_layers.setdefault(layer, len(self._traced_layers) % MAX_TRACED_LAYER + 1)

    def dispatch(
        self,
        x: object,
        topk_weights: object,
        routing: Routing,
        form: OutputForm,
        scheduling: Scheduling,
        operation: Operation | None = None,
    ) -> tuple[Payload, Route, EventOverlap]:
        """Makes a new route, and sends the tokens along it. In all three calls, `operation` replaces the usual name."""
        payload, plan = self._planned_dispatch(x, topk_weights, routing, form.expand, operation)
        with self._scope(payload.rows.device, scheduling) as scope, self._endpoint.backend.communicating("dispatch"):
            call = self._call(plan.signature, scheduling, scope)
            route = self._route(call, plan, routing, form, scope)
            out = self._move_rows(call, plan, payload, route, form, scope)
        return out, route, scope.event

    def deferred_dispatch(
        self, x: object, topk_weights: object, routing: Routing, form: OutputForm, scheduling: Scheduling
    ) -> tuple[EventOverlap, Callable[[], tuple[Payload, Route, EventOverlap]]]:
        """Only launches the route. Returns its event, and a function that gives the results of the whole dispatch.

        The rows move when that function is first called, or before the next call, whichever comes first.
        """
        payload, plan = self._planned_dispatch(x, topk_weights, routing, form.expand, None)
        endpoint, device, lock = self._endpoint, payload.rows.device, self._endpoint.scheduler.lock

        @functools.cache
        def move_rows() -> tuple[Payload, Route, EventOverlap]:
            self._deferred = None
            with endpoint.scheduler.scope(device, routed, True) as scope, endpoint.backend.communicating("dispatch"):
                out = self._move_rows(call._replace(allocate=scope.allocate), plan, payload, route, form, scope)
            return out, route, scope.event

        def results() -> tuple[Payload, Route, EventOverlap]:
            with lock:
                return move_rows()

        with lock:
            with self._scope(device, scheduling) as scope, endpoint.backend.communicating("dispatch"):
                call = self._call(plan.signature, scheduling, scope)
                route = self._route(call, plan, routing, form, scope)
                if route.per_expert:  # This backend has waited for the counts, so there is nothing to put off.
                    done = self._move_rows(call, plan, payload, route, form, scope), route, scope.event
                    return scope.event, lambda: done
            routed, self._deferred = scope.event.event, results
        return scope.event, results

    def finish_deferred(self) -> None:
        if (deferred := self._deferred) is not None:
            deferred()

    def cached_dispatch(
        self,
        x: object,
        topk_weights: object,
        held: HeldRoute,
        num_expanded_tokens: int,
        form: OutputForm,
        scheduling: Scheduling,
        operation: Operation | None = None,
    ) -> tuple[Payload, EventOverlap]:
        """Sends other rows along the route of an earlier dispatch."""
        backend, payload = self._endpoint.backend, arguments.rows_payload(x)
        backend.accept("x", payload.rows.device)
        route = held.open(self._endpoint.id, payload.rows.device)
        assert route.groups is not None
        grouping, experts = route.groups.grouping, route.local_experts * self._endpoint.ranks
        arguments.check_same_tokens(payload.rows, route)
        payload = self._with_weights(payload, topk_weights, grouping)
        operation = operation or (Operation.CACHED_EXPANDED_DISPATCH if form.expand else Operation.CACHED_DISPATCH)
        signature = _dispatch_signature(operation, payload, grouping, experts, held.buffer_id.number)

        with self._scope(payload.rows.device, scheduling) as scope, backend.communicating("dispatch"):
            call = self._call(signature.in_layer(held.traced_layer), scheduling, scope)
            aligned = _as_sent(payload, grouping, form)
            out = backend.normal.dispatch(call, route, aligned, form.options(num_expanded_tokens, first=False))
            scope.tensors += [payload, route.tensors(), out]
        return out, scope.event

    def combine(
        self,
        x: Any,
        held: HeldRoute,
        topk_weights: Any,
        bias: Any,
        scheduling: Scheduling,
        operation: Operation | None = None,
        factors: torch.Tensor | None = None,
    ) -> tuple[Payload, EventOverlap]:
        """`factors`, if given, multiply the expanded rows."""
        endpoint, route, parts = self._endpoint, held.route, bias if isinstance(bias, tuple | list) else (bias,)
        backend, groups = endpoint.backend, route.groups
        assert groups is not None
        indices, _, _, expanded, _ = groups.grouping
        of_route = route.rows, expanded, held.buffer_id.number, held.traced_layer
        key = key_of((x, topk_weights, factors, indices, *parts), "combine", operation, *of_route)
        if (signature := endpoint.plans.get(key)) is None or held.buffer_id is not endpoint.id:
            signature = endpoint.remember(key, self._check_combine(x, held, topk_weights, bias, operation, factors))
        rows, given, summed = x, topk_weights, expanded and self._sums_on_sender
        backend.accept("x", device := rows.device)
        if factors is not None and not summed:
            rows, factors = (rows * factors[:, None]).to(rows.dtype), None

        with self._scope(device, scheduling) as scope, backend.communicating("combine"):
            call = self._call(signature, scheduling, scope)
            own_weights = None if given is None else weights.own_columns(given, groups)
            aligned = Payload(arguments.aligned_rows(rows), None, own_weights)
            terms = [arguments.aligned_rows(term) for term in parts if term is not None]
            form = ExpandedRows(summed, None if factors is None else factors.contiguous()) if expanded else None
            out = backend.normal.combine(call, route, aligned, terms, form)
            scope.tensors += [(rows, given, factors), parts, route.tensors(), out]
        return out, scope.event

    def weigh(self, gradients: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        """The backward pass for a combine's `factors`. See `NormalMode.weigh`. `gradients` come from a dispatch."""
        return self._endpoint.backend.normal.weigh(gradients, arguments.aligned_rows(rows), factors.contiguous())

    def barrier(self) -> None:
        """Makes a route for no tokens. That needs every rank, so it is a barrier."""
        endpoint, backend = self._endpoint, self._endpoint.backend
        backend.accept("the barrier", backend.device)
        self.finish_deferred()
        with endpoint.scheduler.scope(backend.device, None, False), backend.communicating("barrier"):
            no_tokens = Grouping(torch.empty(0, 1, dtype=torch.int64, device=backend.device), 0, 1, False, None)
            call = Call(Signature(Operation.BARRIER, num_experts=endpoint.ranks), 1)
            backend.normal.route_with_groups(call, no_tokens, False, fixed_rows=1)

    def _planned_dispatch(
        self, x: Any, topk_weights: Any, routing: Routing, expand: bool, operation: Operation | None
    ) -> tuple[Payload, _DispatchPlan]:
        """Checks a dispatch along a new route. Arguments that look like an earlier call's skip most of the checks."""
        endpoint, parts = self._endpoint, x if isinstance(x, tuple) else (x,)
        indices, experts, capacity, alignment, totals, _, waits, layer = routing
        sizes = experts, capacity, alignment, waits, layer, expand
        key = key_of((*parts, topk_weights, indices, totals), operation, parts is x, *sizes)
        plan = endpoint.plans.get(key)
        # A key does not say whether the totals are contiguous, or whether a graph is being captured.
        if plan is None or not (totals is None or totals.is_contiguous()) or (waits and is_capturing(parts[0].device)):
            payload, plan = self._check_dispatch(x, topk_weights, routing, expand, operation)
            return payload, endpoint.remember(key, plan)
        endpoint.backend.accept("x", parts[0].device)
        return Payload(parts[0], None, topk_weights, *parts[1:]), plan

    def _check_dispatch(
        self, x: object, topk_weights: object, routing: Routing, expand: bool, operation: Operation | None
    ) -> tuple[Payload, _DispatchPlan]:
        payload, ranks = arguments.rows_payload(x), self._endpoint.ranks
        self._endpoint.backend.accept("x", payload.rows.device)
        experts = checks.expert_count("num_experts", routing.num_experts, ranks)
        grouping = self._grouping(payload.rows, routing, experts, expand)
        if (most_rows := _most_expanded_rows(grouping, ranks, experts // ranks)) > limits.MAX_ROWS:
            raise ValueError(
                f"num_max_tokens_per_rank is {grouping.tokens_per_rank}, which could make {most_rows} expanded rows; "
                f"the most is {limits.MAX_ROWS}"
            )
        if routing.do_cpu_sync and is_capturing(payload.rows.device):
            raise ValueError("do_cpu_sync is not False; in a CUDA graph it must be, since the host cannot wait there")
        payload = self._with_weights(payload, topk_weights, grouping)

        operation = operation or (Operation.EXPANDED_DISPATCH if expand else Operation.COMPACT_DISPATCH)
        signature = _dispatch_signature(operation, payload, grouping, experts, routing.layer)
        signature = signature.in_layer(self.traced_layer(routing.layer))
        fixed_rows = None if routing.do_cpu_sync else ranks * grouping.tokens_per_rank
        return payload, _DispatchPlan(signature, grouping.tokens_per_rank, grouping.alignment, fixed_rows, most_rows)

    def _check_combine(
        self,
        x: object,
        held: HeldRoute,
        topk_weights: object,
        bias: object,
        operation: Operation | None,
        factors: object,
    ) -> Signature:
        rows = checks.tensor("x", x, ("rows", "hidden"), arguments.SUMMABLE_TYPES)
        self._endpoint.backend.accept("x", rows.device)
        route = held.open(self._endpoint.id, rows.device)
        assert route.groups is not None
        grouping = route.groups.grouping
        checks.hidden_size("x", rows.size(1), rows.element_size())
        payload = Payload(rows) if grouping.expanded else arguments.combine_payload(rows, route, None)
        if topk_weights is not None:
            weights.check(topk_weights, rows, route.groups)
        arguments.biases(bias, rows, route.tokens)
        self._check_room(payload, grouping)
        if factors is not None:
            checks.tensor("weights", factors, (len(rows),), (torch.float32,), rows.device)

        operation = operation or (Operation.EXPANDED_COMBINE if grouping.expanded else Operation.COMBINE)
        summed, has_weights = grouping.expanded and self._sums_on_sender, topk_weights is not None
        signature = arguments.signature(operation, payload, origin=held.buffer_id.number)
        return signature._replace(capacity=int(summed), cast=int(has_weights)).in_layer(held.traced_layer)

    def _route(self, call: Call, plan: _DispatchPlan, routing: Routing, form: OutputForm, scope: CallScope) -> Route:
        given, totals = routing.topk_idx, routing.cumulative_local_expert_recv_stats
        assert given is not None
        indices = given.contiguous()
        grouping = Grouping(indices, plan.capacity, plan.alignment, form.expand, totals)
        scope.tensors.append((given, totals))
        copies = routing.do_handle_copy and indices is given
        return self._endpoint.backend.normal.route_with_groups(call, grouping, copies, plan.fixed_rows)

    def _move_rows(
        self, call: Call, plan: _DispatchPlan, payload: Payload, route: Route, form: OutputForm, scope: CallScope
    ) -> Payload:
        assert route.groups is not None
        normal, rows = self._endpoint.backend.normal, plan.most_expanded_rows
        aligned = _as_sent(payload, route.groups.grouping, form)
        if plan.fixed_rows is None:
            normal.await_counts(call, route)
            rows = expanded_rows(route) if form.expand else 0
        out = normal.dispatch(call, route, aligned, form.options(rows, True))
        scope.tensors += [payload, route.tensors(), out]
        return out

    def _grouping(self, rows: torch.Tensor, routing: Routing, experts: int, expand: bool) -> Grouping:
        """Checks the routing arguments, and returns the grouping to ask the backend for."""
        ranks, totals = self._endpoint.ranks, routing.cumulative_local_expert_recv_stats
        indices = checks.topk_idx(routing.topk_idx, len(rows), rows.device)
        most = checks.integer("num_max_tokens_per_rank", routing.num_max_tokens_per_rank, 0, limits.MAX_ROWS // ranks)
        if len(rows) > most:
            raise ValueError(
                f"x has {len(rows)} tokens, but num_max_tokens_per_rank is {most}; pass the maximum over all ranks"
            )
        checks.optional_target("cumulative_local_expert_recv_stats", totals, experts // ranks, torch.int32, rows.device)
        alignment = checks.integer("expert_alignment", routing.expert_alignment, 1, limits.MAX_ALIGNMENT)
        return Grouping(indices, most, alignment, expand, totals)

    def _with_weights(self, payload: Payload, topk_weights: object, grouping: Grouping) -> Payload:
        """Adds the weights to a dispatch's payload, and checks that the buffer can carry the result."""
        if topk_weights is not None:
            shape, device = grouping.indices.shape, payload.rows.device
            checked = checks.tensor("topk_weights", topk_weights, shape, (torch.float32,), device)
            payload = payload._replace(weights=checked)
        self._check_room(payload, grouping)
        return payload

    def _check_room(self, payload: Payload, grouping: Grouping) -> None:
        # A combine brings a token one row from each rank or, if it is expanded, one for each top-k column.
        parts = max(self._endpoint.ranks, grouping.indices.size(1) if grouping.expanded else 0)
        size = self._endpoint.options.num_nvl_bytes
        arguments.check_room("num_bytes", size, payload, parts, "ElasticBuffer.get_buffer_size_hint")

    def _scope(self, device: torch.device, scheduling: Scheduling) -> AbstractContextManager[CallScope]:
        _, previous_event, second_event, asynchronous = scheduling
        if second_event is not None:
            event_in(second_event, "previous_event_before_epilogue")
        if self._deferred is not None:
            self.finish_deferred()
        return self._endpoint.scheduler.scope(device, previous_event, asynchronous)

    def _call(self, signature: Signature, scheduling: Scheduling, scope: CallScope) -> Call:
        """Begins a call within its scope, whose stream must also wait for `previous_event_before_epilogue`."""
        if (given := scheduling.previous_event_before_epilogue) is not None and (event := event_in(given)):
            event.current_stream_wait()
        return Call(signature, scheduling.num_sms, scope.allocate)


def expanded_rows(route: Route) -> int:
    """The rows of an expanded dispatch's results: exact if the host has waited for the counts, else the worst case."""
    assert route.groups is not None
    grouping = route.groups.grouping
    if not route.per_expert:
        return _most_expanded_rows(grouping, route.ranks, route.local_experts)
    return sum(aligned_counts(route.per_expert, grouping.alignment))


def aligned_counts(counts: list[int], alignment: int) -> list[int]:
    return counts.copy() if alignment == 1 else [limits.round_up(count, alignment) for count in counts]


def _most_expanded_rows(grouping: Grouping, ranks: int, local_experts: int) -> int:
    """The worst case: every token of every rank names as many local experts as it can, and all experts need padding."""
    rows = ranks * grouping.tokens_per_rank * min(grouping.indices.shape[1], local_experts)
    return limits.round_up(rows + (grouping.alignment - 1) * local_experts, grouping.alignment)


def _as_sent(payload: Payload, grouping: Grouping, form: OutputForm) -> Payload:
    """Gives a dispatch's payload the strides that backends need, and the route's indices if the results have any."""
    rows, _, topk_weights, scales = payload
    dense_weights = None if topk_weights is None else topk_weights.contiguous()
    return Payload(arguments.aligned_rows(rows), None if form.expand else grouping.indices, dense_weights, scales)


def _dispatch_signature(
    operation: Operation, payload: Payload, grouping: Grouping, experts: int, origin: int
) -> Signature:
    signature = arguments.signature(operation, payload._replace(indices=grouping.indices), experts, origin)
    return signature._replace(
        topk=grouping.indices.size(1), capacity=grouping.tokens_per_rank, cast=int(payload.weights is not None)
    )
