"""`Buffer`'s low-latency calls. Each looks up the plan for its arguments' shapes, allocates outputs, and launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from deep_ep._backends.low_latency import LowLatencyMode
from deep_ep._common import checks
from deep_ep._common.cast import cast_of
from deep_ep._common.signature import Operation
from deep_ep._common.streams import current_stream, this_thread_captures
from deep_ep._common.tensors import allocate, is_out_of_memory
from deep_ep._plan.arguments import Rows
from deep_ep._plan.keys import fastest_key_of
from deep_ep._plan.low_latency_plans import Planner, is_dense
from deep_ep._runtime.endpoint import Endpoint
from deep_ep._runtime.hooks import OpenCalls
from deep_ep.events import EventOverlap

LowLatencyHandle = tuple[torch.Tensor, torch.Tensor, int, int, int]


class LowLatencyCalls:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._key_of = fastest_key_of(endpoint.backend)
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
        if type(capacity) is not int or type(num_experts) is not int:
            capacity = checks.integer("num_max_dispatch_tokens_per_rank", capacity, 1)
            num_experts = checks.integer("num_experts", num_experts, 1)
        endpoint, inputs = self._endpoint, (x, topk_idx, totals, wait_cost)
        key = self._key_of(inputs, capacity, num_experts, not use_fp8, not round_scale, not use_ue8m0)
        if (plan := endpoint.plans.get(key)) is None:
            cast = cast_of(use_fp8, round_scale, use_ue8m0)
            plan = endpoint.remember(key, self._planner().dispatch(*inputs, capacity, num_experts, cast))
        start, launch, gpu, copies, origin = plan

        try:
            if copies:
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
        vars(out[2])["_deep_ep"] = origin, returns, hook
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
        try:
            origin, returns, dispatch_hook = handle[0]._deep_ep
        except (AttributeError, LookupError, TypeError):
            origin = None  # The planner says what is wrong.
        endpoint, given = self._endpoint, (x, topk_idx, topk_weights, out, wait_cost)
        if (plan := endpoint.plans.get(key := self._key_of(given, origin, not zero_copy))) is None:
            plan = endpoint.remember(key, self._planner().combine(*given, handle, zero_copy))
        start, launch, gpu, copies, device, specs = plan
        if zero_copy:
            if (origin.combine_input, device) not in self._combine_buffers:
                raise ValueError("zero_copy is True, but get_next_low_latency_combine_buffer has not been called")
            x = self._combine_buffers[origin.combine_input, device]
        if dispatch_hook is not None and dispatch_hook.pending is not None:
            dispatch_hook()  # The dispatch's receive writes the list of rows that this combine sends back.

        try:
            if out is None:
                (out,) = allocate(specs, device)
            if copies:
                x, topk_idx, topk_weights = _dense(x), topk_idx.contiguous(), topk_weights.contiguous()
            tensors = x, topk_idx, topk_weights, returns, out, wait_cost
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
    return rows if is_dense(rows) else rows.detach().clone(memory_format=torch.contiguous_format)
