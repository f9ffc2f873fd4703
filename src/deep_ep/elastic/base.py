"""`ElasticBuffer`'s constructor, and the questions that frameworks ask of it."""

from __future__ import annotations

import torch
import torch.distributed as dist

from deep_ep import checks, limits, settings
from deep_ep.backends.base import Call, Options
from deep_ep.backends.signature import Operation, Signature
from deep_ep.config import Config
from deep_ep.endpoint import Endpoint, process_group
from deep_ep.events import EventHandle

# Sixteen move several times what NVLink carries. Twice as many help where memory is the limit.
_SMS_BESIDE_COMPUTE, _SMS_ALONE = 16, 32


class _Unset(int):
    """A default of DeepEP's, which gives way to `DEEP_EP_TIMEOUT` where the same number from the caller would not."""


_CPU_SECONDS, _GPU_SECONDS = _Unset(300), _Unset(100)


class ElasticBase(Endpoint):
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
        num_cpu_timeout_secs: float = _CPU_SECONDS,
        num_gpu_timeout_secs: float = _GPU_SECONDS,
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
            prefer_overlap_with_compute: Has calls with `num_sms=0` take fewer SMs.
            num_cpu_timeout_secs, num_gpu_timeout_secs: There is one time-out: `timeout`, or else the shorter of those
                of these two that are given.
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
        self.sl_idx, self.num_allocated_qps = sl_idx, num_allocated_qps
        self.num_cpu_timeout_secs, self.num_gpu_timeout_secs = num_cpu_timeout_secs, num_gpu_timeout_secs

        limits_given = {"num_cpu_timeout_secs": num_cpu_timeout_secs, "num_gpu_timeout_secs": num_gpu_timeout_secs}
        seconds = [
            settings.seconds(name, value) for name, value in limits_given.items() if not isinstance(value, _Unset)
        ]
        timeout = min(seconds, default=None) if timeout is None else timeout
        super().__init__(group, Options(self.num_bytes), explicitly_destroy, backend, timeout)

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
        ranks = process_group(group).size()
        checks.integer("num_max_tokens_per_rank", num_max_tokens_per_rank, 0, limits.MAX_ROWS // ranks)
        checks.integer("hidden", hidden, 0, limits.MAX_HIDDEN)
        checks.integer("num_topk", num_topk, 0, limits.MAX_TOPK)
        return Config().get_nvl_buffer_size_hint(limits.MAX_HIDDEN, max(ranks, limits.MAX_TOPK))

    @staticmethod
    def capture() -> EventHandle:
        """The point that the current stream has reached, for use as a `previous_event`."""
        return EventHandle()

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
        """1: NVSHMEM chooses its own queues, and `num_qps` has no effect."""
        return 1

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of nodes, and of ranks on this one."""
        node_of = self._backend.node_of
        return max(node_of) + 1, node_of.count(node_of[self.rank])

    def get_logical_domain_size(self) -> tuple[int, int]:
        """The same: tokens always enter a node through a gateway."""
        return self.get_physical_domain_size()

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Holds up the current stream until all ranks have come this far; `with_cpu_sync`, the host too."""
        backend = self._backend
        backend.accept("the barrier", backend.device)
        with self._scheduler.turn(backend.device, None, False), backend.communicating("barrier"):
            nothing = backend.normal.layout(
                torch.empty(0, 1, dtype=torch.int64, device=backend.device), self.group_size
            )
            backend.normal.route(Call(Signature(Operation.BARRIER), 1), nothing, None, capacity=1)
        if with_cpu_sync:
            self.check()

    def _num_sms(self, requested: object) -> int:
        automatic = _SMS_BESIDE_COMPUTE if self.prefer_overlap_with_compute else _SMS_ALONE
        return checks.integer("num_sms", requested, 0, limits.MAX_ROWS) or automatic
