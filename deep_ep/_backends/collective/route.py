"""A route of the collective backend."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch

from deep_ep._backends.collective import reduction
from deep_ep._backends.normal import Route, RouteShape


@dataclass(eq=False)
class CollectiveRoute(Route):
    shape: RouteShape
    rows: int
    per_expert: list[int]
    rank_prefix: torch.Tensor
    source_tokens: torch.Tensor
    number: int  # The number of the call that made the route.
    tokens_of: list[int]  # The number of tokens that each rank dispatches.
    sent: torch.Tensor  # The indices of the tokens that this rank sends, by destination rank and then ascending.
    sent_counts: list[int]  # The tokens sent to each rank.
    received_counts: list[int]  # The tokens received from each rank.
    # `sent` and `source_tokens` on the CPU, with a tensor for each rank.
    sent_to: reduction.ByRank
    received_from: reduction.ByRank
    # Only with a grouping: each expert's first expanded row, and the local expert ids that the first dispatch received.
    starts: torch.Tensor = field(init=False, repr=False)
    received_indices: torch.Tensor = field(init=False, repr=False)

    def by_source(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Splits a tensor that has a row for each received token into one view for each source rank."""
        return rows[: sum(self.received_counts)].split(self.received_counts)

    @functools.cached_property
    def expansion(self) -> torch.Tensor:
        """`[2, n]`: the expanded rows that hold a token, in ascending order, and their positions (see expanded.py)."""
        positions = (self.received_indices.view(-1) >= 0).nonzero()[:, 0]
        experts, order = self.received_indices.take(positions).sort(stable=True)
        ordinals = torch.arange(len(positions), device=positions.device) - torch.searchsorted(experts, experts)
        return torch.stack((self.starts.index_select(0, experts) + ordinals, positions.take(order)))
