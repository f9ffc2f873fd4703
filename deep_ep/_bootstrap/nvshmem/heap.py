"""Allocates windows from NVSHMEM's symmetric heap, in which a block has the same offset on every rank."""

from __future__ import annotations

import itertools
import math
import os
import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from deep_ep._bootstrap.group import Bootstrap
from deep_ep._bootstrap.nvshmem import environment
from deep_ep._common.limits import round_up
from deep_ep.errors import DeepEPError

_MOST_FREED_AT_ONCE = 200  # The numbers of this many blocks fit in one result of `Bootstrap.run_on_all`.
_ALIGNMENT = 512  # NVSHMEM adds this to a request when it grows the heap for it.


def _growth_step() -> int:
    """Returns the multiple of bytes by which the heap grows, or 0 if its size is fixed."""
    if environment.is_on("NVSHMEM_DISABLE_CUDA_VMM"):
        return 0
    given = re.match(r"\s*(\d+\.?\d*)([kmgt]?)", os.environ.get("NVSHMEM_CUMEM_GRANULARITY", "").lower())
    return math.ceil(float(given[1]) * 1024 ** " kmgt".index(given[2] or " ")) if given else 512 << 20


def _largest_gap(blocks: Iterable[range], end: int) -> int:
    """Returns the most free bytes in a row between these blocks, or between the last of them and `end`."""
    ordered = sorted([*blocks, range(end, end)], key=lambda block: block.start)
    return max(after.start - before.stop for before, after in itertools.pairwise(ordered))


class Block:
    def __init__(self, bindings: Any, address: int) -> None:
        self._bindings, self._address = bindings, address

    def address_on(self, pe: int) -> int:
        """Returns where that PE's copy of the block is mapped in this process, or 0 if it is not mapped."""
        return self._bindings.ptr(self._address, pe)


class Heap:
    def __init__(self, bindings: Any, gpu: int) -> None:
        """All ranks must make it together, while the variables that NVSHMEM was started with are still set."""
        self._bindings, self._gpu, self._step = bindings, gpu, _growth_step()
        probe = bindings.malloc(1)
        self._probe = Block(bindings, probe)  # Lets `maps` test whether a PE's memory is mapped.
        self._numbers = itertools.count(1)
        self._blocks = {0: range(probe, probe + 1)}  # The addresses of each block, by its number.
        self._unused: set[int] = set()  # The numbers of the blocks that this rank has dropped but not yet freed.
        self._end = probe + 1  # The heap reaches at least this far, since NVSHMEM never gives memory back to the GPU.

    def maps(self, pe: int) -> bool:
        """Whether that PE's memory is mapped in this process, so that kernels can access it directly."""
        return bool(self._probe.address_on(pe))

    def unused(self) -> list[int]:
        """Returns the numbers of blocks that this rank has dropped."""
        return sorted(self._unused.copy())[:_MOST_FREED_AT_ONCE]

    def free(self, numbers: Iterable[int]) -> None:
        """Frees blocks that every rank has dropped. All ranks must call it."""
        for number in sorted(numbers):
            self._unused.remove(number)
            self._bindings.free(self._blocks.pop(number).start)

    def allocate(self, bootstrap: Bootstrap, size: int) -> Block:
        """Allocates a block. All ranks must call it."""
        bootstrap.run_on_all(lambda: self._check_room(size, bootstrap.sharers))
        address = self._bindings.malloc(size)
        bootstrap.run_on_all(lambda: _check_allocated(address, size))

        number, block = next(self._numbers), Block(self._bindings, address)
        self._blocks[number], self._end = range(address, address + size), max(self._end, address + size)
        weakref.finalize(block, self._unused.add, number)
        return block

    def _check_room(self, size: int, sharers: int) -> None:
        """Raises if the heap must grow and cannot. If NVSHMEM ran out on one rank, the others would hang."""
        if not self._step or size <= _largest_gap(self._blocks.values(), self._end):
            return
        growth = round_up(size + _ALIGNMENT, self._step) * sharers  # It grows by the whole request.
        _check_growth(self._gpu, growth, f"could not allocate a window of {size} bytes")


def check_room_to_start(gpu: int, sharers: int) -> None:
    """Raises unless the GPU has room for the heap's first step. NVSHMEM crashes if it runs out of memory there."""
    _check_growth(gpu, _growth_step() * sharers, "there is too little GPU memory")


def _check_growth(gpu: int, growth: int, problem: str) -> None:
    if growth > torch.cuda.mem_get_info(gpu)[0]:
        torch.cuda.empty_cache()
    if growth > (free := torch.cuda.mem_get_info(gpu)[0]):
        raise DeepEPError(f"{problem}: NVSHMEM's heap would grow by {growth}, and the GPU has {free} free")


def _check_allocated(address: int, size: int) -> None:
    if not address:
        raise DeepEPError(f"could not allocate a window of {size} bytes from NVSHMEM; raise NVSHMEM_SYMMETRIC_SIZE")
