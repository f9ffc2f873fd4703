"""`Buffer`'s low-latency mode, for decoding: fixed shapes, and no wait on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from deep_ep import checks, fp8, limits
from deep_ep.backends.low_latency import LowLatencyMode
from deep_ep.buffer import plans
from deep_ep.buffer.base import BufferBase
from deep_ep.endpoint import Rows
from deep_ep.events import EventOverlap
from deep_ep.shortcuts import allocate, current_stream

Handle = tuple[torch.Tensor, torch.Tensor, int, int, int]

_NOT_PLANNED = (AttributeError, LookupError, TypeError)  # New shapes, or arguments that have none.


class LowLatencyMethods(BufferBase):
    """Two arguments recur, and exclude each other. With `async_finish` a call runs on the communication stream; wait
    for its event. With `return_recv_hook` it only sends, and holds no SM until the hook is called; its results are
    valid after that. Two calls can be open at once, with their hooks in either order; a third completes the oldest.
    """

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` for calls of up to these sizes."""
        return plans.size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Rows, torch.Tensor, Handle, EventOverlap, Callable[[], None] | None]:
        """Gives each of this rank's experts a row for every token that names it, ordered by source rank, then token.

        Args:
            x: bf16 or fp16 `[tokens, hidden]`.
            topk_idx: int64 or int32 `[tokens, top-k]`; -1 is no expert.
            num_max_dispatch_tokens_per_rank: The capacity. It must be the same on all ranks, but may vary by call.
            cumulative_local_expert_recv_stats: int32 `[local experts]`, to add the counts to.
            dispatch_wait_recv_cost_stats: int64 `[ranks]`, to add the wait for each rank to: SM clock cycles, or on
                the collective backend nanoseconds.
            use_fp8: Casts to e4m3, with an fp32 scale for every 128 channels.
            round_scale: Rounds the scales up to powers of two.
            use_ue8m0: With `round_scale`, packs the biased exponents of four scales into each int32.

        Returns:
            `[local experts, ranks x capacity, hidden]`, with FP8 paired with its scales, in which rows are adjacent;
            each expert's number of rows (int32), past which the contents are undefined; the handle; the event; the
            hook or None. `handle[0]` has each row's token index, and `handle[1]` for each expert and source rank its
            first row << 32 | its count.
        """
        capacity = num_max_dispatch_tokens_per_rank
        totals, wait_cost = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        key = None
        try:
            key = (x.shape, x.dtype, x.device, topk_idx.shape, topk_idx.dtype, topk_idx.device,
                   capacity, num_experts, use_fp8, round_scale, use_ue8m0)  # fmt: skip
            plan = self._plans[key]
        except _NOT_PLANNED:
            plan = None
        if plan is None:
            cast = fp8.cast_of(use_fp8, round_scale, use_ue8m0)
            plan = self._remember(key, self._planner().dispatch(x, topk_idx, capacity, num_experts, cast))
        start, launch, gpu, origin = plan
        if totals is not None or wait_cost is not None:
            checks.optional_target(
                "cumulative_local_expert_recv_stats", totals, origin.shape.local_experts, torch.int32, x.device
            )
            checks.optional_target("dispatch_wait_recv_cost_stats", wait_cost, self.group_size, torch.int64, x.device)

        inputs = _dense(x), topk_idx.contiguous(), totals, wait_cost
        with self._scheduler.lock:
            call, out, returns = start(*inputs)
            event, hook = self._open_calls.run(
                launch, call, (self, inputs, out, returns), gpu, async_finish, return_recv_hook
            )
        # Callers unpack DeepEP's five items, so the rest of the handle hangs on the first.
        out[2]._deep_ep = origin, returns, hook
        handle = out[2], out[3], capacity, origin.shape.hidden, num_experts
        return (out[0], out[4]) if use_fp8 else out[0], out[1], handle, event, hook

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: tuple[Any, ...],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, EventOverlap, Callable[[], None] | None]:
        """Returns the experts' rows to their tokens, and takes each token's weighted sum.

        The sum is taken in fp32 in column order, skips -1 and masked ranks, and is rounded once.

        Args:
            x: bf16 or fp16, shaped like the dispatch's rows.
            topk_idx: As given to the dispatch; entries may since have become -1.
            topk_weights: fp32 `[tokens, top-k]`.
            use_logfmt: Has no effect: values always travel exactly.
            zero_copy: Takes the rows from `get_next_low_latency_combine_buffer(handle)`, and only checks `x`.
            out: A contiguous `[tokens, hidden]` to fill and return.
            combine_wait_recv_cost_stats: As for the dispatch.

        Returns:
            `[tokens, hidden]`; the event; the hook or None.
        """
        key = None
        try:
            origin, returns, dispatch_hook = handle[0]._deep_ep
            key = (x.shape, x.dtype, x.device, topk_idx.shape, topk_idx.dtype, topk_idx.device,
                   topk_weights.shape, topk_weights.dtype, topk_weights.device,
                   origin, zero_copy, out is None or (out.shape, out.dtype, out.device))  # fmt: skip
            plan = self._plans[key]
        except _NOT_PLANNED:
            plan = None
        if plan is None:
            plan = self._remember(key, self._planner().combine(x, topk_idx, topk_weights, handle, zero_copy, out))
        start, launch, gpu, device, blanks = plan
        if (wait_cost := combine_wait_recv_cost_stats) is not None:
            checks.optional_target("combine_wait_recv_cost_stats", wait_cost, self.group_size, torch.int64, device)
        if zero_copy:
            if (origin.combine_input, device) not in self._combine_buffers:
                raise ValueError("zero_copy is True, but get_next_low_latency_combine_buffer has not been called")
            x = self._combine_buffers[origin.combine_input, device]
        if out is None:
            (out,) = allocate(blanks, device)
        elif _dense(out) is not out:
            raise ValueError(f"out has strides {out.stride()}; it must be contiguous, and aligned to 16 bytes")
        if dispatch_hook is not None and dispatch_hook.pending is not None:
            dispatch_hook()  # Until then nobody knows which rows go back.

        tensors = _dense(x), topk_idx.contiguous(), topk_weights.contiguous(), returns, out, wait_cost
        with self._scheduler.lock:
            event, hook = self._open_calls.run(
                launch, start(*tensors), (self, tensors), gpu, async_finish, return_recv_hook
            )
        return out, event, hook

    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> torch.Tensor:
        """Where the experts are to write their rows for a combine with `zero_copy`.

        This is an ordinary tensor, made on first use for each shape and kept. It saves nothing here, since every
        combine sends straight from its `x`.
        """
        origin = self._planner().origin(handle)
        key = blank, device = origin.combine_input, origin.shape.device
        with self._scheduler.lock, torch.inference_mode(False):
            self._follow(device)  # An asynchronous combine may still be reading it.
            if key not in self._combine_buffers:
                (self._combine_buffers[key],) = allocate([blank], device)
            return self._combine_buffers[key]

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Resets low-latency mode, on all unmasked ranks together.

        It is needed only after the region has been used as scratch, after a failure, and for a rank to rejoin. Calls
        that are still open come to nothing. The sizes are only checked.
        """
        self._planner().check_room(num_max_dispatch_tokens_per_rank, hidden, num_experts)
        with self._scheduler.lock:
            self._in_order().clean()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank, or unmasks it. This rank neither sends to a masked one nor waits for it."""
        self._require_masks()
        ranks = [checks.integer("rank_to_mask", rank_to_mask, 0, self.group_size - 1)]
        with self._scheduler.lock:
            self._in_order().update_mask(ranks if mask else (), () if mask else ranks)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Fills an int32 `[ranks]` with 1 for each rank that this one has masked, and 0 for the others."""
        self._require_masks()
        status = checks.tensor("mask_status", mask_status, (self.group_size,))
        self._backend.accept("mask_status", status.device)
        checks.optional_target("mask_status", status, self.group_size, torch.int32, status.device)
        with self._scheduler.lock:
            self._in_order().query_mask(status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks every rank. One that has missed calls also needs `clean_low_latency_buffer` on all ranks."""
        self._require_masks()
        with self._scheduler.lock:
            self._in_order().update_mask(unmask=range(self.group_size))

    def _planner(self) -> plans.Planner:
        if not self.low_latency_mode:
            raise ValueError("low_latency_mode is False; make the buffer with low_latency_mode=True")
        return plans.Planner(self._backend, self._id, self.group_size, self.num_rdma_bytes)

    def _follow(self, device: torch.device) -> None:
        """Puts what is launched next on the current stream after the last low-latency call."""
        if device.type == "cuda":
            self._scheduler.continue_on(current_stream(device.index))

    def _in_order(self) -> LowLatencyMode:
        self._follow(self._backend.device)
        return self._backend.low_latency

    def _require_masks(self) -> None:
        if not self.enable_shrink:
            raise ValueError("enable_shrink is False; make the buffer with enable_shrink=True to use masks")
        self._planner().check_room(1, 8, self.group_size)


def _dense(rows: torch.Tensor) -> torch.Tensor:
    if rows.is_contiguous() and rows.data_ptr() % limits.ROW_ALIGNMENT == 0:
        return rows
    return rows.detach().clone(memory_format=torch.contiguous_format)
