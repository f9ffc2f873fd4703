"""Trains a small MoE network, with its experts spread over the ranks.

    torchrun --nproc-per-node 2 examples/train.py

Each rank has its own batches, a copy of the dense weights, and its own slice of the experts.
docs/training.md explains the choices, and has checkpoints and FSDP2.
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from deep_ep.nn import ExpertParallel, clip_grad_norm_, exclude_experts_from_ddp

HIDDEN, LOCAL_EXPERTS, TOPK, STEPS = 32, 4, 2, 150


def make_expert(number: int) -> nn.Module:
    torch.manual_seed(1 + number)  # So that no two ranks start with the same experts.
    return nn.Sequential(nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN))


class Network(nn.Module):
    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        torch.manual_seed(0)  # The dense weights start equal everywhere.
        self.router = nn.Linear(HIDDEN, ranks * LOCAL_EXPERTS)
        self.head = nn.Linear(HIDDEN, HIDDEN)
        ours = range(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)
        experts = [make_expert(number) for number in ours]
        # DDP averages the dense gradients over the ranks, so the experts' gradients must be averages too.
        self.moe = ExpertParallel(experts, ranks * LOCAL_EXPERTS, average_gradients=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores, indices = self.router(x).topk(TOPK)
        return self.head(x + self.moe(x, indices, scores.softmax(-1)))


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()))

    network = Network(rank, ranks).to(device)
    exclude_experts_from_ddp(network)  # An expert gets its tokens from every rank, so it needs no all-reduce.
    parallel = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
    torch.manual_seed(1000 + rank)

    for step in range(STEPS + 1):
        x = torch.randn(128 + 16 * rank, HIDDEN, device=device)  # Batches may differ in size.
        loss = nn.functional.mse_loss(parallel(x), x.abs().flip(1))
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(network, 1.0)  # By the norm over all ranks' experts.
        optimizer.step()

        if step % 50 == 0:
            dist.all_reduce(total := loss.detach() / ranks)
            if rank == 0:
                print(f"step {step:3}: loss {total.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
