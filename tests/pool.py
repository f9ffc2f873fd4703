"""Real rank processes, started once and reused by all tests."""

import datetime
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

import pytest
import torch
import torch.distributed as dist

import deep_ep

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


class Rank:
    """What a test body gets: one rank's view of a group."""

    def __init__(self, group, platform):
        self.group, self.index, self.size = group, group.rank(), group.size()
        self.backend = platform.backend
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if platform.device == "cuda" else torch.device("cpu")
        )

    def buffer(self, num_nvl_bytes=8 * MIB, *arguments, **options):
        options = {"backend": self.backend, "timeout": PEER_TIMEOUT, **options}
        return deep_ep.Buffer(self.group, num_nvl_bytes, *arguments, **options)

    def barrier(self):
        dist.barrier(self.group)


def _serve(rank, size, store, connection, environment):
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **environment})
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TEST_TIMEOUT)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
    groups = {}
    while True:
        try:
            module, name, members, platform, arguments = connection.recv()
        except EOFError:
            return
        try:
            if members not in groups:
                groups[members] = dist.new_group(members, timeout=timeout)
            result = None
            if rank in members:
                if platform.device == "cuda":
                    torch.cuda.set_device(rank % torch.cuda.device_count())
                body = inspect.unwrap(getattr(importlib.import_module(module), name))
                result = body(Rank(groups[members], platform), **arguments)
            connection.send((None, result))
        except BaseException:
            connection.send((f"rank {rank}: {traceback.format_exc()}", None))


class Pool:
    def __init__(self, size, environment_of=lambda rank: {}):
        self.size, self._environment_of = size, environment_of
        self._workers = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _processes.Pipe()
            arguments = (rank, self.size, f"{self._folder.name}/store", theirs, self._environment_of(rank))
            self._workers[ours] = _processes.Process(target=_serve, args=arguments, daemon=True)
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


def on_ranks(count=None):
    """Makes a test of a function that runs on each rank. Without a count, the test's `ranks` parameter gives it."""

    def decorate(body):
        @functools.wraps(body)
        def test(pool, platform, ranks=count, **arguments):
            pool.run(body, ranks, platform, **arguments)

        names = ["pool", "platform", *([] if count else ["ranks"]), *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        return test

    return decorate
