"""Checks `deep_ep.nn`: the output and all gradients of a layer with spare slots, against one process."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from deep_ep import ElasticBuffer
from deep_ep.tools.bench.batch import Batch
from deep_ep.tools.bench.ranks import WrongResultError, together


class _Scale(torch.nn.Module):
    """An expert that multiplies each channel by a small whole number, so that results are exact in fp32."""

    def __init__(self, factors: torch.Tensor) -> None:
        super().__init__()
        self.factors = torch.nn.Parameter(factors.detach().clone())

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows * self.factors


def check_layer(batch: Batch) -> None:
    from deep_ep.nn import ExpertParallel  # Importing it takes time, which the other commands need not spend.

    shape, first = batch.shape, batch.rank * batch.local_experts
    factors = torch.randint(-3, 4, (shape.experts, shape.hidden), generator=torch.Generator().manual_seed(0))
    factors, x, weights = (each.to(batch.x.device).float() for each in (factors, batch.x.sign(), batch.weights))
    inputs = [each.clone().requires_grad_() for each in (x, weights, factors)]
    x, weights, factors = inputs

    group: Any = dist.group.WORLD
    buffer, experts = ElasticBuffer(group), [_Scale(each) for each in factors[first : first + batch.local_experts]]
    y = ExpertParallel(experts, shape.experts, buffer, spare_slots=2, min_rows=1)(x, batch.indices, weights)
    for_x, for_weights, *for_experts = torch.autograd.grad(
        y, [x, weights, *(each.factors for each in experts)], x.detach()
    )
    buffer.destroy()

    exact = (x[:, None] * factors[batch.indices] * weights[..., None]).sum(1)
    *expected, for_all = (each.cpu() for each in (exact.detach(), *torch.autograd.grad(exact, inputs, x.detach())))
    dist.all_reduce(for_all)
    found = {
        "output": y,
        "tokens' gradient": for_x,
        "weights' gradient": for_weights,
        "experts' gradient": torch.stack(for_experts),
    }
    with together():
        for (name, actual), right in zip(
            found.items(), [*expected, for_all[first : first + len(experts)]], strict=True
        ):
            if not torch.equal(actual.detach().cpu(), right):
                raise WrongResultError(f"wrong result on rank {batch.rank} (ExpertParallel): the {name} differs")
