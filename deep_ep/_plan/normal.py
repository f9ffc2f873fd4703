"""Runs the normal-mode calls of every interface, given their plans.

The interface's own module in this package checks the arguments and makes the plan, once for each shape of call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from deep_ep._backends.normal import (
    COMPACT,
    Call,
    ExpandedRows,
    Grouping,
    OutputOptions,
    Payload,
    Route,
    RouteInputs,
    RouteShape,
)
from deep_ep._common.signature import Operation, Signature
from deep_ep._common.streams import is_capturing
from deep_ep._plan import arguments, weights
from deep_ep._runtime.endpoint import Endpoint
from deep_ep._runtime.scheduler import CallScope, event_in
from deep_ep.events import EventOverlap

Dispatched = tuple[Payload, Route, EventOverlap]


class Scheduling(NamedTuple):
    """The arguments that say when a call runs, and on how many SMs."""

    num_sms: int
    previous_event: object = None
    asynchronous: bool = False
    previous_event_before_epilogue: object = None


class Plan(NamedTuple):
    """What follows from the shapes, strides and types of a call's arguments, once they are checked."""

    signature: Signature
    device: torch.device
    prepares: bool  # Whether torch must first bring some inputs into the form that backends take.
    # The rest is for a dispatch.
    options: OutputOptions = COMPACT
    route: RouteShape | None = None  # That of the route to make, if there is no handle.
    error_in_graph: str | None = None  # Why a CUDA graph cannot capture the call.


