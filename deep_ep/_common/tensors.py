"""Allocates outputs from torch's allocator, in less host time than `torch.empty` takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from deep_ep._common import torch_private

# Takes a size, strides and a dtype.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


class TensorSpec(NamedTuple):
    """Describes a tensor that is to be allocated."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def contiguous(cls, dtype: torch.dtype, *size: int) -> TensorSpec:
        return cls(size, torch.empty(size, device="meta").stride(), dtype)


def allocator_for(device: torch.device) -> Allocator:
    """Returns a function like `torch.empty_strided`. It is valid until the current GPU changes."""
    gpu = device.index  # None for a CPU tensor's device. Reading `device.type` would take seven times as long.
    if gpu is not None and gpu == torch_private.current_device():
        return torch_private.empty_on_current_gpu
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=device)


def allocate(specs: Iterable[TensorSpec], device: torch.device) -> list[torch.Tensor]:
    return list(itertools.starmap(allocator_for(device), specs))


def empty(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, for a vector or a matrix."""
    return allocator_for(device)(size, size[1:] + (1,), dtype)  # noqa: RUF005


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a CPU tensor's values on `device`. A copy from pinned memory does not wait for the GPU."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch reports a failed allocation as a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
