"""Times dispatch and combine through an 8 MiB buffer at two batch sizes, one ten times the other.

    python benchmarks/scaling.py --ranks 2 --tokens 8192

DEEP_EP_BACKEND picks the backend. Exits non-zero if ten times the tokens take more than eleven times as long.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import deep_ep
from deep_ep.tools.bench.stopwatch import Stopwatch
from deep_ep.tools.commands.launch import add_ranks_option, launch

TOPK, LOCAL_EXPERTS = 8, 32


def median_seconds(buffer: deep_ep.Buffer, call: Callable[[], object]) -> float:
    """On the host, until the call is complete."""

    def whole_call() -> None:
        call()
        buffer.check()

    return Stopwatch(torch.device("cpu"), seconds=1 if torch.cuda.is_available() else 15).time(whole_call).us / 1e6


def measure(buffer: deep_ep.Buffer, tokens: int, hidden: int) -> dict[str, float]:
    device, experts = "cuda" if torch.cuda.is_available() else "cpu", LOCAL_EXPERTS * buffer.group_size
    x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
    weights, indices = torch.rand(tokens, experts, device=device).topk(TOPK)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(indices, experts)

    def dispatch() -> Any:
        return buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, indices, weights)

    rows, _, _, _, handle, _ = dispatch()
    torch.testing.assert_close(buffer.combine(rows, handle)[0], x * in_rank.sum(1, keepdim=True), rtol=0, atol=0)
    return {
        "dispatch": median_seconds(buffer, dispatch),
        "combine": median_seconds(buffer, lambda: buffer.combine(rows, handle)),
    }


def run_rank(options: argparse.Namespace) -> int:
    group: Any = dist.group.WORLD
    torch.manual_seed(group.rank())
    buffer = deep_ep.Buffer(group, 8 << 20)
    few, many = (measure(buffer, tokens, options.hidden) for tokens in (options.tokens, 10 * options.tokens))
    if buffer.rank == 0:
        for name in few:
            times = f"{few[name] * 1e3:.2f} ms, then {many[name] * 1e3:.2f} ms"
            print(f"{buffer.backend} {name}: {times}: {many[name] / few[name]:.1f} times as long", flush=True)
    return int(any(many[name] > 11 * few[name] for name in few))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_ranks_option(parser)
    parser.add_argument("--tokens", type=int, default=8192, help="per rank, in the smaller batch")
    parser.add_argument("--hidden", type=int, default=4096)
    sys.exit(launch(run_rank, parser.parse_args()))
