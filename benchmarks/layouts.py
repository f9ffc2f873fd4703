"""Times ElasticBuffer's expanded layout beside what it saves: a compact dispatch, and then a gather in torch.

It also times HybridEPBuffer, which makes the same layout from a routing map.
With ranks that share a GPU, run it under with_mps.sh.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import Buffer, Config, ElasticBuffer, HybridEPBuffer
from deep_ep.hybrid_ep_buffer import indices_to_map
from deep_ep.tools.bench.stopwatch import Stopwatch
from deep_ep.tools.commands.launch import add_ranks_option, launch

TOKENS, HIDDEN, EXPERTS_PER_RANK, TOPK = 4096, 7168, 32, 8


def run_rank(options: argparse.Namespace) -> int:
    group: Any = dist.group.WORLD
    experts, config = EXPERTS_PER_RANK * group.size(), Config(options.sms)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(group.rank())
    x = torch.randn(TOKENS, HIDDEN, device=device).bfloat16()
    weights, indices = torch.rand(TOKENS, experts, device=device).topk(TOPK)
    plain = Buffer(group, config.get_nvl_buffer_size_hint(2 * HIDDEN, group.size()))
    elastic = ElasticBuffer(group, num_max_tokens_per_rank=TOKENS)
    hybrid = HybridEPBuffer(
        group, HIDDEN, TOKENS, EXPERTS_PER_RANK, num_sms_dispatch_api=options.sms, num_sms_combine_api=options.sms
    )
    routing_map, probs = indices_to_map(indices, weights, TOKENS, experts)
    per_rank, _, per_expert, in_rank, _ = plain.get_dispatch_layout(indices, experts)

    def dispatch_plain() -> Any:
        return plain.dispatch(x, None, per_rank, None, in_rank, per_expert, indices, weights, config=config)

    def dispatch(expand: bool) -> Any:
        return elastic.dispatch(x, indices, weights, None, experts, num_sms=options.sms, do_expand=expand)

    def dispatch_hybrid() -> Any:
        return hybrid.dispatch_with_permute(hidden=x, routing_map=routing_map, probs=probs)

    permuted, _, _, _, hybrid_handle = dispatch_hybrid()
    rows, _, _, _, plain_handle, _ = dispatch_plain()
    (compact, local, _, compact_handle, _), (expanded, _, _, expanded_handle, _) = dispatch(False), dispatch(True)
    # The gather is given its indices for free.
    order = (local >= 0).nonzero()[:, 0][local[local >= 0].argsort(stable=True)]
    assert torch.equal(compact, rows) and torch.equal(compact[order], expanded) and torch.equal(permuted, expanded)

    calls = {
        "Buffer, dispatch": dispatch_plain,
        "compact dispatch": lambda: dispatch(False),
        "compact dispatch and gather": lambda: dispatch(False)[0].index_select(0, order),
        "expanded dispatch": lambda: dispatch(True),
        "permuting dispatch": dispatch_hybrid,
        "Buffer, combine": lambda: plain.combine(rows, plain_handle, config=config),
        "compact combine": lambda: elastic.combine(compact, compact_handle, num_sms=options.sms),
        "expanded combine": lambda: elastic.combine(expanded, expanded_handle, num_sms=options.sms),
        "unpermuting combine": lambda: hybrid.combine_with_unpermute(hidden=permuted, handle=hybrid_handle),
    }
    for name, timing in zip(calls, Stopwatch(device, seconds=0.2).compare(list(calls.values())), strict=True):
        if group.rank() == 0:
            print(f"{elastic.backend}, {options.sms} SMs: {name:28}{timing.us:6.0f} us", flush=True)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_ranks_option(parser)
    parser.add_argument("--sms", type=int, default=16, help="for each rank (default: 16)")
    sys.exit(launch(run_rank, parser.parse_args()))
