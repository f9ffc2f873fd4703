"""`BufferAllocator`, and the alignments that DeepEP's callers ask for."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from deep_ep._common import checks, limits


def get_num_tma_alignment() -> int:
    """The bytes of which a redundant expert's tensor must be a multiple."""
    return limits.EXPERT_ALIGNMENT


def get_num_rdma_alignment() -> int:
    """The bytes to which `BufferAllocator` aligns each tensor: one cache line."""
    return 128


def get_num_allocation_alignment() -> int:
    """The bytes to which `BufferAllocator` rounds up its total."""
    return 2 << 20


class BufferAllocator:
    """Plans the tensors of a rank's spare slots. They get their memory from the `EPBuffer` that is given this plan."""

    def __init__(self) -> None:
        self.materialized = False
        self._planned: list[tuple[int, torch.Tensor]] = []  # With their offsets.
        self._end = 0

    @property
    def num_bytes(self) -> int:
        return limits.round_up(self._end, get_num_allocation_alignment())

    def allocate(self, shape: Sequence[int] | int, dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor on the meta device. `EPBuffer`'s constructor turns that same object into a real one."""
        self._check_unused()
        tensor = torch.empty(shape if isinstance(shape, Sequence) else (shape,), dtype=dtype, device="meta")
        offset = limits.round_up(self._end, get_num_rdma_alignment())
        self._end = checks.integer("the size of the plan", offset + tensor.nbytes, 0, limits.MAX_BUFFER_BYTES)
        self._planned.append((offset, tensor))
        return tensor

    def _check_unused(self) -> None:
        if self.materialized:
            raise ValueError("this BufferAllocator has already been given to a buffer; make a new one")

    @torch.inference_mode(False)
    def _materialize(self, zeros: torch.Tensor) -> None:
        memory, device = zeros.untyped_storage(), zeros.device
        for offset, tensor in self._planned:
            # Views would share one version counter, so autograd would take a write to one for a change of all.
            real = torch.empty(0, dtype=tensor.dtype, device=device)
            real.set_(memory, offset // tensor.itemsize, tensor.shape, tensor.stride())
            try:
                torch.utils.swap_tensors(tensor, real.requires_grad_(tensor.requires_grad))
            except RuntimeError as error:
                raise ValueError(
                    f"the allocator's tensor of shape {list(tensor.shape)} is in use, so it cannot be given memory. "
                    "Take views of it only after making the buffer"
                ) from error
        self.materialized, self._planned = True, []
