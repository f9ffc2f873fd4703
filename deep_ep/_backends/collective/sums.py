"""Adds up each token's terms in fp32, in a fixed order. A term is one row that is added to a token's sum.

Terms are gathered and then added. Scattering them onto the sum would not be deterministic: on a GPU, `index_add_` adds
the terms of one token in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

SCRATCH_BYTES = 10  # The most scratch space that `add_up` needs for each element of its result.
_CPU_BLOCK_ELEMENTS = 1 << 18  # A CPU sums this many elements at a time, so that the scratch space stays in cache.
_GPU_BLOCK_ELEMENTS = 1 << 22


def tabulate(tokens: torch.Tensor, count: int) -> torch.Tensor:
    """Builds the table for `add_up`, given the token that each term belongs to.

    The table has a row for each of `count` tokens, which lists the numbers of that token's terms in order. Short rows
    are padded with `len(tokens)`.
    """
    ordered, terms = tokens.long().sort(stable=True)
    per_token = ordered.bincount(minlength=count)
    columns = torch.arange(len(terms), device=terms.device) - (per_token.cumsum(0) - per_token)[ordered]
    table = terms.new_full((count, int(per_token.max()) if count else 0), len(terms))
    return table.index_put_((ordered, columns), terms)


def _as(room: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
    """Converts `term` to the dtype of `room`, using that memory. A CPU add of mixed dtypes would allocate a copy."""
    return term if term.dtype == room.dtype else room.copy_(term)


def add_up(
    out: torch.Tensor,
    rows: torch.Tensor,
    table: torch.Tensor,
    take: Callable[[int, int, torch.dtype], torch.Tensor],
    bias: Sequence[torch.Tensor] = (),
    weights: torch.Tensor | None = None,
    gaps: torch.Tensor | None = None,
) -> None:
    """Row t of `out` becomes the sum of row t of each bias, and then of `rows[table[t, j]] * weights[t, j]` for each j.

    `take(rows, columns, dtype)` gives scratch space. `gaps` marks the entries of the table that add nothing.
    """
    tokens, width = out.shape
    if not out.is_cpu and not bias and weights is None and gaps is None and table.numel():
        # On a GPU this adds a line's rows in fp32 and in order, as the loop below does, but in one pass.
        out.copy_(functional.embedding_bag(table, rows, mode="sum"))
        return
    step = max(1, min(tokens, (_CPU_BLOCK_ELEMENTS if out.is_cpu else _GPU_BLOCK_ELEMENTS) // width))
    # A sum of at most two terms needs no fp32 accumulator: torch computes each addition in fp32 and rounds once.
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
            if weights is not None:
                term.mul_(weights[block, column, None])
            total += term if gaps is None else term.masked_fill_(gaps[block, column, None], 0)
        out[block] = total


def weigh(gradients: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """See `NormalMode.weigh`. Only a block of rows at a time is widened to fp32."""
    out, step = torch.empty_like(factors), (_CPU_BLOCK_ELEMENTS if rows.is_cpu else _GPU_BLOCK_ELEMENTS) // rows.size(1)
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        wide = gradients[block].float()
        torch.sum(wide * rows[block], 1, out=out[block])
        gradients[block] = wide.mul_(factors[block, None])
    return out
