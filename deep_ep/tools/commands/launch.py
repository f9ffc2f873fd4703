"""Runs a command on several ranks: new local processes, or those of the `torchrun` job that this process is in."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, spawn

from deep_ep._common import settings
from deep_ep.errors import DeepEPError
from deep_ep.tracing import session

MAX_LOCAL_RANKS = 32

# A command runs on every rank, once the default process group and the rank's GPU are set up. It returns the exit
# status.
Command = Callable[[argparse.Namespace], int]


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
        session.destination()
    except ValueError as error:
        return _fail(error, status=2)

    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
        if options.ranks not in (None, ranks):
            return _fail(f"--ranks is {options.ranks}, but this torchrun job has {ranks}; leave it out", status=2)
        dist.init_process_group("gloo")
        return _run(command, options, int(os.environ.get("LOCAL_RANK", 0)))

    ranks = options.ranks or max(2, torch.cuda.device_count())
    logging.getLogger(spawn.__module__).setLevel(logging.ERROR)  # It would warn about each rank that it terminates.
    with tempfile.TemporaryDirectory() as folder:
        try:
            # As daemons, the ranks end when this process does.
            spawn(_local_rank, (command, options, ranks, os.path.join(folder, "store")), nprocs=ranks, daemon=True)
        except KeyboardInterrupt:
            return _fail("interrupted", status=130)
        except ProcessExitedException as error:
            return error.exit_code if error.exit_code > 0 else _fail(error, status=1)
    return 0


def _local_rank(rank: int, command: Command, options: argparse.Namespace, ranks: int, store: str) -> None:
    # Use the loopback interface, since the host's name may not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    sys.exit(_run(command, options, rank))


def _run(command: Command, options: argparse.Namespace, local_rank: int) -> int:
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    try:
        status = command(options)
        dist.barrier()  # The first rank to exit with an error ends the others, which may not have printed yet.
        return status
    except (DeepEPError, torch.OutOfMemoryError) as error:
        return _fail(f"rank {dist.get_rank()}: {error}", status=1)
    finally:
        dist.destroy_process_group()


def _fail(message: object, status: int) -> int:
    print(f"deep-ep: {message}", file=sys.stderr, flush=True)
    return status
