"""Gives callers a buffer's own memory as a tensor, which frameworks use as scratch space between calls."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from deep_ep._common import checks
from deep_ep._runtime.endpoint import Endpoint


def view_memory(
    endpoint: Endpoint, dtype: torch.dtype, size: Sequence[int] | None, offset: int, use_rdma_buffer: bool
) -> torch.Tensor:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}; it must be a torch.dtype")
    if size is not None and not isinstance(size, Sequence):
        raise TypeError(f"size is {size!r}; it must be a shape, such as (4, 8), or None")
    total = endpoint.options.num_rdma_bytes if use_rdma_buffer else endpoint.options.num_nvl_bytes
    offset = checks.integer("offset", offset, 0, total)
    if offset % dtype.itemsize:
        raise ValueError(f"offset is {offset}; for {dtype} it must be a multiple of {dtype.itemsize}")
    shape = [(total - offset) // dtype.itemsize] if size is None else [checks.integer("size", n) for n in size]
    end = offset + math.prod(shape) * dtype.itemsize
    if end > total:
        raise ValueError(f"size is {shape}, which at offset {offset} needs {end} bytes; the buffer has {total}")
    if end == offset:
        return torch.empty(shape, dtype=dtype, device=endpoint.backend.device)
    return endpoint.backend.memory(use_rdma_buffer)[offset:end].view(dtype).view(shape)
