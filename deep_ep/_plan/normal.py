"""`Buffer`'s normal-mode calls. Each checks its arguments, opens a call scope on a stream, and calls the backend."""

from __future__ import annotations

from typing import Any

from deep_ep._backends.base import Call, Layout, Payload, Route
from deep_ep._common import checks, limits
from deep_ep._common.signature import Operation, Signature
from deep_ep._common.streams import is_capturing
from deep_ep._plan import arguments
from deep_ep._plan.arguments import HeldRoute
from deep_ep._plan.keys import key_of
from deep_ep._runtime.endpoint import Endpoint
from deep_ep.events import EventOverlap


class NormalCalls:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._scope = endpoint.scheduler.scope

    def layout(
        self, topk_idx: object, num_experts: object, previous_event: object, async_finish: bool
    ) -> tuple[Layout, EventOverlap]:
        endpoint, backend = self._endpoint, self._endpoint.backend
        indices = checks.topk_idx(topk_idx, "tokens")
        backend.accept("topk_idx", indices.device)
        checks.token_count("topk_idx", len(indices), endpoint.ranks)
        experts = checks.expert_count("num_experts", num_experts, endpoint.ranks)
        backend.raise_failure()

        with self._scope(indices.device, previous_event, async_finish) as scope:
            layout = backend.normal.layout(indices.contiguous(), experts)
            scope.tensors += [[indices], layout]
        return layout, scope.event

    def dispatch(
        self,
        tensors: tuple[Any, ...],
        num_worst_tokens: object,
        num_sms: int,
        previous_event: object,
        async_finish: bool,
    ) -> tuple[Payload, Route, EventOverlap]:
        """Makes a new route, and sends the tokens along it. `tensors` are the arguments of `_check_tensors`."""
        backend = self._endpoint.backend
        payload, layout, signature = self._check_tensors(*tensors)
        backend.accept("x", device := payload.rows.device)
        fixed_rows = checks.integer("num_worst_tokens", num_worst_tokens, 0, limits.MAX_ROWS) or None
        if fixed_rows and payload.indices is None:
            raise ValueError(f"num_worst_tokens is {fixed_rows}, which needs topk_idx: its -1 marks the surplus rows")
        if not fixed_rows and is_capturing(device):
            raise ValueError("num_worst_tokens is 0; in a CUDA graph it must be set, since the host cannot wait there")

        with self._scope(device, previous_event, async_finish) as scope, backend.communicating("dispatch"):
            call, aligned = Call(signature, num_sms, scope.allocate), arguments.aligned_payload(payload)
            dense = Layout(layout.per_rank, layout.per_expert.contiguous(), layout.membership.contiguous())
            route = backend.normal.route(call, dense, aligned.indices, fixed_rows)
            out = backend.normal.dispatch(call, route, aligned)
            scope.tensors += [payload, layout, route.tensors(), out]
        return out, route, scope.event

    def cached_dispatch(
        self, tensors: tuple[Any, ...], held: HeldRoute, num_sms: int, previous_event: object, async_finish: bool
    ) -> tuple[Payload, EventOverlap]:
        """Sends other rows along the route of an earlier dispatch. `tensors` are x, topk_idx and topk_weights."""
        backend = self._endpoint.backend
        self._check_room(payload := arguments.dispatch_payload(*tensors))
        route = held.open(self._endpoint.id, device := payload.rows.device)
        if payload.indices is not None:
            raise ValueError("topk_idx and topk_weights were given; with a handle they must be None")
        arguments.check_same_tokens(payload.rows, route)
        signature = arguments.signature(Operation.CACHED_DISPATCH, payload, origin=held.buffer_id.number)

        with self._scope(device, previous_event, async_finish) as scope, backend.communicating("dispatch"):
            call = Call(signature, num_sms, scope.allocate)
            out = backend.normal.dispatch(call, route, arguments.aligned_payload(payload))
            scope.tensors += [payload, route.tensors(), out]
        return out, scope.event

    def combine(
        self,
        x: object,
        held: HeldRoute,
        topk_weights: object,
        bias: object,
        num_sms: int,
        previous_event: object,
        async_finish: bool,
    ) -> tuple[Payload, EventOverlap]:
        backend = self._endpoint.backend
        rows = checks.tensor("x", x, ("rows", "hidden"), arguments.SUMMABLE_TYPES)
        self._check_room(Payload(rows))
        route = held.open(self._endpoint.id, rows.device)
        payload = arguments.combine_payload(rows, route, topk_weights)
        biases = arguments.biases(bias, rows, route.tokens)
        signature = arguments.signature(Operation.COMBINE, payload, origin=held.buffer_id.number)

        with self._scope(rows.device, previous_event, async_finish) as scope, backend.communicating("combine"):
            aligned, terms = arguments.aligned_payload(payload), [arguments.aligned_rows(term) for term in biases]
            out = backend.normal.combine(Call(signature, num_sms, scope.allocate), route, aligned, terms)
            scope.tensors += [payload, biases, route.tensors(), out]
        return out, scope.event

    def _check_tensors(self, x: Any, *others: Any) -> tuple[Payload, Layout, Signature]:
        """Checks the tensors of a dispatch without a handle.

        The host waits for the GPU in such a call, so the time of these checks adds to the call's. They are therefore
        skipped for tensors whose shapes, types and devices have passed them before.
        """
        indices, weights, per_rank, per_expert, membership = others
        endpoint, parts = self._endpoint, x if isinstance(x, tuple) else (x,)
        key = key_of((*parts, *others), "dispatch", parts is x)
        if (signature := endpoint.plans.get(key)) is not None:
            payload = Payload(parts[0], indices, weights, *parts[1:])
            return payload, Layout(per_rank, per_expert, membership), signature

        self._check_room(payload := arguments.dispatch_payload(x, indices, weights))
        layout = arguments.dispatch_layout(payload.rows, endpoint.ranks, per_rank, per_expert, membership)
        signature = arguments.signature(Operation.DISPATCH, payload, len(layout.per_expert))
        return payload, layout, endpoint.remember(key, signature)

    def _check_room(self, payload: Payload) -> None:
        """Checks that the rows are on a device that this buffer serves, and that its ring can carry them."""
        endpoint = self._endpoint
        endpoint.backend.accept("x", payload.rows.device)
        size = endpoint.options.num_nvl_bytes
        arguments.check_room("num_nvl_bytes", size, payload, endpoint.ranks, "Config.get_nvl_buffer_size_hint")
