"""Opens the `cuda` backend on GPU memory: each rank of a node allocates a window, and maps its peers' by CUDA IPC."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from deep_ep._backends.base import Options
from deep_ep._backends.native import NativeBackend, loader
from deep_ep._backends.native.memory import keep_for
from deep_ep._backends.native.window import Window
from deep_ep._bootstrap.group import Bootstrap, Member, StepError
from deep_ep.errors import DeepEPError

_WHY_NO_MAPPING = (
    "GeForce cards have no peer access, and CUDA IPC also fails between containers, or if each rank can open only its "
    "own GPU, as with SLURM's --gpus-per-task"
)
_WHY_BYTES_ARE_LOST = "The usual causes are an IOMMU that is not in pass-through mode, and PCIe access control (ACS)"


class NoSharedMemoryError(DeepEPError):
    """The ranks cannot share windows in one kind of memory, so another kind or another backend must be used."""


def has_peer_atomics(gpu: int, members: Sequence[Member]) -> bool:
    """Whether this GPU can make atomic updates on these ranks' GPUs. One that this process cannot see counts as no."""
    ordinals = {str(torch.cuda.get_device_properties(each).uuid): each for each in range(torch.cuda.device_count())}
    return all(member.gpu in ordinals and loader.core().has_atomics_on(gpu, ordinals[member.gpu]) for member in members)


def try_on_all(bootstrap: Bootstrap, step: Callable[[], Any], advice: str) -> list[Any]:
    """`Bootstrap.run_on_all`, for a step whose failure means that the ranks cannot share this kind of memory."""
    try:
        return bootstrap.run_on_all(step)
    except StepError as error:
        raise NoSharedMemoryError(f"on rank {error.rank}, {error.problem}. {advice}") from error


def connect(bootstrap: Bootstrap, options: Options) -> NativeBackend:
    p2p = bootstrap.p2p
    window: Any = None
    memory: Any = None

    def allocate() -> tuple[str, dict[str, int]]:
        nonlocal window, memory
        window = Window(loader.core(), p2p.rank, [0] * p2p.size, options, p2p.timeout)
        window.peer_atomics = has_peer_atomics(window.device.index, bootstrap.members)
        memory = window.module.SharedMemory(window.device.index, window.bytes)
        keep_for(window, memory)
        return memory.handle().hex() if p2p.size > 1 else "", window.describe(bootstrap.sharers)

    def map_peers() -> None:
        window.open(memory, memory.connect(p2p.rank, [bytes.fromhex(handle) for handle in handles]), descriptions)

    handles, descriptions = zip(*bootstrap.run_on_all(allocate), strict=True)
    # Trying is the only test of peer access that also works when each rank sees just its own GPU.
    try_on_all(bootstrap, map_peers, _WHY_NO_MAPPING)
    for step in (window.native.write_probes, window.check_probes):
        try_on_all(bootstrap, step, _WHY_BYTES_ARE_LOST)
    return NativeBackend("cuda", window)
