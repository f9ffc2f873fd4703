"""`ElasticBuffer`, DeepEP's second interface. This file has its signatures and results, and `_plan` does the work."""

from __future__ import annotations

import torch
import torch.distributed as dist

from deep_ep._backends.base import Options
from deep_ep._backends.normal import OutputOptions, Payload, Route
from deep_ep._common import checks, limits, settings
from deep_ep._common.nodes import position
from deep_ep._common.torch_private import never_compiled
from deep_ep._plan import arguments
from deep_ep._plan.arguments import Rows
from deep_ep._plan.balancing import BalancingCalls
from deep_ep._plan.elastic import ElasticCalls, Routing
from deep_ep._plan.normal import Scheduling
from deep_ep._plan.redundancy import RedundancyCalls
from deep_ep._runtime.endpoint import Endpoint
from deep_ep.config import Config
from deep_ep.elastic import domains
from deep_ep.elastic.base import BufferBase
from deep_ep.elastic.handle import EPHandle, route_in
from deep_ep.events import EventHandle, EventOverlap

# The SMs of a call with `num_sms=0`, with and without `prefer_overlap_with_compute`. 16 SMs move several times the
# bytes that NVLink can carry, so 32 are faster only where GPU memory is the limit.
_SMS_BESIDE_COMPUTE, _SMS_ALONE = 16, 32
_QUEUE_PAIRS = 1  # What callers are told. NVSHMEM chooses its own queues.

_Dispatched = tuple[Rows, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]


class _Unset(int):
    """Marks a default time-out. `DEEP_EP_TIMEOUT` overrides a default, but not the same number from the caller."""


CPU_SECONDS, GPU_SECONDS = _Unset(300), _Unset(100)


