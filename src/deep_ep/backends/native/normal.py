"""Normal mode on the native kernels: allocates the outputs, and hands their addresses over."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from deep_ep.backends.base import Call, Layout, NormalMode, Payload, Route
from deep_ep.backends.native.window import Window
from deep_ep.errors import DeepEPError

_SLICE_SECONDS = 0.05  # Python sees Ctrl-C between slices of a host wait.


@dataclass(eq=False)
class NativeRoute(Route):
    native: Any  # The addresses of the tensors here.
    outbound: torch.Tensor
    inbound: torch.Tensor


class NativeNormalMode(NormalMode):
    def __init__(self, window: Window) -> None:
        self._window = window
        self._core = window.core
        self._kernels = self._core.NormalMode(window.native, window.limits)
        self._tickets = itertools.count(1)
        self._absent = self._core.Matrix()

    def layout(self, indices: torch.Tensor, experts: int) -> Layout:
        tokens, ranks = len(indices), self._window.ranks
        layout = Layout(
            self._empty(torch.int32, ranks), self._empty(torch.int32, experts), self._empty(torch.bool, tokens, ranks)
        )
        addresses = (tensor.data_ptr() for tensor in (indices, *layout))
        self._kernels.layout(self._window.stream(), tokens, self._experts(experts // ranks, indices), *addresses)
        return layout

    def route(self, call: Call, layout: Layout, indices: torch.Tensor | None, capacity: int | None) -> Route:
        (tokens, ranks), request = layout.membership.shape, self._request(call)
        local_experts = len(layout.per_expert) // ranks
        outbound = self._empty(torch.uint8, self._core.Route.outbound_bytes(tokens))
        rank_prefix = self._empty(torch.int32, ranks, ranks)
        native = self._core.Route(tokens, outbound.data_ptr(), rank_prefix.data_ptr())

        ticket = next(self._tickets) if capacity is None else 0
        self._kernels.count(
            request,
            native,
            self._experts(local_experts, indices),
            layout.membership.data_ptr(),
            layout.per_expert.data_ptr(),
            0 if indices is None else indices.data_ptr(),
            ticket,
        )
        rows, per_expert = self._await_counts(ticket, local_experts) if capacity is None else (capacity, [])

        inbound = self._empty(torch.uint8, self._core.Route.inbound_bytes(rows))
        source_tokens = self._empty(torch.int32, rows)
        native.set_inbound(rows, inbound.data_ptr(), source_tokens.data_ptr())
        self._kernels.place(request, native)
        return NativeRoute(
            tokens, rows, local_experts, per_expert, rank_prefix, source_tokens, native, outbound, inbound
        )

    def scatter(self, call: Call, route: Route, payload: Payload) -> Payload:
        assert isinstance(route, NativeRoute)
        out = payload.new_empty(route.rows)
        experts = self._experts(route.local_experts, payload.indices)
        self._kernels.dispatch(self._request(call), route.native, self._payload(payload), self._payload(out), experts)
        return out

    def reduce(self, call: Call, route: Route, payload: Payload, bias: Sequence[torch.Tensor]) -> Payload:
        assert isinstance(route, NativeRoute)
        out = payload.new_empty(route.tokens)
        biases = [self._matrix(term) for term in bias]
        element = self._window.element(payload.rows.dtype)
        self._kernels.combine(
            self._request(call), route.native, self._payload(payload), self._payload(out), biases, element
        )
        return out

    def _await_counts(self, ticket: int, local_experts: int) -> tuple[int, list[int]]:
        # The kernel keeps the real deadline. This one is for a kernel that is stuck behind other work.
        limit = 2 * self._window.timeout + 10
        deadline = time.monotonic() + limit
        while (counts := self._kernels.await_counts(ticket, local_experts, _SLICE_SECONDS)) is None:
            if (failure := self._window.failure()) is not None:
                raise failure
            torch.cuda.current_stream(self._window.device).query()  # Raises if earlier work has crashed.
            if time.monotonic() > deadline:
                raise DeepEPError(
                    f"dispatch did not start within {limit:g} s: earlier work on its stream has not ended"
                )
        rows, per_expert = counts
        return rows, per_expert

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._window.device)

    def _request(self, call: Call) -> Any:
        return self._core.Request(self._window.stream(), call.signature, call.num_sms)

    def _experts(self, per_rank: int, indices: torch.Tensor | None) -> Any:
        if indices is None:
            return self._core.Experts(per_rank, 0, True)
        return self._core.Experts(per_rank, indices.size(1), indices.dtype == torch.int64)

    def _matrix(self, tensor: torch.Tensor | None) -> Any:
        if tensor is None:
            return self._absent
        (row_stride, column_stride), size = tensor.stride(), tensor.element_size()
        word_stride = 4 * column_stride if size == 4 else 4
        return self._core.Matrix(tensor.data_ptr(), row_stride * size, word_stride, tensor.size(1) * size)

    def _payload(self, payload: Payload) -> Any:
        return self._core.Payload(*map(self._matrix, payload))
