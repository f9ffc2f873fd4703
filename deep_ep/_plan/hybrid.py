"""`HybridEPBuffer`'s calls: an expanded dispatch and combine along a route that is made from a routing map."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep._backends.normal import ExpandedRows, Grouping, OutputOptions, Payload, Route, RouteInputs, RouteShape
from deep_ep._common import checks, limits
from deep_ep._common.signature import Operation, Signature
from deep_ep._plan import arguments, bounds, routing_maps
from deep_ep._plan.keys import fastest_key_of
from deep_ep._plan.normal import NormalCalls, Plan, Scheduling
from deep_ep._runtime.endpoint import Endpoint

MAX_EXPERTS = 4096  # A token travels with an ordinal and a probability for each, and two such packets must fit an SM.
_PADDED = OutputOptions(expand=True, zero_padding=True)
_SUMMED = ExpandedRows(summed=True)
_WAITS_IN_GRAPH = "non_blocking is False; in a CUDA graph it must be True, since the host cannot wait there"
SIGNED_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8)


class Tokens(NamedTuple):
    """The tensors of a dispatch, as the caller gave them."""

    hidden: Any
    scaling_factor: Any
    routing_map: Any
    probs: Any
    topk_idx: Any
    topk_weights: Any


class Sizes(NamedTuple):
    """The sizes from which a dispatch makes a new route, as the caller gave them."""

    num_of_experts_per_rank: object
    num_of_experts: object
    pad_multiple: object
    non_blocking: bool
    max_rows: int | None  # A non-blocking call's `num_permuted_tokens`.


class HybridHandle(NamedTuple):
    """Callers read only the last item."""

    route: Route
    rows: int  # Those of the first dispatch.
    tokens_per_expert: Tensor
    overflow_flag: Tensor


Permuted = tuple[Tensor, Tensor | None, Tensor | None, Tensor, HybridHandle]


class HybridCalls:
    """Each call looks up its plan, or checks its arguments and makes one."""

    def __init__(self, endpoint: Endpoint, dispatch_sms: int, combine_sms: int) -> None:
        self._endpoint, self._normal = endpoint, NormalCalls(endpoint)
        self._key_of = fastest_key_of(endpoint.backend)
        self._for_dispatch, self._for_combine = Scheduling(dispatch_sms), Scheduling(combine_sms)

    def dispatch(self, given: Tokens, sizes: Sizes) -> Permuted:
        endpoint, key = self._endpoint, self._key_of(given, "permuting dispatch", *sizes)
        plan = endpoint.plans.get(key) or endpoint.remember(key, self._plan_dispatch(given, sizes))
        assert plan.route is not None and plan.route.grouping is not None
        experts, grouping, max_rows = _experts(plan.route), plan.route.grouping, sizes.max_rows
        routing_map, extreme_ids = given.routing_map, None
        if routing_map is None:
            # The backend checks each token's lowest and highest id, since the map leaves out those of no expert.
            extreme_ids = torch.stack([given.topk_idx.amin(1), given.topk_idx.amax(1)], 1).long()
            routing_map = routing_maps.from_indices(given.topk_idx, None, experts)[0]

        if max_rows is None:
            overflow = torch.zeros(1, dtype=torch.int32, device=plan.device)
        else:
            loads = bounds.exchange(self._normal, self._for_dispatch, routing_map.sum(0), max_rows, grouping.alignment)
            routing_map = routing_maps.cut_to(routing_map, loads.room(endpoint.rank)).contiguous()
            overflow = loads.overflows()[endpoint.rank, None].int()
        inputs = RouteInputs(extreme_ids, routing_map)
        out, route, _ = self._normal.dispatch(plan, _payload(given, experts), inputs, self._for_dispatch)

        if max_rows is None:
            counts = torch.tensor(grouping.aligned(route.per_expert), dtype=torch.int64, device="cpu")
        else:
            counts = routing_maps.pad_counts(route.counts.long(), grouping.alignment)
        return out.rows, out.weights, out.scales, counts.clone(), HybridHandle(route, len(out.rows), counts, overflow)

    def cached_dispatch(self, given: Tokens, handle: HybridHandle, rows: int | None) -> Permuted:
        endpoint, route = self._endpoint, handle.route
        key = self._key_of(given, "cached permuting dispatch", route.shape)
        plan = endpoint.plans.get(key) or endpoint.remember(key, self._plan_cached_dispatch(given, route))
        payload, length = _payload(given, _experts(route.shape)), handle.rows if rows is None else rows
        out, _ = self._normal.dispatch_along(plan, route, payload, length, self._for_dispatch)
        return out.rows, out.weights, out.scales, handle.tokens_per_expert.clone(), handle

    def combine(self, hidden: Any, probs: Any, handle: HybridHandle) -> tuple[Tensor, Tensor | None]:
        endpoint, route, when = self._endpoint, handle.route, self._for_combine
        key = self._key_of((hidden, probs), "unpermuting combine", route.shape, handle.rows)
        plan, probs_plan = endpoint.plans.get(key) or endpoint.remember(key, self._plan_combine(hidden, probs, handle))
        sums = self._normal.combine(plan, route, Payload(hidden), (), when, _SUMMED)[0].rows
        if probs is None:
            return sums, None
        first_expert = endpoint.rank * route.shape.local_experts
        own = routing_maps.spread(probs.detach(), route, first_expert, probs_plan.signature.hidden)
        back, _ = self._normal.combine(probs_plan, route, Payload(own), (), when)
        return sums, back.rows[:, : _experts(route.shape)].contiguous()

    def _plan_dispatch(self, given: Tokens, sizes: Sizes) -> Plan:
        endpoint, payload = self._endpoint, self._checked_payload(given)
        rows, ranks, max_rows = payload.rows, endpoint.ranks, sizes.max_rows
        local = checks.integer("num_of_experts_per_rank", sizes.num_of_experts_per_rank, 1, limits.MAX_LOCAL_EXPERTS)
        experts = local * ranks
        if optional_size("num_of_experts", sizes.num_of_experts) not in (None, experts):
            raise ValueError(
                f"num_of_experts is {sizes.num_of_experts}; it must be {experts}, for {ranks} ranks with {local} "
                "experts each. num_of_experts_per_rank changes the second number"
            )
        multiple = optional_size("pad_multiple", sizes.pad_multiple, limits.MAX_ALIGNMENT) or 1
        if sizes.non_blocking and (max_rows is None or max_rows % multiple):
            raise ValueError(
                f"num_permuted_tokens is {max_rows}; a non-blocking call needs a multiple of pad_multiple, {multiple}"
            )
        checks.integer("the number of experts on all ranks", experts, 1, MAX_EXPERTS)
        _check_routing(given, experts)
        _check_probs(given, experts)

        grouping = Grouping(0, multiple, True, max_rows or 0, copies_indices=False, is_mapped=True)
        id_columns, fixed_rows = 2 if given.routing_map is None else 0, None if max_rows is None else max(max_rows, 1)
        shape = RouteShape(endpoint.id, rows.device, len(rows), local, id_columns, torch.int64, fixed_rows, grouping)
        return Plan(
            _signature(Operation.EXPANDED_DISPATCH, payload, shape, _has_probs(given))._replace(origin=0),
            rows.device,
            arguments.need_copies([rows], [given.routing_map, given.probs]),
            _PADDED,
            shape,
            None if sizes.non_blocking else _WAITS_IN_GRAPH,
        )

    def _plan_cached_dispatch(self, given: Tokens, route: Route) -> Plan:
        rows = (payload := self._checked_payload(given)).rows
        _check_probs(given, _experts(route.shape))
        arguments.check_handle(route, self._endpoint.id, rows.device)
        arguments.check_same_tokens(rows, route, "hidden")
        signature = _signature(Operation.CACHED_EXPANDED_DISPATCH, payload, route.shape, _has_probs(given))
        return Plan(signature, rows.device, arguments.need_copies([rows], [given.probs]), _PADDED)

    def _plan_combine(self, hidden: object, probs: object, handle: HybridHandle) -> tuple[Plan, Plan]:
        """Returns the plans for the rows and for the probabilities, which travel as a dense row for each token."""
        rows = checks.tensor("hidden", hidden, (handle.rows, "hidden"), arguments.SUMMABLE_TYPES)
        checks.hidden_size("hidden", rows.size(1), rows.element_size())
        self._endpoint.backend.accept("hidden", rows.device)
        arguments.check_handle(handle.route, self._endpoint.id, rows.device)
        if probs is not None:
            checks.tensor("probs", probs, (len(rows),), (torch.float32,), rows.device)

        shape = handle.route.shape
        signature = _signature(Operation.EXPANDED_COMBINE, Payload(rows), shape, probs is not None)
        dense = torch.empty(0, limits.round_up(_experts(shape), 4), dtype=torch.float32, device="meta")
        return (
            Plan(signature, rows.device, arguments.need_copies([rows], [])),
            Plan(_signature(Operation.PROBS_COMBINE, Payload(dense), shape, True), rows.device, False),
        )

    def _checked_payload(self, given: Tokens) -> Payload:
        """Checks the rows and their scales, and returns them."""
        payload = arguments.named_payload("hidden", given.hidden)
        if given.scaling_factor is not None:
            payload = arguments.with_scales(payload, "hidden", "scaling_factor", given.scaling_factor)
        self._endpoint.backend.accept("hidden", payload.rows.device)
        checks.token_count("hidden", len(payload.rows), self._endpoint.ranks)
        return payload


def optional_size(name: str, value: object, most: int = limits.MAX_ROWS) -> int | None:
    return None if value is None else checks.integer(name, value, 0, most)


def _experts(shape: RouteShape) -> int:
    return shape.local_experts * len(shape.buffer_id.node_of)


def _signature(operation: Operation, payload: Payload, shape: RouteShape, has_probs: bool) -> Signature:
    signature = arguments.signature(operation, payload, _experts(shape), shape.buffer_id.number)
    return signature._replace(cast=int(has_probs))


def _has_probs(given: Tokens) -> bool:
    return given.probs is not None or given.topk_weights is not None


def _payload(given: Tokens, experts: int) -> Payload:
    """What a dispatch sends. Its probabilities have the shape of the map, in whichever form they came."""
    probs = None if given.probs is None else given.probs.detach()
    if probs is None and given.topk_weights is not None:
        probs = routing_maps.from_indices(given.topk_idx, given.topk_weights.detach(), experts)[1]
    return Payload(given.hidden, None, probs, given.scaling_factor)


def _check_routing(given: Tokens, experts: int) -> None:
    rows = given.hidden
    if given.routing_map is not None:
        checks.tensor("routing_map", given.routing_map, (len(rows), experts), (torch.bool,), rows.device)
    elif given.topk_idx is not None:
        _check_indices(given)
    else:
        raise ValueError("routing_map, topk_idx and handle are all None; one of them must say where tokens go")


def _check_probs(given: Tokens, experts: int) -> None:
    rows = given.hidden
    if given.probs is not None:
        checks.tensor("probs", given.probs, (len(rows), experts), (torch.float32,), rows.device)
    elif given.topk_weights is not None:
        if given.topk_idx is None:
            raise ValueError(
                "topk_weights needs topk_idx, even with a handle; pass that too, or probs of [tokens, experts]"
            )
        _check_indices(given)
        checks.tensor("topk_weights", given.topk_weights, given.topk_idx.shape, (torch.float32,), rows.device)


def _check_indices(given: Tokens) -> None:
    rows = given.hidden
    indices = checks.tensor("topk_idx", given.topk_idx, (len(rows), "top-k"), SIGNED_TYPES, rows.device)
    checks.columns("topk_idx", indices, MAX_EXPERTS)
