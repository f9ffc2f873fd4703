"""Normal mode on the native kernels. It allocates routes and outputs, and has the native module launch the kernels."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch

from deep_ep._backends.native.route import NativeRoute
from deep_ep._backends.native.window import Window
from deep_ep._backends.normal import (
    COMPACT,
    Call,
    ExpandedRows,
    Layout,
    NormalMode,
    OutputOptions,
    Payload,
    Route,
    RouteInputs,
    RouteShape,
)
from deep_ep._common import limits
from deep_ep._common.streams import Streams, current_stream
from deep_ep._common.tensors import Allocator, allocator_for, empty
from deep_ep.errors import DeepEPError

_Fields = tuple[Any, ...]  # Arguments of a launch, in the order in which csrc/bindings/normal.cpp reads them.

_SLICE_SECONDS = 0.05  # The host waits in slices of this length, so that Python can handle Ctrl-C between them.
_MAX_SHAPES = 4096


class NativeNormalMode(NormalMode):
    def __init__(self, window: Window) -> None:
        self._window, self._module = window, window.module
        self._device, self._ranks = window.device, len(window.node_of)
        self._kernels = self._module.NormalMode(window.native, window.limits)
        self._request_ids = itertools.count(1)
        # The rows and entries to allocate for the next route before its counts are known: twice those of the last route
        # whose counts the host waited for.
        self._guess = 0, 0
        self._node_size = window.node_of.count(window.node_of[window.rank])
        forms = self._module.RowForm
        self._forms = {None: forms.COMPACT, False: forms.EXPANDED, True: forms.SUMMED}  # By `ExpandedRows.summed`.
        self._shape_of = functools.lru_cache(_MAX_SHAPES)(functools.partial(_native_shape, self._module, self._ranks))

    def layout(self, streams: Streams, indices: torch.Tensor, experts: int) -> Layout:
        (tokens, topk), ranks, nodes = indices.shape, self._ranks, max(self._window.node_of) + 1
        per_rank, per_expert = self._words(ranks), self._words(experts)
        membership = empty((tokens, ranks), torch.bool, self._device)
        per_node = self._words(nodes) if self._module.across_nodes else None
        sizes = tokens, self._module.Experts(experts // ranks, topk, indices.dtype == torch.int64)
        self._kernels.layout(streams, *sizes, indices, per_rank, per_expert, membership, per_node)
        # A tensor that is not returned must still outlive the kernel, which may be on another stream.
        if per_node is not None and nodes == 1 and streams.launch is not None:
            per_node.record_stream(streams.launch.stream)
        return Layout(per_rank, per_expert, membership, per_node if nodes > 1 else None)

    def route(self, call: Call, shape: RouteShape, inputs: RouteInputs) -> Route:
        route, fields = self._new_route(shape, inputs, allocator_for(self._device))
        if shape.fixed_rows is None:
            route.request_id = next(self._request_ids)
        route.arrays = self._kernels.route(call, fields, route.request_id)
        # The handle needs this view. Making it now costs no time, because the counts have not arrived yet.
        _ = route.source_prefix
        return route

    def dispatch(
        self, call: Call, route: Route, payload: Payload, options: OutputOptions, rows: int | None = None
    ) -> Payload:
        assert isinstance(route, NativeRoute)
        grouping = route.shape.grouping
        if route.request_id:
            self._await_counts(call, route)
        elif options.expand and grouping and not grouping.expanded and route.choices is None:
            choices = empty(tuple(route.indices.shape), torch.int64, self._device)
            self._kernels.assign_ordinals(call.streams, route.arrays, route.indices, choices)
            route.choices = choices
        out, fields = self._new_outputs(route, payload, options, rows, allocator_for(self._device))
        self._kernels.dispatch(call, route.arrays, fields)
        return out

    def route_and_dispatch(
        self, call: Call, shape: RouteShape, inputs: RouteInputs, payload: Payload, options: OutputOptions
    ) -> tuple[Payload, Route]:
        if shape.fixed_rows is None:
            return super().route_and_dispatch(call, shape, inputs, payload, options)
        route, route_fields = self._new_route(shape, inputs, new := allocator_for(self._device))
        out, fields = self._new_outputs(route, payload, options, None, new)
        route.arrays = self._kernels.route_and_dispatch(call, route_fields, fields)
        return out, route

    def combine(
        self,
        call: Call,
        route: Route,
        payload: Payload,
        bias: Sequence[torch.Tensor],
        expanded: ExpandedRows | None = None,
    ) -> Payload:
        assert isinstance(route, NativeRoute)
        out = COMPACT.new_outputs(payload, route.shape.tokens, allocator_for(self._device))
        summed = factors = metadata = None
        if expanded is not None:
            (summed, factors), metadata = expanded, route.metadata
            if metadata.shape[0] != route.rows:
                with call.streams.current():
                    metadata = route.padded_metadata()
        element, form = self._window.element[payload.rows.dtype], self._forms[summed]
        self._kernels.combine(
            call, route.arrays, payload, out, bias, element, form, metadata, factors, payload.rows.shape[0]
        )
        return out

    def weigh(self, gradients: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        out, element = torch.empty_like(factors), self._window.element[rows.dtype]
        self._kernels.weigh(current_stream(self._device.index).alone, element, len(rows), rows, factors, gradients, out)
        return out

    def _new_route(self, shape: RouteShape, inputs: RouteInputs, new: Allocator) -> tuple[NativeRoute, _Fields]:
        """Allocates a route.

        Without `fixed_rows` its room is a guess, so that the kernel can go on while the host waits for the counts.
        Guessing too much costs only a few words for each row.
        """
        _, _, tokens, local_experts, topk, index_dtype, rows, grouping, _ = shape
        # The entries are this rank's tokens and those for which it is the gateway. Each of the latter takes a row on
        # some rank of this node, which bounds their number.
        room = self._guess if rows is None else (rows, min(tokens + rows * self._node_size, limits.MAX_ROWS))
        native_shape = self._shape_of(shape)
        route = NativeRoute(shape, self._window.rank, new((native_shape.bytes(*room) // 4,), (1,), torch.int32))
        if grouping is None:
            return route, (native_shape, inputs, (), route.outbound, *room)

        copy = new((tokens, topk), (topk, 1), index_dtype) if grouping.copies_indices else None
        if inputs.indices is not None:
            route.indices = inputs.indices if copy is None else copy
        route.counts, route.prefix = new((local_experts,), (1,), torch.int32), new((local_experts,), (1,), torch.int32)
        route.source_prefix = new((self._ranks,), (1,), torch.int32)
        outputs = copy, route.counts, route.prefix, route.source_prefix
        return route, (native_shape, inputs, outputs, route.outbound, *room)

    def _new_outputs(
        self, route: NativeRoute, payload: Payload, options: OutputOptions, rows: int | None, new: Allocator
    ) -> tuple[Payload, _Fields]:
        """Allocates a dispatch's results, and the source metadata if it is the route's first."""
        metadata = None
        if route.shape.grouping is not None:
            if rows is None:
                columns = 2 + route.shape.row_columns()
                metadata = route.metadata = new((route.rows, columns), (columns, 1), torch.int32)
            if not options.expand:
                payload = Payload(payload.rows, route.indices, payload.weights, payload.scales)
        if rows is None:
            rows = route.expanded_rows() if options.expand else route.rows
        out = options.new_outputs(payload, rows, new)
        return out, (payload, out, rows, options.expand, options.zero_padding, metadata)

    def _await_counts(self, call: Call, route: NativeRoute) -> None:
        """Waits for the route's counts, and gives it more room if the guess was too small."""
        # The kernel enforces the real time-out. This longer one catches a kernel that is stuck behind other work.
        limit, request_id = (limits.MAX_TIMEOUTS + 1) * self._window.timeout + 10, route.request_id
        deadline = time.monotonic() + limit
        while (counts := self._kernels.await_counts(route.arrays, request_id, _SLICE_SECONDS)) is None:
            if (record := self._window.native.failure()) is not None:
                raise self._window.explain(record)
            torch.cuda.current_stream(self._device).query()  # Raises if earlier work has crashed.
            if time.monotonic() > deadline:
                raise DeepEPError(
                    f"dispatch did not start within {limit:g} s: earlier work on its stream has not ended"
                )

        route.rows, entries, route.per_expert, route.bad_input_rank, has_room = counts
        route.request_id, self._guess = 0, (min(2 * route.rows, limits.MAX_ROWS), min(2 * entries, limits.MAX_ROWS))
        if not has_room:
            route.inbound = self._words(route.arrays.inbound_bytes(route.rows, entries) // 4)
            self._kernels.resume_route(call, route.arrays, route.inbound, route.rows, entries, request_id)

    def _words(self, count: int) -> torch.Tensor:
        return empty((count,), torch.int32, self._device)


def _native_shape(module: Any, ranks: int, shape: RouteShape) -> Any:
    experts = module.Experts(shape.local_experts, shape.topk, shape.index_dtype == torch.int64)
    if (grouping := shape.grouping) is None:
        return module.RouteShape(ranks, shape.tokens, experts)
    return module.RouteShape(
        ranks,
        shape.tokens,
        experts,
        True,
        grouping.expanded,
        grouping.alignment,
        grouping.tokens_per_rank,
        grouping.is_mapped,
    )
