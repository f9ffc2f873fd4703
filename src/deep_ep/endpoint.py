"""What `Buffer` and `ElasticBuffer` share: a rank's end of the group, from construction until it is freed."""

from __future__ import annotations

import datetime
import itertools
import socket
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deep_ep import settings, topology
from deep_ep.backends.base import Backend, Options
from deep_ep.errors import destroyed
from deep_ep.lifetime import Lease
from deep_ep.mailbox import Mailbox
from deep_ep.meeting import Meeting
from deep_ep.streams import Scheduler
from deep_ep.tracing import session
from deep_ep.tracing.format import Header

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # A tensor, or FP8 values and their scales.
Plan = TypeVar("Plan")

_MAX_PLANS = 4096


def process_group(group: object) -> dist.ProcessGroup:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a torch.distributed.ProcessGroup that this rank is in")
    return group


def _headers(meeting: Meeting, backend: str) -> Callable[[str], Header]:
    """Makes the header of each of a buffer's trace files, given its label."""
    mailbox, parts = meeting.mailbox, itertools.count()
    return lambda label: Header(
        meeting.group_id,
        meeting.number,
        next(parts),
        mailbox.size,
        backend,
        mailbox.rank,
        meeting.job_rank,
        socket.gethostname(),
        label,
        datetime.datetime.now(datetime.timezone.utc).isoformat(),
    )


class Endpoint:
    def __init__(
        self,
        group: dist.ProcessGroup,
        options: Options,
        explicitly_destroy: bool,
        backend: str | None,
        timeout: float | None,
    ) -> None:
        self.group = process_group(group)
        self.rank: int = group.rank()
        self.group_size: int = group.size()
        self.explicitly_destroy = explicitly_destroy
        self.timeout = settings.timeout(timeout)

        requested, destination = settings.backend(backend), session.destination()
        meeting = topology.meet(Mailbox(group, self.timeout), requested, options)
        chosen = topology.open_backend(meeting, requested, options)
        self.backend = chosen.name
        self._id = object()
        self._scheduler = Scheduler()
        self._lease = Lease(chosen, self._scheduler)
        weakref.finalize(self, self._lease.drop, explicitly_destroy).atexit = False

        self._plans: dict[object, Any] = {}  # What is known of earlier calls, by their arguments' shapes.
        self._headers = _headers(meeting, chosen.name)
        meeting.all_do(lambda: self._trace(destination, wait=False))
        session.buffers.add(self)

    def destroy(self) -> None:
        """Frees the buffer once this rank's calls have ended. It does not involve peers, and can be repeated."""
        self._plans.clear()
        self._lease.end()

    def check(self) -> None:
        """Waits for this rank's calls, and raises the error of any that failed after it had returned."""
        backend = self._backend
        with backend.range("check"):
            self._lease.await_calls()
            backend.raise_failure()
            backend.low_latency.raise_failure()
        backend.raise_bad_expert()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The high-priority stream that orders this buffer's calls, or None without CUDA."""
        device = self._backend.device
        return self._scheduler.comm_stream(device.index).stream if device.type == "cuda" else None

    def _remember(self, key: object, plan: Plan) -> Plan:
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _trace(self, destination: session.Destination | None, wait: bool) -> None:
        with self._scheduler.lock:
            if (backend := self._lease.backend) is None:
                return
            if wait:
                self._lease.await_calls()
            self._plans.clear()  # They know whether they are traced.
            backend.trace(None if destination is None else (destination.folder, self._headers(destination.label)))

    @property
    def _backend(self) -> Backend:
        if self._lease.backend is None:
            raise destroyed()
        return self._lease.backend
