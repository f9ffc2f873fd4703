"""Starts the process's one NVSHMEM world and allocates its symmetric memory, through nvshmem4py.

NVSHMEM is never finalised, because that waits for all ranks, and another library may still be using it. A PE is
NVSHMEM's name for a rank.
"""

from __future__ import annotations

import importlib
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from deep_ep._backends.native import loader
from deep_ep._bootstrap.group import Bootstrap, Member
from deep_ep._bootstrap.nvshmem import network
from deep_ep.errors import DeepEPError, SetupError

_INITIALIZED = 2  # The lowest `init_status` at which NVSHMEM can be used.
_MOST_FREED_AT_ONCE = 200  # The numbers of this many blocks fit in one result of `Bootstrap.run_on_all`.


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


class Block:
    """An allocation in NVSHMEM's symmetric heap, which has the same offset on every rank."""

    def __init__(self, address: int) -> None:
        self._address = address

    def address_on(self, pe: int) -> int:
        """Returns where that PE's copy of the block is mapped in this process, or 0 if it is not mapped."""
        return nvshmem4py().bindings.ptr(self._address, pe)


class World:
    """The running NVSHMEM, and the blocks that buffers have allocated from it. Get it with `join`."""

    _current: ClassVar[World | None] = None

    def __init__(self, members: Sequence[Member]) -> None:
        self.module = loader.nvshmem()
        self.members = members
        self._bindings = nvshmem4py().bindings
        self.pe: int = self._bindings.my_pe()
        self._gpu = torch.cuda.current_device()
        self._numbers = itertools.count()
        self._allocations: dict[int, tuple[int, int]] = {}  # The address and size of each block, by its number.
        self._unused: set[int] = set()  # The numbers of the blocks that this rank has dropped but not yet freed.
        self._heap_bytes = 0  # The most ever allocated at once, since NVSHMEM never gives memory back to the GPU.
        self.module.join_network()
        self._probe = Block(self._bindings.malloc(1))  # Lets `maps` test whether a PE's memory is mapped.

    @classmethod
    def join(cls, bootstrap: Bootstrap) -> World:
        """Returns the world, after starting NVSHMEM over the group's ranks unless it already runs over them."""
        running = bootstrap.run_on_all(lambda: cls._inspect(bootstrap))
        if len(set(running)) > 1:
            bootstrap.run_on_all(lambda: _refuse_partial_start(bootstrap, running))
        if cls._current is None:
            _start(bootstrap, started_by_others=running[0] == "others")
            bootstrap.run_on_all(lambda: setattr(cls, "_current", cls(bootstrap.members)))
        assert cls._current is not None
        return cls._current

    @classmethod
    def _inspect(cls, bootstrap: Bootstrap) -> str | None:
        """Returns who has started NVSHMEM: "us", "others" or None. Raises unless the group's ranks can use it."""
        loader.nvshmem()
        bindings, members = nvshmem4py().bindings, bootstrap.members
        if members[bootstrap.p2p.rank].gpu is None:
            raise SetupError("there is no NVIDIA GPU that torch can use", "run deep-ep[nvshmem] on a machine with one")
        one_world = "make all multi-node buffers over one group, since a process has only one NVSHMEM world"
        if (world := cls._current) is not None:
            if _processes(world.members) != _processes(members):
                raise SetupError(f"NVSHMEM is running over {_name(world.members)}, not {_name(members)}", one_world)
            if (gpu := torch.cuda.current_device()) != world._gpu:
                raise SetupError(f"NVSHMEM is running on GPU {world._gpu}, not GPU {gpu}", "keep each rank on one GPU")
            return "us"

        if network.needs_nic(bootstrap.hosts):
            network.check_nic()
        if (status := bindings.init_status()) == 0:
            return None
        _check_started(status)
        if (pes := bindings.n_pes()) != len(members):
            reason = f"someone else has started NVSHMEM over {pes} ranks, and this group is {_name(members)}"
            raise SetupError(reason, one_world)
        network.check_running_transport()
        return "others"

    def maps(self, pe: int) -> bool:
        """Whether that PE's memory is mapped in this process, so that kernels can access it directly."""
        return bool(self._probe.address_on(pe))

    def allocate(self, bootstrap: Bootstrap, size: int) -> Block:
        """Allocates a block on all ranks together.

        Freeing also needs all ranks, so this first frees the blocks that every rank has dropped.
        """

        def list_unused() -> list[int]:
            self.module.drain_network(self._gpu)  # A failed call's puts must not land in the next buffer.
            return sorted(self._unused.copy())[:_MOST_FREED_AT_ONCE]

        for number in sorted(set.intersection(*map(set, bootstrap.run_on_all(list_unused)))):
            self._unused.remove(number)
            self._bindings.free(self._allocations.pop(number)[0])

        needed = size + sum(each for _, each in self._allocations.values())
        bootstrap.run_on_all(lambda: self._check_room(size, (needed - self._heap_bytes) * bootstrap.sharers))
        address = self._bindings.malloc(size)
        bootstrap.run_on_all(lambda: _check_allocated(address, size))

        number, block = next(self._numbers), Block(address)
        self._allocations[number], self._heap_bytes = (address, size), max(self._heap_bytes, needed)
        weakref.finalize(block, self._unused.add, number)
        return block

    def _check_room(self, size: int, growth: int) -> None:
        """Raises if the heap cannot grow by `growth`. If NVSHMEM ran out on one rank, the others would hang."""
        if growth > (free := torch.cuda.mem_get_info(self._gpu)[0]):
            raise DeepEPError(f"could not allocate a window of {size} bytes: the GPU has {free} free")


def _check_allocated(address: int, size: int) -> None:
    if not address:
        raise DeepEPError(f"could not allocate a window of {size} bytes from NVSHMEM; raise NVSHMEM_SYMMETRIC_SIZE")


def _check_started(status: int) -> None:
    """Raises if NVSHMEM failed to start. It does not report that itself, and would end the process on the next call."""
    if status < _INITIALIZED:
        raise SetupError(
            "NVSHMEM could not start; most often it finds no transport between two GPUs",
            "run with NVSHMEM_DEBUG=INFO to see why, and check that nvidia-peermem is loaded",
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

    with network.environment({} if started_by_others else network.start_settings(bootstrap.hosts)):
        identities = bootstrap.run_on_all(make_identity)
        bootstrap.run_on_all(start)
