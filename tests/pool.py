"""Real rank processes, started once and reused by all tests."""

import contextlib
import datetime
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
from tests import proxy, strict

MIB = 1 << 20
PEER_TIMEOUT = float(os.environ.get("DEEP_EP_TIMEOUT", 30))
TEST_TIMEOUT = 120

# Forking from a server that has torch loaded starts a rank in no time, and relies on the import being fork-safe.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch", "deep_ep", "pytest"])


@dataclass(frozen=True)
class Platform:
    backend: str
    device: str
    nodes: int = 0  # Virtual ones, on the nvshmem backend.
    ranks_per_node: int = 0
    strict_module: str | None = None
    group_backend: str = "gloo"  # Of the process group that the tests pass to buffers.
    puts_are_copies: bool = True  # If False, virtual nodes send runs and packs, as they would through a NIC.
    peer_access: bool = True  # If False, the windows are in host memory.
    proxy_folder: str | None = None  # Where the transport of tests/proxy was built, if the ranks use it.

    def node_size(self, ranks):
        """A group that is smaller than the platform is still split."""
        return max(1, min(self.ranks_per_node, ranks - 1))

    def environment_of(self, rank, ranks):
        return proxy.environment(self.proxy_folder, rank // self.node_size(ranks)) if self.proxy_folder else {}


PLATFORMS = {
    "collective_cpu": Platform("collective", "cpu"),
    "collective_gpu": Platform("collective", "cuda"),
    "native": Platform("cuda", "cuda"),
    "native_nccl": Platform("cuda", "cuda", group_backend="nccl"),
    "native_host": Platform("cuda", "cuda", peer_access=False),
    "nvshmem_2x2": Platform("nvshmem", "cuda", 2, 2),
    **{
        f"nvshmem_{n}x{m}": Platform("nvshmem", "cuda", n, m, puts_are_copies=False)
        for n, m in [(4, 1), (3, 2), (2, 4)]
    },
    "strict_2x2": Platform("nvshmem", "cuda", 2, 2, puts_are_copies=False),
}
# These run only the tests that ask for them by name.
PROXY_PLATFORMS = {f"proxy_{n}x{m}": Platform("nvshmem", "cuda", n, m) for n, m in [(2, 1), (2, 2), (4, 2)]}
# For models of four experts. A group on a platform with nodes fills them, and the others have more ranks than that.
on_up_to_four_ranks = pytest.mark.platforms("collective", "native", "nvshmem_2x2", "nvshmem_4x1", "strict")
on_kernels = pytest.mark.platforms("native", "nvshmem", "strict")


def needs_overlap(ranks):
    """For long tests. Ranks that take turns on a GPU need milliseconds for a call."""
    overlap = "CUDA_MPS_PIPE_DIRECTORY" in os.environ or torch.cuda.device_count() >= ranks
    return pytest.mark.skipif(not overlap, reason=f"needs {ranks} GPUs, or benchmarks/with_mps.sh")


class Rank:
    """What a test body gets: one rank's view of a group."""

    def __init__(self, group, platform, gloo_group=None):
        self.gloo_group = gloo_group or group  # The same ranks, for the tests' own barriers and CPU tensors.
        self.group, self.index, self.size = group, group.rank(), group.size()
        self.backend, self.on_kernels = platform.backend, platform.backend != "collective"
        self.node_of = [rank // platform.node_size(self.size) for rank in range(self.size)] if platform.nodes else None
        self.network = strict.install(platform.strict_module) if platform.strict_module else None
        self.proxy = proxy.install(platform.proxy_folder) if platform.proxy_folder else None
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if platform.device == "cuda" else torch.device("cpu")
        )

    def buffer(self, num_nvl_bytes=8 * MIB, *arguments, **options):
        options = {"backend": self.backend, "timeout": PEER_TIMEOUT, **options}
        return deep_ep.Buffer(self.group, num_nvl_bytes, *arguments, **options)

    def barrier(self):
        dist.barrier(self.gloo_group)


def _as_through_a_nic():
    return mock.patch("deep_ep._bootstrap.nvshmem.puts_are_copies", lambda *_: False)


def _serve(rank, size, store, connection, environment, backend):
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **environment})
    torch.set_num_threads(1)
    faulthandler.enable()
    timeout = datetime.timedelta(seconds=TEST_TIMEOUT)
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
    groups = {}
    while True:
        try:
            module, name, members, platform, arguments = connection.recv()
        except EOFError:
            return
        try:
            if platform.device == "cuda" and torch.cuda.device_count() < size:
                # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
                os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
            for kind in ("gloo", platform.group_backend):
                if (members, kind) not in groups:
                    groups[members, kind] = dist.new_group(members, timeout=timeout, backend=kind)
            result = None
            if rank in members:
                if platform.device == "cuda":
                    torch.cuda.set_device(rank % torch.cuda.device_count())
                body = inspect.unwrap(getattr(importlib.import_module(module), name))
                os.environ["DEEP_EP_RANKS_PER_NODE"] = str(platform.node_size(len(members))) if platform.nodes else ""
                os.environ["DEEP_EP_PEER_ACCESS"] = str(int(platform.peer_access))
                member = Rank(groups[members, platform.group_backend], platform, groups[members, "gloo"])
                with contextlib.nullcontext() if platform.puts_are_copies else _as_through_a_nic():
                    result = body(member, **arguments)
                assert not member.network or member.network.read_meter().refused == 0, "a put from outside the heap"
            connection.send((None, result))
        except BaseException:
            connection.send((f"rank {rank}: {traceback.format_exc()}", None))


