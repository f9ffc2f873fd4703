"""Runs a command on several ranks: new local processes, or those of the `torchrun` job that this process is in."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from deep_ep._common import settings
from deep_ep.errors import DeepEPError, name_ranks
from deep_ep.tools.console import EXPECTED_ERRORS, describe, say
from deep_ep.tools.launcher import interfaces, limits
from deep_ep.tools.launcher.heartbeat import Heartbeat
from deep_ep.tools.launcher.job import deadline, find_job, meet
from deep_ep.tools.launcher.local import run_local_ranks
from deep_ep.tracing import session, writer

MAX_LOCAL_RANKS = 32

# A command runs on every rank, once the default process group and the rank's GPU are set up. It returns the exit
# status.
Command = Callable[[argparse.Namespace], int]
GiveUp = Callable[[str], NoReturn]  # Ends this process, given the reason.

_ending = threading.Lock()  # Held by the thread that ends this process, so that only one reason is given.


def add_ranks_option(parser: argparse.ArgumentParser) -> None:
    def count(text: str) -> int:
        if not 1 <= int(text) <= MAX_LOCAL_RANKS:
            raise argparse.ArgumentTypeError(f"{text} is not between 1 and {MAX_LOCAL_RANKS}")
        return int(text)

    parser.add_argument(
        "--ranks", type=count, metavar="N", help="local ranks to start (default: one per GPU, and at least 2)"
    )


def launch(command: Command, options: argparse.Namespace) -> int:
    try:
        settings.backend(None)
        settings.timeout(None)
        settings.ranks_per_node()
        settings.peer_access()
        session.destination()
        interfaces.check()
        job = find_job(options.ranks)
        if job is not None:
            give_up = functools.partial(_end_process, say, job.rank)
            store = meet(job, give_up)
    except ValueError as error:
        say(error)
        return 2

    if job is not None:
        with deadline(lambda: "the ranks have not connected to each other", give_up):
            interfaces.choose(store, job)
            heartbeat = _connect(store, job.rank, job.ranks, give_up)
        return _run(command, options, job.local_rank, heartbeat, give_up)
    return launch_locally(command, options, options.ranks or max(2, torch.cuda.device_count()))


def launch_locally(command: Command, options: argparse.Namespace, ranks: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        body = functools.partial(_local_rank, command, options, os.path.join(folder, "store"), ranks)
        return run_local_ranks(body, ranks)


def _local_rank(
    command: Command, options: argparse.Namespace, store: str, ranks: int, rank: int, tell: Callable[[str], object]
) -> int:
    # Use the loopback interface, since the host's name may not resolve.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME") or "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    give_up = functools.partial(_end_process, tell, rank)
    return _run(command, options, rank, _connect(store, rank, ranks, give_up), give_up)


def _connect(store: Any, rank: int, ranks: int, give_up: GiveUp) -> Heartbeat:
    """Makes the default process group. `store` is a store, or the path of a file that serves as one."""
    try:
        store = dist.FileStore(store, ranks) if isinstance(store, str) else store  # type: ignore[attr-defined]
        store.set_timeout(limits.limit(limits.BUSY))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=limits.limit(limits.BUSY))
        return Heartbeat(give_up)
    except EXPECTED_ERRORS as error:
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or "not set"
        give_up(f"cannot connect to the other ranks (GLOO_SOCKET_IFNAME is {interface}): {describe(error)}")


def _run(command: Command, options: argparse.Namespace, local_rank: int, heartbeat: Heartbeat, give_up: GiveUp) -> int:
    try:
        if torch.cuda.is_available():
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
            torch.cuda.synchronize()
        dist.barrier()  # A GPU can take long to start, which must not count against a buffer's time-out.
        status = command(options)
        dist.barrier()  # The first rank to exit with an error ends the others, which may not have printed yet.
    except KeyboardInterrupt:
        _end_process(say, dist.get_rank(), "interrupted", status=130)
    except EXPECTED_ERRORS as error:
        # A peer that gives up on a frozen rank closes its connections, and torch's error then points at that peer.
        silent = [] if isinstance(error, DeepEPError) else heartbeat.silent_ranks()
        give_up(f"{name_ranks(silent)} stopped answering; {describe(error)}" if silent else describe(error))
    except Exception as error:
        traceback.print_exc()
        give_up(f"{type(error).__name__}: {describe(error)}")
    heartbeat.stop()
    dist.destroy_process_group()
    return status


def _end_process(tell: Callable[[str], object], rank: int, reason: str, status: int = 1) -> NoReturn:
    """Ends this rank from any of its threads. An ordinary exit could block on a transfer with a frozen peer."""
    with _ending:
        with contextlib.suppress(OSError):  # The launcher may have gone.
            tell(f"rank {rank}: {reason}")
        writer.close_all()
        os._exit(status)
