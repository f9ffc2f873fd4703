"""How the ranks of a group cooperate while they construct a buffer. A step that fails on one rank fails on all."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import socket
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from deep_ep._backends.point_to_point import PointToPoint
from deep_ep._backends.status import NO_SCOPE
from deep_ep._backends.transfers import FIRST_CONTACT_TAG, make_tag
from deep_ep._backends.waiting import Step
from deep_ep.errors import DeepEPError, MismatchError

CONSTRUCTION = "Buffer()"  # What errors call the making of a buffer.
VERSION = "the deep_ep version"  # The name of the first setting on which ranks must agree.
_VALUE = "value"
# The channels of tags that each buffer gets. The first is for the rest of its bootstrap. The collective backend uses
# the others for normal mode, low-latency mode and resets.
_CHANNELS = 4

_number_lock = threading.Lock()
_last_number = 0


def _next_number(at_least: int = 0) -> int:
    """Returns a buffer number that this process has not used before."""
    global _last_number
    with _number_lock:
        _last_number = max(_last_number + 1, at_least)
        return _last_number


@dataclasses.dataclass(frozen=True)
class Member:
    """What a rank tells the others about itself in the first exchange.

    Version 1.3.0 reads these fields before it compares versions, so it could not report a mismatch if they changed.
    """

    agreed: dict[str, Any]  # Settings that must be equal on all ranks, by name, and the value of `first_contact`.
    host: str
    process: int
    job_rank: int  # The rank in the default process group, by which users know it.
    gpu: str | None  # The GPU's UUID, because a device index means nothing in another process.
    number: int  # The number that this rank proposes for the buffer. The highest proposal is used.
    token: str  # A random id of the process. Unlike a process id, it is never used again.

    @property
    def value(self) -> Any:
        return self.agreed[_VALUE]


@functools.cache
def _process_uuid(process: int) -> str:
    """The cache is keyed by process id, so that a forked child gets a UUID of its own."""
    return uuid.uuid4().hex


def _host_identity() -> str:
    # Add the boot id, because a host name can repeat across machines, as in containers made from one image.
    return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def _current_gpu() -> str | None:
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def first_contact(
    p2p: PointToPoint, operation: str, agreed: dict[str, Any], use_gpu: bool, number: int = 0, value: Any = None
) -> list[Member]:
    """Exchanges `Member`s in one step, and raises unless all have the same `agreed` settings, which include `VERSION`.

    `value` is a small JSON value that may differ between ranks. After any failure, all ranks can call this again.
    """
    gpu = _current_gpu() if use_gpu else None
    job_rank = dist.get_rank() if dist.is_initialized() else p2p.rank
    host = _host_identity() if gpu else socket.gethostname()
    ours = Member(agreed | {_VALUE: value}, host, os.getpid(), job_rank, gpu, number, _process_uuid(os.getpid()))
    theirs = p2p.gather(Step(operation, dict.fromkeys(p2p.peers, NO_SCOPE)), FIRST_CONTACT_TAG, vars(ours))

    # Another version may send other fields, so nothing else is read until the versions have been compared.
    settings = [fields.get("agreed", {}) for fields in theirs]
    for name in (VERSION, *(name for name in settings[0] if name != _VALUE)):
        for rank, each in enumerate(settings):
            if (other := each.get(name)) != (first := settings[0].get(name)):
                raise MismatchError(f"ranks disagree on {name}: it is {first} on rank 0 and {other} on rank {rank}")
    return [Member(**fields) for fields in theirs]


class StepError(DeepEPError):
    """A step of `Bootstrap.run_on_all` failed. All ranks raise this, naming the first rank on which it failed."""

    def __init__(self, rank: int, problem: str, operation: str = CONSTRUCTION) -> None:
        super().__init__(rank, problem, operation)
        self.rank, self.problem, self.operation = rank, problem, operation

    def __str__(self) -> str:
        return f"{self.operation} failed on rank {self.rank}: {self.problem}"


class Bootstrap:
    """The ranks that are constructing one buffer. Making it exchanges their `Member`s, and checks that they agree."""

    def __init__(self, p2p: PointToPoint, agreed: dict[str, Any], use_gpu: bool, operation: str) -> None:
        self.p2p, self._operation = p2p, operation
        self.members = first_contact(p2p, operation, agreed, use_gpu, _next_number())
        ours = self.members[p2p.rank]
        self.hosts = len({member.host for member in self.members})
        self.sharers = sum(member.gpu == ours.gpu for member in self.members)  # The ranks that run on this GPU.
        self.job_rank, self.number = ours.job_rank, max(member.number for member in self.members)
        self.group_id = hashlib.sha256("".join(member.token for member in self.members).encode()).hexdigest()[:16]
        _next_number(at_least=self.number)
        self._channel = self.number * _CHANNELS
        self.first_free_channel = self._channel + 1
        self._steps = 0
        self._scopes = dict.fromkeys(p2p.peers, self._channel)

    def run_on_all(self, step: Callable[[], Any]) -> list[Any]:
        """Runs `step` here while the peers run theirs, and returns all results, which must be small JSON values."""
        try:
            return self._run_on_all(step)
        except KeyboardInterrupt:
            self.p2p.break_off(self._scopes, out_of_memory=False)
            raise

    def _run_on_all(self, step: Callable[[], Any]) -> list[Any]:
        cause = None
        try:
            outcome = {"value": step()}
        except Exception as error:
            cause, outcome = error, {"error": str(error).encode("ascii", "replace").decode()[:1500]}
        self._steps += 1
        outcomes = self.p2p.gather(Step(self._operation, self._scopes), make_tag(self._channel, self._steps), outcome)
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise StepError(rank, outcome["error"], self._operation) from cause
        return [outcome["value"] for outcome in outcomes]