class NormalCalls:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._deferred: Callable[[], object] | None = None  # Moves the rows of a dispatch that has only its route.

    def dispatch(self, plan: Plan, payload: Payload, inputs: RouteInputs, when: Scheduling) -> Dispatched:
        """Makes a new route, and sends the tokens along it."""
        backend, given = self.endpoint.backend, (payload, inputs)
        assert plan.route is not None
        with self._scope(plan, when) as scope, backend.communicating("dispatch", scope.streams):
            call = _begin(plan, when, scope)
            if plan.prepares:
                payload, inputs = _prepared(call, payload, inputs)
            out, route = backend.normal.route_and_dispatch(call, plan.route, inputs, payload, plan.options)
            scope.tensors = *given, route.tensors(), out
        return out, route, scope.event

    def deferred_dispatch(
        self, plan: Plan, payload: Payload, inputs: RouteInputs, when: Scheduling
    ) -> tuple[EventOverlap, Callable[[], Dispatched]]:
        """Only launches the route. Returns its event, and a function that gives the results of the whole dispatch.

        The rows move when that function is first called, or before the next call, whichever comes first.
        """
        backend, lock = self.endpoint.backend, self.endpoint.scheduler.lock
        if not backend.defers_counts:
            done = self.dispatch(plan, payload, inputs, when)
            return done[2], lambda: done

        @functools.cache
        def move_rows() -> Dispatched:
            self._deferred = None
            out, event = self.dispatch_along(plan, route, payload, None, Scheduling(when.num_sms, routed, True))
            return out, route, event

        def results() -> Dispatched:
            with lock:
                return move_rows()

        assert plan.route is not None
        with lock:
            with self._scope(plan, when) as scope, backend.communicating("dispatch", scope.streams):
                call = _begin(plan, when, scope)
                with call.streams.current():
                    dense = RouteInputs(*map(arguments.contiguous, inputs))
                route = backend.normal.route(call, plan.route, dense)
                scope.tensors = inputs, route.tensors()
            routed, self._deferred = scope.event.event, results
        return scope.event, results

    def finish_deferred(self) -> None:
        if (deferred := self._deferred) is not None:
            deferred()

    def dispatch_along(
        self, plan: Plan, route: Route, payload: Payload, rows: int | None, when: Scheduling
    ) -> tuple[Payload, EventOverlap]:
        """Sends tokens along a route that has already been made. `rows` is as in `NormalMode.dispatch`."""
        backend, given = self.endpoint.backend, payload
        with self._scope(plan, when) as scope, backend.communicating("dispatch", scope.streams):
            call = _begin(plan, when, scope)
            if plan.prepares:
                payload, _ = _prepared(call, payload, RouteInputs(None))
            out = backend.normal.dispatch(call, route, payload, plan.options, rows)
            scope.tensors = given, route.tensors(), out
        return out, scope.event

    def combine(
        self,
        plan: Plan,
        route: Route,
        payload: Payload,
        biases: Sequence[torch.Tensor],
        when: Scheduling,
        expanded: ExpandedRows | None = None,
    ) -> tuple[Payload, EventOverlap]:
        backend, given = self.endpoint.backend, (payload, biases, expanded[1:] if expanded else ())
        with self._scope(plan, when) as scope, backend.communicating("combine", scope.streams):
            call = _begin(plan, when, scope)
            if plan.prepares:
                with call.streams.current():
                    payload, expanded = _prepared_rows(route, payload, expanded)
                    biases = list(map(arguments.aligned_rows, biases))
            out = backend.normal.combine(call, route, payload, biases, expanded)
            scope.tensors = *given, route.tensors(), out
        return out, scope.event

    def barrier(self) -> None:
        """Makes a route for no tokens. That needs every rank, so it is a barrier."""
        endpoint, backend, when = self.endpoint, self.endpoint.backend, Scheduling(num_sms=1)
        backend.accept("the barrier", device := backend.device)
        plan = Plan(Signature(Operation.BARRIER, num_experts=endpoint.ranks), device, prepares=False)
        shape = RouteShape(endpoint.id, device, 0, 1, 1, torch.int64, 1, Grouping(0, 1, False, 0, False))
        with self._scope(plan, when) as scope, backend.communicating("barrier", scope.streams):
            no_tokens = RouteInputs(torch.empty(0, 1, dtype=torch.int64, device=device))
            backend.normal.route(_begin(plan, when, scope), shape, no_tokens)

    def _scope(self, plan: Plan, when: Scheduling) -> AbstractContextManager[CallScope]:
        """Makes the checks that a plan cannot stand for, and returns the call's scope."""
        endpoint, (_, previous_event, asynchronous, second_event) = self.endpoint, when
        endpoint.backend.accept("x", plan.device)
        if plan.error_in_graph and is_capturing(plan.device):
            raise ValueError(plan.error_in_graph)
        if second_event is not None:
            event_in(second_event, "previous_event_before_epilogue")
        if self._deferred is not None:
            self.finish_deferred()
        return endpoint.scheduler.scope(plan.device, previous_event, asynchronous, True)


def _begin(plan: Plan, when: Scheduling, scope: CallScope) -> Call:
    """Begins a call within its scope, whose stream must also wait for `previous_event_before_epilogue`."""
    if (given := when.previous_event_before_epilogue) is not None and (event := event_in(given)):
        with scope.streams.current():
            event.current_stream_wait()
    return Call(plan.signature, when.num_sms, scope.streams)


def _prepared(call: Call, payload: Payload, inputs: RouteInputs) -> tuple[Payload, RouteInputs]:
    with call.streams.current():
        return arguments.aligned_payload(payload), RouteInputs(*map(arguments.contiguous, inputs))


def _prepared_rows(
    route: Route, payload: Payload, expanded: ExpandedRows | None
) -> tuple[Payload, ExpandedRows | None]:
    """Brings a combine's inputs into the form that backends take."""
    rows, _, given_weights, _ = payload
    if given_weights is not None and route.shape.grouping is not None:
        given_weights = weights.own_columns(given_weights, route, expanded is not None)
    if expanded is not None and (factors := expanded.factors) is not None:
        if not expanded.summed:  # Backends apply the factors only while they add rows.
            rows = (rows * factors[:, None]).to(rows.dtype)
        expanded = ExpandedRows(expanded.summed, factors.contiguous() if expanded.summed else None)
    return arguments.aligned_payload(Payload(rows, None, given_weights)), expanded
