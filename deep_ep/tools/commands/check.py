"""`deep-ep check`: whether every interface works on this machine or cluster, and how fast."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import torch.distributed as dist

from deep_ep.tools.bench import text
from deep_ep.tools.bench.ranks import BenchError
from deep_ep.tools.check.record import Step
from deep_ep.tools.check.run import Check
from deep_ep.tools.commands import values
from deep_ep.tools.commands.launch import add_ranks_option, launch
from deep_ep.tools.console import say, show
from deep_ep.tools.formatting import printable


def _show_step(step: Step) -> None:
    if dist.get_rank() == 0:
        show(f"{step.backend:12}{step.name:40}{step.outcome}" + f": {printable(step.detail)}" * bool(step.detail))


def run_rank(options: argparse.Namespace) -> int:
    try:
        (check := Check(options.output, _show_step)).run(options)
    except BenchError as error:
        if dist.get_rank() == 0:
            say(error)
        return error.status
    record = check.record
    if dist.get_rank() == 0:
        if record.bench is not None:
            show("\n" + text.as_text(record.bench))
        verdict = f"FAILED in {len(record.failures)} of {len(record.steps)} steps" if record.failures else "OK"
        show(f"\nRank 0 has written {printable(options.output)}. Attach it to any bug report.\n{verdict}")
    return int(bool(record.failures))


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="check every interface and backend on a new machine or cluster, and write a file for a bug report",
        description="Compares every interface with exact results, on each backend that can start. It repeats the calls "
        "for a while, and then times them on the fastest backend. Under torchrun it joins that job.",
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
