"""The search of `search.py` as tensor operations, so that the host never waits and a CUDA graph can capture it.

It tries all ceilings at once, on all nodes at once, and then follows the same bisection through the results. So it
chooses the same moves. Sizes are named K for the ceilings, N for the nodes, M for a node's ranks, and L for a rank's
experts.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._common.nodes import ranks_by_node
from deep_ep._common.torch_private import outside_torch_modes
from deep_ep.balance.search import CEILINGS, ceiling_at


class _Moves(NamedTuple):
    """Each is `[K, N, moves]`. A move of no rows is none."""

    takers: Tensor  # Within the node.
    free_slots: Tensor  # The taker's, before the move.
    experts: Tensor  # Within the node.
    rows: Tensor


@functools.cache  # A captured graph goes on reading the table, so it is never dropped.
@outside_torch_modes()
@torch.inference_mode(False)
def node_table(nodes: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns each node's ranks as int64 `[N, M]`. A smaller node is filled up with -1."""
    members = ranks_by_node(nodes)
    size = max(map(len, members))
    return torch.tensor([each + [-1] * (size - len(each)) for each in members], device=device)


def choose_slots(totals: Tensor, nodes: tuple[int, ...], spare_slots: int, min_rows: int) -> tuple[Tensor, Tensor]:
    """Returns the expert that each slot holds, or -1, and the rows that it serves. Both are int64 `[ranks, slots]`."""
    table, ranks = node_table(nodes, totals.device), len(nodes)
    if not spare_slots or table.size(1) == 1:
        return totals.new_full((ranks, spare_slots), -1), totals.new_zeros(ranks, spare_slots)

    is_rank, local = table >= 0, len(totals) // ranks
    rows = totals.view(ranks, local)[table] * is_rank[..., None]
    loads, sizes = rows.sum(2), is_rank.sum(1)
    low, high = ((loads.sum(1) + sizes - 1) // sizes).max(), loads.max() - min_rows
    ceilings = ceiling_at(torch.arange(CEILINGS, device=totals.device), low, high)
    fits, attempts = _fit(rows, is_rank, ceilings[:, None, None], spare_slots, min_rows)

    chosen = _bisect(fits)
    moves = _Moves(*(each.index_select(0, chosen.clamp(max=CEILINGS - 1))[0] for each in attempts))
    is_move = (moves.rows > 0) & (chosen < CEILINGS) & (low <= high)
    slots = ((table.gather(1, moves.takers) + 1) * spare_slots - moves.free_slots) * is_move
    experts = table.gather(1, moves.experts // local) * local + moves.experts % local

    def by_slot(values: Tensor) -> Tensor:
        empty = totals.new_zeros(ranks * spare_slots)
        return empty.scatter_add_(0, slots.flatten(), (values * is_move).flatten()).view(ranks, -1)

    return by_slot(experts + 1) - 1, by_slot(moves.rows)


def _fit(rows: Tensor, is_rank: Tensor, ceilings: Tensor, spare_slots: int, min_rows: int) -> tuple[Tensor, _Moves]:
    """Returns whether all ranks can be brought under each ceiling, and by which moves. `rows` is `[N, M, L]`.

    An attempt that has ended, or cannot go on, moves no rows in the remaining turns.
    """
    (nodes, size, local), before = rows.shape, rows.sum(2)
    excess, rows = before - ceilings, rows.repeat(CEILINGS, 1, 1, 1)
    free, moves = (is_rank & (excess < 0)) * spare_slots, []
    for _ in range((size - 1) * spare_slots):  # Each move fills a slot, and one rank only gives.
        fullest, giver = (before * (excess > 0)).max(2, keepdim=True)  # Of equal values, `max` takes the first.
        negative_room, taker = (excess * (free > 0)).min(2, keepdim=True)
        largest, expert = rows.gather(2, giver[..., None].expand(CEILINGS, nodes, 1, local)).max(3)
        moved = largest.minimum(-negative_room).minimum(excess.gather(2, giver).clamp(min=min_rows))
        is_move = (fullest > 0) & (moved >= min_rows)
        moves.append((taker, free.gather(2, taker), expert.add_(giver, alpha=local), moved.mul_(is_move)))

        lost = -moved
        rows.flatten(2).scatter_add_(2, expert, lost)
        excess.scatter_add_(2, giver, lost).scatter_add_(2, taker, moved)
        free.scatter_add_(2, taker, is_move * -1)
    return (excess <= 0).flatten(1).all(1), _Moves(*(torch.cat(each, 2) for each in zip(*moves, strict=True)))


def _bisect(fits: Tensor) -> Tensor:
    """Returns the number of the ceiling that `choose_moves` ends on, or `CEILINGS` if it finds none, as `[1]`."""
    fails, too_low, step = (~fits).long(), fits.new_zeros(1, dtype=torch.int64), CEILINGS
    while step := step // 2:
        too_low.add_(fails[step:].gather(0, too_low), alpha=step)
    return (too_low + 1) * fails[:1]
