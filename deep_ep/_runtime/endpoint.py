"""One rank's end of a buffer, from construction until it is freed. Each of the interfaces holds one."""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deep_ep._backends.base import Backend, Options
from deep_ep._backends.native import NativeBackend
from deep_ep._backends.point_to_point import PointToPoint
from deep_ep._bootstrap import ipc, topology
from deep_ep._bootstrap.group import CONSTRUCTION, Bootstrap
from deep_ep._common import checks, settings
from deep_ep._common.buffer_id import BufferId
from deep_ep._common.nodes import ranks_beside
from deep_ep._common.signature import MAX_TRACED_LAYER
from deep_ep._common.streams import this_thread_captures
from deep_ep._common.torch_private import outside_torch_modes
from deep_ep._runtime.lifetime import BackendOwner
from deep_ep._runtime.scheduler import Scheduler
from deep_ep.errors import DeepEPError, destroyed
from deep_ep.tracing import session
from deep_ep.tracing.format import Header

Plan = TypeVar("Plan")
Result = TypeVar("Result")

_MAX_PLANS = 4096

_nodes_by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, Sequence[int]] = weakref.WeakKeyDictionary()


@outside_torch_modes()
def gather(group: dist.ProcessGroup, purpose: str, value: Any) -> list[Any]:
    """Returns every rank's `value`, a small JSON value. All ranks of the group must call it, with one `purpose`."""
    return topology.gather(PointToPoint(group, settings.timeout(None)), purpose, value)


@outside_torch_modes()
def nodes_of(group: dist.ProcessGroup) -> Sequence[int]:
    """Returns each rank's node. All ranks must call it, unless they have done so or made a buffer on this group."""
    if checks.process_group(group) not in _nodes_by_group:
        _nodes_by_group[group] = topology.survey_nodes(PointToPoint(group, settings.timeout(None)))
    return _nodes_by_group[group]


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

    # Frameworks make their buffer on first use, which may be inside a checkpointed layer or in inference mode.
    @outside_torch_modes()
    @torch.inference_mode(False)
    def __init__(
        self,
        group: dist.ProcessGroup,
        options: Options,
        explicitly_destroy: bool,
        backend: str | None,
        timeout: float | None,
        operation: str = CONSTRUCTION,
    ) -> None:
        self.rank: int = checks.process_group(group).rank()
        self.ranks: int = group.size()
        self.options = options
        self.timeout = settings.timeout(timeout)

        requested, destination = settings.backend(backend), session.destination()
        bootstrap = topology.connect_ranks(PointToPoint(group, self.timeout), requested, options, operation)
        chosen = topology.open_backend(bootstrap, requested, options)
        self.id = BufferId(bootstrap.number, bootstrap.group_id, chosen.name, tuple(chosen.node_of))
        self.uses_host_memory = isinstance(chosen, NativeBackend) and chosen.window.is_in_host_memory
        self._node_members = [bootstrap.members[each] for each in ranks_beside(chosen.node_of, self.rank)]
        self.scheduler = Scheduler(chosen.new_event)
        self._owner = BackendOwner(chosen, self.scheduler)
        weakref.finalize(self, self._owner.drop, explicitly_destroy).atexit = False

        self.plans: dict[object, Any] = {}  # What was worked out for earlier calls, by their arguments' shapes.
        self._traced_layers: dict[int, int] = {}
        self._trace_headers = _trace_headers(bootstrap, chosen.name)
        bootstrap.run_on_all(lambda: self.trace_to(destination, wait=False))
        session.buffers.add(self)
        _nodes_by_group[group] = self.id.node_of

    @property
    def backend(self) -> Backend:
        if self._owner.backend is None:
            raise destroyed()
        return self._owner.backend

    @functools.cached_property
    def has_nvlink(self) -> bool:
        """Whether our kernels reach the node's other ranks over NVLink. Over PCIe, GPUs lack atomics on each other."""
        backend = self.backend
        if not isinstance(backend, NativeBackend) or self.uses_host_memory:
            return False
        return ipc.has_peer_atomics(backend.device.index, self._node_members)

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

    def finish(self, result: Result) -> Result:
        """Returns the result of a normal-mode call, or raises for bad input that this call or an earlier one has found.

        The call has run to its end either way, so no peer is left waiting. The error carries the result.
        """
        # A deferred call may be waited for after `destroy`, which has raised for it.
        if (backend := self._owner.backend) is None:
            return result
        try:
            backend.raise_bad_input()
        except ValueError as error:
            if not this_thread_captures():  # An asynchronous call may find more, which is not to be raised again.
                self._owner.await_calls()
                with contextlib.suppress(ValueError):
                    backend.raise_bad_input()
            vars(error)["result"] = result
            raise
        return result

    def has_failed(self) -> bool:
        """Whether normal mode can make no more calls, as far as this rank knows without waiting."""
        try:
            self.backend.raise_failure()
        except DeepEPError:
            return True
        return False

    def comm_stream(self) -> torch.cuda.Stream | None:
        device = self.backend.device
        return self.scheduler.comm_stream(device.index).stream if device.type == "cuda" else None

    def remember(self, key: object, plan: Plan) -> Plan:
        """Caches a plan unless its key is None, and returns it. A full cache is emptied first, to bound its size."""
        if len(self.plans) >= _MAX_PLANS:
            self.plans.clear()
        if key is not None:
            self.plans[key] = plan
        return plan

    def traced_layer(self, layer: int) -> int:
        """Turns the number of a `deep_ep.nn` layer into that in traces: its place in the order of first calls.

        That order is the same on all ranks, provided that a rank asks only once its call can no longer be refused.
        """
        return layer and self._traced_layers.setdefault(layer, len(self._traced_layers) % MAX_TRACED_LAYER + 1)

    def trace_to(self, destination: session.Destination | None, wait: bool) -> None:
        """Starts a new trace file, or stops tracing if given None. With `wait`, earlier calls finish first."""
        with self.scheduler.lock:
            if (backend := self._owner.backend) is None:
                return
            if wait:
                self._owner.await_calls()
            self.plans.clear()  # A plan holds either the traced kernels or the untraced ones.
            backend.trace(None if destination is None else (destination.folder, self._trace_headers(destination.label)))
