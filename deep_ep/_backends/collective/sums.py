"""Adds up each token's terms in fp32, in a fixed order.

Terms are gathered, and not scattered onto the sum: on a GPU, `index_add_` takes those of one token in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

SCRATCH_BYTES = 10  # The most that `add_up` takes for each element of its result.
_CPU_BLOCK_ELEMENTS = 1 << 18  # So that a block's scratch stays in the cache.


def tabulate(tokens: torch.Tensor, count: int) -> torch.Tensor:
    """Given the token of each term: for each of `count` tokens its terms in order, padded with `len(tokens)`."""
    ordered, terms = tokens.long().sort(stable=True)
    per_token = ordered.bincount(minlength=count)
    columns = torch.arange(len(terms), device=terms.device) - (per_token.cumsum(0) - per_token)[ordered]
    table = terms.new_full((count, int(per_token.max()) if count else 0), len(terms))
    return table.index_put_((ordered, columns), terms)


def _as(room: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
    """In the type of `room`. On the CPU, adding one type to another would allocate such a copy."""
    return term if term.dtype == room.dtype else room.copy_(term)


def add_up(
    out: torch.Tensor,
    rows: torch.Tensor,
    table: torch.Tensor,
    take: Callable[[int, int, torch.dtype], torch.Tensor],
    bias: Sequence[torch.Tensor] = (),
    weights: torch.Tensor | None = None,
) -> None:
    """Row t of `out` becomes the sum of row t of each bias, and then of `rows[table[t, j]] * weights[t, j]` for each j.

    `take(rows, columns, dtype)` gives scratch space.
    """
    tokens, width = out.shape
    step = max(1, min(tokens, _CPU_BLOCK_ELEMENTS // width) if out.is_cpu else tokens)
    # A sum of two is rounded only once in any type, since torch takes it in fp32.
    wide = out.dtype if weights is None and len(bias) + table.size(1) <= 2 else torch.float32
    sums, terms = take(step, width, wide), take(step, width, out.dtype)
    scratch = sums, terms, terms if wide == out.dtype else take(step, width, wide)

    for start in range(0, tokens, step):
        block = slice(start, start + step)
        total, gathered, widened = (room[: tokens - start] for room in scratch)
        total.zero_()
        for term in bias:
            total += _as(widened, term[block])
        for column, picks in enumerate(table[block].t().contiguous()):
            term = _as(widened, torch.index_select(rows, 0, picks, out=gathered))
            total += term if weights is None else term.mul_(weights[block, column, None])
        out[block] = total
