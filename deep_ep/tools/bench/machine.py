"""What the ranks run on, and who shares it."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from deep_ep import Buffer
from deep_ep._backends.native import loader
from deep_ep.tools.bench.ranks import from_every_rank
from deep_ep.tools.bench.stopwatch import Stopwatch

_COPY_BYTES = 512 << 20  # Far more than any cache holds.


@dataclass
class Machine:
    backend: str
    device: torch.device
    name: str
    homes: list[str]  # By rank: its GPU, or without one its host. Ranks with the same home share its memory.
    free_bytes: int  # Of this rank's home.
    sms: int | None = None  # The most that a call may occupy, if that can be chosen.
    take_turns: bool = False  # Ranks share a GPU without MPS.

    @property
    def ranks(self) -> int:
        return len(self.homes)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def sharers(self) -> int:
        """The most ranks that have one home."""
        return max(map(self.homes.count, self.homes))

    def busiest_home(self, by_rank: Sequence[int]) -> int:
        """The largest sum over ranks that have one home."""
        return max(sum(n for n, at in zip(by_rank, self.homes, strict=True) if at == home) for home in set(self.homes))

    def copy_bytes_per_us(self, stopwatch: Stopwatch) -> float:
        """Read and written in one home. A GPU is kept busy by one rank, and a host needs all."""
        rank = dist.get_rank()
        home = [other for other, at in enumerate(self.homes) if at == self.homes[rank]]
        copiers = home[:1] if self.on_gpu else home
        size = _COPY_BYTES // len(copiers) if rank in copiers else 0
        source, target = torch.ones(2, size, dtype=torch.uint8, device=self.device)
        return 2 * _COPY_BYTES / stopwatch.time(lambda: target.copy_(source)).us


def survey() -> Machine:
    probe = Buffer(dist.group.WORLD, 1 << 20)  # type: ignore[arg-type]
    probe.destroy()
    if not all(from_every_rank(torch.cuda.is_available())):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Machine(probe.backend, torch.device("cpu"), "CPU", from_every_rank(socket.gethostname()), memory)

    device = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(device)
    machine = Machine(probe.backend, device, gpu.name, from_every_rank(str(gpu.uuid)), torch.cuda.mem_get_info()[0])
    if machine.backend != "collective":
        share = loader.core().query_limits(device.index, machine.homes.count(str(gpu.uuid))).sms
        machine.sms = min(from_every_rank(share))
        machine.take_turns = machine.sharers > 1 and all(from_every_rank(share == gpu.multi_processor_count))
    return machine
