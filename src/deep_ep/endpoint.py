"""What `Buffer` and `ElasticBuffer` share: a rank's end of the group, from construction until it is freed."""

from __future__ import annotations

import weakref

import torch
import torch.distributed as dist

from deep_ep import settings, topology
from deep_ep.backends.base import Backend, Options
from deep_ep.errors import destroyed
from deep_ep.lifetime import Lease
from deep_ep.mailbox import Mailbox
from deep_ep.streams import Scheduler

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # A tensor, or FP8 values and their scales.


def process_group(group: object) -> dist.ProcessGroup:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a torch.distributed.ProcessGroup that this rank is in")
    return group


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

        chosen = topology.open_backend(Mailbox(group, self.timeout), settings.backend(backend), options)
        self.backend = chosen.name
        self._id = object()
        self._scheduler = Scheduler()
        self._lease = Lease(chosen, self._scheduler)
        weakref.finalize(self, self._lease.drop, explicitly_destroy).atexit = False

    def destroy(self) -> None:
        """Frees the buffer once this rank's calls have ended. It does not involve peers, and can be repeated."""
        self._lease.end()

    def check(self) -> None:
        """Waits for this rank's calls, and raises the error of any that failed after it had returned."""
        backend = self._backend
        self._scheduler.synchronize()
        backend.raise_failure()
        backend.low_latency.raise_failure()
        backend.raise_bad_expert()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The high-priority stream that orders this buffer's calls, or None without CUDA."""
        device = self._backend.device
        return self._scheduler.comm_stream(device.index).stream if device.type == "cuda" else None

    @property
    def _backend(self) -> Backend:
        if self._lease.backend is None:
            raise destroyed()
        return self._lease.backend
