"""`ElasticBuffer`'s calls. Each checks its arguments, opens a call scope on a stream, and calls the backend."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from deep_ep._backends.base import Call, ExpandedRows, Grouping, OutputOptions, Payload, Route
from deep_ep._common import checks, limits
from deep_ep._common.signature import MAX_TRACED_LAYER, Operation, Signature
from deep_ep._common.streams import is_capturing
from deep_ep._plan import arguments, weights
from deep_ep._plan.arguments import HeldRoute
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


class _Dispatch(NamedTuple):
    """A dispatch along a new route, once its arguments are checked."""

    payload: Payload
    grouping: Grouping
    copies_indices: bool
    fixed_rows: int | None
    form: OutputForm
    signature: Signature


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
        checked = self._checked_dispatch(x, topk_weights, routing, form, operation)
        with (
            self._scope(checked.payload.rows.device, scheduling) as scope,
            self._endpoint.backend.communicating("dispatch"),
        ):
            route = self._route(checked, scope, scheduling.num_sms)
            out = self._move_rows(checked, route, scope, scheduling.num_sms)
        return out, route, scope.event

    def deferred_dispatch(
        self, x: object, topk_weights: object, routing: Routing, form: OutputForm, scheduling: Scheduling
    ) -> tuple[EventOverlap, Callable[[], tuple[Payload, Route, EventOverlap]]]:
        """Only launches the route. Returns its event, and a function that gives the results of the whole dispatch.

        The rows move when that function is first called, or before the next call, whichever comes first.
        """
        checked, endpoint = self._checked_dispatch(x, topk_weights, routing, form, None), self._endpoint
        device, lock = checked.payload.rows.device, endpoint.scheduler.lock

        @functools.cache
        def move_rows() -> tuple[Payload, Route, EventOverlap]:
            self._deferred = None
            with endpoint.scheduler.scope(device, routed, True) as scope, endpoint.backend.communicating("dispatch"):
                out = self._move_rows(checked, route, scope, scheduling.num_sms)
            return out, route, scope.event

        def results() -> tuple[Payload, Route, EventOverlap]:
            with lock:
                return move_rows()

        with lock:
            with self._scope(device, scheduling) as scope, endpoint.backend.communicating("dispatch"):
                route = self._route(checked, scope, scheduling.num_sms)
                if route.per_expert:  # This backend has waited for the counts, so there is nothing to put off.
                    done = self._move_rows(checked, route, scope, scheduling.num_sms), route, scope.event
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
            call = Call(signature.in_layer(held.traced_layer), scheduling.num_sms, scope.allocate)
            aligned = arguments.aligned_payload(payload)._replace(indices=None if form.expand else grouping.indices)
            out = backend.normal.dispatch(call, route, aligned, form.options(num_expanded_tokens, first=False))
            scope.tensors += [payload, route.tensors(), out]
        return out, scope.event

    def combine(
        self,
        x: object,
        held: HeldRoute,
        topk_weights: object,
        bias: object,
        scheduling: Scheduling,
        operation: Operation | None = None,
        factors: torch.Tensor | None = None,
    ) -> tuple[Payload, EventOverlap]:
        """`factors`, if given, multiply the expanded rows."""
        backend = self._endpoint.backend
        rows = checks.tensor("x", x, ("rows", "hidden"), arguments.SUMMABLE_TYPES)
        backend.accept("x", rows.device)
        route = held.open(self._endpoint.id, rows.device)
        assert route.groups is not None
        groups, expanded = route.groups, route.groups.grouping.expanded
        checks.hidden_size("x", rows.size(1), rows.element_size())
        payload = Payload(rows) if expanded else arguments.combine_payload(rows, route, None)
        given = None if topk_weights is None else weights.check(topk_weights, rows, groups)
        biases = arguments.biases(bias, rows, route.tokens)
        self._check_room(payload, groups.grouping)
        operation = operation or (Operation.EXPANDED_COMBINE if expanded else Operation.COMBINE)
        signature = arguments.signature(operation, payload)
        summed = expanded and self._sums_on_sender
        signature = signature._replace(capacity=int(summed), cast=int(given is not None), origin=held.buffer_id.number)
        if factors is not None:
            factors = checks.tensor("weights", factors, (len(rows),), (torch.float32,), rows.device).contiguous()
            if not summed:
                rows, factors = (rows * factors[:, None]).to(rows.dtype), None

        with self._scope(rows.device, scheduling) as scope, backend.communicating("combine"):
            call = Call(signature.in_layer(held.traced_layer), scheduling.num_sms, scope.allocate)
            own_weights = None if given is None else weights.own_columns(given, groups)
            aligned = Payload(arguments.aligned_rows(rows), weights=own_weights)
            terms = [arguments.aligned_rows(term) for term in biases]
            out = backend.normal.combine(
                call, route, aligned, terms, ExpandedRows(summed, factors) if expanded else None
            )
            scope.tensors += [(rows, given, factors), biases, route.tensors(), out]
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
            no_tokens = torch.empty(0, 1, dtype=torch.int64, device=backend.device)
            layout = backend.normal.layout(no_tokens, endpoint.ranks)
            backend.normal.route(Call(Signature(Operation.BARRIER), 1), layout, None, fixed_rows=1)

    def _checked_dispatch(
        self, x: object, topk_weights: object, routing: Routing, form: OutputForm, operation: Operation | None
    ) -> _Dispatch:
        payload = arguments.rows_payload(x)
        self._endpoint.backend.accept("x", payload.rows.device)
        experts = checks.expert_count("num_experts", routing.num_experts, self._endpoint.ranks)
        grouping = self._grouping(payload.rows, routing, experts, form.expand)
        fixed_rows = self._fixed_rows(grouping, experts, routing.do_cpu_sync)
        payload = self._with_weights(payload, topk_weights, grouping)
        operation = operation or (Operation.EXPANDED_DISPATCH if form.expand else Operation.COMPACT_DISPATCH)
        signature = _dispatch_signature(operation, payload, grouping, experts, routing.layer)
        signature = signature.in_layer(self.traced_layer(routing.layer))
        return _Dispatch(payload, grouping, routing.do_handle_copy, fixed_rows, form, signature)

    def _route(self, dispatch: _Dispatch, scope: CallScope, num_sms: int) -> Route:
        normal, grouping = self._endpoint.backend.normal, dispatch.grouping
        indices = _contiguous(grouping.indices, copy=dispatch.copies_indices)
        layout = normal.layout(indices, dispatch.signature.num_experts, within_call=True)
        call = Call(dispatch.signature, num_sms, scope.allocate)
        route = normal.route(call, layout, None, dispatch.fixed_rows, grouping._replace(indices=indices))
        scope.tensors += [(grouping.indices, grouping.total_counts)]
        return route

    def _move_rows(self, dispatch: _Dispatch, route: Route, scope: CallScope, num_sms: int) -> Payload:
        assert route.groups is not None
        normal, call, form = (
            self._endpoint.backend.normal,
            Call(dispatch.signature, num_sms, scope.allocate),
            dispatch.form,
        )
        aligned = arguments.aligned_payload(dispatch.payload)
        aligned = aligned._replace(indices=None if form.expand else route.groups.grouping.indices)
        normal.await_counts(call, route)
        out = normal.dispatch(call, route, aligned, form.options(expanded_rows(route), first=True))
        scope.tensors += [dispatch.payload, route.tensors(), out]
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

    def _fixed_rows(self, grouping: Grouping, experts: int, host_waits: bool) -> int | None:
        """The number of compact rows to make room for, or None if the host is to wait for the real number."""
        ranks = self._endpoint.ranks
        if (rows := _most_expanded_rows(grouping, ranks, experts // ranks)) > limits.MAX_ROWS:
            raise ValueError(
                f"num_max_tokens_per_rank is {grouping.tokens_per_rank}, which could make {rows} expanded rows; "
                f"the most is {limits.MAX_ROWS}"
            )
        if host_waits and is_capturing(grouping.indices.device):
            raise ValueError("do_cpu_sync is not False; in a CUDA graph it must be, since the host cannot wait there")
        return None if host_waits else ranks * grouping.tokens_per_rank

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

    @contextlib.contextmanager
    def _scope(self, device: torch.device, scheduling: Scheduling) -> Iterator[CallScope]:
        """Opens the call scope, and has the call's stream also wait for `previous_event_before_epilogue`."""
        second_event = event_in(scheduling.previous_event_before_epilogue, "previous_event_before_epilogue")
        self.finish_deferred()
        with self._endpoint.scheduler.scope(device, scheduling.previous_event, scheduling.asynchronous) as scope:
            if second_event is not None:
                second_event.current_stream_wait()
            yield scope


