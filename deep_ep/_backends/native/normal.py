"""Normal mode on the native kernels. It allocates routes and outputs, and has the native module launch the kernels."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch

from deep_ep._backends.base import (
    COMPACT,
    Call,
    ExpandedRows,
    Grouping,
    Layout,
    NormalMode,
    OutputOptions,
    Payload,
    Route,
)
from deep_ep._backends.native.route import NativeExpertGroups, NativeRoute
from deep_ep._backends.native.window import Window
from deep_ep._common import limits
from deep_ep._common.signature import Signature
from deep_ep._common.streams import current_stream
from deep_ep._common.tensors import allocator_for, empty
from deep_ep.errors import DeepEPError

_Request = tuple[int, Signature, int]  # The stream, the call's signature, and the number of SMs.
_Tensors = tuple[torch.Tensor | None, ...]

_SLICE_SECONDS = 0.05  # The host waits in slices of this length, so that Python can handle Ctrl-C between them.
_MAX_SHAPES = 4096


class NativeNormalMode(NormalMode):
    def __init__(self, window: Window) -> None:
        self._window, self._module = window, window.module
        self._device, self._gpu, self._ranks = window.device, window.device.index, len(window.node_of)
        self._kernels = self._module.NormalMode(window.native, window.limits)
        self._request_ids = itertools.count(1)
        # The rows and entries to allocate for the next route before its counts are known: twice those of the last route
        # whose counts the host waited for.
        self._guess = 0, 0
        self._node_size = window.node_of.count(window.node_of[window.rank])
        forms = self._module.RowForm
        self._forms = {None: forms.COMPACT, False: forms.EXPANDED, True: forms.SUMMED}  # By `ExpandedRows.summed`.
        self._shape_of = functools.lru_cache(_MAX_SHAPES)(functools.partial(_route_shape, self._module, self._ranks))

    def layout(self, indices: torch.Tensor, experts: int) -> Layout:
        (tokens, topk), ranks, nodes = indices.shape, self._ranks, max(self._window.node_of) + 1
        per_rank, per_expert = self._words(ranks), self._words(experts)
        membership = empty((tokens, ranks), torch.bool, self._device)
        per_node = self._words(nodes) if self._module.across_nodes else None
        sizes = tokens, self._module.Experts(experts // ranks, topk, indices.dtype == torch.int64)
        self._kernels.layout(current_stream(self._gpu), *sizes, indices, per_rank, per_expert, membership, per_node)
        return Layout(per_rank, per_expert, membership, per_node if nodes > 1 else None)

    def route(self, call: Call, layout: Layout, indices: torch.Tensor | None, fixed_rows: int | None) -> Route:
        _, per_expert, membership, _ = layout
        columns = (0, torch.int64) if indices is None else (indices.shape[1], indices.dtype)
        shape = membership.shape[0], per_expert.shape[0] // self._ranks, *columns
        return self._route(call, shape, (indices, membership, per_expert, None), (), fixed_rows)

    def route_with_groups(self, call: Call, grouping: Grouping, copies_indices: bool, fixed_rows: int | None) -> Route:
        indices, capacity, alignment, expanded, totals = grouping
        (tokens, topk), dtype, new = indices.shape, indices.dtype, allocator_for(self._device)
        local_experts = call.signature.num_experts // self._ranks
        copy = new((tokens, topk), (topk, 1), dtype) if copies_indices else None  # The route kernel fills it.
        tensors = [new((length,), (1,), torch.int32) for length in (local_experts, local_experts, self._ranks)]
        shape = tokens, local_experts, topk, dtype, True, expanded, alignment, capacity
        route = self._route(call, shape, (indices, None, None, copy), (*tensors, totals), fixed_rows)
        kept = grouping if copy is None else Grouping(copy, capacity, alignment, expanded, totals)
        route.groups = groups = NativeExpertGroups(kept, *tensors)
        if fixed_rows is not None:
            groups.add_metadata(route)
        return route

    def await_counts(self, call: Call, route: Route) -> None:
        """Waits for the route's counts if they are outstanding, and gives it more room if the guess was too small."""
        assert isinstance(route, NativeRoute)
        if not (request_id := route.request_id):
            return
        route.rows, entries, route.per_expert, route.bad_input_rank, has_room = self._await_counts(route)
        route.request_id, self._guess = 0, (min(2 * route.rows, limits.MAX_ROWS), min(2 * entries, limits.MAX_ROWS))
        if not has_room:
            route.inbound = self._words(route.arrays.inbound_bytes(route.rows, entries) // 4)
            self._kernels.resume_route(
                self._request(call), route.arrays, route.inbound, route.rows, entries, request_id
            )
        if isinstance(route.groups, NativeExpertGroups):
            route.groups.add_metadata(route)

    def dispatch(self, call: Call, route: Route, payload: Payload, options: OutputOptions = COMPACT) -> Payload:
        assert isinstance(route, NativeRoute)
        (expanded_rows, zero_padding, _, first), request, groups = options, self._request(call), route.groups
        if expanded_rows is not None and not first:
            assert isinstance(groups, NativeExpertGroups)
            if not groups.grouping.expanded and groups.choices is None:
                choices = empty(tuple(groups.grouping.indices.shape), torch.int64, self._device)
                self._kernels.assign_ordinals(request[0], route.arrays, groups.grouping.indices, choices)
                groups.choices = choices
        # Wait as late as possible, because the GPU is idle from the end of this wait until the launch.
        if route.request_id:
            self.await_counts(call, route)
        out = call.allocate(options.new_outputs, payload, route.rows)
        metadata = groups.metadata if first and groups else None
        self._kernels.dispatch(request, route.arrays, payload, out, expanded_rows, zero_padding, metadata)
        return out

    def combine(
        self,
        call: Call,
        route: Route,
        payload: Payload,
        bias: Sequence[torch.Tensor],
        expanded: ExpandedRows | None = None,
    ) -> Payload:
        assert isinstance(route, NativeRoute)
        out, summed, factors, metadata = call.allocate(COMPACT.new_outputs, payload, route.tokens), None, None, None
        if expanded is not None:
            assert route.groups is not None
            (summed, factors), metadata = expanded, route.groups.padded_metadata()
        element, rows = self._window.element[payload.rows.dtype], payload.rows.shape[0]
        self._kernels.combine(
            self._request(call), route.arrays, payload, out, bias, element, rows, self._forms[summed], metadata, factors
        )
        return out

    def weigh(self, gradients: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        out, element = torch.empty_like(factors), self._window.element[rows.dtype]
        self._kernels.weigh(current_stream(self._gpu), element, len(rows), rows, factors, gradients, out)
        return out

    def _route(
        self, call: Call, sizes: tuple[Any, ...], inputs: _Tensors, groups: _Tensors, fixed_rows: int | None
    ) -> NativeRoute:
        """Launches the route kernel. `sizes` are for `_route_shape`, and csrc/bindings/normal.cpp lists the tensors.

        Without `fixed_rows` the route's room is a guess, so that the kernel can go on while the host waits for the
        counts. Guessing too much costs only a few words for each row.
        """
        shape, tokens = self._shape_of(*sizes), sizes[0]
        if fixed_rows is None:
            (rows, entries), request_id = self._guess, next(self._request_ids)
        else:
            # The entries are this rank's tokens and those for which it is the gateway. Each of the latter takes a row
            # on some rank of this node, which bounds their number.
            rows, entries, request_id = fixed_rows, min(tokens + fixed_rows * self._node_size, limits.MAX_ROWS), 0
        memory = self._words(shape.bytes(rows, entries) // 4)
        arrays = self._kernels.route(self._request(call), shape, inputs, groups, memory, rows, entries, request_id)
        return NativeRoute(self._device, self._ranks, tokens, sizes[1], fixed_rows or 0, arrays, memory, request_id)

    def _await_counts(self, route: NativeRoute) -> tuple[int, int, list[int], int | None, bool]:
        """Returns the rows, the entries, `per_expert`, `bad_input_rank`, and whether the route has room."""
        # The kernel enforces the real time-out. This longer one catches a kernel that is stuck behind other work.
        limit = (limits.MAX_TIMEOUTS + 1) * self._window.timeout + 10
        deadline = time.monotonic() + limit
        while (counts := self._kernels.await_counts(route.arrays, route.request_id, _SLICE_SECONDS)) is None:
            if (record := self._window.native.failure()) is not None:
                raise self._window.explain(record)
            torch.cuda.current_stream(self._device).query()  # Raises if earlier work has crashed.
            if time.monotonic() > deadline:
                raise DeepEPError(
                    f"dispatch did not start within {limit:g} s: earlier work on its stream has not ended"
                )
        return counts

    def _words(self, count: int) -> torch.Tensor:
        return empty((count,), torch.int32, self._device)

    def _request(self, call: Call) -> _Request:
        return current_stream(self._gpu), call.signature, call.num_sms


def _route_shape(
    module: Any, ranks: int, tokens: int, local_experts: int, topk: int, index_dtype: torch.dtype, *groups: int
) -> Any:
    """Returns the module's `RouteShape`, whose last four fields are `groups`."""
    return module.RouteShape(ranks, tokens, module.Experts(local_experts, topk, index_dtype == torch.int64), *groups)
