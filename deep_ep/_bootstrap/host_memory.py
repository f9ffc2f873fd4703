"""Opens the `cuda` backend on pinned host memory, for GPUs that cannot reach each other's memory.

Each window is an anonymous file, which the peers open through /proc. Only the job's own user can do that, the size of
/dev/shm is no limit, and the memory ends with the last process that maps it, however that process ends.
"""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path
from typing import Any

from deep_ep._backends.base import Options
from deep_ep._backends.native import NativeBackend, loader
from deep_ep._backends.native.memory import keep_for
from deep_ep._backends.native.window import Window
from deep_ep._bootstrap.group import Bootstrap
from deep_ep._bootstrap.ipc import try_on_all

_NEEDS = (
    "All ranks must run as one user in one container, and be able to pin all their windows. Smaller buffers, or a "
    "higher limit on locked memory (ulimit -l), may help"
)


def available_bytes() -> int:
    """The host memory that could be used without swapping."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * int(fields["MemAvailable"].split()[0])


def _check_room(needed: int) -> None:
    """Filling more memory than the host has would not fail, but make the kernel end some process."""
    if needed > (available := available_bytes()):
        raise MemoryError(f"the windows need {needed} bytes of host memory, and {available} are free")


def _open_window(rank: int, path: str, name: str) -> int:
    """Opens a rank's file. In another container the same path is another process's file, so its name is checked."""
    if not (os.path.islink(path) and name in os.readlink(path)):
        raise FileNotFoundError(f"the host memory of rank {rank} cannot be opened")
    return os.open(path, os.O_RDWR)


def connect(bootstrap: Bootstrap, options: Options) -> NativeBackend:
    p2p = bootstrap.p2p
    window: Any = None
    own_file: Any = None

    def create() -> tuple[str, str, dict[str, int]]:
        nonlocal window, own_file
        window = Window(loader.core(), p2p.rank, [0] * p2p.size, options, p2p.timeout)
        window.is_in_host_memory = True
        own_file = os.memfd_create(name := f"deep_ep-{uuid.uuid4().hex}")
        files.callback(os.close, own_file)
        os.fchmod(own_file, 0o600)
        return f"/proc/{os.getpid()}/fd/{own_file}", name, window.describe(bootstrap.sharers)

    def pin_all() -> None:
        windows, addresses = window.module.PinnedWindows(window.device.index, window.bytes), []
        keep_for(window, windows)
        for rank, (path, name, _) in enumerate(created):
            files.callback(os.close, file := _open_window(rank, path, name))
            addresses.append(windows.add(file))
        window.open(windows, addresses, [description for _, _, description in created])

    with contextlib.ExitStack() as files:
        created = bootstrap.run_on_all(create)
        # All ranks look before any has taken memory. Each then fills its own window, which so lies close to its CPU.
        try_on_all(bootstrap, lambda: _check_room(p2p.size * window.bytes), _NEEDS)
        try_on_all(bootstrap, lambda: os.posix_fallocate(own_file, 0, window.bytes), _NEEDS)
        try_on_all(bootstrap, pin_all, _NEEDS)
    return NativeBackend("cuda", window)
