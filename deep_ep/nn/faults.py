"""Keeps the first fault of a buffer's calls with `max_rows` until the host raises it.

Such a call finds its faults on the device, where the host cannot see them without waiting. All ranks find the same
ones, and they must also raise in the same call, or some would leave the others in the middle of a step.

Only the first fault counts, because its NaN makes the routers of all later layers choose the same few experts.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from deep_ep import errors
from deep_ep._common import torch_private
from deep_ep._common.streams import await_stream, is_capturing


class _Snapshot:
    """A copy of the record on the host, as it was in one layer's latest call."""

    def __init__(self, record: torch.Tensor) -> None:
        self.values = torch.zeros(len(record), dtype=record.dtype, device="cpu", pin_memory=record.is_cuda)
        self.copied = torch.cuda.Event() if record.is_cuda else None


class Faults:
    """The record is the result of `LayerCalls.bounded_dispatch`, flattened, and then the number of its layer."""

    @torch_private.outside_torch_modes()
    @torch.inference_mode(False)
    def __init__(self, ranks: int, device: torch.device) -> None:
        if is_capturing(device):  # Every replay would clear the record again.
            raise errors.DeepEPError("a layer with max_rows must run once outside a CUDA graph before one captures it")
        self.device, self._record = device, torch.zeros(2 * ranks + 1, dtype=torch.int64, device=device)
        self._dispatchers: dict[int, weakref.ref[Any]] = {}
        self._snapshots: dict[int, _Snapshot] = {}  # Those since the record was last cleared, by layer.
        self._is_in_a_graph = False

    @torch_private.outside_torch_modes()
    def add(self, faults: torch.Tensor, layer: int, dispatcher: weakref.ref[Any]) -> None:
        record, self._dispatchers[layer] = self._record, dispatcher
        new = torch.cat([faults.flatten(), faults.new_full((1,), layer)])
        torch.where(record[:-1].any(), record, new, out=record)
        if is_capturing(self.device):
            self._is_in_a_graph = True
            return
        with torch.inference_mode(False):
            snapshot = self._snapshots.get(layer) or self._snapshots.setdefault(layer, _Snapshot(record))
        snapshot.values.copy_(record, non_blocking=True)
        if snapshot.copied is not None:
            snapshot.copied.record(torch.cuda.current_stream(self.device))

    @torch_private.outside_torch_modes()
    def raise_before_call(self, layer: int) -> None:
        """Raises for the calls up to this layer's last, and waits only until that one has begun its dispatch.

        It never raises in a recomputation, since DDP and FSDP do not survive an exception in the backward pass.
        """
        if is_capturing(self.device) or torch_private.backward_pass_id() != -1:
            return
        if self._is_in_a_graph:  # No event tells of a replay.
            self.raise_any()
        elif (snapshot := self._snapshots.get(layer)) is not None:
            if snapshot.copied is not None:
                await_stream(snapshot.copied)
            self._raise_for(snapshot.values.tolist())

    @torch_private.outside_torch_modes()
    def raise_any(self) -> None:
        """Waits for the current stream, and raises for all calls so far."""
        if self._record.is_cuda:
            await_stream(torch.cuda.current_stream(self.device))
        self._raise_for(self._record.tolist())

    def _raise_for(self, record: list[int]) -> None:
        *faults, layer = record
        if not any(faults):
            return
        self._record.zero_()
        self._snapshots.clear()
        rows, bad_ids = faults[: len(faults) // 2], faults[len(faults) // 2 :]
        if bad_ranks := [rank for rank, count in enumerate(bad_ids) if count]:
            raise errors.ExpertIdError(
                f"topk_idx on {errors.name_ranks(bad_ranks)} had an expert id that is out of range or repeated, so the "
                "results of that call were NaN on all ranks"
            )
        raise errors.MaxRowsError(
            f"an earlier batch had {max(rows)} rows for rank {rows.index(max(rows))}, more than the max_rows of that "
            "call, so its results were NaN on all ranks. Raise max_rows on this error's `dispatcher`, and "
            "repeat the step",
            max(rows),
            self._dispatchers[layer](),
        )
