"""Chooses which rows leave the busiest ranks. It works in integers and breaks ties by index, so all ranks agree."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

from deep_ep._common.nodes import ranks_by_node

CEILINGS = 256  # How many the search chooses from. It is a power of two.


class Move(NamedTuple):
    """A copy of an expert on another rank, and the number of the expert's rows that it serves."""

    expert: int
    rank: int
    rows: int


def rows_by_rank(totals: Sequence[int], ranks: int, moves: Sequence[Move] = ()) -> list[int]:
    """Returns each rank's load after the moves, given each expert's rows."""
    local = len(totals) // ranks
    loads = [sum(totals[rank * local : (rank + 1) * local]) for rank in range(ranks)]
    for move in moves:
        loads[move.expert // local] -= move.rows
        loads[move.rank] += move.rows
    return loads


def ceiling_at(number: Any, low: Any, high: Any) -> Any:
    """Takes integers or tensors. The ceilings lie closest together near `low`, where most searches end."""
    return low + (high - low) * number * number // (CEILINGS - 1) ** 2


def choose_moves(totals: Sequence[int], nodes: Sequence[int], spare_slots: int, min_rows: int) -> list[Move]:
    """Bisects for the lowest ceiling under which all ranks' loads can be brought, and returns the moves to it.

    `totals` has each expert's rows, and `nodes` each rank's node. A copy takes as long to make as `min_rows` rows take
    to compute. So no copy serves fewer, and nothing moves unless the busiest rank gains at least that many.
    """
    loads, members = rows_by_rank(totals, len(nodes)), ranks_by_node(nodes)
    low = max(-(-sum(loads[rank] for rank in ranks) // len(ranks)) for ranks in members)
    if (high := max(loads) - min_rows) < low:
        return []

    best: list[Move] = []
    too_low, enough, number = -1, CEILINGS, 0  # The mean is tried first, because it is often within reach.
    while number > too_low:
        ceiling = ceiling_at(number, low, high)
        attempts = [_fit_node(totals, loads, ranks, ceiling, spare_slots, min_rows) for ranks in members]
        if None in attempts:
            too_low = number
        else:
            best, enough = [move for moves in attempts for move in moves or ()], number
        number = (too_low + enough) // 2
    return best


def _fit_node(
    totals: Sequence[int], loads: Sequence[int], ranks: Sequence[int], ceiling: int, spare_slots: int, min_rows: int
) -> list[Move] | None:
    """Returns moves that bring one node's ranks under the ceiling, or None if it finds none.

    The ranks above it take turns, the fullest first. Each gives rows of its largest expert to the emptiest rank that
    has a free slot, until it is under the ceiling.
    """
    local, moves = len(totals) // len(loads), []
    takers = sorted((loads[rank], rank, spare_slots) for rank in ranks if loads[rank] < ceiling and spare_slots)
    for _, giver in sorted((-loads[rank], rank) for rank in ranks if loads[rank] > ceiling):
        experts = sorted((-totals[expert], expert) for expert in range(giver * local, (giver + 1) * local))
        excess = loads[giver] - ceiling
        while excess > 0:
            if not takers:
                return None
            (negative_rows, expert), (load, taker, free_slots) = experts[0], heapq.heappop(takers)
            rows = min(-negative_rows, ceiling - load, max(excess, min_rows))
            if rows < min_rows:
                return None
            moves.append(Move(expert, taker, rows))
            excess -= rows
            heapq.heapreplace(experts, (negative_rows + rows, expert))
            if free_slots > 1:
                heapq.heappush(takers, (load + rows, taker, free_slots - 1))
    return moves
