"""`deep-ep demo`: a small MoE layer with its experts spread over ranks, compared with the same layer in one process."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import Buffer, Config, NvshmemUnavailableError
from deep_ep._common import settings
from deep_ep.tools.commands import values
from deep_ep.tools.commands.launch import add_ranks_option, launch
from deep_ep.tools.console import say, show

TOKENS, HIDDEN, INNER, LOCAL_EXPERTS, TOPK = 128, 512, 128, 4, 4
REPEATS = 5
# Each rank's partial sum for a token is rounded to bf16, and so is their total. A misrouted token is off by about 1.
TOLERANCE = 2**-6


class Layer:
    """Weights come from seeds, so every rank can make any expert without being sent it."""

    def __init__(self, experts: int, device: torch.device) -> None:
        self.experts = experts
        self.device = device
        self._router = self._weights(0, HIDDEN, experts)
        self._experts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _weights(self, seed: int, inputs: int, outputs: int) -> torch.Tensor:
        return (torch.randn(inputs, outputs, generator=torch.Generator().manual_seed(seed)) / inputs**0.5).to(
            self.device
        )

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, indices = (x.float() @ self._router).topk(TOPK)
        return indices, scores.softmax(-1)

    def expert(self, number: int, x: torch.Tensor) -> torch.Tensor:
        if number not in self._experts:
            self._experts[number] = (
                self._weights(2 * number + 1, HIDDEN, INNER),
                self._weights(2 * number + 2, INNER, HIDDEN),
            )
        up, down = self._experts[number]
        return torch.nn.functional.silu(x.float() @ up) @ down

    def apply(self, x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor, experts: range) -> torch.Tensor:
        """The weighted sum of the experts' outputs. Index i stands for `experts[i]`."""
        y = torch.zeros_like(x, dtype=torch.float32)
        for index, expert in enumerate(experts):
            tokens, columns = (indices == index).nonzero(as_tuple=True)
            y[tokens] += weights[tokens, columns, None] * self.expert(expert, x[tokens])
        return y


def in_one_process(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    return layer.apply(x, *layer.route(x), range(layer.experts))


def experts_of(rank: int) -> range:
    return range(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)


def in_normal_mode(layer: Layer, x: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    indices, weights = layer.route(x)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(indices, layer.experts)
    received: Any = buffer.dispatch(
        x,
        num_tokens_per_rank=per_rank,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=indices,
        topk_weights=weights,
    )
    rows, local_indices, local_weights, _, handle, _ = received
    y = layer.apply(rows, local_indices, local_weights, experts_of(buffer.rank))
    return buffer.combine(y.bfloat16(), handle)[0]


def in_low_latency_mode(layer: Layer, x: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    indices, weights = layer.route(x)
    received: Any = buffer.low_latency_dispatch(x, indices, TOKENS, layer.experts, use_fp8=False)
    rows, counts, handle, _, _ = received
    for expert, room, count in zip(experts_of(buffer.rank), rows, counts.tolist(), strict=True):
        room[:count] = layer.expert(expert, room[:count])
    return buffer.low_latency_combine(rows, indices, weights, handle)[0]


MODES = {"normal": in_normal_mode, "low-latency": in_low_latency_mode}


def _open_buffer(mode: str, experts: int) -> Buffer:
    group: Any = dist.group.WORLD
    if mode == "normal":
        sizes = Config().get_nvl_buffer_size_hint(2 * HIDDEN, group.size()), 0
    else:
        sizes = 0, Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, group.size(), experts)
    try:
        return Buffer(group, *sizes, low_latency_mode=mode != "normal")
    except NvshmemUnavailableError as error:
        if settings.backend(None) != "auto":
            raise
        if group.rank() == 0:
            say(f"going on with the collective backend, since {error}")
        return Buffer(group, *sizes, low_latency_mode=mode != "normal", backend="collective")


def _worst_of_all_ranks(value: float) -> float:
    worst = torch.tensor(value).nan_to_num(nan=torch.inf)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


def run_rank(options: argparse.Namespace) -> int:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    layer = Layer(ranks * LOCAL_EXPERTS, device)
    dist.barrier()  # Local work ends at a barrier, so that it does not count against the buffer's time-out.
    buffer = _open_buffer(options.mode, layer.experts)
    x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(2**32 - 1 - rank)).bfloat16().to(device)
    expected = in_one_process(layer, x)

    errors, seconds = [], []
    for _ in range(1 + REPEATS):
        dist.barrier()
        start = time.perf_counter()
        y = MODES[options.mode](layer, x, buffer)
        buffer.check()
        seconds.append(_worst_of_all_ranks(time.perf_counter() - start))
        errors.append(_worst_of_all_ranks(((y - expected).abs().amax(1) / expected.abs().amax(1)).max().item()))
    buffer.destroy()

    matches = max(errors) <= TOLERANCE
    if rank == 0:
        lines = (
            f"layer    {layer.experts} experts, top-{TOPK}, hidden {HIDDEN}, {TOKENS} bf16 tokens per rank",
            f"mode     {options.mode}",
            f"ranks    {ranks}, on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}",
            f"backend  {buffer.backend}" + ", through host memory" * buffer.uses_host_memory,
            f"error    {max(errors):.2e} relative to one process (limit {TOLERANCE:.2e})",
            f"time     {statistics.median(seconds[1:]) * 1e3:.2f} ms per pass through the layer",
            "OK" if matches else "MISMATCH",
        )
        show("\n".join(lines))
    return 0 if matches else 1


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="run a small MoE layer on several ranks, and check its output",
        description="Runs a small MoE layer expert-parallel, and compares it with the same layer in one process. "
        "It uses the GPUs that it finds, or else the CPU. Under torchrun it joins that job.",
    )
    add_ranks_option(parser)
    parser.add_argument("--mode", type=values.word, choices=MODES, default="normal", help="default: normal")
    parser.set_defaults(command=functools.partial(launch, run_rank))
