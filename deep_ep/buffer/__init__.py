"""`Buffer`, DeepEP's first interface. This file has its signatures and results, and `_plan` does the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep._backends.base import Options
from deep_ep._backends.native import loader
from deep_ep._common import checks, limits
from deep_ep._common.torch_private import never_compiled
from deep_ep._plan import arguments, low_latency_plans, views
from deep_ep._plan.arguments import Rows
from deep_ep._plan.buffer import BufferCalls
from deep_ep._plan.low_latency import LowLatencyCalls, LowLatencyHandle
from deep_ep._plan.normal import Scheduling
from deep_ep._runtime.endpoint import Endpoint
from deep_ep.buffer.handle import Handle, route_in
from deep_ep.config import Config
from deep_ep.events import EventHandle, EventOverlap

Dispatched = tuple[Rows, torch.Tensor | None, torch.Tensor | None, list[int] | None, Handle | None, EventOverlap]


class Buffer:
    """Sends tokens to the ranks that hold their experts, and brings the results back.

    All ranks of the group construct it together, and then make the same calls in the same order. It has two modes.

    Normal mode (`dispatch` and `combine`) is for training and prefill. It takes any number of tokens, on as few SMs as
    the caller allows. Its calls share three arguments:

    - `previous_event` is what the call waits for instead of the current stream.
    - With `async_finish` the current stream does not wait for the call. Wait for the returned event before using the
      results.
    - `allocate_on_comm_stream` has no effect. Results are safe to use and to drop on the current stream either way.

    Low-latency mode (`low_latency_dispatch` and `low_latency_combine`) is for decoding. Its results have fixed shapes,
    so the host never waits. Its calls share two arguments, of which at most one may be True:

    - With `async_finish` the call runs on the communication stream. Wait for the returned event.
    - With `return_recv_hook` the call only sends, and holds no SM until the returned hook is called. Its results are
      valid after that. Two calls in a row can be open, with their hooks in either order. A call that is still open
      two calls later is completed by that call.
    """

    num_sms: int = 20

    @never_compiled
    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """
        Args:
            group: A gloo or NCCL process group. On GPUs, the buffer belongs to the current device.
            num_nvl_bytes: Memory for `dispatch` and `combine`, through which any number of tokens can stream.
                `Config.get_nvl_buffer_size_hint` gives a good size.
            num_rdma_bytes: Memory for low-latency mode, as given by `get_low_latency_rdma_size_hint`.
            low_latency_mode: Allows the low-latency calls. The normal ones work either way.
            allow_nvlink_for_low_latency_mode: If False, a group that spans nodes sends all low-latency traffic through
                NVSHMEM, even within a node.
            explicitly_destroy: Says that `destroy` will be called; dropping the buffer without it then warns.
            enable_shrink: Allows masks, and has low-latency calls mask a rank that times out instead of failing.
            backend: "cuda", "nvshmem" or "collective". By default `DEEP_EP_BACKEND`, or else the fastest that works.
            timeout: Seconds to wait for a peer that gives no sign of life. By default `DEEP_EP_TIMEOUT`, or else 300.

        The other arguments are accepted for compatibility with DeepEP, and have no effect.
        """
        if group is None and comm is not None:
            raise TypeError(
                "comm= (an MPI communicator) is not supported; call torch.distributed.init_process_group, "
                "and pass torch.distributed.group.WORLD as group"
            )
        self.num_nvl_bytes = checks.integer("num_nvl_bytes", num_nvl_bytes, 0, limits.MAX_BUFFER_BYTES)
        self.num_rdma_bytes = checks.integer("num_rdma_bytes", num_rdma_bytes, 0, limits.MAX_BUFFER_BYTES)
        self.low_latency_mode = low_latency_mode
        self.enable_shrink = enable_shrink

        switches = map(bool, (enable_shrink, low_latency_mode, allow_nvlink_for_low_latency_mode))
        options = Options(self.num_nvl_bytes, self.num_rdma_bytes, *switches)
        self._endpoint = endpoint = Endpoint(group, options, explicitly_destroy, backend, timeout)
        self.group, self.rank, self.group_size = group, endpoint.rank, endpoint.ranks
        self.explicitly_destroy, self.timeout = explicitly_destroy, endpoint.timeout
        self.backend, self.uses_host_memory = endpoint.backend.name, endpoint.uses_host_memory
        self._normal = BufferCalls(endpoint)
        self._low_latency = LowLatencyCalls(endpoint)

    @never_compiled
    def destroy(self) -> None:
        """Frees the buffer once this rank's calls have ended, and raises any error of theirs that is not yet raised.

        It does not involve peers, and can be repeated.
        """
        try:
            self._endpoint.destroy()
        finally:
            if self._endpoint.scheduler.closed:
                self._low_latency.release()

    @never_compiled
    def check(self) -> None:
        """Waits for this rank's calls, and raises the error of any that failed after it had returned."""
        self._endpoint.check()

    @never_compiled
    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The high-priority stream that orders this buffer's calls, or None without CUDA."""
        return self._endpoint.comm_stream()

    @staticmethod
    @never_compiled
    def capture() -> EventOverlap:
        """The point that the current stream has reached, for use as a `previous_event`."""
        return EventOverlap(EventHandle())

    @staticmethod
    @never_compiled
    def is_sm90_compiled() -> bool:
        """Whether this build has kernels that use sm90's copy engine."""
        return bool(loader.core().has_sm90_features)

    @never_compiled
    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """A view of the buffer's own memory from byte `offset`: of shape `size`, or flat and to the end."""
        return views.view_memory(self._endpoint, dtype, size, offset, use_rdma_buffer)

    # Normal mode

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets how many SMs a `dispatch` or `combine` may occupy when it is given no `config`."""
        Buffer.num_sms = checks.integer("new_num_sms", new_num_sms)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        checks.integer("num_ranks", num_ranks, 1)
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Buffer.get_dispatch_config(num_ranks)

    @never_compiled
    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Works out where this rank's tokens go. No other rank takes part.

        Args:
            topk_idx: int64 or int32 `[tokens, top-k]`; -1 is no expert. Each rank holds an equal, consecutive range of
                the experts.

        Returns:
            Tokens per rank (int32 `[ranks]`); tokens per node (int32 `[nodes]`), or None unless the nvshmem backend
            joins several; tokens per expert (int32 `[experts]`); `is_token_in_rank` (bool `[tokens, ranks]`); the
            event.
        """
        layout, event = self._normal.layout(topk_idx, num_experts, previous_event, async_finish)
        return layout.per_rank, layout.per_node, layout.per_expert, layout.membership, event

    @never_compiled
    def dispatch(
        self,
        x: Rows,
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """Sends each token once to every rank that `is_token_in_rank` names.

        Args:
            x: `[tokens, hidden]` of any dtype, or a pair of one-byte values and their fp32 or int32 scales.
            handle: From an earlier dispatch, to take the same route again. It replaces the layout and top-k arguments.
            num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert: From `get_dispatch_layout`.
            topk_idx, topk_weights: `[tokens, top-k]`, to travel with the tokens. The weights are fp32.
            expert_alignment: Rounds up the returned counts. It does not change the rows.
            num_worst_tokens: Fixes the number of rows returned, so that the host need not wait and a CUDA graph can
                capture the call. Surplus rows have indices of -1, and the counts are an empty list.

        Returns:
            The rows, ordered by source rank and then token, in the form of `x`; their indices, local to this rank or
            -1; their weights, 0 where the index is -1; tokens per local expert; the handle; the event. Given a
            handle, all but the first and last are None.
        """
        when = Scheduling(self._num_sms(config), previous_event, async_finish)
        if handle is not None:
            out, event = self._normal.cached_dispatch(x, topk_idx, topk_weights, route_in(handle), when)
            return self._endpoint.finish((arguments.rows_of(out), None, None, None, None, event))

        alignment = checks.integer("expert_alignment", expert_alignment, 1)
        tensors = topk_idx, topk_weights, num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank
        out, route, event = self._normal.dispatch(x, tensors, num_worst_tokens, when)
        assert is_token_in_rank is not None
        counts = [*route.per_expert] if alignment == 1 else [limits.round_up(n, alignment) for n in route.per_expert]
        handle = Handle(
            route.rank_prefix, route, route.source_prefix, route.source_tokens, is_token_in_rank, self._endpoint.id
        )
        return self._endpoint.finish((arguments.rows_of(out), out.indices, out.weights, counts, handle, event))

    @never_compiled
    def combine(
        self,
        x: torch.Tensor,
        handle: tuple[Any, ...],
        topk_weights: torch.Tensor | None = None,
        bias: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each row to the token that it came from, and adds up each token's rows without weighting them.

        The sum is taken in fp32, biases first and then ranks in ascending order, and is rounded once. Across
        nodes, the rows of each node are added up and rounded first.

        Args:
            x: bf16, fp16 or fp32 `[rows, hidden]`, with a row for each that the handle's dispatch returned.
            topk_weights: fp32 `[rows, top-k]`. They are summed in the same way, not multiplied in.
            bias: One or two tensors like the result.

        Returns:
            `[tokens, hidden]`; the summed weights `[tokens, top-k]`, or None; the event.
        """
        when = Scheduling(self._num_sms(config), previous_event, async_finish)
        out, event = self._normal.combine(x, route_in(handle), topk_weights, bias, when)
        return self._endpoint.finish((out.rows, out.weights, event))

    # DeepEP picks between two pairs of methods by the group's shape. Here one pair serves every group.
    internode_dispatch = dispatch
    internode_combine = combine

    def _num_sms(self, config: object) -> int:
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"config is a {type(config).__name__}; it must be a deep_ep.Config or None")
        return min(checks.integer("num_sms", (config or self).num_sms), limits.MAX_ROWS)

    # Low-latency mode

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` for calls of up to these sizes."""
        return low_latency_plans.size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    @never_compiled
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
        *,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
    ) -> tuple[Rows, torch.Tensor, LowLatencyHandle, EventOverlap, Callable[[], None] | None]:
        """Gives each of this rank's experts a row for every token that names it, ordered by source rank, then token.

        Args:
            x: bf16 or fp16 `[tokens, hidden]`.
            topk_idx: int64 or int32 `[tokens, top-k]`; -1 is no expert.
            num_max_dispatch_tokens_per_rank: The capacity. It must be the same on all ranks, but may vary by call.
            cumulative_local_expert_recv_stats: int32 `[local experts]`. The call adds each expert's count to it.
            dispatch_wait_recv_cost_stats: int64 `[ranks]`. The call adds to it how long it waited for each rank, in SM
                clock cycles, or in nanoseconds on the collective backend.
            use_fp8: Casts to e4m3, with an fp32 scale for every 128 channels.
            round_scale: Rounds the scales up to powers of two.
            use_ue8m0: With `round_scale`, packs the biased exponents of four scales into each int32.
            use_nvfp4, x_global_scale: From SGLang's fork of DeepEP. `use_nvfp4` must be False, and the scale is unused.

        Returns:
            The rows, `[local experts, ranks x capacity, hidden]`, which with FP8 are paired with scales that are
            column-major for each expert; each expert's number of rows (int32), past which the contents are undefined;
            the handle; the event; the hook or None. `handle[0]` has each row's token index. `handle[1]` has, for each
            expert and source rank, the first row << 32 | the count.
        """
        if use_nvfp4:
            raise ValueError(
                "use_nvfp4 is True, but NVFP4 is not supported; pass use_nvfp4=False, with use_fp8 or without"
            )
        return self._low_latency.dispatch(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            use_fp8,
            round_scale,
            use_ue8m0,
            async_finish,
            return_recv_hook,
        )

    @never_compiled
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
        *,
        overlap: bool = False,
        packed_recv_count: torch.Tensor | None = None,
        comp_signal: torch.Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
        src_signals: torch.Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[torch.Tensor, EventOverlap, Callable[[], None] | None]:
        """Returns the experts' rows to their tokens, and takes each token's weighted sum.

        The sum is taken in fp32 in column order, skips -1 and masked ranks, and is rounded once.

        Args:
            x: bf16 or fp16, shaped like the dispatch's rows. The hidden size may differ, if the region has room.
            topk_idx: As given to the dispatch; entries may since have become -1.
            topk_weights: fp32 `[tokens, top-k]`.
            use_logfmt: Has no effect: values always travel exactly.
            zero_copy: Takes the rows from `get_next_low_latency_combine_buffer(handle)`, and only checks `x`.
            out: A contiguous `[tokens, hidden]` to fill and return.
            combine_wait_recv_cost_stats: As for the dispatch.
            overlap: From SGLang's fork of DeepEP. It must be False, and the keywords after it are then unused.

        Returns:
            `[tokens, hidden]`; the event; the hook or None.
        """
        if overlap:  # Ignoring it would send rows that the caller's GEMM has not finished writing.
            raise ValueError(
                "overlap is True, but overlapping the combine with a running GEMM is not supported; "
                "pass overlap=False, and call it after the GEMM"
            )
        return self._low_latency.combine(
            x,
            topk_idx,
            topk_weights,
            handle,
            zero_copy,
            async_finish,
            return_recv_hook,
            out,
            combine_wait_recv_cost_stats,
        )

    @never_compiled
    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> torch.Tensor:
        """Returns the tensor into which the experts write their rows for a combine with `zero_copy`.

        This is an ordinary tensor, made on first use for each shape and kept. It saves nothing here, since every
        combine sends straight from its `x`.
        """
        return self._low_latency.combine_buffer(handle)

    @never_compiled
    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Resets low-latency mode, on all unmasked ranks together.

        It is needed only after the region has been used as scratch, after a failure, and for a rank to rejoin. Calls
        that are still open return no data. The sizes are only checked.
        """
        self._low_latency.clean(num_max_dispatch_tokens_per_rank, hidden, num_experts)

    @never_compiled
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank, or unmasks it. This rank neither sends to a masked one nor waits for it."""
        self._low_latency.update_mask(rank_to_mask, mask)

    @never_compiled
    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Fills an int32 `[ranks]` with 1 for each rank that this one has masked, and 0 for the others."""
        self._low_latency.query_mask(mask_status)

    @never_compiled
    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks every rank. One that has missed calls also needs `clean_low_latency_buffer` on all ranks."""
        self._low_latency.clear_mask()
