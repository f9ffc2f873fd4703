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

from deep_ep._backends.point_to_point import PointToPoint, make_tag
from deep_ep.errors import DeepEPError, MismatchError

_OPERATION = "Buffer()"
_FIRST_CONTACT = make_tag(0, 0)  # The tag of the first exchange, in which the ranks agree on the buffer's number.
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
    """What a rank tells the others about itself in the first exchange."""

    agreed: dict[str, Any]  # Settings that must be equal on all ranks, by name.
    host: str
    process: int
    job_rank: int  # The rank in the default process group, by which users know it.
    gpu: str | None  # The GPU's UUID, because a device index means nothing in another process.
    number: int  # The number that this rank proposes for the buffer. The highest proposal is used.
    token: str  # A random id of the process. Unlike a process id, it is never used again.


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


class StepError(DeepEPError):
    """A step of `Bootstrap.run_on_all` failed. All ranks raise this, naming the first rank on which it failed."""

    def __init__(self, rank: int, problem: str) -> None:
        super().__init__(rank, problem)
        self.rank, self.problem = rank, problem

    def __str__(self) -> str:
        return f"{_OPERATION} failed on rank {self.rank}: {self.problem}"


class Bootstrap:
    """The ranks that are constructing one buffer. Making it exchanges their `Member`s, and checks that they agree."""

    def __init__(self, p2p: PointToPoint, agreed: dict[str, Any], use_gpu: bool) -> None:
        gpu = _current_gpu() if use_gpu else None
        job_rank = dist.get_rank() if dist.is_initialized() else p2p.rank
        host = _host_identity() if gpu else socket.gethostname()
        ours = Member(agreed, host, os.getpid(), job_rank, gpu, _next_number(), _process_uuid(os.getpid()))
        self.p2p = p2p
        self.members = [Member(**fields) for fields in p2p.gather(_OPERATION, _FIRST_CONTACT, vars(ours))]
        self.hosts = len({member.host for member in self.members})
        self.sharers = sum(member.gpu == gpu for member in self.members)  # The ranks that run on this rank's GPU.
        self.job_rank, self.number = job_rank, max(member.number for member in self.members)
        self.group_id = hashlib.sha256("".join(member.token for member in self.members).encode()).hexdigest()[:16]
        _next_number(at_least=self.number)
        self._channel = self.number * _CHANNELS
        self.first_free_channel = self._channel + 1
        self._steps = 0

        for name, first in self.members[0].agreed.items():
            for rank, member in enumerate(self.members):
                if (other := member.agreed.get(name)) != first:
                    raise MismatchError(f"ranks disagree on {name}: it is {first} on rank 0 and {other} on rank {rank}")

    def run_on_all(self, step: Callable[[], Any]) -> list[Any]:
        """Runs `step` here while the peers run theirs, and returns all results, which must be small JSON values."""
        cause = None
        try:
            outcome = {"value": step()}
        except Exception as error:
            cause, outcome = error, {"error": str(error).encode("ascii", "replace").decode()[:1500]}
        self._steps += 1
        outcomes = self.p2p.gather(_OPERATION, make_tag(self._channel, self._steps), outcome)
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise StepError(rank, outcome["error"]) from cause
        return [outcome["value"] for outcome in outcomes]
