"""`EPBuffer`, which is `ElasticBuffer` as DeepEP 2.5 has it. This file has the signatures that differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep._backends.normal import OutputOptions
from deep_ep._common import checks, limits, torch_private
from deep_ep._common.torch_private import never_compiled
from deep_ep._plan import arguments
from deep_ep._plan.arguments import Rows
from deep_ep._plan.normal import Scheduling
from deep_ep.elastic.allocator import BufferAllocator
from deep_ep.elastic.buffer import CPU_SECONDS, GPU_SECONDS, ElasticBuffer
from deep_ep.elastic.handle import EPHandle, route_in
from deep_ep.events import EventHandle, EventOverlap


class EPBuffer(ElasticBuffer):
    """An `ElasticBuffer` whose calls can put off their results, and which moves the weights of redundant experts.

    With `defer_epilogue=True`, which needs `async_with_compute_stream=True`, a call returns only its event, and the
    host does not wait. The event's first `wait()` returns the other results.
    """

    @never_compiled
    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = CPU_SECONDS,
        num_gpu_timeout_secs: float = GPU_SECONDS,
        explicitly_destroy: bool = False,
        *,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """
        Args:
            lb_allocation_plan_or_num_bytes: The tensors of a `BufferAllocator` become real, and zero, on the buffer's
                device. A number reserves that many bytes to stage other tensors in. It must be the same on all ranks.

        The other arguments are those of `ElasticBuffer`.
        """
        if isinstance(plan := lb_allocation_plan_or_num_bytes, BufferAllocator):
            plan._check_unused()
            self.num_lb_bytes = plan.num_bytes
        else:
            self.num_lb_bytes = checks.integer("lb_allocation_plan_or_num_bytes", plan, 0, limits.MAX_BUFFER_BYTES)
        super().__init__(
            group,
            num_bytes,
            0,
            num_max_tokens_per_rank,
            hidden,
            num_topk,
            use_fp8_dispatch,
            deterministic,
            allow_hybrid_mode,
            allow_multiple_reduction,
            prefer_overlap_with_compute,
            sl_idx or 0,
            num_allocated_qps,
            num_cpu_timeout_secs,
            num_gpu_timeout_secs,
            explicitly_destroy,
            backend=backend,
            timeout=timeout,
        )
        if isinstance(plan, BufferAllocator):
            plan._materialize(self._redundancy.memory_for_slots(self.num_lb_bytes))
        elif self.num_lb_bytes:
            self._redundancy.reserve(self.num_lb_bytes)

    @never_compiled
    def dispatch(  # type: ignore[override]
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """As `ElasticBuffer.dispatch`. By default the handle keeps `topk_idx` itself, and is refused if that changes.

        A deferred call that needs its counts sends only those at once. It moves its rows at the first wait, or before
        the buffer's next call, so its tensors must not change until then. Errors that are found meanwhile, such as
        `ExpertIdError`, come from that wait.
        """
        _check_deferral(defer_epilogue, async_with_compute_stream)
        scheduling = Scheduling(self._num_sms(num_sms), previous_event, async_with_compute_stream)
        form = OutputOptions(bool(do_expand), bool(do_zero_padding), bool(use_tma_aligned_col_major_sf))
        if handle is not None:
            *results, event = self._cached_dispatch(x, topk_idx, topk_weights, _unchanged(handle), form, scheduling)
        else:
            routing = self._routing(num_experts, num_max_tokens_per_rank, expert_alignment, do_handle_copy, do_cpu_sync)
            totals = cumulative_local_expert_recv_stats
            planned = self._calls.planned_dispatch(x, topk_idx, topk_weights, totals, routing, form)
            if defer_epilogue and routing.do_cpu_sync:
                event, move_rows = self._calls.normal.deferred_dispatch(*planned, scheduling)
                version = torch_private.version_of(cast(Tensor, topk_idx))

                def finish() -> tuple[Any, ...]:
                    *tensors, new_handle, moved = self._dispatch_results(*move_rows(), scheduling)
                    moved.current_stream_wait()
                    if new_handle.topk_idx is topk_idx:
                        new_handle._topk_version = version
                    results = self._endpoint.finish((*tensors, new_handle))
                    _unchanged(new_handle)
                    return results

                event.register_hook_after_wait(finish)
                return event
            sent = self._calls.normal.dispatch(*planned, scheduling)
            *results, event = self._endpoint.finish(self._dispatch_results(*sent, scheduling))
        if not defer_epilogue:
            return (*results, event)
        event.register_hook_after_wait(lambda: tuple(results))
        return event

    @never_compiled
    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """As `ElasticBuffer.combine`. A deferred call adds `bias` to the rounded sum, at the first wait."""
        _check_deferral(defer_epilogue, async_with_compute_stream)
        when = num_sms, num_qps, previous_event, None, async_with_compute_stream
        if not defer_epilogue:
            return super().combine(x, _unchanged(handle), topk_weights, bias, *when)
        rows = checks.tensor("x", x, ("rows", "hidden"), arguments.SUMMABLE_TYPES)
        biases = arguments.biases(bias, rows, route_in(handle).shape.tokens)
        sums, weights, event = super().combine(x, _unchanged(handle), topk_weights, None, *when)

        @torch.no_grad()
        def add_biases() -> tuple[Tensor, Tensor | None]:
            return sum(biases, sums.float()).to(sums.dtype) if biases else sums, weights

        event.register_hook_after_wait(add_biases)
        return event

    @never_compiled
    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Tensor | Sequence[Tensor],
        expert_weights: Tensor | Sequence[Tensor],
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: EventHandle | None = None,
    ) -> EventOverlap:
        """Copies experts into the spare slots that the mapping gives them. All ranks of the group must call it.

        Args:
            redundant_expert_weights: Contiguous `[slots, ...]`, or a list of such tensors. Unused slots do not change.
            expert_weights: Contiguous `[local experts, ...]`, or a list as long as the first. An expert must have as
                many bytes as a slot, and a multiple of 32. The bytes are copied as they are, whatever the two dtypes.
            redundancy_mapping: int32 `[ranks on this node, slots]`, equal on those ranks: the expert that each slot
                holds, or -1. Experts are numbered within the node. `BalancePlan.redundancy_mapping` gives one.

        Returns:
            The event to wait for, before the results are read or the inputs are changed. The host does not wait.
        """
        self._calls.normal.finish_deferred()
        when = Scheduling(self._num_sms(num_sms), previous_event, True)
        return self._redundancy.prefetch_weights(redundant_expert_weights, expert_weights, redundancy_mapping, when)

    @never_compiled
    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensor,
        expert_grads: Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: EventHandle | None = None,
    ) -> EventOverlap:
        """Adds the gradient in each used slot to that of its expert. The rest is as for `lb_prefetch_weights`.

        It takes two tensors, and no lists. Both are bf16, fp16 or fp32, with a multiple of 8 elements for an expert.
        The slots are not zeroed. Sums are taken in fp32: first the expert's own gradient, and then the slots by rank
        and slot.
        """
        self._calls.normal.finish_deferred()
        when = Scheduling(self._num_sms(num_sms), previous_event, True)
        return self._redundancy.reduce_grads(redundant_expert_grads, expert_grads, redundancy_mapping, when)

    def lb_get_theoretical_num_sms(self) -> int:
        """The SMs that the two calls above take with `num_sms=0`."""
        return self._num_sms(0)

    @never_compiled
    def check(self) -> None:
        """Waits for this rank's calls, and raises the error of any that failed after it had returned."""
        self._calls.normal.finish_deferred()
        super().check()

    @never_compiled
    def destroy(self) -> None:
        """As `ElasticBuffer.destroy`, except that a deferred dispatch first moves its rows, which needs the peers."""
        try:
            self._calls.normal.finish_deferred()
        finally:
            super().destroy()

    def _num_sms(self, requested: object) -> int:
        return limits.round_up(super()._num_sms(requested), 2)


def _check_deferral(defer_epilogue: bool, asynchronous: bool) -> None:
    if defer_epilogue and not asynchronous:
        raise ValueError("defer_epilogue is True, which needs async_with_compute_stream=True")


def _unchanged(handle: EPHandle) -> EPHandle:
    route_in(handle)
    if torch_private.version_of(handle.topk_idx) != handle._topk_version:
        raise ValueError("topk_idx has been changed in place since the handle's dispatch; change a copy of it instead")
    return handle
