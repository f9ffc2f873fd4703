"""`deep-ep bench`: how fast each call is on this machine."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
from typing import Any

import torch.distributed as dist

from deep_ep.tools.bench import machine, plot, request, text
from deep_ep.tools.bench.batch import ROUTINGS
from deep_ep.tools.bench.callers import INTERFACES, MODES
from deep_ep.tools.bench.ranks import BenchError, require_agreement, together
from deep_ep.tools.bench.run import Bench, title_of
from deep_ep.tools.commands import values
from deep_ep.tools.commands.launch import add_ranks_option, launch
from deep_ep.tools.console import say, show
from deep_ep.tools.formatting import printable

JSON_VERSION = 1


def _say(message: object) -> None:
    if dist.get_rank() == 0:
        say(message)


def _bench(options: argparse.Namespace) -> None:
    is_rank_0, found = dist.get_rank() == 0, machine.survey()
    with together():
        shapes = request.shapes(options, found, request.suites(options))
        sweep = request.sweep(options.sms and [count for word in options.sms for count in word], found)
        if options.plot and is_rank_0:
            plot.check_target(options.plot)
    sizes = {f"--{name}": value for name, value in dataclasses.asdict(next(iter(shapes.values()))).items()}
    sampling = {"--sms": sweep, "--seconds": options.seconds}
    require_agreement({"--mode or --interface": list(map(title_of, shapes)), **sizes, **sampling})
    results = Bench(found, options.seconds, sweep, _say).run(shapes)
    if not is_rank_0:
        return
    as_json = json.dumps({"version": JSON_VERSION, **dataclasses.asdict(results)})
    show(as_json if options.json else text.as_text(results))
    if options.plot:
        plot.draw(results, options.plot)
        _say(f"wrote {printable(options.plot)}")


def run_rank(options: argparse.Namespace) -> int:
    try:
        _bench(options)
    except BenchError as error:
        _say(error)
        return error.status
    return 0


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="check and time dispatch and combine on this machine",
        description="Checks every element of each kind of call, and then times it beside a permute and "
        "all_to_all_single. It uses the GPUs that it finds, or else the CPU. Under torchrun it joins that job.",
    )
    add_ranks_option(parser)
    parser.add_argument("--mode", type=values.word, choices=MODES, help="default: both")
    parser.add_argument("--interface", type=_interface, choices=list(INTERFACES), help="default: buffer and elastic")
    parser.add_argument(
        "--routing",
        type=values.word,
        choices=ROUTINGS,
        default="uniform",
        help="skewed chooses expert i in proportion to 1 / (i + 1), so rank 0 gets the most (default: uniform)",
    )
    for flag, about in (
        (
            "--tokens",
            f"on each rank (default: {request.GPU_TOKENS}, or {request.CPU_TOKENS} on the CPU). Low-latency mode takes "
            f"{request.DECODING_TOKENS}, and more only with --mode low-latency",
        ),
        ("--hidden", f"default: {request.GPU_HIDDEN}, or {request.CPU_HIDDEN} on the CPU"),
        ("--experts", f"on all ranks together (default: {request.EXPERTS}, rounded up to a multiple of the ranks)"),
        ("--topk", f"default: {request.TOPK}"),
    ):
        parser.add_argument(flag, type=values.count, metavar="N", help=about)
    parser.add_argument(
        "--sms",
        type=values.counts,
        nargs="*",
        metavar="N",
        help="try these SM counts, or with none given a series, and recommend the fewest within 5%% of the best",
    )
    parser.add_argument(
        "--seconds", type=values.seconds, default=0.5, metavar="S", help="to spend on each figure (default: 0.5)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for programs")
    parser.add_argument(
        "--plot",
        type=values.path,
        nargs="?",
        const="bench.png",
        metavar="FILE",
        help="also draw a .png or .svg, with matplotlib (default: bench.png)",
    )
    parser.set_defaults(command=functools.partial(launch, run_rank))


def _interface(text: str) -> str:
    """Parses --interface, which also accepts the names of the classes."""
    by_class = {kind.lower(): name for name, kind in INTERFACES.items()}
    return by_class.get(values.word(text).replace("-", ""), values.word(text))
