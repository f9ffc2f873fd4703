"""Prepares the weights of `ElasticBuffer.combine`, in which each top-k column comes back from its expert's rank.

Backends add up the weights from all ranks. So every rank sends the columns of its own experts, and zeros for the rest.
"""

from __future__ import annotations

import torch

from deep_ep._backends.normal import Route
from deep_ep._common import checks


def check(topk_weights: object, rows: torch.Tensor, route: Route, expanded: bool) -> torch.Tensor:
    """Checks that the weights are shaped as the dispatch returned them: one for each row if expanded, else top-k."""
    shape = (len(rows),) if expanded else (route.rows, route.shape.topk)
    return checks.tensor("topk_weights", topk_weights, shape, (torch.float32,), rows.device)


def own_columns(weights: torch.Tensor, route: Route, expanded: bool) -> torch.Tensor:
    """Returns `[received tokens, top-k]`, with the weights of this rank's experts and zeros in the other columns."""
    weights, own = weights.detach(), route.local
    if expanded:
        named = route.padded_metadata()[:, 2:]
        own = own & (named >= 0) & (named < len(weights))
        weights = weights[named.where(own, 0)] if len(weights) else weights.new_zeros(own.shape)
    return weights.where(own, 0).contiguous()
