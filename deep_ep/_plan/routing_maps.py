"""Torch operations on routing maps, which are bool `[tokens, experts]`. None of them makes the host wait."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_ep._backends.normal import Route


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


def spread(values: Tensor, route: Route, first_expert: int, columns: int) -> Tensor:
    """Turns a value for each expanded row into a matrix of received tokens by experts.

    `columns` is a multiple of 4, so that the rows are aligned. The other entries are 0.
    """
    rows = route.metadata[:, 2:].long()
    matrix = values.new_zeros(len(rows), columns + 4)  # The columns that are cut off take what is no row.
    if len(values):
        experts = torch.searchsorted(route.prefix, rows, right=True) + first_expert
        matrix.scatter_(1, experts.where(rows >= 0, columns), values[rows.clamp(min=0)])
    return matrix[:, :columns]
