"""`HybridEPBuffer`'s calls.

A token may name any number of experts here, which is more than an expanded dispatch takes. So the tokens travel in a
compact dispatch, their part of the routing map follows in a second one, and the receiver groups them by expert.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._backends.normal import Payload, Route
from deep_ep._common import checks, limits
from deep_ep._common.signature import Operation
from deep_ep._common.streams import is_capturing
from deep_ep._plan import arguments, bounds, routing_maps
from deep_ep._plan.compact import CompactCalls, as_rows, routed_by
from deep_ep._plan.routing_maps import Permutation
from deep_ep._runtime.endpoint import Endpoint

MAX_EXPERTS = 32768  # A token's probabilities and its part of the map must fit in one row.
SIGNED_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8)


class MapRouting(NamedTuple):
    routing_map: Tensor
    extreme_ids: Tensor | None  # In the index form, each token's lowest and highest id, for the backend to check.


class HybridHandle(NamedTuple):
    """Callers read only the last item."""

    route: Route
    permutation: Permutation
    tokens_per_expert: Tensor
    overflow_flag: Tensor


Permuted = tuple[Tensor, Tensor | None, Tensor | None, Tensor, HybridHandle]


class HybridCalls:
    def __init__(self, endpoint: Endpoint, dispatch_sms: int, combine_sms: int) -> None:
        self._endpoint, self._sms = endpoint, {"dispatch": dispatch_sms, "combine": combine_sms}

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
        self, payload: Payload, routing: MapRouting, probs: Tensor | None, multiple: int, capacity: int | None
    ) -> Permuted:
        """With a `capacity`, the results have that many rows, and the host does not wait."""
        endpoint, (routing_map, extreme_ids) = self._endpoint, routing
        (tokens, experts), device = routing_map.shape, routing_map.device
        if capacity is None and is_capturing(device):
            raise ValueError("non_blocking is False; in a CUDA graph it must be True, since the host cannot wait there")

        with self._calls("dispatch", device, num_experts=experts, cast=int(probs is not None)) as calls:
            overflow = torch.zeros(1, dtype=torch.int32, device=device)
            if capacity is not None:
                loads = bounds.exchange(calls, routing_map.sum(0), capacity, multiple)
                routing_map = routing_maps.cut_to(routing_map, loads.room(endpoint.rank))
                overflow += loads.overflows()[endpoint.rank]
            membership = routing_map.reshape(tokens, endpoint.ranks, experts // endpoint.ranks).any(2)
            inputs = routed_by(membership, routing_map.sum(0), extreme_ids)
            compact, route = calls.route_and_dispatch(Operation.DISPATCH, payload, inputs, capacity)
            local_map, local_probs = self._send_routing(calls, route, routing_map, probs)

            on_host = routing_maps.pad_counts(torch.tensor(route.per_expert, dtype=torch.int64, device="cpu"), multiple)
            permutation = Permutation.of(local_map, multiple, int(on_host.sum()) if capacity is None else capacity)
            counts = on_host if capacity is None else permutation.padded_counts
            handle = HybridHandle(route, permutation, counts, overflow)
            return _permute(compact, local_probs, handle, permutation)

    def cached_dispatch(
        self, payload: Payload, probs: Tensor | None, handle: HybridHandle, rows: int | None
    ) -> Permuted:
        device = payload.rows.device
        arguments.check_handle(route := handle.route, self._endpoint.id, device)
        arguments.check_same_tokens(payload.rows, route, "hidden")
        agreed = {"origin": route.shape.buffer_id.number, "cast": int(probs is not None)}

        with self._calls("dispatch", device, **agreed) as calls:
            compact, local_probs = calls.dispatch(Operation.CACHED_DISPATCH, payload, route), None
            if probs is not None:
                _, local_probs = self._send_routing(calls, route, torch.zeros_like(probs, dtype=torch.bool), probs)
            return _permute(compact, local_probs, handle, handle.permutation.with_length(rows))

    def combine(self, hidden: object, probs: object, handle: HybridHandle) -> tuple[Tensor, Tensor | None]:
        endpoint, permutation = self._endpoint, handle.permutation
        rows = checks.tensor("hidden", hidden, (len(permutation.tokens), "hidden"), arguments.SUMMABLE_TYPES).detach()
        checks.hidden_size("hidden", rows.size(1), rows.element_size())
        endpoint.backend.accept("hidden", rows.device)
        arguments.check_handle(route := handle.route, endpoint.id, rows.device)
        given = None if probs is None else checks.tensor("probs", probs, (len(rows),), (torch.float32,), rows.device)
        agreed = {"origin": route.shape.buffer_id.number, "cast": int(given is not None)}

        with self._calls("combine", rows.device, **agreed) as calls:
            sums = calls.combine(Operation.COMBINE, permutation.add_up(rows.contiguous()), route)
            if given is None:
                return sums, None
            experts = route.shape.local_experts * endpoint.ranks
            own = permutation.spread(
                given.detach(), endpoint.rank * route.shape.local_experts, limits.round_up(experts, 4)
            )
            return sums, calls.combine(Operation.PROBS_COMBINE, own, route)[:, :experts].contiguous()

    def _send_routing(
        self, calls: CompactCalls, route: Route, routing_map: Tensor, probs: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the received tokens' entries of the map and of `probs`, for this rank's experts."""
        rank, local, experts = self._endpoint.rank, route.shape.local_experts, routing_map.size(1)
        ours = as_rows([routing_map] if probs is None else [probs, routing_map])
        theirs = calls.dispatch(Operation.ROUTING_MAP_DISPATCH, Payload(ours), route).rows
        own, map_start = slice(rank * local, (rank + 1) * local), 0 if probs is None else 4 * experts
        has_arrived = torch.arange(route.rows, device=theirs.device) < route.rank_prefix[-1, rank]
        local_map = (theirs.view(torch.uint8)[:, map_start:][:, own] != 0) & has_arrived[:, None]
        return local_map, None if probs is None else theirs.view(torch.float32)[:, own]

    @contextlib.contextmanager
    def _calls(self, name: str, device: torch.device, **agreed: int) -> Iterator[CompactCalls]:
        backend = self._endpoint.backend
        with self._endpoint.scheduler.scope(device, None, False) as scope, backend.communicating(name, scope.streams):
            yield CompactCalls(self._endpoint, self._sms[name], **agreed)


