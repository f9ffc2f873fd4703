"""Times EPBuffer's transfers for redundant experts beside a plain copy, with all ranks at work at once.

Every rank's slots hold experts of the ranks that follow it. With ranks that share a GPU, run it under with_mps.sh.
"""

from __future__ import annotations

import argparse
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import BufferAllocator, EPBuffer
from deep_ep.tools.bench.stopwatch import Stopwatch
from deep_ep.tools.commands.launch import add_ranks_option, launch

SLOTS, LOCAL_EXPERTS = 2, 4


def run_rank(options: argparse.Namespace) -> int:
    group: Any = dist.group.WORLD
    ranks, size = group.size(), options.parameters
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    allocator = BufferAllocator()
    planned = allocator.allocate((SLOTS, size), torch.bfloat16)
    buffer = EPBuffer(group, lb_allocation_plan_or_num_bytes=allocator)

    slot = torch.arange(SLOTS, device=device)
    mapping = ((torch.arange(ranks, device=device)[:, None] + 1 + slot) % ranks * LOCAL_EXPERTS + slot).int()
    numbers = torch.arange(LOCAL_EXPERTS, device=device) + group.rank() * LOCAL_EXPERTS
    weights = numbers.bfloat16()[:, None].repeat(1, size)
    gradients, staged = torch.zeros_like(weights), torch.zeros_like(planned)

    def transfer(method: Any, slots: torch.Tensor, experts: torch.Tensor) -> None:
        method(slots, experts, mapping, num_sms=options.sms).wait()

    for slots in (planned, staged):
        transfer(buffer.lb_prefetch_weights, slots, weights)
        assert (slots == mapping[group.rank(), :, None].bfloat16()).all()

    calls: dict[str, Any] = {"copy": lambda: staged.copy_(weights[:SLOTS])}
    for place, slots in {"allocator's slots": planned, "staged slots": staged}.items():
        calls[f"weights, {place}"] = functools.partial(transfer, buffer.lb_prefetch_weights, slots, weights)
        calls[f"gradients, {place}"] = functools.partial(transfer, buffer.lb_reduce_grads, slots, gradients)
    timings = Stopwatch(device, seconds=0.2).compare(list(calls.values()))
    if group.rank() == 0:
        for name, timing in zip(calls, timings, strict=True):
            share = timings[0].us / timing.us
            print(f"{buffer.backend}: {name:30}{timing.us:7.0f} us, {share:4.0%} of the copy's rate", flush=True)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_ranks_option(parser)
    parser.add_argument("--sms", type=int, default=0, help="for each rank (default: the buffer's own choice)")
    parser.add_argument(
        "--parameters", type=int, default=3 * 7168 * 2048, help="of an expert, in bf16 (default: as in DeepSeek-V3)"
    )
    sys.exit(launch(run_rank, parser.parse_args()))