class ElasticBuffer(BufferBase):
    """Sends tokens to the ranks that hold their experts, and brings the results back.

    All ranks of the group construct it together, and then make the same calls in the same order.

    The calls share some arguments. `num_sms` is how many SMs a call may occupy, or 0 to leave that to the buffer.
    `previous_event` is what it waits for instead of the current stream; it also waits for
    `previous_event_before_epilogue`. With `async_with_compute_stream` the current stream does not wait for the call;
    wait for the returned event before using the results. `allocate_on_comm_stream` and `num_qps` have no effect.
    """

    @never_compiled
    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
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
            group: A gloo or NCCL process group. On GPUs, the buffer belongs to the current device.
            num_bytes: The memory that rows stream through. By default `get_buffer_size_hint`.
            num_max_tokens_per_rank: The default of `dispatch`'s argument.
            allow_multiple_reduction: In an expanded combine, each rank adds up its rows of a token, and sends that sum
                rounded to the rows' type. Otherwise every row travels, which is slower and rounds once less.
            allow_hybrid_mode: Without it, the logical domain is reported as one node of all ranks.
            prefer_overlap_with_compute: Has calls with `num_sms=0` take fewer SMs.
            num_cpu_timeout_secs, num_gpu_timeout_secs: The buffer has only one time-out. If `timeout` is not given, it
                is the shortest value passed for these two.
            explicitly_destroy, backend, timeout: As for `Buffer`.

        The other arguments are kept as attributes, and have no effect. The order of rows is always deterministic.
        """
        hint = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        self.num_bytes = (
            hint if num_bytes is None else checks.integer("num_bytes", num_bytes, 0, limits.MAX_BUFFER_BYTES)
        )
        self.num_cpu_bytes = num_cpu_bytes
        self.num_max_tokens_per_rank, self.hidden, self.num_topk = num_max_tokens_per_rank, hidden, num_topk
        self.use_fp8_dispatch, self.deterministic = use_fp8_dispatch, deterministic
        self.allow_hybrid_mode, self.allow_multiple_reduction = allow_hybrid_mode, allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.sl_idx, self.num_allocated_qps = sl_idx, num_allocated_qps or _QUEUE_PAIRS
        self.num_cpu_timeout_secs, self.num_gpu_timeout_secs = num_cpu_timeout_secs, num_gpu_timeout_secs

        limits_given = {"num_cpu_timeout_secs": num_cpu_timeout_secs, "num_gpu_timeout_secs": num_gpu_timeout_secs}
        seconds = [
            settings.seconds(name, value) for name, value in limits_given.items() if not isinstance(value, _Unset)
        ]
        timeout = min(seconds, default=None) if timeout is None else timeout
        super().__init__(endpoint := Endpoint(group, Options(self.num_bytes), explicitly_destroy, backend, timeout))
        self.group, self.explicitly_destroy = group, explicitly_destroy
        self._calls = ElasticCalls(endpoint, sums_on_sender=bool(allow_multiple_reduction))
        self._redundancy = RedundancyCalls(endpoint, group)

        # DeepEP's names for the rank, and for the shape of the group.
        self.rank_idx, self.num_ranks = self.rank, self.group_size
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        logical_position = position(endpoint.id.node_of, self.rank) if allow_hybrid_mode else (0, self.rank)
        self.scaleout_rank_idx, self.scaleup_rank_idx = logical_position

    @never_compiled
    def dispatch(
        self,
        x: Rows,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> _Dispatched:
        """Sends each token once to every rank that has one of its experts.

        Args:
            x: `[tokens, hidden]` of any dtype, or a pair of one-byte values and their fp32 or int32 scales.
            topk_idx: int64 or int32 `[tokens, top-k]`; -1 is no expert. Each rank holds an equal, consecutive range of
                the experts.
            topk_weights: fp32 `[tokens, top-k]`, to travel with the tokens.
            cumulative_local_expert_recv_stats: int32 `[local experts]`. The call adds each expert's count to it.
            num_max_tokens_per_rank: The same on all ranks, but it may vary by call. By default the constructor's.
            expert_alignment: Rounds up the counts, and the first row of each expert in expanded results.
            handle: From an earlier dispatch, to take the same route again. It replaces `topk_idx` and the sizes, but
                not `do_expand`, which must be given again.
            do_handle_copy: If False the handle keeps `topk_idx` itself, which must then not change.
            do_cpu_sync: If False the host does not wait, so a CUDA graph can capture the call. The results then have
                room for the worst case, and the handle's tensors say how much of it is used.
            do_expand: Gives a row for each of a token's local experts, grouped by expert, and not one for the token.
            do_zero_padding: Zeroes the rows between experts.
            use_tma_aligned_col_major_sf: Returns the scales with strides (1, rows rounded up to 4).

        Returns:
            The rows, in the form of `x`, ordered by source rank and then token; their indices, local to this rank or
            -1, or None if expanded; their weights, one for each row if expanded; the handle; the
            event.
        """
        scheduling = Scheduling(
            self._num_sms(num_sms), previous_event, async_with_compute_stream, previous_event_before_epilogue
        )
        form = OutputOptions(bool(do_expand), bool(do_zero_padding), bool(use_tma_aligned_col_major_sf))
        if handle is not None:
            return self._cached_dispatch(x, topk_idx, topk_weights, handle, form, scheduling)
        routing = self._routing(num_experts, num_max_tokens_per_rank, expert_alignment, do_handle_copy, do_cpu_sync)
        planned = self._calls.planned_dispatch(
            x, topk_idx, topk_weights, cumulative_local_expert_recv_stats, routing, form
        )
        sent = self._calls.normal.dispatch(*planned, scheduling)
        return self._endpoint.finish(self._dispatch_results(*sent, scheduling))

    @never_compiled
    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each row to the token that it came from, and adds up each token's rows without weighting them.

        The sum is taken in fp32, biases first, then by rank and within it by column, and is rounded. With
        `allow_multiple_reduction`, the expanded rows of each rank are added up and rounded first. Across nodes, so are
        the rows of each node.

        Args:
            x: bf16, fp16 or fp32 rows, in the layout of the handle's dispatch. If that is expanded, there may be any
                number of rows, and `handle.recv_src_metadata` says which of them are used.
            topk_weights: fp32, shaped as that dispatch returns them. They are not multiplied in.
            bias: One or two tensors like the result.

        Returns:
            `[tokens, hidden]`; the weights `[tokens, top-k]`, each from its expert's rank and 0 for no expert, or
            None; the event.
        """
        scheduling = Scheduling(
            self._num_sms(num_sms), previous_event, async_with_compute_stream, previous_event_before_epilogue
        )
        out, event = self._calls.combine(x, route_in(handle), topk_weights, bias, scheduling)
        return self._endpoint.finish((out.rows, out.weights, event))

    @never_compiled
    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Makes the current stream wait until all ranks have come this far. With `with_cpu_sync` the host waits too."""
        self._calls.normal.barrier()
        if with_cpu_sync:
            self.check()

    @never_compiled
    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The high-priority stream that orders this buffer's calls, or None without CUDA."""
        return self._endpoint.comm_stream()

    @staticmethod
    @never_compiled
    def capture() -> EventHandle:
        """The point that the current stream has reached, for use as a `previous_event`."""
        return EventHandle()

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """A `num_bytes` that runs calls of any shape at full speed. Rows stream, so it depends only on the group."""
        ranks = checks.process_group(group).size()
        checks.integer("num_max_tokens_per_rank", num_max_tokens_per_rank, 0, limits.MAX_ROWS // ranks)
        checks.integer("hidden", hidden, 0, limits.MAX_HIDDEN)
        checks.integer("num_topk", num_topk, 0, limits.MAX_TOPK)
        return Config().get_nvl_buffer_size_hint(limits.MAX_HIDDEN, max(ranks, limits.MAX_TOPK))

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """The SMs that a call with `num_sms=0` takes. That follows `prefer_overlap_with_compute`, not the arguments."""
        return self._num_sms(0)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Always returns 1, because NVSHMEM chooses its own queues and `num_qps` has no effect."""
        return _QUEUE_PAIRS

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of nodes, and the number of ranks on this rank's node."""
        return domains.physical_size(self._endpoint.id.node_of, self.rank)

    def get_logical_domain_size(self) -> tuple[int, int]:
        """The physical size or, with `allow_hybrid_mode=False`, one domain that holds all ranks."""
        return self.get_physical_domain_size() if self.allow_hybrid_mode else (1, self.group_size)

    def _routing(
        self, experts: int | None, tokens: int | None, alignment: int | None, copies: bool, do_cpu_sync: bool | None
    ) -> Routing:
        """Fills in the defaults of `dispatch`."""
        most = self.num_max_tokens_per_rank if tokens is None else tokens
        return Routing(experts, most, 1 if alignment is None else alignment, bool(copies), do_cpu_sync in (None, True))

    def _dispatch_results(self, out: Payload, route: Route, event: EventOverlap, scheduling: Scheduling) -> _Dispatched:
        handle = EPHandle(self._endpoint.id, route, route.shape.local_experts * self.group_size, scheduling.num_sms)
        return arguments.rows_of(out), out.indices, out.weights, handle, event

    def _cached_dispatch(
        self,
        x: Rows,
        topk_idx: object,
        topk_weights: object,
        handle: EPHandle,
        form: OutputOptions,
        scheduling: Scheduling,
    ) -> _Dispatched:
        route = route_in(handle)
        if topk_idx is not None:
            raise ValueError("topk_idx was given; with a handle it must be None")
        out, event = self._calls.cached_dispatch(x, topk_weights, route, handle.num_expanded_tokens, form, scheduling)
        return self._endpoint.finish((arguments.rows_of(out), out.indices, out.weights, handle, event))

    def _layer_calls(self, layer: int, num_sms: int) -> BalancingCalls:
        """Returns the calls for a layer of `deep_ep.nn`."""
        return BalancingCalls(self._endpoint, self._calls, self._redundancy, layer, self._num_sms(num_sms))

    def _endpoints(self) -> list[Endpoint]:
        return [self._endpoint, *self._redundancy.endpoints()]

    def _num_sms(self, requested: object) -> int:
        automatic = _SMS_BESIDE_COMPUTE if self.prefer_overlap_with_compute else _SMS_ALONE
        return checks.integer("num_sms", requested, 0, limits.MAX_ROWS) or automatic
