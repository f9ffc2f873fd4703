"""Opens the `cuda` backend, on windows that the ranks of one node map into each other."""

from __future__ import annotations

from typing import Any

from deep_ep.backends.base import Options
from deep_ep.backends.native import NativeBackend, loader
from deep_ep.backends.native.window import Window
from deep_ep.errors import DeepEPError
from deep_ep.meeting import Meeting, StepError


class NoPeerAccessError(DeepEPError):
    pass


def connect(meeting: Meeting, options: Options) -> NativeBackend:
    mailbox = meeting.mailbox
    window: Any = None
    memory: Any = None

    def allocate() -> tuple[str, dict[str, int]]:
        nonlocal window, memory
        window = Window(loader.core(), mailbox.rank, [0] * mailbox.size, options, mailbox.timeout)
        memory = window.module.SharedMemory(window.device.index, window.bytes)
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
