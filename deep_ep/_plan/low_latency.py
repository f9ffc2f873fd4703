"""`Buffer`'s low-latency calls. Each looks up the plan for its arguments' shapes, allocates outputs, and launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from deep_ep._backends.low_latency import LowLatencyMode
from deep_ep._common import checks, limits
from deep_ep._common.cast import cast_of
from deep_ep._common.signature import Operation
from deep_ep._common.streams import current_stream, this_thread_captures
from deep_ep._common.tensors import allocate, is_out_of_memory
from deep_ep._plan.arguments import Rows
from deep_ep._plan.low_latency_plans import Planner
from deep_ep._runtime.endpoint import Endpoint
from deep_ep._runtime.hooks import OpenCalls
from deep_ep.events import EventOverlap

LowLatencyHandle = tuple[torch.Tensor, torch.Tensor, int, int, int]

# What looking up a plan raises if the shapes are new, or if an argument is not a tensor and so has no shape.
_NOT_PLANNED = (AttributeError, LookupError, TypeError)


class LowLatencyCalls:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._scheduler = endpoint.scheduler
        self._open_calls = OpenCalls(self._scheduler)
        self._combine_buffers: dict[object, torch.Tensor] = {}

    def release(self) -> None:
        """Lets go of all tensors, once the buffer has been destroyed."""
        self._open_calls = OpenCalls(self._scheduler)
        self._combine_buffers.clear()

    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        capacity: int,
        num_experts: int,
        totals: torch.Tensor | None,
        wait_cost: torch.Tensor | None,
        use_fp8: bool,
        round_scale: bool,
        use_ue8m0: bool,
        async_finish: bool,
        return_recv_hook: bool,
    ) -> tuple[Rows, torch.Tensor, LowLatencyHandle, EventOverlap, Callable[[], None] | None]:
        # A plan stands for arguments that have passed the checks, so its key must hold all that the checks look at.
        # 8.0 and True are equal to integers as keys, and a tensor can change its value, so those are checked each time.
        if type(capacity) is not int or type(num_experts) is not int:
            capacity = checks.integer("num_max_dispatch_tokens_per_rank", capacity, 1)
            num_experts = checks.integer("num_experts", num_experts, 1)
        key = None
        try:
            key = (type(x), x.shape, x.dtype, x.device, x.layout,
                   type(topk_idx), topk_idx.shape, topk_idx.dtype, topk_idx.device, topk_idx.layout,
                   capacity, num_experts, not use_fp8, not round_scale, not use_ue8m0)  # fmt: skip
            plan = self._endpoint.plans[key]
        except _NOT_PLANNED:
            plan = None
        if plan is None:
            cast = cast_of(use_fp8, round_scale, use_ue8m0)
            plan = self._endpoint.remember(key, self._planner().dispatch(x, topk_idx, capacity, num_experts, cast))
        start, launch, gpu, origin = plan
        if totals is not None or wait_cost is not None:
            checks.optional_target(
                "cumulative_local_expert_recv_stats", totals, origin.shape.local_experts, torch.int32, x.device
            )
            checks.optional_target(
                "dispatch_wait_recv_cost_stats", wait_cost, self._endpoint.ranks, torch.int64, x.device
            )

        try:
            inputs = _dense(x), topk_idx.contiguous(), totals, wait_cost
            with self._scheduler.lock:
                call, out, returns = start(*inputs)
                event, hook = self._open_calls.run(
                    launch, call, (self, inputs, out, returns), gpu, async_finish, return_recv_hook
                )
        except (RuntimeError, MemoryError) as error:
            self._tell_peers_if_out_of_memory(error, Operation.LOW_LATENCY_DISPATCH)
            raise
        # Callers unpack the handle into DeepEP's five items, so what else combine needs is an attribute of the first.
        out[2]._deep_ep = origin, returns, hook
        handle = out[2], out[3], capacity, origin.shape.hidden, num_experts
        return (out[0], out[4]) if use_fp8 else out[0], out[1], handle, event, hook

    def combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: tuple[Any, ...],
        zero_copy: bool,
        async_finish: bool,
        return_recv_hook: bool,
        out: torch.Tensor | None,
        wait_cost: torch.Tensor | None,
    ) -> tuple[torch.Tensor, EventOverlap, Callable[[], None] | None]:
        key = None
        try:
            origin, returns, dispatch_hook = handle[0]._deep_ep
            key = (type(x), x.shape, x.dtype, x.device, x.layout,
                   type(topk_idx), topk_idx.shape, topk_idx.dtype, topk_idx.device, topk_idx.layout,
                   type(topk_weights), topk_weights.shape, topk_weights.dtype, topk_weights.device, topk_weights.layout,
                   out is None or (type(out), out.shape, out.dtype, out.device, out.layout),
                   origin, not zero_copy)  # fmt: skip
            plan = self._endpoint.plans[key]
        except _NOT_PLANNED:
            plan = None
        if plan is None:
            plan = self._endpoint.remember(
                key, self._planner().combine(x, topk_idx, topk_weights, handle, zero_copy, out)
            )
        start, launch, gpu, device, specs = plan
        if wait_cost is not None:
            checks.optional_target("combine_wait_recv_cost_stats", wait_cost, self._endpoint.ranks, torch.int64, device)
        if zero_copy:
            if (origin.combine_input, device) not in self._combine_buffers:
                raise ValueError("zero_copy is True, but get_next_low_latency_combine_buffer has not been called")
            x = self._combine_buffers[origin.combine_input, device]
        if out is not None and _dense(out) is not out:
            raise ValueError(f"out has strides {out.stride()}; it must be contiguous, and aligned to 16 bytes")
        if dispatch_hook is not None and dispatch_hook.pending is not None:
            dispatch_hook()  # The dispatch's receive writes the list of rows that this combine sends back.

        try:
            if out is None:
                (out,) = allocate(specs, device)
            tensors = _dense(x), topk_idx.contiguous(), topk_weights.contiguous(), returns, out, wait_cost
            with self._scheduler.lock:
                event, hook = self._open_calls.run(
                    launch, start(*tensors), (self, tensors), gpu, async_finish, return_recv_hook
                )
        except (RuntimeError, MemoryError) as error:
            self._tell_peers_if_out_of_memory(error, Operation.LOW_LATENCY_COMBINE)
            raise
        return out, event, hook

    def combine_buffer(self, handle: tuple[Any, ...]) -> torch.Tensor:
        """Returns the input tensor of a combine with `zero_copy`. It is made on first use for each shape, and kept."""
        origin = self._planner().origin(handle)
        key = spec, device = origin.combine_input, origin.shape.device
        with self._scheduler.lock, torch.inference_mode(False):
            self._order_after_last_call(device)  # An asynchronous combine may still be reading it.
            if key not in self._combine_buffers:
                (self._combine_buffers[key],) = allocate([spec], device)
            return self._combine_buffers[key]

    def clean(self, capacity: int, hidden: int, num_experts: int) -> None:
        self._planner().check_room(capacity, hidden, num_experts)
        with self._scheduler.lock:
            self._ordered_backend().clean()

    def update_mask(self, rank_to_mask: int, mask: bool) -> None:
        self._require_masks()
        ranks = [checks.integer("rank_to_mask", rank_to_mask, 0, self._endpoint.ranks - 1)]
        with self._scheduler.lock:
            self._ordered_backend().update_mask(ranks if mask else (), () if mask else ranks)

    def query_mask(self, mask_status: torch.Tensor) -> None:
        self._require_masks()
        status = checks.tensor("mask_status", mask_status, (self._endpoint.ranks,))
        self._endpoint.backend.accept("mask_status", status.device)
        checks.optional_target("mask_status", status, self._endpoint.ranks, torch.int32, status.device)
        with self._scheduler.lock:
            self._ordered_backend().query_mask(status)

    def clear_mask(self) -> None:
        self._require_masks()
        with self._scheduler.lock:
            self._ordered_backend().update_mask(unmask=range(self._endpoint.ranks))

    def _tell_peers_if_out_of_memory(self, error: Exception, operation: Operation) -> None:
        """With masks, the peers must not fail. They mask this rank instead, unless it repeats the call in time."""
        if is_out_of_memory(error) and not self._endpoint.options.enable_shrink and not this_thread_captures():
            with self._scheduler.lock:
                self._ordered_backend().break_off(operation)

    def _planner(self) -> Planner:
        if not self._endpoint.options.low_latency_mode:
            raise ValueError("low_latency_mode is False; make the buffer with low_latency_mode=True")
        return Planner(
            self._endpoint.backend, self._endpoint.id, self._endpoint.ranks, self._endpoint.options.num_rdma_bytes
        )

    def _order_after_last_call(self, device: torch.device) -> None:
        """Puts what is launched next on the current stream after the last low-latency call."""
        if device.type == "cuda":
            self._scheduler.continue_on(current_stream(device.index))

    def _ordered_backend(self) -> LowLatencyMode:
        """Returns the backend's low-latency mode, after ordering the current stream behind the last call."""
        self._order_after_last_call(self._endpoint.backend.device)
        return self._endpoint.backend.low_latency

    def _require_masks(self) -> None:
        """Raises unless the buffer allows masks, and has a region large enough for the smallest call."""
        if not self._endpoint.options.enable_shrink:
            raise ValueError("enable_shrink is False; make the buffer with enable_shrink=True to use masks")
        self._planner().check_room(1, 8, self._endpoint.ranks)


def _dense(rows: torch.Tensor) -> torch.Tensor:
    """Returns `rows` itself if it is contiguous and aligned, or else a copy that is."""
    if rows.is_contiguous() and rows.data_ptr() % limits.ROW_ALIGNMENT == 0:
        return rows
    return rows.detach().clone(memory_format=torch.contiguous_format)