def checked_probs(rows: Tensor, experts: int, probs: object, topk_idx: object, topk_weights: object) -> Tensor | None:
    """Returns the probabilities in the shape of the map, in whichever form they came."""
    if probs is not None:
        return checks.tensor("probs", probs, (len(rows), experts), (torch.float32,), rows.device).detach()
    if topk_weights is None:
        return None
    if topk_idx is None:
        raise ValueError("topk_weights was given without topk_idx; pass that too, or probs of [tokens, experts]")
    indices = _checked_indices(topk_idx, rows)
    weights = checks.tensor("topk_weights", topk_weights, indices.shape, (torch.float32,), rows.device)
    return routing_maps.from_indices(indices, weights.detach(), experts)[1]


def _checked_indices(topk_idx: object, rows: Tensor) -> Tensor:
    indices = checks.tensor("topk_idx", topk_idx, (len(rows), "top-k"), SIGNED_TYPES, rows.device)
    return checks.columns("topk_idx", indices, MAX_EXPERTS)


def _permute(compact: Payload, local_probs: Tensor | None, handle: HybridHandle, permutation: Permutation) -> Permuted:
    probs = None if local_probs is None else permutation.pick(local_probs)
    scales = None if compact.scales is None else permutation.expand(compact.scales)
    return permutation.expand(compact.rows), probs, scales, handle.tokens_per_expert.clone(), handle
