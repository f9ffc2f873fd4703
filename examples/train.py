"""Trains a small MoE network with FSDP2, with its experts spread over the ranks.

    torchrun --nproc-per-node 2 examples/train.py --steps 100 --checkpoints runs
    torchrun --nproc-per-node 4 examples/train.py --steps 150 --checkpoints runs

The second command resumes where the first stopped, on another number of ranks. The ranks use the CPU unless each has a
GPU of its own. It is tested with torch 2.13. docs/training.md explains the choices.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from deep_ep.nn import ExpertParallel, GatedExperts, clip_grad_norm_

HIDDEN, WIDTH, EXPERTS, TOPK, TOKENS = 16, 64, 8, 2, 512


class Network(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS)
        experts = GatedExperts(EXPERTS, HIDDEN, WIDTH, mesh)
        backend = "collective" if mesh.device_type == "cpu" else None
        # FSDP averages the other gradients over the ranks, so the experts' gradients must be averages too.
        self.moe = ExpertParallel(experts, EXPERTS, backend=backend, average_gradients=True)
        self.head = nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores, indices = self.router(x).topk(TOPK)
        return self.head(x + self.moe(x, indices, scores.softmax(-1)))


def state_of(network: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(network, optimizer), strict=True))


def resume(network: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Loads the latest finished checkpoint, if there is one. Returns the number of steps that have been taken."""
    steps = max((int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata")), default=0)
    if steps:
        load(state := state_of(network, optimizer), checkpoint_id=folder / f"step-{steps}")
        set_state_dict(network, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return steps


def train(options: argparse.Namespace, device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device, (options.copies, ranks // options.copies), mesh_dim_names=("copies", "experts"))
    torch.manual_seed(0)
    network = Network(mesh["experts"]).to(device)
    fully_shard(network.moe, mesh=mesh["copies"])  # Only among the ranks that hold the same experts.
    fully_shard(network, mesh=init_device_mesh(device, (ranks,)))
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
    done = resume(network, optimizer, options.checkpoints) if options.checkpoints else 0
    if done and rank == 0:
        print(f"resumed after step {done}", flush=True)

    for step in range(done + 1, options.steps + 1):
        # A step has the same tokens on any number of ranks, and each rank takes its share.
        x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank].to(device)
        loss = nn.functional.mse_loss(network(x), x.abs().flip(1))
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(network, 1.0)  # By the norm over all ranks' experts.
        optimizer.step()

        if step in (1, options.steps) or step % 50 == 0:
            dist.all_reduce(total := loss.detach() / ranks)
            if rank == 0:
                print(f"step {step:3}: loss {total.item():.4f}", flush=True)
    if options.checkpoints and options.steps > done:
        save(state_of(network, optimizer), checkpoint_id=options.checkpoints / f"step-{options.steps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150, help="the step to stop after")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="where to resume from, and to save to")
    parser.add_argument("--copies", type=int, default=1, help="how many groups of ranks each hold all the experts")
    options = parser.parse_args()
    if options.copies < 1 or int(os.environ["WORLD_SIZE"]) % options.copies:
        parser.error(f"--copies is {options.copies}; it must divide the number of ranks")

    if on_gpus := torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(options, "cuda" if on_gpus else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
