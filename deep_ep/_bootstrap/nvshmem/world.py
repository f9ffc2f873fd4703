"""Starts or joins the process's one NVSHMEM world, through nvshmem4py.

NVSHMEM is never finalised, because that waits for all ranks, and another library may still be using it. A PE is
NVSHMEM's name for a rank.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import itertools
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from deep_ep._backends.native import loader
from deep_ep._backends.native.window import drain_network
from deep_ep._bootstrap.group import Bootstrap, Member
from deep_ep._bootstrap.nvshmem import environment, ibgda, network, nics
from deep_ep._bootstrap.nvshmem.heap import Block, Heap, check_room_to_start
from deep_ep._common.streams import await_stream
from deep_ep.errors import SetupError, not_delivered

_INITIALIZED = 2  # The lowest `init_status` at which NVSHMEM can be used.
_DRAIN_SECONDS_AT_EXIT = 5


def nvshmem4py() -> Any:
    try:
        importlib.import_module("nvshmem.core")
    except ImportError as error:
        raise loader.missing_nvshmem_library(f"nvshmem4py does not load ({error})") from error
    return importlib.import_module("nvshmem")


def _name(members: Sequence[Member]) -> str:
    """Names these ranks for an error message, as in "the job's ranks 0-3, 8"."""
    ranks = sorted(member.job_rank for member in members)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return "the job's ranks " + ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _processes(members: Sequence[Member]) -> set[tuple[str, int]]:
    return {(member.host, member.process) for member in members}


class World:
    """The running NVSHMEM. Get it with `join`."""

    _current: ClassVar[World | None] = None

    def __init__(self, members: Sequence[Member]) -> None:
        self.module, self.members, bindings = loader.nvshmem(), members, nvshmem4py().bindings
        self.pe: int = bindings.my_pe()
        self._gpu = torch.cuda.current_device()
        self.module.join_network()
        self.heap = Heap(bindings, self._gpu)
        atexit.register(self._drain_at_exit)

    @classmethod
    def join(cls, bootstrap: Bootstrap) -> World:
        """Returns the world, after starting NVSHMEM over the group's ranks unless it already runs over them."""
        running = bootstrap.run_on_all(lambda: cls._inspect(bootstrap))
        if len(set(running)) > 1:
            bootstrap.run_on_all(lambda: _refuse_partial_start(bootstrap, running))
        if cls._current is None:
            bootstrap.run_on_all(ibgda.warn_of_unknown_version)
            started_by_others = running[0] == "others"
            with environment.applied({} if started_by_others else network.start_settings(bootstrap)):
                if not started_by_others:
                    bootstrap.run_on_all(lambda: check_room_to_start(torch.cuda.current_device(), bootstrap.sharers))
                _start(bootstrap, started_by_others)
                bootstrap.run_on_all(lambda: setattr(cls, "_current", cls(bootstrap.members)))
        assert cls._current is not None
        return cls._current

    @classmethod
    def _inspect(cls, bootstrap: Bootstrap) -> str | None:
        """Returns who has started NVSHMEM: "us", "others" or None. Raises unless the group's ranks can use it."""
        loader.nvshmem()
        bindings, members = nvshmem4py().bindings, bootstrap.members
        if members[bootstrap.p2p.rank].gpu is None:
            raise SetupError(
                "there is no NVIDIA GPU that torch can use", "move to a machine with one, and with deep-ep[nvshmem]"
            )
        one_world = "make all multi-node buffers over one group, since a process has only one NVSHMEM world"
        if (world := cls._current) is not None:
            if _processes(world.members) != _processes(members):
                raise SetupError(f"NVSHMEM is running over {_name(world.members)}, not {_name(members)}", one_world)
            if (gpu := torch.cuda.current_device()) != world._gpu:
                raise SetupError(f"NVSHMEM is running on GPU {world._gpu}, not GPU {gpu}", "keep each rank on one GPU")
            return "us"

        if network.needs_nic(bootstrap.hosts):
            nics.check()
        if (status := bindings.init_status()) == 0:
            return None
        _check_started(status)
        if (pes := bindings.n_pes()) != len(members):
            reason = f"someone else has started NVSHMEM over {pes} ranks, and this group is {_name(members)}"
            raise SetupError(reason, one_world)
        ibgda.check_running()
        return "others"

    def allocate(self, bootstrap: Bootstrap, size: int) -> Block:
        """Allocates a block on all ranks together.

        Freeing also needs all ranks, so this first frees the blocks that every rank has dropped.
        """

        def list_unused() -> list[int]:
            # A failed call's puts must not land in the next buffer.
            if not drain_network(self.module, self._gpu, bootstrap.p2p.timeout):
                raise not_delivered(bootstrap.p2p.timeout)
            return self.heap.unused()

        self.heap.free(set.intersection(*map(set, bootstrap.run_on_all(list_unused))))
        return self.heap.allocate(bootstrap, size)

    def _drain_at_exit(self) -> None:
        """A call can end before its puts have left, and the peers would wait for them in vain."""
        if not hasattr(sys, "last_value"):  # A program that an exception has ended need not wait.
            with contextlib.suppress(RuntimeError):  # The GPU may have crashed, or this is a forked child.
                await_stream(stream := torch.cuda.current_stream(self._gpu), _DRAIN_SECONDS_AT_EXIT)
                if stream.query():
                    drain_network(self.module, self._gpu, _DRAIN_SECONDS_AT_EXIT)


def _check_started(status: int) -> None:
    """Raises if NVSHMEM failed to start. It does not report that itself, and would end the process on the next call."""
    if status < _INITIALIZED:
        raise SetupError(
            "NVSHMEM could not start; most often it finds no transport between two GPUs",
            "run with NVSHMEM_DEBUG=INFO to see why. Check that nvidia-peermem is loaded, and that GPUs without peer "
            f"access have an RDMA NIC. On RoCE, set NVSHMEM_IB_GID_INDEX, or try {environment.IBGDA}=0",
        )


def _refuse_partial_start(bootstrap: Bootstrap, running: Sequence[str | None]) -> None:
    part = [member for member, starter in zip(bootstrap.members, running, strict=True) if starter == running[0]]
    raise SetupError(
        f"NVSHMEM has not been started alike on {_name(part)} and on the rest of {_name(bootstrap.members)}",
        "start it on all of them or on none",
    )


def _start(bootstrap: Bootstrap, started_by_others: bool) -> None:
    """Starts NVSHMEM over the group's ranks, even if another library has already started it.

    A second start only adds one more user, which keeps NVSHMEM running when that library finalises it.
    """
    core, p2p = nvshmem4py().core, bootstrap.p2p
    identity: Any = None

    def make_identity() -> str:
        nonlocal identity
        identity = core.get_unique_id(empty=started_by_others or p2p.rank != 0)
        return identity._data.tobytes().hex()

    def start() -> None:
        identity._data.view("uint8")[:] = list(bytes.fromhex(identities[0]))
        device = importlib.import_module("cuda.core").Device(torch.cuda.current_device())
        device.set_current()
        core.init(device, identity, p2p.rank, p2p.size, initializer_method="uid")
        _check_started(core.init_status())

    identities = bootstrap.run_on_all(make_identity)
    bootstrap.run_on_all(start)
