"""Runs a `transformers` MoE model expert-parallel, and compares it with the same model in one process.

    pip install "transformers>=5"
    torchrun --nproc-per-node 2 examples/mixtral.py

The model is a small Mixtral with random weights. `parallelize` is all the glue.
"""

from __future__ import annotations

import copy
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from transformers import MixtralConfig, MixtralForCausalLM

from deep_ep.nn import ExpertParallel

TOLERANCE = 1e-5


def parallelize(block: Any, rank: int, ranks: int) -> None:
    """Keeps this rank's slice of a block's experts, and has the model's own code run them."""
    local, total = block.experts, block.experts.num_experts
    for name, weight in list(local.named_parameters()):
        setattr(local, name, torch.nn.Parameter(weight.detach().chunk(ranks)[rank].clone()))
    local.num_experts, run = total // ranks, local.forward
    local.forward = lambda rows, counts: run(
        rows, torch.repeat_interleave(counts)[:, None].to(rows.device), rows.new_ones(len(rows), 1)
    )
    block.experts = ExpertParallel(local, total)


def main() -> int:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()))

    torch.manual_seed(0)
    sizes: dict[str, Any] = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4 * ranks)
    whole: Any = torch.nn.Module.to(MixtralForCausalLM(config), device)
    ours = copy.deepcopy(whole)
    for layer in ours.model.layers:
        parallelize(layer.mlp, rank, ranks)

    batches = torch.randint(256, (ranks, 2, 24)).to(device)
    expected = whole(batches.flatten(0, 1), labels=batches.flatten(0, 1))
    expected.loss.backward()
    actual = ours(batches[rank], labels=batches[rank])
    (actual.loss / ranks).backward()

    errors = [(actual.logits - expected.logits.chunk(ranks)[rank]).abs().max()]
    for (name, parameter), reference in zip(ours.named_parameters(), whole.parameters(), strict=True):
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if ".experts." in name:  # Sharded, and already the sum over all ranks' tokens.
            errors.append((gradient - reference.grad.chunk(ranks)[rank]).abs().max())
        else:  # Replicated: attention, norms, embeddings and the router.
            dist.all_reduce(gradient)
            errors.append((gradient - reference.grad).abs().max())

    logits, gradients = errors[0].item(), torch.stack(errors[1:]).max().item()
    matches = logits <= TOLERANCE and gradients <= TOLERANCE
    outcome = "matches one process" if matches else "MISMATCH"
    print(f"rank {rank}: logits within {logits:.1e}, gradients within {gradients:.1e}: {outcome}\n", end="", flush=True)
    dist.destroy_process_group()
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
