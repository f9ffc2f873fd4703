"""What `Buffer`'s two modes share: the constructor's arguments, and the memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import checks, limits
from deep_ep.backends.base import Options
from deep_ep.buffer.hooks import OpenCalls
from deep_ep.endpoint import Endpoint
from deep_ep.events import EventHandle, EventOverlap


class BufferBase(Endpoint):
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
        self.num_nvl_bytes = checks.integer("num_nvl_bytes", num_nvl_bytes, 0, limits.MAX_BUFFER_BYTES)
        self.num_rdma_bytes = checks.integer("num_rdma_bytes", num_rdma_bytes, 0, limits.MAX_BUFFER_BYTES)
        self.low_latency_mode = low_latency_mode
        self.enable_shrink = enable_shrink

        switches = map(bool, (enable_shrink, low_latency_mode, allow_nvlink_for_low_latency_mode))
        options = Options(self.num_nvl_bytes, self.num_rdma_bytes, *switches)
        super().__init__(group, options, explicitly_destroy, backend, timeout)
        self._open_calls = OpenCalls(self._scheduler)
        self._combine_buffers: dict[object, torch.Tensor] = {}

    def destroy(self) -> None:
        """Frees the buffer once this rank's calls have ended. It does not involve peers, and can be repeated."""
        super().destroy()
        self._open_calls = OpenCalls(self._scheduler)
        self._combine_buffers.clear()

    @staticmethod
    def capture() -> EventOverlap:
        """The point that the current stream has reached, for use as a `previous_event`."""
        return EventOverlap(EventHandle())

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
