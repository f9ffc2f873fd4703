"""Opens the `cuda` backend: each rank of one node allocates a window, and maps its peers' through CUDA IPC."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from deep_ep._backends.base import Options
from deep_ep._backends.native import NativeBackend, loader
from deep_ep._backends.native.memory import keep_for
from deep_ep._backends.native.window import Window
from deep_ep._bootstrap.group import Bootstrap, Member, StepError
from deep_ep.errors import DeepEPError


class NoPeerAccessError(DeepEPError):
    """Some rank could not map a peer's window, so another backend must be used."""


def has_peer_atomics(gpu: int, members: Sequence[Member]) -> bool:
    """Whether this GPU can make atomic updates on these ranks' GPUs. One that this process cannot see counts as no."""
    ordinals = {str(torch.cuda.get_device_properties(each).uuid): each for each in range(torch.cuda.device_count())}
    return all(member.gpu in ordinals and loader.core().has_atomics_on(gpu, ordinals[member.gpu]) for member in members)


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
    try:
        # Trying is the only test of peer access that also works when each rank sees just its own GPU.
        bootstrap.run_on_all(map_peers)
    except StepError as error:
        raise NoPeerAccessError(f"the GPUs cannot reach each other's memory ({error})") from error
    return NativeBackend("cuda", window)
