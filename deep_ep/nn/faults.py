"""Keeps the faults of a layer's calls with `max_rows` until the host raises them.

Such a call finds its faults on the device, where the host cannot see them without waiting. All ranks find the same
ones, and they must also raise in the same call, or some would leave the others in the middle of a step.
"""

from __future__ import annotations

import torch

from deep_ep import errors
from deep_ep._common import torch_private
from deep_ep._common.streams import await_stream, is_capturing


class Faults:
    """Holds the highest values of the faults from `LayerCalls.bounded_dispatch`, on the device and on the host."""

    @torch_private.outside_torch_modes()
    @torch.inference_mode(False)
    def __init__(self, ranks: int, device: torch.device) -> None:
        if is_capturing(device):  # Every replay would clear them again.
            raise errors.DeepEPError("a layer with max_rows must run once outside a CUDA graph before one captures it")
        self.device, on_gpu = device, device.type == "cuda"
        self._on_device = torch.zeros(2, ranks, dtype=torch.int64, device=device)
        self._on_host = torch.zeros(2, ranks, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self._copied = torch.cuda.Event() if on_gpu else None
        self._is_in_a_graph = False

    @torch_private.outside_torch_modes()
    def add(self, faults: torch.Tensor) -> None:
        torch.maximum(self._on_device, faults, out=self._on_device)
        self._on_host.copy_(self._on_device, non_blocking=True)
        if is_capturing(self.device):
            self._is_in_a_graph = True
        elif self._copied is not None:
            self._copied.record(torch.cuda.current_stream(self.device))

    @torch_private.outside_torch_modes()
    def raise_any(self) -> None:
        """Raises for the calls so far, once. It waits only until the last of them has begun its dispatch."""
        if is_capturing(self.device):
            return
        if self._copied is not None:
            await_stream(self._copied)
            if self._is_in_a_graph:  # No event tells of a replay.
                await_stream(torch.cuda.current_stream(self.device))
        rows, bad_ids = self._on_host.tolist()
        if not any(rows) and not any(bad_ids):
            return
        self._on_device.zero_()
        self._on_host.zero_()
        if bad_ranks := [rank for rank, count in enumerate(bad_ids) if count]:
            raise errors.ExpertIdError(
                f"topk_idx on {errors.name_ranks(bad_ranks)} had an expert id that is out of range or repeated, so the "
                "results of that call were NaN on all ranks"
            )
        raise errors.MaxRowsError(
            f"a batch had {max(rows)} rows for rank {rows.index(max(rows))}, which is more than its max_rows, so the "
            "results of that call were NaN on all ranks. Set max_rows higher, and repeat the step",
            max(rows),
        )
