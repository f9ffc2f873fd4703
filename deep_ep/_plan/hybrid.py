"""`HybridEPBuffer`'s calls: an expanded dispatch and combine along a route that is made from a routing map."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._backends.normal import ExpandedRows, Grouping, OutputOptions, Payload, Route, RouteInputs, RouteShape
from deep_ep._common import checks, limits
from deep_ep._common.signature import Operation
from deep_ep._plan import arguments, bounds, routing_maps
from deep_ep._plan.normal import NormalCalls, Plan, Scheduling
from deep_ep._runtime.endpoint import Endpoint

MAX_EXPERTS = 4096  # A token travels with an ordinal and a probability for each, and two such packets must fit an SM.
_PADDED = OutputOptions(expand=True, zero_padding=True)
_WAITS_IN_GRAPH = "non_blocking is False; in a CUDA graph it must be True, since the host cannot wait there"
SIGNED_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8)


class MapRouting(NamedTuple):
    routing_map: Tensor
    extreme_ids: Tensor | None  # In the index form, each token's lowest and highest id, for the backend to check.


class HybridHandle(NamedTuple):
    """Callers read only the last item."""

    route: Route
    rows: int  # Those of the first dispatch.
    tokens_per_expert: Tensor
    overflow_flag: Tensor


Permuted = tuple[Tensor, Tensor | None, Tensor | None, Tensor, HybridHandle]


class HybridCalls:
    def __init__(self, endpoint: Endpoint, dispatch_sms: int, combine_sms: int) -> None:
        self._endpoint, self._normal = endpoint, NormalCalls(endpoint)
        self._for_dispatch, self._for_combine = Scheduling(dispatch_sms), Scheduling(combine_sms)

    def payload(self, hidden: object, scaling_factor: object) -> Payload:
        payload = arguments.named_payload("hidden", hidden)
        if scaling_factor is not None:
            payload = arguments.with_scales(payload, "hidden", "scaling_factor", scaling_factor)
        self._endpoint.backend.accept("hidden", payload.rows.device)
        checks.token_count("hidden", len(payload.rows), self._endpoint.ranks)
        return payload

    def routing(self, rows: Tensor, experts: int, routing_map: object, topk_idx: object) -> MapRouting:
        """Checks the routing in either form, and returns it as a map."""
        checks.integer("the number of experts on all ranks", experts, 1, MAX_EXPERTS)
        if routing_map is not None:
            shape = len(rows), experts
            return MapRouting(checks.tensor("routing_map", routing_map, shape, (torch.bool,), rows.device), None)
        if topk_idx is None:
            raise ValueError("routing_map, topk_idx and handle are all None; one of them must say where tokens go")
        indices = _checked_indices(topk_idx, rows)
        extremes = torch.stack([indices.amin(1), indices.amax(1)], 1).long()
        return MapRouting(routing_maps.from_indices(indices, None, experts)[0], extremes)

    def dispatch(
        self, payload: Payload, routing: MapRouting, probs: Tensor | None, multiple: int, max_rows: int | None
    ) -> Permuted:
        """With a `max_rows`, the results have that many rows, and the host does not wait."""
        endpoint, (routing_map, extreme_ids) = self._endpoint, routing
        (tokens, experts), device = routing_map.shape, routing_map.device
        if max_rows is None:
            overflow = torch.zeros(1, dtype=torch.int32, device=device)
        else:
            loads = bounds.exchange(self._normal, self._for_dispatch, routing_map.sum(0), max_rows, multiple)
            routing_map = routing_maps.cut_to(routing_map, loads.room(endpoint.rank))
            overflow = loads.overflows()[endpoint.rank, None].int()

        grouping = Grouping(0, multiple, True, max_rows or 0, copies_indices=False, is_mapped=True)
        id_columns, fixed_rows = 0 if extreme_ids is None else 2, None if max_rows is None else max(max_rows, 1)
        shape = RouteShape(
            endpoint.id, device, tokens, experts // endpoint.ranks, id_columns, torch.int64, fixed_rows, grouping
        )
        payload = payload._replace(weights=probs)
        plan = _plan(Operation.EXPANDED_DISPATCH, payload, shape, probs is not None, origin=0)
        plan = plan._replace(route=shape, error_in_graph=_WAITS_IN_GRAPH if max_rows is None else None)
        out, route, _ = self._normal.dispatch(plan, payload, RouteInputs(extreme_ids, routing_map), self._for_dispatch)

        if max_rows is None:
            counts = torch.tensor(grouping.aligned(route.per_expert), dtype=torch.int64, device="cpu")
        else:
            counts = routing_maps.pad_counts(route.counts.long(), multiple)
        return out.rows, out.weights, out.scales, counts.clone(), HybridHandle(route, len(out.rows), counts, overflow)

    def cached_dispatch(
        self, payload: Payload, probs: Tensor | None, handle: HybridHandle, rows: int | None
    ) -> Permuted:
        arguments.check_handle(route := handle.route, self._endpoint.id, payload.rows.device)
        arguments.check_same_tokens(payload.rows, route, "hidden")
        payload, length = payload._replace(weights=probs), handle.rows if rows is None else rows
        plan = _plan(Operation.CACHED_EXPANDED_DISPATCH, payload, route.shape, probs is not None)
        out, _ = self._normal.dispatch_along(plan, route, payload, length, self._for_dispatch)
        return out.rows, out.weights, out.scales, handle.tokens_per_expert.clone(), handle

    def combine(self, hidden: object, probs: object, handle: HybridHandle) -> tuple[Tensor, Tensor | None]:
        endpoint, route, when = self._endpoint, handle.route, self._for_combine
        rows = checks.tensor("hidden", hidden, (handle.rows, "hidden"), arguments.SUMMABLE_TYPES)
        checks.hidden_size("hidden", rows.size(1), rows.element_size())
        endpoint.backend.accept("hidden", rows.device)
        arguments.check_handle(route, endpoint.id, rows.device)
        given = None if probs is None else checks.tensor("probs", probs, (len(rows),), (torch.float32,), rows.device)

        plan = _plan(Operation.EXPANDED_COMBINE, payload := Payload(rows), route.shape, given is not None)
        sums = self._normal.combine(plan, route, payload, (), when, ExpandedRows(summed=True))[0].rows
        if given is None:
            return sums, None
        local = route.shape.local_experts
        experts = local * endpoint.ranks
        own = Payload(routing_maps.spread(given.detach(), route, endpoint.rank * local, limits.round_up(experts, 4)))
        back, _ = self._normal.combine(_plan(Operation.PROBS_COMBINE, own, route.shape, True), route, own, (), when)
        return sums, back.rows[:, :experts].contiguous()


def _plan(
    operation: Operation, payload: Payload, shape: RouteShape, has_probs: bool, origin: int | None = None
) -> Plan:
    """By default the signature names the buffer that made the route."""
    experts, number = shape.local_experts * len(shape.buffer_id.node_of), shape.buffer_id.number
    signature = arguments.signature(operation, payload, experts, number if origin is None else origin)
    return Plan(signature._replace(topk=0, cast=int(has_probs)), shape.device, True, _PADDED)


def checked_probs(rows: Tensor, experts: int, probs: object, topk_idx: object, topk_weights: object) -> Tensor | None:
    """Returns the probabilities in the shape of the map, in whichever form they came."""
    if probs is not None:
        return checks.tensor("probs", probs, (len(rows), experts), (torch.float32,), rows.device).detach()
    if topk_weights is None:
        return None
    if topk_idx is None:
        raise ValueError(
            "topk_weights needs topk_idx, even with a handle; pass that too, or probs of [tokens, experts]"
        )
    indices = _checked_indices(topk_idx, rows)
    weights = checks.tensor("topk_weights", topk_weights, indices.shape, (torch.float32,), rows.device)
    return routing_maps.from_indices(indices, weights.detach(), experts)[1]


def _checked_indices(topk_idx: object, rows: Tensor) -> Tensor:
    indices = checks.tensor("topk_idx", topk_idx, (len(rows), "top-k"), SIGNED_TYPES, rows.device)
    return checks.columns("topk_idx", indices, MAX_EXPERTS)
