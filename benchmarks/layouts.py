"""Times ElasticBuffer's two layouts beside Buffer, on GPUs. With ranks that share one, run it under with_mps.sh.

A figure is the slowest rank's time per call, from CUDA events around four calls, as the median of the samples.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import Buffer, Config, ElasticBuffer
from deep_ep.cli.launch import add_ranks_option, launch

TOKENS, HIDDEN, EXPERTS_PER_RANK, TOPK = 4096, 7168, 32, 8
CALLS, SAMPLES = 4, 15


def microseconds(call: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(SAMPLES):
        dist.barrier()
        call()  # Lines the ranks up on the GPU.
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        end.synchronize()
        slowest = torch.tensor(start.elapsed_time(end) * 1e3 / CALLS)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        samples.append(slowest.item())
    return statistics.median(samples)


def run_rank(options: argparse.Namespace) -> int:
    group: Any = dist.group.WORLD
    experts, config = EXPERTS_PER_RANK * group.size(), Config(options.sms)
    torch.manual_seed(group.rank())
    x = torch.randn(TOKENS, HIDDEN, device="cuda").bfloat16()
    weights, indices = torch.rand(TOKENS, experts, device="cuda").topk(TOPK)
    plain = Buffer(group, config.get_nvl_buffer_size_hint(2 * HIDDEN, group.size()))
    elastic = ElasticBuffer(group, num_max_tokens_per_rank=TOKENS)
    per_rank, _, per_expert, in_rank, _ = plain.get_dispatch_layout(indices, experts)

    def dispatch_plain() -> Any:
        return plain.dispatch(x, None, per_rank, None, in_rank, per_expert, indices, weights, config=config)

    def dispatch(expand: bool) -> Any:
        return elastic.dispatch(x, indices, weights, None, experts, num_sms=options.sms, do_expand=expand)

    rows, _, _, _, plain_handle, _ = dispatch_plain()
    (compact, local, _, compact_handle, _), (expanded, _, _, expanded_handle, _) = dispatch(False), dispatch(True)
    # The gather is given its indices for free.
    order = (local >= 0).nonzero()[:, 0][local[local >= 0].argsort(stable=True)]
    assert torch.equal(compact, rows) and torch.equal(compact[order], expanded)

    calls = {
        "Buffer, dispatch": dispatch_plain,
        "compact dispatch": lambda: dispatch(False),
        "compact dispatch and gather": lambda: dispatch(False)[0].index_select(0, order),
        "expanded dispatch": lambda: dispatch(True),
        "Buffer, combine": lambda: plain.combine(rows, plain_handle, config=config),
        "compact combine": lambda: elastic.combine(compact, compact_handle, num_sms=options.sms),
        "expanded combine": lambda: elastic.combine(expanded, expanded_handle, num_sms=options.sms),
    }
    for name, call in calls.items():
        time = microseconds(call)
        if group.rank() == 0:
            print(f"{elastic.backend}, {options.sms} SMs: {name:28}{time:6.0f} us", flush=True)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_ranks_option(parser)
    parser.add_argument("--sms", type=int, default=16, help="for each rank (default: 16)")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and torch finds none")
    sys.exit(launch(run_rank, parser.parse_args()))
