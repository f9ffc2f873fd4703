"""Low-latency mode on the native kernels.

A decoding step makes hundreds of these calls, so each does as little as possible on the host. A started call is just a
tuple of tensors, in the order in which csrc/bindings/low_latency.cpp reads them.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch

from deep_ep._backends.low_latency import Launch, LowLatencyMode, Shape, StartCombine, StartDispatch
from deep_ep._backends.native.window import Window
from deep_ep._common.signature import Operation, Signature
from deep_ep._common.tensors import TensorSpec, allocate
from deep_ep.errors import DeepEPError


class NativeLowLatencyMode(LowLatencyMode):
    def __init__(self, window: Window) -> None:
        self._window = window
        shrink, isolated = window.options.enable_shrink, not window.options.allow_nvlink_for_low_latency_mode
        self._kernels = window.module.LowLatencyMode(
            window.native, window.limits, shrink, isolated, window.peer_atomics
        )
        self._failure: DeepEPError | None = None

    def plan_dispatch(self, shape: Shape) -> tuple[StartDispatch, Launch]:
        plan, has_errors = self._plan(Operation.LOW_LATENCY_DISPATCH, shape), self._window.native.has_errors
        # The first tensor is the list of rows that the combine must send back.
        specs = [TensorSpec.contiguous(torch.uint8, plan.return_list_bytes), *shape.dispatch_outputs()]
        device = shape.device

        def start(
            x: torch.Tensor, indices: torch.Tensor, total_counts: torch.Tensor | None, wait_cost: torch.Tensor | None
        ) -> tuple[Any, list[torch.Tensor], Any]:
            if has_errors() or self._failure:
                self._raise_errors()
            out = allocate(specs, device)
            return (x, indices, total_counts, wait_cost, *out), out[1:], out[0]

        return start, plan.launch

    def plan_combine(self, shape: Shape) -> tuple[StartCombine, Launch]:
        plan, has_errors = self._plan(Operation.LOW_LATENCY_COMBINE, shape), self._window.native.has_errors

        def start(
            x: torch.Tensor,
            indices: torch.Tensor,
            weights: torch.Tensor,
            returns: Any,
            out: torch.Tensor,
            wait_cost: torch.Tensor | None,
        ) -> Any:
            if has_errors() or self._failure:
                self._raise_errors()
            return x, indices, weights, returns, out, wait_cost

        return start, plan.launch

    def clean(self) -> None:
        self._kernels.clean(self._window.stream(), Signature(Operation.CLEAN_LOW_LATENCY_BUFFER))
        self._failure = None

    def update_mask(self, mask: Collection[int] = (), unmask: Collection[int] = ()) -> None:
        self._kernels.update_mask(self._window.stream(), [*mask], [*unmask], 0)

    def query_mask(self, status: torch.Tensor) -> None:
        self._kernels.update_mask(self._window.stream(), [], [], status.data_ptr())

    def break_off(self, operation: Operation) -> None:
        self._kernels.break_off(self._window.stream(), Signature(operation), self._window.module.Cause.OUT_OF_MEMORY)

    def has_raised_failure(self) -> bool:
        return self._failure is not None

    def raise_failure(self) -> None:
        if (record := self._window.native.take_low_latency_failure()) is not None:
            self._failure = self._window.explain(record)
        elif self._failure is not None and not self._kernels.has_failed(self._window.stream()):
            self._failure = None  # The device has no failure any more, so the caller has zeroed the region.
        if self._failure is not None:
            raise copy.copy(self._failure)

    def _raise_errors(self) -> None:
        self.raise_failure()
        self._window.raise_bad_input()

    def _plan(self, operation: Operation, shape: Shape) -> Any:
        """Has the native module choose the kernels and their launch geometry for this shape."""
        module = self._window.module
        experts = module.Experts(shape.local_experts, shape.topk, shape.index_dtype == torch.int64)
        element, cast = self._window.element[shape.dtype], getattr(module.Cast, shape.cast.name)
        sizes = module.Shape(shape.ranks, shape.capacity, shape.hidden, experts, element, cast)
        planner = (
            self._kernels.plan_dispatch if operation is Operation.LOW_LATENCY_DISPATCH else self._kernels.plan_combine
        )
        return planner(sizes, shape.signature(operation), shape.tokens)