def expanded_rows(route: Route) -> int:
    """The rows of an expanded dispatch's results: exact if the host has waited for the counts, else the worst case."""
    assert route.groups is not None
    grouping = route.groups.grouping
    if route.per_expert:
        return sum(limits.round_up(count, grouping.alignment) for count in route.per_expert)
    return _most_expanded_rows(grouping, route.rank_prefix.size(0), route.local_experts)


def _most_expanded_rows(grouping: Grouping, ranks: int, local_experts: int) -> int:
    """The worst case: every token of every rank names as many local experts as it can, and all experts need padding."""
    rows = ranks * grouping.tokens_per_rank * min(grouping.indices.size(1), local_experts)
    return limits.round_up(rows + (grouping.alignment - 1) * local_experts, grouping.alignment)


def _contiguous(indices: torch.Tensor, copy: bool) -> torch.Tensor:
    return indices.clone(memory_format=torch.contiguous_format) if copy else indices.contiguous()


def _dispatch_signature(
    operation: Operation, payload: Payload, grouping: Grouping, experts: int, origin: int
) -> Signature:
    signature = arguments.signature(operation, payload._replace(indices=grouping.indices), experts, origin)
    return signature._replace(
        topk=grouping.indices.size(1), capacity=grouping.tokens_per_rank, cast=int(payload.weights is not None)
    )
