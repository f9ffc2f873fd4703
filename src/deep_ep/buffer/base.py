"""What `Buffer`'s two modes share: construction, memory, streams and the end."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import checks, limits, settings, topology
from deep_ep.backends.base import Backend, Options
from deep_ep.buffer.hooks import OpenCalls
from deep_ep.buffer.lifetime import Lease
from deep_ep.errors import destroyed
from deep_ep.events import EventHandle, EventOverlap
from deep_ep.mailbox import Mailbox
from deep_ep.streams import Scheduler

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # A tensor, or FP8 values and their scales.


class BufferBase:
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
            explicitly_destroy: Says that `destroy` will be called; it is then a warning to drop the buffer without.
            enable_shrink: Allows masks, and has low-latency calls mask a rank that times out instead of failing.
            backend: "cuda", "nvshmem" or "collective". By default `DEEP_EP_BACKEND`, or else the fastest that works.
            timeout: Seconds that any wait for a peer may last. By default `DEEP_EP_TIMEOUT`, or else 300.

        The other arguments are accepted for DeepEP's sake, and have no effect.
        """
        if group is None and comm is not None:
            raise TypeError(
                "comm= (an MPI communicator) is not supported; call torch.distributed.init_process_group, "
                "and pass torch.distributed.group.WORLD as group"
            )
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}; it must be a torch.distributed.ProcessGroup that this rank is in")
        self.group = group
        self.rank: int = group.rank()
        self.group_size: int = group.size()
        self.num_nvl_bytes = checks.integer("num_nvl_bytes", num_nvl_bytes, 0, limits.MAX_BUFFER_BYTES)
        self.num_rdma_bytes = checks.integer("num_rdma_bytes", num_rdma_bytes, 0, limits.MAX_BUFFER_BYTES)
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self.timeout = settings.timeout(timeout)

        switches = map(bool, (enable_shrink, low_latency_mode, allow_nvlink_for_low_latency_mode))
        options = Options(self.num_nvl_bytes, self.num_rdma_bytes, *switches)
        chosen = topology.open_backend(Mailbox(group, self.timeout), settings.backend(backend), options)
        self.backend = chosen.name
        self._id = object()
        self._scheduler = Scheduler()
        self._open_calls = OpenCalls(self._scheduler)
        self._plans: dict[object, Any] = {}  # Of low-latency calls, by their arguments' shapes.
        self._combine_buffers: dict[object, torch.Tensor] = {}
        self._lease = Lease(chosen, self._scheduler)
        weakref.finalize(self, self._lease.drop, explicitly_destroy).atexit = False

    def destroy(self) -> None:
        """Frees the buffer once this rank's calls have ended. It does not involve peers, and can be repeated."""
        self._plans.clear()
        self._lease.end()
        self._open_calls = OpenCalls(self._scheduler)
        self._combine_buffers.clear()

    def check(self) -> None:
        """Waits for this rank's calls, and raises the error of any that failed after it had returned."""
        backend = self._backend
        self._scheduler.synchronize()
        backend.raise_failure()
        backend.low_latency.raise_failure()
        backend.raise_bad_expert()

    @staticmethod
    def capture() -> EventOverlap:
        """The point that the current stream has reached, for use as a `previous_event`."""
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The high-priority stream that orders this buffer's calls, or None without CUDA."""
        device = self._backend.device
        return self._scheduler.comm_stream(device.index).stream if device.type == "cuda" else None

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """A view of the buffer's own memory from byte `offset`: of shape `size`, or flat and to the end."""
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype is {dtype!r}; it must be a torch.dtype")
        if size is not None and not isinstance(size, Sequence):
            raise TypeError(f"size is {size!r}; it must be a shape, such as (4, 8), or None")
        total = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        offset = checks.integer("offset", offset, 0, total)
        if offset % dtype.itemsize:
            raise ValueError(f"offset is {offset}; for {dtype} it must be a multiple of {dtype.itemsize}")
        shape = [(total - offset) // dtype.itemsize] if size is None else [checks.integer("size", n) for n in size]
        end = offset + math.prod(shape) * dtype.itemsize
        if end > total:
            raise ValueError(f"size is {shape}, which at offset {offset} needs {end} bytes; the buffer has {total}")
        if end == offset:
            return torch.empty(shape, dtype=dtype, device=self._backend.device)
        return self._backend.memory(use_rdma_buffer)[offset:end].view(dtype).view(shape)

    @property
    def _backend(self) -> Backend:
        if self._lease.backend is None:
            raise destroyed()
        return self._lease.backend
