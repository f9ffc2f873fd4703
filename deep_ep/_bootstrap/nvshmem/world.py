"""The process's one NVSHMEM world, and its symmetric memory, through nvshmem4py.

It is never finalised: that waits for all ranks, and someone else may be using it.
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

_INITIALIZED = 2  # A status from which on NVSHMEM can be used.
_MOST_FREED_AT_ONCE = 200  # Their numbers must fit a message.


def nvshmem4py() -> Any:
    try:
        importlib.import_module("nvshmem.core")
    except ImportError as error:
        raise SetupError(f"nvshmem4py does not load ({error})", loader.INSTALL_NVSHMEM) from error
    return importlib.import_module("nvshmem")


def _name(members: Sequence[Member]) -> str:
    ranks = sorted(member.job_rank for member in members)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return "the job's ranks " + ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _processes(members: Sequence[Member]) -> set[tuple[str, int]]:
    return {(member.host, member.process) for member in members}


class Block:
    """An allocation that has the same place on every rank."""

    def __init__(self, address: int) -> None:
        self._address = address

    def address_on(self, pe: int) -> int:
        """0 if that rank's memory is not mapped here."""
        return nvshmem4py().bindings.ptr(self._address, pe)


class World:
    _current: ClassVar[World | None] = None

    def __init__(self, members: Sequence[Member]) -> None:
        self.module = loader.nvshmem()
        self.members = members
        self._bindings = nvshmem4py().bindings
        self.pe: int = self._bindings.my_pe()
        self._gpu = torch.cuda.current_device()
        self._numbers = itertools.count()
        self._allocations: dict[int, tuple[int, int]] = {}  # By number: the address and the size.
        self._unused: set[int] = set()
        self._heap_bytes = 0  # NVSHMEM keeps what it has once taken from the GPU.
        self.module.join_network()
        self._probe = Block(self._bindings.malloc(1))

    @classmethod
    def join(cls, bootstrap: Bootstrap) -> World:
        """Starts NVSHMEM over the meeting's ranks, unless it is already running over them."""
        running = bootstrap.run_on_all(lambda: cls._inspect(bootstrap))
        if len(set(running)) > 1:
            bootstrap.run_on_all(lambda: _refuse_a_part(bootstrap, running))
        if cls._current is None:
            _start(bootstrap, started_by_others=running[0] == "others")
            bootstrap.run_on_all(lambda: setattr(cls, "_current", cls(bootstrap.members)))
        assert cls._current is not None
        return cls._current

    @classmethod
    def _inspect(cls, bootstrap: Bootstrap) -> str | None:
        """Who has started NVSHMEM. Raises unless the meeting's ranks can use it."""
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
        return bool(self._probe.address_on(pe))

    def allocate(self, bootstrap: Bootstrap, size: int) -> Block:
        """Freeing also takes all ranks, so this is when the blocks that all of them have dropped are freed."""

        def settle() -> list[int]:
            self.module.drain_network(self._gpu)  # A failed call's puts must not land in the next buffer.
            return sorted(self._unused.copy())[:_MOST_FREED_AT_ONCE]

        for number in sorted(set.intersection(*map(set, bootstrap.run_on_all(settle)))):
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
        """If NVSHMEM ran out of memory on one rank, the others would wait for it for ever."""
        if growth > (free := torch.cuda.mem_get_info(self._gpu)[0]):
            raise DeepEPError(f"could not allocate a window of {size} bytes: the GPU has {free} free")


def _check_allocated(address: int, size: int) -> None:
    if not address:
        raise DeepEPError(f"could not allocate a window of {size} bytes from NVSHMEM; raise NVSHMEM_SYMMETRIC_SIZE")


def _check_started(status: int) -> None:
    """NVSHMEM hides a failed start, and ends the process on the next call."""
    if status < _INITIALIZED:
        raise SetupError(
            "NVSHMEM could not start; most often it finds no transport between two GPUs",
            "run with NVSHMEM_DEBUG=INFO to see why, and check that nvidia-peermem is loaded",
        )


def _refuse_a_part(bootstrap: Bootstrap, running: Sequence[str | None]) -> None:
    part = [member for member, starter in zip(bootstrap.members, running, strict=True) if starter == running[0]]
    raise SetupError(
        f"NVSHMEM has not been started alike on {_name(part)} and on the rest of {_name(bootstrap.members)}",
        "start it on all of them or on none",
    )


def _start(bootstrap: Bootstrap, started_by_others: bool) -> None:
    """A second start only counts as one more user, so that the others' finalize leaves NVSHMEM running."""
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
