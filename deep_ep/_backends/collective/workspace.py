"""The buffer's memory on the collective backend: scratch space that rows stream through."""

from __future__ import annotations

import torch

from deep_ep._common.limits import round_up

# Larger rounds would not fit in the CPU's cache. Between GPUs, a round's cost is rather that of its Python calls.
_MAX_CPU_ROUND_BYTES, _MAX_GPU_ROUND_BYTES = 32 << 20, 256 << 20


class Workspace:
    """Holds `size` bytes on each device that calls use. They are allocated on first use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._memory: dict[torch.device, torch.Tensor] = {}

    def memory(self, device: torch.device) -> torch.Tensor:
        if device not in self._memory:
            # A tensor made in inference mode could not be written by later calls outside that mode.
            with torch.inference_mode(False):
                self._memory[device] = torch.empty(self.size, dtype=torch.uint8, device=device)
        return self._memory[device]

    def tokens_per_round(self, bytes_per_token: int, on_gpus: bool) -> int:
        """How many tokens fit in one round. All ranks get the same number, because they have agreed on all this."""
        return max(1, min(self.size, _MAX_GPU_ROUND_BYTES if on_gpus else _MAX_CPU_ROUND_BYTES) // bytes_per_token)


class Region(Workspace):
    """The low-latency region. No data passes through it on this backend.

    Its first bytes hold a nonzero mark, whose absence shows that the caller has zeroed the region.
    """

    _MARK_BYTES = 8

    def memory(self, device: torch.device) -> torch.Tensor:
        if device not in self._memory:
            super().memory(device)[: self._MARK_BYTES] = 1
        return self._memory[device]

    def mark(self) -> None:
        for memory in self._memory.values():
            memory[: self._MARK_BYTES] = 1

    def has_been_zeroed(self) -> bool:
        return not all(memory[: self._MARK_BYTES].any() for memory in self._memory.values())


class Arena:
    """Allocates matrices from the start of a workspace, one after another. A new arena reuses the same memory."""

    ALIGNMENT = 16

    def __init__(self, workspace: Workspace, device: torch.device) -> None:
        self._free = workspace.memory(device)

    def take(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        size = rows * columns * dtype.itemsize
        # The workspace is too small for a GPU's sums, and in a buffer without room for a row from each rank.
        if size > len(self._free):
            return self._free.new_empty(rows, columns, dtype=dtype)
        taken, self._free = self._free[:size], self._free[round_up(size, self.ALIGNMENT) :]
        return taken.view(dtype).view(rows, columns)
