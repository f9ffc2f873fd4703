"""The benchmark's tokens and their routing.

Any rank can compute any token's row from the token's number, and so knows what it should receive.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from deep_ep import fp8
from deep_ep.tools.bench.ranks import from_every_rank

# Each function maps the experts' positions (1, 2, 3 and so on) to how often they are chosen, relative to each other.
ROUTINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {"uniform": torch.ones_like, "skewed": torch.reciprocal}
_MIN_PATTERNS = 257


@dataclass(frozen=True)
class BatchShape:
    tokens: int  # The number of tokens on each rank.
    hidden: int
    experts: int
    topk: int
    routing: str


class ExpectedDispatch(NamedTuple):
    """What a dispatch should give a rank, row by row."""

    tokens: torch.Tensor  # Each row's token, numbered over all ranks.
    destinations: torch.Tensor  # Each row's destination: the rank, or in the expanded layout the expert.
    indices: torch.Tensor | None
    weights: torch.Tensor  # A weight is 0 where its index is -1.
    counts: torch.Tensor  # The number of rows for each local expert.


class Batch:
    """One rank's inputs, and the results that it should get.

    Elements are whole numbers from -7 to 7, times a power of two for each token, and weights are 1 or -1. A sum of up
    to 32 terms is then exact in bf16 in any order, so every result has one right value.
    """

    def __init__(self, shape: BatchShape, device: torch.device) -> None:
        self.shape, self.rank, self.ranks = shape, dist.get_rank(), dist.get_world_size()
        self.local_experts = shape.experts // self.ranks

        own = torch.Generator().manual_seed(1 + self.rank)
        popularity = ROUTINGS[shape.routing](torch.arange(1.0, shape.experts + 1))
        indices = torch.multinomial(popularity.expand(shape.tokens, -1), shape.topk, generator=own)
        weights = torch.randint(2, indices.shape, generator=own) * 2.0 - 1
        self.indices, self.weights = indices.to(device), weights.to(device)
        self._all_indices, self._all_weights = (torch.cat(from_every_rank(t)).to(device) for t in (indices, weights))

        # A row is the sum of one pattern from each table, so that small tables make different rows for all tokens.
        common, patterns = torch.Generator().manual_seed(0), max(math.isqrt(len(self._all_indices)) + 1, _MIN_PATTERNS)
        self._low, self._high = (
            torch.randint(-most, most + 1, (patterns, shape.hidden), generator=common).to(device, torch.bfloat16)
            for most in (4, 3)
        )
        self._own = torch.arange(shape.tokens, device=device) + self.rank * shape.tokens
        self.x = self.rows(self._own)

    @functools.cached_property
    def x_fp8(self) -> tuple[torch.Tensor, torch.Tensor]:
        return fp8.quantize_fp8(self.x)

    def rows(self, tokens: torch.Tensor, destinations: torch.Tensor | int = -1) -> torch.Tensor:
        """Returns these tokens' rows as they are dispatched.

        With `destinations` (ranks or experts), it returns what those give to combine for the tokens instead. Each
        destination gives a different row.
        """
        patterns = len(self._low)
        whole = self._low[(tokens + destinations) % patterns].add_(self._high[tokens // patterns])
        return whole.mul_((1 << tokens % 7)[:, None].bfloat16())

    def dispatched(self, expanded: bool) -> ExpectedDispatch:
        local = self._all_indices - self.rank * self.local_experts
        here = (local >= 0) & (local < self.local_experts)
        counts = local[here].bincount(minlength=self.local_experts)
        if expanded:
            experts, order = self._all_indices[here].sort(stable=True)
            return ExpectedDispatch(here.nonzero()[order, 0], experts, None, self._all_weights[here][order], counts)
        tokens = here.any(1).nonzero()[:, 0]
        indices, weights = local.where(here, -1)[tokens], self._all_weights.where(here, 0)[tokens]
        return ExpectedDispatch(tokens, torch.full_like(tokens, self.rank), indices, weights, counts)

    def combined(self, expanded: bool, weighted: bool) -> torch.Tensor:
        """Returns what combine should give this rank: for each token, the sum of its destinations' outputs."""
        total = torch.zeros_like(self.x)
        destinations = self.indices if expanded else self.indices // self.local_experts
        for column, destination in enumerate(destinations.unbind(1)):
            is_new = (destinations[:, :column] != destination[:, None]).all(1)
            factor = self.weights[:, column] if weighted else is_new
            total += self.rows(self._own, destination).mul_(factor[:, None].bfloat16())
        return total
