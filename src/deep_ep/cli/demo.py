"""`deep-ep demo`: a small MoE layer with its experts spread over ranks, compared with the same layer in one process."""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import Buffer, Config, NvshmemUnavailableError, settings
from deep_ep.cli.launch import add_ranks_option

TOKENS, HIDDEN, INNER, LOCAL_EXPERTS, TOPK = 128, 512, 128, 4, 4
REPEATS = 5
# Each rank's share of a token is rounded to bf16, and then their sum. A token gone astray is off by about 1.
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

    def apply(self, x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor, experts: range) -> torch.Tensor:
        """The weighted sum of the experts' outputs. Index i stands for `experts[i]`."""
        y = torch.zeros_like(x, dtype=torch.float32)
        for index, expert in enumerate(experts):
            if expert not in self._experts:
                self._experts[expert] = (
                    self._weights(2 * expert + 1, HIDDEN, INNER),
                    self._weights(2 * expert + 2, INNER, HIDDEN),
                )
            up, down = self._experts[expert]
            tokens, columns = (indices == index).nonzero(as_tuple=True)
            y[tokens] += weights[tokens, columns, None] * (torch.nn.functional.silu(x[tokens].float() @ up) @ down)
        return y


def in_one_process(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    return layer.apply(x, *layer.route(x), range(layer.experts))


def expert_parallel(layer: Layer, x: torch.Tensor, buffer: Buffer) -> torch.Tensor:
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
    ours = range(buffer.rank * LOCAL_EXPERTS, (buffer.rank + 1) * LOCAL_EXPERTS)
    return buffer.combine(layer.apply(rows, local_indices, local_weights, ours).bfloat16(), handle)[0]


def _open_buffer() -> Buffer:
    group: Any = dist.group.WORLD
    size = Config().get_nvl_buffer_size_hint(2 * HIDDEN, group.size())
    try:
        return Buffer(group, size)
    except NvshmemUnavailableError:
        if settings.backend(None) != "auto":
            raise
        return Buffer(group, size, backend="collective")  # GPUs on several hosts.


def _worst_of_all_ranks(value: float) -> float:
    worst = torch.tensor(value).nan_to_num(nan=torch.inf)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


def run_rank(options: argparse.Namespace) -> int:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    buffer = _open_buffer()
    layer = Layer(ranks * LOCAL_EXPERTS, device)
    x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(2**32 - 1 - rank)).bfloat16().to(device)
    expected = in_one_process(layer, x)

    errors, seconds = [], []
    for _ in range(1 + REPEATS):
        dist.barrier()
        start = time.perf_counter()
        y = expert_parallel(layer, x, buffer)
        buffer.check()
        seconds.append(_worst_of_all_ranks(time.perf_counter() - start))
        errors.append(_worst_of_all_ranks(((y - expected).abs().amax(1) / expected.abs().amax(1)).max().item()))
    buffer.destroy()

    matches = max(errors) <= TOLERANCE
    if rank == 0:
        print(
            f"layer    {layer.experts} experts, top-{TOPK}, hidden {HIDDEN}, {TOKENS} bf16 tokens per rank",
            f"ranks    {ranks}, on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}",
            f"backend  {buffer.backend}",
            f"error    {max(errors):.2e} relative to one process (limit {TOLERANCE:.2e})",
            f"time     {statistics.median(seconds[1:]) * 1e3:.2f} ms per pass through the layer",
            "OK" if matches else "MISMATCH",
            sep="\n",
            flush=True,
        )
    return 0 if matches else 1


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="run a small MoE layer on several ranks, and check its output",
        description="Runs a small MoE layer expert-parallel, and compares it with the same layer in one process. "
        "It uses the GPUs that it finds, or else the CPU. Under torchrun it joins that job.",
    )
    add_ranks_option(parser)
    parser.set_defaults(command=run_rank)
