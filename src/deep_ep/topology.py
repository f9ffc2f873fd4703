"""Construction: ranks find out where each other are, check that they agree, and choose a backend together."""

from __future__ import annotations

import dataclasses
import socket
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from deep_ep.backends.base import Backend, Options
from deep_ep.backends.collective import CollectiveBackend
from deep_ep.backends.native import CudaBackend, loader
from deep_ep.backends.native.window import Window
from deep_ep.errors import DeepEPError, MismatchError, NvshmemUnavailableError
from deep_ep.mailbox import Mailbox, make_tag
from deep_ep.version import __version__

_OPERATION = "Buffer()"
_FIRST_CONTACT = make_tag(0, 0)

_number_lock = threading.Lock()
_last_number = 0


def _next_number(at_least: int = 0) -> int:
    """A number that none of this process's buffers has had."""
    global _last_number
    with _number_lock:
        _last_number = max(_last_number + 1, at_least)
        return _last_number


@dataclasses.dataclass(frozen=True)
class Member:
    """What a rank says about itself."""

    agreed: dict[str, Any]  # Must be equal on all ranks.
    host: str
    gpu: str | None  # The UUID: ordinals mean nothing outside the process.
    number: int  # For the buffer; the highest is taken.


def _host_identity() -> str:
    # The name alone can repeat across machines, as in containers made from one image.
    return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def _current_gpu() -> str | None:
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


class _Meeting:
    """The ranks of a group, from first contact until they have a backend. What fails on one of them fails on all."""

    def __init__(self, mailbox: Mailbox, requested: str, options: Options) -> None:
        agreed = {"the deep_ep version": __version__, "backend": requested, **dataclasses.asdict(options)}
        gpu = None if requested == "collective" else _current_gpu()
        ours = Member(agreed, _host_identity() if gpu else "", gpu, _next_number())
        self.mailbox = mailbox
        self.members = [Member(**fields) for fields in mailbox.gather(_OPERATION, _FIRST_CONTACT, vars(ours))]
        number = max(member.number for member in self.members)
        _next_number(at_least=number)
        # One channel is for the rest of this meeting, and the others are the backend's.
        self._channel = number * (1 + CollectiveBackend.CHANNELS)
        self.first_free_channel = self._channel + 1
        self._steps = 0

        for name, first in self.members[0].agreed.items():
            for rank, member in enumerate(self.members):
                if (other := member.agreed.get(name)) != first:
                    raise MismatchError(f"ranks disagree on {name}: it is {first} on rank 0 and {other} on rank {rank}")

    def all_do(self, step: Callable[[], Any]) -> list[Any]:
        """Runs `step` on every rank, and returns all results."""
        cause = None
        try:
            outcome = {"value": step()}
        except (RuntimeError, MemoryError) as error:
            cause, outcome = error, {"error": str(error)[:600]}
        self._steps += 1
        outcomes = self.mailbox.gather(_OPERATION, make_tag(self._channel, self._steps), outcome)
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise _StepError(f"{_OPERATION} failed on rank {rank}: {outcome['error']}") from cause
        return [outcome["value"] for outcome in outcomes]


class _StepError(DeepEPError):
    pass


class _NoPeerAccessError(DeepEPError):
    pass


def _connect_gpus(meeting: _Meeting, options: Options) -> CudaBackend:
    mailbox, members = meeting.mailbox, meeting.members
    sharers = sum(member.gpu == members[mailbox.rank].gpu for member in members)
    windows: list[Window] = []

    def allocate() -> dict[str, Any]:
        windows.append(Window(mailbox.rank, mailbox.size, options, mailbox.timeout))
        return windows[0].describe(sharers)

    descriptions = meeting.all_do(allocate)
    try:
        # Trying is the only test of peer access that also works when each rank sees just its own GPU.
        meeting.all_do(lambda: windows[0].connect(descriptions))
    except _StepError as error:
        raise _NoPeerAccessError(f"the GPUs cannot reach each other's memory ({error})") from error
    return CudaBackend(windows[0])


def _needs_nvshmem(reason: str) -> NvshmemUnavailableError:
    return NvshmemUnavailableError(
        f"{reason}, and this build of deep_ep has no NVSHMEM module. "
        "Set DEEP_EP_BACKEND=collective to go through torch.distributed instead"
    )


def open_backend(mailbox: Mailbox, requested: str, options: Options) -> Backend:
    meeting = _Meeting(mailbox, requested, options)
    if requested == "nvshmem":
        raise _needs_nvshmem("the nvshmem backend was asked for")

    without_gpu = [rank for rank, member in enumerate(meeting.members) if member.gpu is None]
    hosts = {member.host for member in meeting.members}
    obstacle = None
    if without_gpu:
        obstacle = f"rank {without_gpu[0]} has no NVIDIA GPU that torch can use"
    elif len(hosts) > 1:
        raise _needs_nvshmem(f"the group's GPUs are on {len(hosts)} hosts")
    elif mailbox.size > loader.MAX_RANKS:
        obstacle = f"it takes up to {loader.MAX_RANKS} ranks, and the group has {mailbox.size}"
    else:
        try:
            return _connect_gpus(meeting, options)
        except _NoPeerAccessError as error:
            obstacle = str(error)

    if requested == "cuda":
        raise DeepEPError(f'the cuda backend cannot be used: {obstacle}. backend="collective" works anywhere')
    if len(without_gpu) < mailbox.size:
        warnings.warn(f"deep_ep is using its slower collective backend, and not cuda: {obstacle}", stacklevel=1)
    return CollectiveBackend(mailbox, meeting.first_free_channel, options)
