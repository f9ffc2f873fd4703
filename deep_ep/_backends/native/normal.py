"""Normal mode on the native kernels. It allocates routes and outputs, and passes their addresses to the kernels.

A new route takes two kernels. The count kernel exchanges token counts with the peers, and the place kernel gives each
received token its row. csrc/layout/route.hpp describes what they write.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from deep_ep._backends.base import (
    COMPACT,
    Call,
    ExpandedRows,
    ExpertGroups,
    Grouping,
    Layout,
    NormalMode,
    OutputOptions,
    Payload,
    Route,
)
from deep_ep._backends.native.window import Window
from deep_ep._common import limits
from deep_ep._common.signature import Signature
from deep_ep._common.tensors import empty
from deep_ep.errors import DeepEPError

_Request = tuple[int, Signature, int]  # The stream, the call's signature, and the number of SMs.

_UNPLACED = torch.empty(0, dtype=torch.int32, device="cpu")  # A route's `source_tokens` until `_place` allocates them.
_SLICE_SECONDS = 0.05  # The host waits in slices of this length, so that Python can handle Ctrl-C between them.


@dataclass(eq=False)
class NativeRoute(Route):
    native: Any  # The module's `Route`, which holds the addresses of this route's tensors.
    outbound: torch.Tensor  # Bytes that say where this rank's tokens go.
    inbound: torch.Tensor = field(init=False)  # Bytes that say where the received rows come from.
    request_id: int = 0  # Identifies the counts that the host still has to wait for. It is 0 if there are none.


@dataclass(eq=False)
class NativeExpertGroups(ExpertGroups):
    native: Any  # The module's `ExpertGroups`, which holds the addresses of all but the source metadata.
    first_rows: torch.Tensor  # [ranks x local experts]: the first expanded row of each source and expert.
    # Each expert id, paired with the token's position among this rank's tokens for that expert. An expanded dispatch
    # sends these in place of the indices. They are computed when first needed.
    choices: torch.Tensor | None


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _matrix(tensor: torch.Tensor | None) -> tuple[int, int, int, int]:
    """Describes a tensor by the fields of `Matrix` in csrc/layout/basics.hpp."""
    if tensor is None:
        return 0, 0, 4, 0
    (row_stride, column_stride), size = tensor.stride(), tensor.itemsize
    return tensor.data_ptr(), row_stride * size, 4 * column_stride if size == 4 else 4, tensor.shape[1] * size


def _matrices(tensors: Iterable[torch.Tensor | None]) -> list[tuple[int, int, int, int]]:
    return list(map(_matrix, tensors))


class NativeNormalMode(NormalMode):
    def __init__(self, window: Window) -> None:
        self._window = window
        self._module = window.module
        self._kernels = self._module.NormalMode(window.native, window.limits)
        self._request_ids = itertools.count(1)
        # The rows and entries to allocate for the next route before its counts are known: twice those of the last route
        # whose counts the host waited for.
        self._guess = 0, 0
        self._node_size = window.node_of.count(window.node_of[window.rank])
        self._no_groups, self._forms = self._module.ExpertGroups(), self._module.RowForm
        self._experts_of = functools.cache(self._module.Experts)

    def layout(self, indices: torch.Tensor, experts: int, within_call: bool = False) -> Layout:
        tokens, ranks, nodes = len(indices), len(self._window.node_of), max(self._window.node_of) + 1
        counts = self._empty(torch.int32, ranks), self._empty(torch.int32, experts)
        membership = self._empty(torch.bool, tokens, ranks)
        per_node = self._empty(torch.int32, nodes) if self._module.across_nodes else None
        addresses = map(_address, (indices, *counts, membership, per_node))
        self._kernels.layout(self._window.stream(), tokens, self._experts(experts // ranks, indices), *addresses)
        return Layout(*counts, membership, per_node if nodes > 1 else None)

    def route(
        self,
        call: Call,
        layout: Layout,
        indices: torch.Tensor | None,
        fixed_rows: int | None,
        grouping: Grouping | None = None,
    ) -> Route:
        (tokens, ranks), request = layout.membership.shape, self._request(call)
        local_experts = layout.per_expert.shape[0] // ranks
        outbound = self._empty(torch.uint8, self._module.Route.outbound_bytes(tokens))
        rank_prefix = self._empty(torch.int32, ranks, ranks)
        native = self._module.Route(tokens, outbound.data_ptr(), rank_prefix.data_ptr())

        groups = None if grouping is None else self._new_groups(grouping, local_experts)

        request_id = next(self._request_ids) if fixed_rows is None else 0
        self._kernels.count(
            request,
            native,
            self._experts(local_experts, indices),
            layout.membership.data_ptr(),
            layout.per_expert.data_ptr(),
            _address(indices),
            request_id,
            self._no_groups if groups is None else groups.native,
        )
        route = NativeRoute(tokens, 0, local_experts, [], rank_prefix, _UNPLACED, groups, native, outbound, request_id)
        if fixed_rows is None:
            self._place(request, route, *self._guess, is_guess=True)
        else:
            # The entries are this rank's tokens and those for which it is the gateway. Each of the latter takes a row
            # on some rank of this node, which bounds their number.
            route.rows = fixed_rows
            self._place(request, route, fixed_rows, min(tokens + fixed_rows * self._node_size, limits.MAX_ROWS))
        return route

    def await_counts(self, call: Call, route: Route) -> None:
        assert isinstance(route, NativeRoute) and route.groups is not None
        self._resolve_counts(self._request(call), route)
        topk = route.groups.grouping.indices.size(1)
        route.groups.metadata = self._empty(torch.int32, route.rows, 2 + topk)
        route.groups.local = self._empty(torch.bool, route.rows, topk)

    def dispatch(self, call: Call, route: Route, payload: Payload, options: OutputOptions = COMPACT) -> Payload:
        assert isinstance(route, NativeRoute)
        groups, row_layout, sent = route.groups, None, payload
        if isinstance(groups, NativeExpertGroups):
            if expanded := options.expanded_rows is not None:
                if groups.choices is None:
                    groups.choices = self._assign_ordinals(groups.grouping.indices, route.local_experts)
                sent = payload._replace(indices=groups.choices)
            source_metadata = (
                self._source_metadata(groups, groups.metadata) if options.first else self._module.SourceMetadata()
            )
            row_layout = self._module.RowLayout(
                options.expanded_rows if expanded else route.rows,
                self._forms.EXPANDED if expanded else self._forms.COMPACT,
                options.zero_padding,
                groups.native,
                source_metadata,
                0,
            )
        request, inputs = self._request(call), _matrices(sent)
        experts = self._experts(route.local_experts, sent.indices)

        # Wait as late as possible, because the GPU is idle from the end of this wait until the launch.
        self._resolve_counts(request, route)
        out = call.allocate(lambda: options.new_outputs(payload, route.rows))
        self._kernels.dispatch(request, route.native, inputs, _matrices(out), experts, row_layout)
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
        out, groups, row_layout = call.allocate(lambda: payload.new_empty(route.tokens)), route.groups, None
        if expanded is not None and isinstance(groups, NativeExpertGroups):
            metadata = groups.padded_metadata()
            row_layout = self._module.RowLayout(
                len(payload.rows),
                self._forms.SUMMED if expanded.summed else self._forms.EXPANDED,
                False,
                groups.native,
                self._source_metadata(groups, metadata),
                _address(expanded.factors),
            )
        element = self._window.element(payload.rows.dtype)
        self._kernels.combine(
            self._request(call), route.native, _matrices(payload), _matrices(out), _matrices(bias), element, row_layout
        )
        return out

    def weigh(self, gradients: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        out, element = torch.empty_like(factors), self._window.element(rows.dtype)
        tensors = _matrix(rows), factors.data_ptr(), _matrix(gradients), out.data_ptr()
        self._kernels.weigh(self._window.stream(), element, len(rows), *tensors)
        return out

    def _place(self, request: _Request, route: NativeRoute, rows: int, entries: int, is_guess: bool = False) -> None:
        """Allocates room in the route for this many rows and entries, and launches the place kernel to fill it.

        With `is_guess` the counts are not yet known, so the kernel can run while the host still waits for them.
        Guessing too much costs only a few words for each row. If the guess is too small, the kernel does nothing.
        """
        route.inbound = self._empty(torch.uint8, self._module.Route.inbound_bytes(rows, entries))
        route.source_tokens = self._empty(torch.int32, rows)
        route.native.set_inbound(rows, entries, route.inbound.data_ptr(), route.source_tokens.data_ptr())
        self._kernels.place(request, route.native, is_guess)

    def _resolve_counts(self, request: _Request, route: NativeRoute) -> None:
        """Waits for the route's counts if they are outstanding, and places it again if the guess was too small."""
        if route.request_id:
            route.rows, entries, route.per_expert, route.bad_input_rank, has_room = self._await_counts(route)
            route.request_id, self._guess = 0, (min(2 * route.rows, limits.MAX_ROWS), min(2 * entries, limits.MAX_ROWS))
            if not has_room:
                self._place(request, route, route.rows, entries)

    def _new_groups(self, grouping: Grouping, local_experts: int) -> NativeExpertGroups:
        """Allocates the groups, except for their source metadata, whose size is not yet known."""
        ranks = len(self._window.node_of)
        counts, prefix, source_prefix, first_rows = (
            self._empty(torch.int32, size) for size in (local_experts, local_experts, ranks, ranks * local_experts)
        )
        addresses = map(_address, (counts, prefix, source_prefix, first_rows, grouping.total_counts))
        native = self._module.ExpertGroups(local_experts, grouping.alignment, grouping.expanded, *addresses)
        choices = self._assign_ordinals(grouping.indices, local_experts) if grouping.expanded else None
        return NativeExpertGroups(grouping, counts, prefix, source_prefix, native, first_rows, choices)

    def _source_metadata(self, groups: ExpertGroups, metadata: torch.Tensor) -> Any:
        topk, capacity = groups.local.size(1), groups.grouping.tokens_per_rank
        return self._module.SourceMetadata(metadata.data_ptr(), groups.local.data_ptr(), topk, capacity)

    def _assign_ordinals(self, indices: torch.Tensor, local_experts: int) -> torch.Tensor:
        """Launches the kernel that computes `NativeExpertGroups.choices`, and returns them."""
        choices, experts = self._empty(torch.int64, *indices.shape), self._experts(local_experts, indices)
        self._kernels.assign_ordinals(
            self._window.stream(), len(indices), experts, indices.data_ptr(), choices.data_ptr()
        )
        return choices

    def _await_counts(self, route: NativeRoute) -> tuple[int, int, list[int], int | None, bool]:
        """Returns the rows, the entries, `per_expert`, `bad_input_rank`, and whether the route has room."""
        # The kernel enforces the real time-out. This longer one catches a kernel that is stuck behind other work.
        limit = (limits.MAX_TIMEOUTS + 1) * self._window.timeout + 10
        deadline = time.monotonic() + limit
        arguments = route.native, route.request_id, route.local_experts, _SLICE_SECONDS
        while (counts := self._kernels.await_counts(*arguments)) is None:
            if (record := self._window.native.failure()) is not None:
                raise self._window.explain(record)
            torch.cuda.current_stream(self._window.device).query()  # Raises if earlier work has crashed.
            if time.monotonic() > deadline:
                raise DeepEPError(
                    f"dispatch did not start within {limit:g} s: earlier work on its stream has not ended"
                )
        return counts

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return empty(shape, dtype, self._window.device)

    def _request(self, call: Call) -> _Request:
        return self._window.stream(), call.signature, call.num_sms

    def _experts(self, per_rank: int, indices: torch.Tensor | None) -> Any:
        """Returns the module's `Experts`: the experts on each rank, the top-k, and whether the ids are int64."""
        if indices is None:
            return self._experts_of(per_rank, 0, True)
        return self._experts_of(per_rank, indices.shape[1], indices.dtype == torch.int64)
