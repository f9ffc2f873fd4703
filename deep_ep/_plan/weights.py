"""The weights of `ElasticBuffer.combine`: each column comes back from the rank that has its expert.

Backends add up what the ranks give them. So every rank gives its own columns, and zeros for the others.
"""

from __future__ import annotations

import torch

from deep_ep._backends.base import ExpertGroups
from deep_ep._common import checks


def check(topk_weights: object, rows: torch.Tensor, groups: ExpertGroups) -> torch.Tensor:
    shape = (len(rows),) if groups.grouping.expanded else groups.local.shape
    return checks.tensor("topk_weights", topk_weights, shape, (torch.float32,), rows.device)


def own_columns(weights: torch.Tensor, groups: ExpertGroups) -> torch.Tensor:
    """`[received tokens, top-k]`."""
    weights, own = weights.detach(), groups.local
    if groups.grouping.expanded:
        named = groups.metadata[:, 2:]
        own = own & (named >= 0) & (named < len(weights))
        weights = weights[named.where(own, 0)] if len(weights) else weights.new_zeros(own.shape)
    return weights.where(own, 0).contiguous()
