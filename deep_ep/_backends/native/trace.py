"""The ring of trace records that kernels write in GPU memory, and that the host reads through a pinned copy."""

from __future__ import annotations

from typing import Any

import torch

from deep_ep.tracing.ring import Array, TraceRing


class DeviceTraceRing(TraceRing):
    """The ring's memory comes from torch's allocator, so any thread can free it without waiting for the GPU."""

    def __init__(self, module: Any, ranks: int, device: torch.device) -> None:
        self._memory = torch.zeros(self.bytes(ranks), dtype=torch.uint8, device=device)
        self._mirror = torch.empty(self.bytes(ranks), dtype=torch.uint8, device="cpu", pin_memory=True)
        super().__init__(ranks, self._mirror.numpy())
        self.address = self._memory.data_ptr()
        self._reader = module.DeviceReader(device.index)
        torch.cuda.current_stream(device).synchronize()  # Other streams must find the ring already zeroed.

    def _refresh(self, part: Array) -> None:
        """Copies from the GPU the bytes that `part`, a view of the pinned copy, stands for."""
        if part.nbytes:
            self._reader.copy(part.ctypes.data, self.address + part.ctypes.data - self._mirror.data_ptr(), part.nbytes)
