"""Torch operations on routing maps, which are bool `[tokens, experts]`. None of them makes the host wait."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_UNUSED_ROWS_IN_A_BAG = 64


def from_indices(indices: Tensor, weights: Tensor | None, experts: int) -> tuple[Tensor, Tensor | None]:
    """Returns the map, and the weights in its shape. An index that is no expert goes to a column that is cut off."""
    columns = (ids := indices.long()).where((ids >= 0) & (ids < experts), experts)
    empty = columns.new_zeros(len(columns), experts + 1, dtype=torch.bool)
    probs = None if weights is None else empty.float().scatter_add(1, columns, weights.float())[:, :-1].contiguous()
    return empty.scatter(1, columns, True)[:, :-1].contiguous(), probs


def pad_counts(counts: Tensor, multiple: Tensor | int) -> Tensor:
    return counts + -counts % multiple


def cut_to(routing_map: Tensor, room: Tensor) -> Tensor:
    """Returns the map with only the first `room[e]` tokens of each expert e."""
    return routing_map & (room >= routing_map.T.cumsum(1).T)


class Permutation(NamedTuple):
    """Leads from received tokens to rows that are grouped by local expert, and back."""

    tokens: Tensor  # [rows]: each row's received token.
    experts: Tensor  # [rows]: its local expert.
    is_used: Tensor  # [rows]: false in padding, and past the last expert. The two above are then 0.
    padded_counts: Tensor  # [local experts]
    received: int  # The number of compact rows.
    has_padding: bool

    @classmethod
    def of(cls, local_map: Tensor, multiple: int, rows: int) -> Permutation:
        """`local_map` is `[received tokens, local experts]`."""
        counts, places = local_map.sum(0), torch.arange(rows, device=local_map.device)
        ends = (padded := pad_counts(counts, multiple)).cumsum(0)
        experts = torch.searchsorted(ends, places, right=True).clamp(max=len(ends) - 1)
        ordinals = places - (ends - padded)[experts]
        is_used = ordinals < counts[experts]
        # Read by columns, the map lists the pairs in the order of the rows.
        pairs = torch.searchsorted(local_map.T.flatten().cumsum(0), (counts.cumsum(0) - counts)[experts] + ordinals + 1)
        tokens = (pairs - experts * len(local_map)) * is_used
        return cls(tokens, experts * is_used, is_used, padded, len(local_map), multiple > 1)

    def with_length(self, rows: int | None) -> Permutation:
        """Cuts off rows, or adds unused ones."""
        if rows is None or rows == len(self.tokens):
            return self
        tokens, experts, is_used = (functional.pad(each, (0, rows - len(each))) for each in self[:3])
        return self._replace(tokens=tokens, experts=experts, is_used=is_used)

    def expand(self, compact: Tensor) -> Tensor:
        """Gives each row the bytes of its token, and zeroes the padding."""
        if not self.received:
            return compact.new_zeros(len(self.tokens), compact.size(1))
        rows = compact.view(torch.int32).index_select(0, self.tokens)  # Indexing lacks the FP8 types.
        return (rows.masked_fill_(~self.is_used[:, None], 0) if self.has_padding else rows).view(compact.dtype)

    def pick(self, values: Tensor) -> Tensor:
        """Gives each row its entry of a matrix that is shaped as the local map."""
        if not self.received:
            return values.new_zeros(len(self.tokens))
        return values[self.tokens, self.experts].where(self.is_used, 0)

    def spread(self, values: Tensor, first_column: int, columns: int) -> Tensor:
        """Undoes `pick`, into a matrix of zeros whose local experts start at `first_column`."""
        size = self.received * columns
        places = (self.tokens * columns + self.experts + first_column).where(self.is_used, size)
        return values.new_zeros(size + 1).scatter_(0, places, values)[:-1].view(self.received, columns)

    def add_up(self, rows: Tensor) -> Tensor:
        """Returns the sum of each received token's rows, taken in fp32 by expert.

        `embedding_bag` does that in one pass, but needs a bag for every row. The unused rows get further bags, which
        are small, since a GPU adds up a bag's rows one after another.
        """
        if not len(rows):
            return rows.new_zeros(self.received, rows.size(1))
        spare_bags = self.received + torch.arange(len(rows), device=rows.device) // _UNUSED_ROWS_IN_A_BAG
        bags, order = self.tokens.where(self.is_used, spare_bags).sort(stable=True)
        all_bags = torch.arange(self.received + len(rows) // _UNUSED_ROWS_IN_A_BAG + 1, device=rows.device)
        return functional.embedding_bag(order, rows, torch.searchsorted(bags, all_bags), mode="sum")[: self.received]
