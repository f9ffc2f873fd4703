"""One rank's end of a buffer, from construction until it is freed. `Buffer` and `ElasticBuffer` each hold one."""

from __future__ import annotations

import datetime
import itertools
import socket
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deep_ep._backends.base import Backend, Options
from deep_ep._backends.point_to_point import PointToPoint
from deep_ep._bootstrap import topology
from deep_ep._bootstrap.group import Bootstrap
from deep_ep._common import checks, settings
from deep_ep._runtime.lifetime import BackendOwner
from deep_ep._runtime.scheduler import Scheduler
from deep_ep.errors import destroyed
from deep_ep.tracing import session
from deep_ep.tracing.format import Header

Plan = TypeVar("Plan")

_MAX_PLANS = 4096


def _trace_headers(bootstrap: Bootstrap, backend: str) -> Callable[[str], Header]:
    """Returns a function that makes the header of the buffer's next trace file, given its label."""
    p2p, parts = bootstrap.p2p, itertools.count()
    return lambda label: Header(
        bootstrap.group_id,
        bootstrap.number,
        next(parts),
        p2p.size,
        backend,
        p2p.rank,
        bootstrap.job_rank,
        socket.gethostname(),
        label,
        datetime.datetime.now(datetime.timezone.utc).isoformat(),
    )


class Endpoint:
    """Joins the parts that every call needs: the backend, the scheduler that orders calls, and the cache of plans."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        options: Options,
        explicitly_destroy: bool,
        backend: str | None,
        timeout: float | None,
    ) -> None:
        self.rank: int = checks.process_group(group).rank()
        self.ranks: int = group.size()
        self.options = options
        self.timeout = settings.timeout(timeout)

        requested, destination = settings.backend(backend), session.destination()
        bootstrap = topology.connect_ranks(PointToPoint(group, self.timeout), requested, options)
        chosen = topology.open_backend(bootstrap, requested, options)
        self.id = object()  # Handles carry this, so that a buffer can tell its own from those of other buffers.
        self.scheduler = Scheduler()
        self._owner = BackendOwner(chosen, self.scheduler)
        weakref.finalize(self, self._owner.drop, explicitly_destroy).atexit = False

        self.plans: dict[object, Any] = {}  # What was worked out for earlier calls, by their arguments' shapes.
        self._trace_headers = _trace_headers(bootstrap, chosen.name)
        bootstrap.run_on_all(lambda: self.trace_to(destination, wait=False))
        session.buffers.add(self)

    @property
    def backend(self) -> Backend:
        if self._owner.backend is None:
            raise destroyed()
        return self._owner.backend

    def destroy(self) -> None:
        self.plans.clear()
        self._owner.destroy()

    def check(self) -> None:
        """Waits for this rank's calls, and raises any failure or bad input that they have reported."""
        backend = self.backend
        with backend.range("check"):
            self._owner.await_calls()
            backend.raise_failure()
            backend.low_latency.raise_failure()
        backend.raise_bad_input()

    def comm_stream(self) -> torch.cuda.Stream | None:
        device = self.backend.device
        return self.scheduler.comm_stream(device.index).stream if device.type == "cuda" else None

    def remember(self, key: object, plan: Plan) -> Plan:
        """Caches a plan and returns it. A full cache is emptied first, which bounds its size."""
        if len(self.plans) >= _MAX_PLANS:
            self.plans.clear()
        self.plans[key] = plan
        return plan

    def trace_to(self, destination: session.Destination | None, wait: bool) -> None:
        """Starts a new trace file, or stops tracing if given None. With `wait`, earlier calls finish first."""
        with self.scheduler.lock:
            if (backend := self._owner.backend) is None:
                return
            if wait:
                self._owner.await_calls()
            self.plans.clear()  # A plan holds either the traced kernels or the untraced ones.
            backend.trace(None if destination is None else (destination.folder, self._trace_headers(destination.label)))
