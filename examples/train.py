"""Trains a small MoE network, with its experts spread over the ranks.

    torchrun --nproc-per-node 2 examples/train.py

Each rank has its own batches, a copy of the dense weights, and its own slice of the experts.
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import nn

from deep_ep.nn import ExpertParallel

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
        self.moe = ExpertParallel([make_expert(number) for number in ours], ranks * LOCAL_EXPERTS)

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
    dense = [*network.router.parameters(), *network.head.parameters()]
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
    torch.manual_seed(1000 + rank)

    for step in range(STEPS + 1):
        x = torch.randn(128 + 16 * rank, HIDDEN, device=device)  # Batches may differ in size.
        loss = nn.functional.mse_loss(network(x), x.abs().flip(1)) / ranks
        optimizer.zero_grad()
        loss.backward()
        # A dense weight has seen only this rank's batch. An expert has seen its tokens from every rank.
        for parameter in dense:
            dist.all_reduce(parameter.grad)
        optimizer.step()

        if step % 50 == 0:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step:3}: loss {total.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
