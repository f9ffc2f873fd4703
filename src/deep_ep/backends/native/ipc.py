"""Opens the `cuda` backend, on windows that the ranks of one node map into each other."""

from __future__ import annotations

from typing import Any

import torch

from deep_ep.backends.base import Options
from deep_ep.backends.native import NativeBackend, loader
from deep_ep.backends.native.window import Window
from deep_ep.errors import DeepEPError
from deep_ep.lifetime import keep_for
from deep_ep.meeting import Meeting, StepError


class NoPeerAccessError(DeepEPError):
    pass


def has_peer_atomics(device: torch.device, meeting: Meeting) -> bool:
    """Nothing is known of a GPU that this process cannot see, so it counts as having none."""
    ordinals = {str(torch.cuda.get_device_properties(gpu).uuid): gpu for gpu in range(torch.cuda.device_count())}
    return all(
        member.gpu in ordinals and loader.core().has_atomics_on(device.index, ordinals[member.gpu])
        for member in meeting.members
    )


def connect(meeting: Meeting, options: Options) -> NativeBackend:
    mailbox = meeting.mailbox
    window: Any = None
    memory: Any = None

    def allocate() -> tuple[str, dict[str, int]]:
        nonlocal window, memory
        window = Window(loader.core(), mailbox.rank, [0] * mailbox.size, options, mailbox.timeout)
        window.peer_atomics = has_peer_atomics(window.device, meeting)
        memory = window.module.SharedMemory(window.device.index, window.bytes)
        keep_for(window, memory)
        return memory.handle().hex() if mailbox.size > 1 else "", window.describe(meeting.sharers)

    def map_peers() -> None:
        window.open(memory, memory.connect(mailbox.rank, [bytes.fromhex(handle) for handle in handles]), descriptions)

    handles, descriptions = zip(*meeting.all_do(allocate), strict=True)
    try:
        # Trying is the only test of peer access that also works when each rank sees just its own GPU.
        meeting.all_do(map_peers)
    except StepError as error:
        raise NoPeerAccessError(f"the GPUs cannot reach each other's memory ({error})") from error
    return NativeBackend("cuda", window)
