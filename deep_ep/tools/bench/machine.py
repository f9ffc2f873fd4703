"""Finds out which devices the ranks run on, and which ranks share one."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import Buffer
from deep_ep._backends.base import Backend
from deep_ep._backends.native import NativeBackend
from deep_ep._bootstrap.host_memory import available_bytes
from deep_ep.tools.bench.ranks import from_every_rank
from deep_ep.tools.bench.stopwatch import Stopwatch

_COPY_BYTES = 512 << 20  # Far more than any cache holds.


@dataclass
class Machine:
    backend: str
    device: torch.device
    name: str
    device_ids: list[str]  # Each rank's GPU, or its host if it has no GPU. Ranks with equal ids share that memory.
    free_bytes: int  # The memory available on this rank's device.
    sms: int | None = None  # The most SMs that a call may occupy, or None if that cannot be chosen.
    time_sliced: bool = False  # Whether ranks share a GPU without MPS, so that only one runs at a time.
    uses_host_memory: bool = False

    @property
    def ranks(self) -> int:
        return len(self.device_ids)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ranks_per_device(self) -> int:
        """The largest number of ranks that share one device."""
        return max(map(self.device_ids.count, self.device_ids))

    def largest_device_total(self, by_rank: Sequence[int]) -> int:
        """Adds up the values of the ranks on each device, and returns the largest sum."""
        return max(
            sum(n for n, at in zip(by_rank, self.device_ids, strict=True) if at == device)
            for device in set(self.device_ids)
        )

    def copy_bytes_per_us(self, stopwatch: Stopwatch) -> float:
        """Measures how many bytes a plain copy reads and writes per microsecond on one device.

        One rank is enough to saturate a GPU, but a host needs all of its ranks.
        """
        rank = dist.get_rank()
        neighbours = [other for other, at in enumerate(self.device_ids) if at == self.device_ids[rank]]
        copiers = neighbours[:1] if self.on_gpu else neighbours
        size = _COPY_BYTES // len(copiers) if rank in copiers else 0
        source, target = torch.ones(2, size, dtype=torch.uint8, device=self.device)
        return 2 * _COPY_BYTES / stopwatch.time(lambda: target.copy_(source)).us


def _limits_of(backend: Backend) -> Any:
    """The GPU's resources that every rank has for a call, or None without the kernels."""
    return backend.window.limits if isinstance(backend, NativeBackend) else None


def survey() -> Machine:
    probe = Buffer(dist.group.WORLD, 1 << 20)  # type: ignore[arg-type]
    limits = _limits_of(probe._endpoint.backend)
    probe.destroy()
    if not all(from_every_rank(torch.cuda.is_available())):
        memory = available_bytes()
        return Machine(probe.backend, torch.device("cpu"), "CPU", from_every_rank(socket.gethostname()), memory)

    device = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(device)
    machine = Machine(probe.backend, device, gpu.name, from_every_rank(str(gpu.uuid)), torch.cuda.mem_get_info()[0])
    if limits is not None:
        machine.sms, machine.uses_host_memory = limits.sms, probe.uses_host_memory
        # Only under MPS is a rank held to one block for each of its SMs.
        machine.time_sliced = machine.ranks_per_device > 1 and limits.blocks > limits.sms
    return machine
