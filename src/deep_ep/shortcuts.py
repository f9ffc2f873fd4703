"""Quicker ways into torch, the ones that its own compiler's generated code takes.

A low-latency call has a few microseconds of host time to spend, and `torch.empty` or `torch.cuda.current_stream` alone
would take them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch


class StreamHandle(int):
    """A `cudaStream_t` as native code takes it. There is one object for each stream, so `is` compares them."""

    stream: torch.cuda.Stream
    gpu: int


_handles: dict[tuple[int, int], StreamHandle] = {}


def handle_of(stream: torch.cuda.Stream) -> StreamHandle:
    handle = StreamHandle(stream.cuda_stream)
    handle.stream, handle.gpu = stream, stream.device_index
    return _handles.setdefault((stream.device_index, stream.cuda_stream), handle)


def current_stream(device_index: int | None = None) -> StreamHandle:
    index = torch._C._cuda_getDevice() if device_index is None else device_index
    handle = _handles.get((index, torch._C._cuda_getCurrentRawStream(index)))
    return handle_of(torch.cuda.current_stream(index)) if handle is None else handle


# `torch.cuda.Event` without its wrappers in Python. In a build of torch without CUDA it is a class that cannot be made.
Event = torch._C._CudaEventBase


class Blank(NamedTuple):
    """A tensor to be allocated."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def contiguous(cls, dtype: torch.dtype, *size: int) -> Blank:
        return cls(size, torch.empty(size, device="meta").stride(), dtype)


# It allocates on the current GPU.
_empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def _is_current_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and device.index == torch._C._cuda_getDevice()


def allocate(blanks: Iterable[Blank], device: torch.device) -> list[torch.Tensor]:
    if _is_current_gpu(device):
        return list(itertools.starmap(_empty_on_gpu, blanks))
    return [torch.empty_strided(size, stride, dtype=dtype, device=device) for size, stride, dtype in blanks]


def empty(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, for a vector or a matrix."""
    if _is_current_gpu(device):
        return _empty_on_gpu(size, (*size[1:], 1), dtype)
    return torch.empty(size, dtype=dtype, device=device)
