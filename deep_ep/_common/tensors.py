"""Allocates outputs from torch's allocator, in less host time than `torch.empty` takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from deep_ep._common import torch_private


class TensorSpec(NamedTuple):
    """Describes a tensor that is to be allocated."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def contiguous(cls, dtype: torch.dtype, *size: int) -> TensorSpec:
        return cls(size, torch.empty(size, device="meta").stride(), dtype)


def _is_current_gpu(device: torch.device) -> bool:
    gpu = device.index  # None for a CPU tensor's device. Reading `device.type` would take seven times as long.
    return gpu is not None and gpu == torch_private.current_device()


def allocate(specs: Iterable[TensorSpec], device: torch.device) -> list[torch.Tensor]:
    if _is_current_gpu(device):
        return list(itertools.starmap(torch_private.empty_on_current_gpu, specs))
    return [torch.empty_strided(size, stride, dtype=dtype, device=device) for size, stride, dtype in specs]


def empty(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, for a vector or a matrix."""
    if _is_current_gpu(device):
        return torch_private.empty_on_current_gpu(size, (*size[1:], 1), dtype)
    return torch.empty(size, dtype=dtype, device=device)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch reports a failed allocation as a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