class Pool:
    def __init__(self, size, environment_of=lambda rank: {}, backend="gloo"):
        """`backend` is that of the ranks' default group."""
        self.size, self._environment_of, self._backend = size, environment_of, backend
        self._workers = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _processes.Pipe()
            environment = self._environment_of(rank)
            arguments = (rank, self.size, f"{self._folder.name}/store", theirs, environment, self._backend)
            preload = {name: environment[name] for name in environment.keys() & {"LD_PRELOAD"}}
            processes = multiprocessing.get_context("spawn") if preload else _processes  # A fork preloads nothing.
            self._workers[ours] = processes.Process(target=_serve, args=arguments, daemon=True)
            with mock.patch.dict(os.environ, preload):
                self._workers[ours].start()
            theirs.close()

    def stop(self):
        for process in self._workers.values():
            process.kill()
        for process in self._workers.values():
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = {}

    def run(self, body, ranks, platform, may_exit=(), **arguments):
        """Runs `body(rank, **arguments)` on a group, given by its size or its members. Returns their results."""
        members = tuple(range(ranks)) if isinstance(ranks, int) else tuple(ranks)
        if not self._workers:
            self._start()
        waiting = {connection: rank for rank, connection in enumerate(self._workers)}
        for connection in waiting:
            connection.send((body.__module__, body.__name__, members, platform, arguments))

        results, failures, deadline = {}, [], time.monotonic() + TEST_TIMEOUT
        while waiting and (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    failure, results[rank] = connection.recv()
                except EOFError:
                    failure = None if rank in may_exit else f"rank {rank} died"
                if failure:
                    failures.append(failure)
                    deadline = min(deadline, time.monotonic() + 1)  # The others may be waiting for it.
        if failures or waiting:
            self.stop()
            pytest.fail("\n".join([*failures, f"still running: ranks {list(waiting.values())}"]), pytrace=False)
        return [results.get(rank) for rank in members]


class Pools(contextlib.ExitStack):
    """Sub-groups of one pool serve most platforms. But a process has one NVSHMEM world, so there a group is a pool."""

    def __init__(self):
        super().__init__()
        self._shared = self.enter_context(Pool(8))
        self._worlds, self._owner = {}, None

    def stop(self):
        for pool in (self._shared, *self._worlds.values()):
            pool.stop()

    def run(self, body, ranks, platform, exactly=False, **arguments):
        """On a platform with nodes the group fills them, unless the test needs `exactly` its number of ranks."""
        if (owner := platform if platform.nodes else None) != self._owner:
            self.stop()  # Idle ranks hold GPU memory, and MPS takes only so many processes.
            self._owner = owner
        if not platform.nodes:
            return self._shared.run(body, ranks, platform, **arguments)
        size = ranks if exactly else platform.nodes * platform.ranks_per_node
        if size not in self._worlds:
            self._worlds[size] = self.enter_context(Pool(size, lambda rank: platform.environment_of(rank, size)))
        return self._worlds[size].run(body, size, platform, **arguments)


def on_ranks(count=None, exactly=False):
    """Makes a test of a function that runs on each rank. Without a count, the test's `ranks` parameter gives it."""

    def decorate(body):
        @functools.wraps(body)
        def test(pool, platform, ranks=count, **arguments):
            pool.run(body, ranks, platform, exactly, **arguments)

        names = ["pool", "platform", *([] if count else ["ranks"]), *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        return test

    return decorate
