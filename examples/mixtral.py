"""Runs a `transformers` MoE model expert-parallel, and compares it with the same model in one process.

    pip install "transformers>=5.23" accelerate
    torchrun --nproc-per-node 2 examples/mixtral.py

The model is a small Mixtral with random weights. transformers gives each rank a GPU of its own, or uses the CPU if
torch was built without CUDA.
"""

from __future__ import annotations

import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, MixtralConfig
from transformers.distributed import DistributedConfig

import deep_ep.nn

TOLERANCE = 1e-5


def load_expert_parallel(path: str, ranks: int) -> Any:
    deep_ep.nn.register_transformers()
    config = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation="deep_ep")
    return AutoModelForCausalLM.from_pretrained(path, distributed_config=config)


def main() -> int:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4 * ranks)
    whole = AutoModelForCausalLM.from_config(config)
    batches = torch.randint(256, (ranks, 2, 24))
    with tempfile.TemporaryDirectory() as path:  # It stands for a model's name on the Hub.
        whole.save_pretrained(path)
        ours = load_expert_parallel(path, ranks)

    batches = batches.to(ours.device)
    expected = whole.to(ours.device)(batches.flatten(0, 1), labels=batches.flatten(0, 1))
    expected.loss.backward()
    actual = ours(batches[rank], labels=batches[rank])
    actual.loss.backward()  # transformers averages all gradients over the ranks, so the loss needs no scaling.

    logits = (actual.logits - expected.logits.chunk(ranks)[rank]).abs().max().item()
    pairs = zip(ours.parameters(), whole.parameters(), strict=True)
    gradients = torch.stack([(a.grad.full_tensor() - b.grad).abs().max() for a, b in pairs]).max().item()
    matches = logits <= TOLERANCE and gradients <= TOLERANCE
    outcome = "matches one process" if matches else "MISMATCH"
    print(f"rank {rank}: logits within {logits:.1e}, gradients within {gradients:.1e}: {outcome}\n", end="", flush=True)
    dist.destroy_process_group()
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
