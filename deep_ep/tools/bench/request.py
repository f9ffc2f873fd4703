"""Fills in what the user left open, and refuses what cannot run on this machine."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from deep_ep import Buffer
from deep_ep._common import checks, limits
from deep_ep.tools.bench.batch import BatchShape
from deep_ep.tools.bench.callers import DEFAULT_INTERFACES, SUITES, Suite
from deep_ep.tools.bench.machine import Machine
from deep_ep.tools.bench.ranks import BenchError

# The defaults are DeepSeek-V3's sizes. On the CPU, the number of tokens and the hidden size are smaller.
GPU_TOKENS, GPU_HIDDEN, CPU_TOKENS, CPU_HIDDEN = 4096, 7168, 1024, 2048
DECODING_TOKENS, EXPERTS, TOPK = 128, 256, 8

_SWEEP = (2, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64, 96)
_COPIES_OF_ROWS = 6  # How many copies of the received rows the baseline and the checks hold at once.


def suites(options: argparse.Namespace) -> list[Suite]:
    interfaces = [options.interface] if options.interface else DEFAULT_INTERFACES
    return [suite for suite in SUITES if options.mode in (None, suite.mode) and suite.interface in interfaces]


def shapes(options: argparse.Namespace, machine: Machine, suites: Sequence[Suite]) -> dict[Suite, BatchShape]:
    tokens, hidden = (GPU_TOKENS, GPU_HIDDEN) if machine.on_gpu else (CPU_TOKENS, CPU_HIDDEN)
    hidden, experts = options.hidden or hidden, options.experts or limits.round_up(EXPERTS, machine.ranks)
    topk = options.topk or min(TOPK, experts)
    # When both modes run, --tokens is meant for normal mode, and can only lower the low-latency default.
    decoding = options.tokens or DECODING_TOKENS
    by_mode = {
        "normal": options.tokens or tokens,
        "low-latency": decoding if options.mode else min(decoding, DECODING_TOKENS),
    }
    chosen = {suite: BatchShape(by_mode[suite.mode], hidden, experts, topk, options.routing) for suite in suites}
    try:
        checks.hidden_size("the batch", hidden, 2)
        checks.expert_count("--experts", experts, machine.ranks)
        checks.integer("--topk", topk, 1, min(experts, limits.MAX_TOPK))
        for suite, shape in chosen.items():
            most = limits.MAX_ROWS // max(experts, machine.ranks * topk)
            checks.integer("--tokens", shape.tokens, 1, min(most, limits.MAX_CAPACITY) if suite.fused else most)
    except ValueError as error:
        raise BenchError(error) from None

    needed = machine.ranks_per_device * max(_bytes_needed(*each, machine.ranks) for each in chosen.items())
    if needed > machine.free_bytes:
        raise BenchError(
            f"this needs about {needed / 1e9:.1f} GB, and the {'GPU' if machine.on_gpu else 'host'} has "
            f"{machine.free_bytes / 1e9:.1f}; lower --tokens, --hidden or --ranks"
        )
    return chosen


def _bytes_needed(suite: Suite, shape: BatchShape, ranks: int) -> int:
    """Estimates how much memory the average rank needs."""
    rows = _COPIES_OF_ROWS * (shape.topk if suite.expanded else min(shape.topk, ranks))
    routing = 4 * shape.experts + 40 * ranks * shape.topk
    if suite.mode == "normal":
        return shape.tokens * (2 * shape.hidden * rows + routing)
    # Low-latency outputs have room for the worst case, and two of them are alive at once.
    rows += 2 * (shape.experts if suite.fused else min(shape.experts, ranks * shape.topk))
    region = suite.fused and Buffer.get_low_latency_rdma_size_hint(shape.tokens, shape.hidden, ranks, shape.experts)
    return shape.tokens * (2 * shape.hidden * rows + routing) + region


def sweep(counts: Sequence[int] | None, machine: Machine) -> list[int]:
    """Returns the SM counts to try.

    There are none without `--sms`. With `--sms` but no numbers, they are a series up to all the SMs that a rank has.
    """
    if counts is None:
        return []
    if machine.sms is None:
        raise BenchError(f"--sms sets the SMs of our kernels, and the {machine.backend} backend runs none")
    if counts and max(counts) > machine.sms:
        raise BenchError(f"--sms has {max(counts)}, and here a rank can have at most {machine.sms}")
    return sorted(set(counts or [machine.sms, *(count for count in _SWEEP if count < machine.sms)]))
