"""`deep-ep check`: whether every interface works on this machine or cluster, and how fast."""

from __future__ import annotations

import argparse
import functools
import os
import socket
from typing import Any

import torch.distributed as dist

from deep_ep.tools.bench import text
from deep_ep.tools.bench.ranks import BenchError, from_every_rank
from deep_ep.tools.check.record import Step
from deep_ep.tools.check.run import Check
from deep_ep.tools.commands import values
from deep_ep.tools.commands.launch import add_ranks_option, launch
from deep_ep.tools.console import say, show
from deep_ep.tools.formatting import printable


def _show_step(step: Step) -> None:
    if dist.get_rank() == 0:
        show(f"{step.backend:12}{step.name:40}{step.outcome}" + f": {printable(step.detail)}" * bool(step.detail))


def _verdict(check: Check) -> str:
    if failures := check.record.failures:
        return f"FAILED in {len(failures)} of {len(check.record.steps)} steps"
    return "OK: " + ", ".join(
        f"{backend} on {found.name}" + " through host memory" * found.uses_host_memory
        for backend, found in check.tested.items()
    )


def run_rank(options: argparse.Namespace) -> int:
    is_rank_0 = dist.get_rank() == 0
    is_first_on_node = is_rank_0 or os.environ.get("LOCAL_RANK") == "0"
    try:
        check = Check(options, _show_step)
        file = from_every_rank(printable(f"{options.output.absolute()} on {socket.gethostname()}"))[0]
        if is_first_on_node:  # This comes first, since the file matters most if the job does not reach its end.
            show(f"Rank 0 writes {file}. Attach it and this output to any bug report.\n")
        check.run()
    except BenchError as error:
        if is_first_on_node:
            say(error)
        return error.status
    if is_rank_0 and check.record.bench is not None:
        show(f"\n{text.as_text(check.record.bench)}\n")
    if is_first_on_node:
        show(_verdict(check))
    return int(not check.record.passed)


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="check every interface and backend on a new machine or cluster, and write a file for a bug report",
        description="Compares every interface with exact results, on each backend that can start. It repeats the calls "
        "for a while, and then times them on the first backend that started. Under torchrun it joins that job.",
    )
    add_ranks_option(parser)
    parser.add_argument(
        "--output", type=values.path, default="deep-ep-check.json", metavar="FILE", help="default: deep-ep-check.json"
    )
    parser.add_argument(
        "--seconds",
        type=values.seconds,
        default=30,
        metavar="S",
        help="to repeat the calls, on each backend (default: 30)",
    )
    for flag in ("--tokens", "--hidden"):
        parser.add_argument(flag, type=values.count, metavar="N", help="for the timing (default: as in deep-ep bench)")
    parser.set_defaults(
        command=functools.partial(launch, run_rank), experts=None, topk=None, mode=None, routing="uniform"
    )
