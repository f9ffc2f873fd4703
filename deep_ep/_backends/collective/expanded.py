"""`ElasticBuffer`'s expert groups on the collective backend.

Rows travel in compact form, and the receiving rank expands them. In this file a position identifies one top-k column of
one received token: it is compact row x top-k + column.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from deep_ep import errors
from deep_ep._backends.collective.reduction import ByRank
from deep_ep._backends.collective.route import CollectiveRoute
from deep_ep._backends.normal import Grouping, OutputOptions, Payload, Route
from deep_ep._common.limits import round_up


class NamedRows(NamedTuple):
    """The rows of a combine's input that the source metadata names. Both tensors are `[received tokens, top-k]`."""

    numbers: torch.Tensor
    valid: torch.Tensor  # Whether the column names a row that is to be used.
    error: Exception | None  # Set if the metadata is invalid.

    def one_by_one(self, route: Route, received_counts: Sequence[int]) -> tuple[ByRank, ByRank]:
        """Returns, for each rank, the rows that go to it in order of token and column, and their tokens on the CPU."""
        compact_rows, columns = self.valid.nonzero().t().contiguous()
        bounds = compact_rows.new_tensor([0, *itertools.accumulate(received_counts)])
        sizes = torch.searchsorted(compact_rows, bounds).diff().tolist()
        tokens = route.source_tokens.take(compact_rows).cpu()
        return self.numbers[compact_rows, columns].split(sizes), tokens.split(sizes)

    def by_token(self) -> torch.Tensor:
        """Returns a table with each received token's rows in column order, filled up with -1."""
        columns = self.valid.byte().sort(dim=1, descending=True, stable=True).indices
        most = int(self.valid.sum(1).max()) if len(self.valid) else 0
        return self.numbers.where(self.valid, -1).gather(1, columns[:, :most])


def group_by_expert(route: CollectiveRoute, grouping: Grouping, total_counts: torch.Tensor | None) -> None:
    """Works out from `route.counts` where each local expert's rows start and end, and adds them to `total_counts`."""
    padded = (route.counts + grouping.alignment - 1) // grouping.alignment * grouping.alignment
    ends = padded.cumsum(0, dtype=torch.int32)
    if total_counts is not None:
        with torch.inference_mode():  # Only in this mode can a tensor that was made in it be written.
            total_counts.add_(route.counts)
    route.starts = ends - padded
    route.prefix = route.starts + route.counts if grouping.expanded else ends


def find_repeated_expert(indices: torch.Tensor) -> errors.ExpertIdError | None:
    """Returns the error for the first token that names one expert twice, if there is one."""
    ordered = indices.sort(1).values
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).nonzero()
    if not len(repeats):
        return None
    token, column = repeats[0].tolist()
    return errors.repeated_expert(int(ordered[token, column]), token)


def _write_source_metadata(route: CollectiveRoute, indices: torch.Tensor, expanded_rows: int | None) -> None:
    """Fills in the route's source metadata, from the local expert ids that were received."""
    assert route.shape.grouping is not None
    route.received_indices, route.local = indices.to(torch.int32, copy=True), indices >= 0
    row_of_column = torch.full_like(route.received_indices, -1)
    if expanded_rows is not None:
        rows, positions = route.expansion
        row_of_column.view(-1).index_copy_(0, positions, rows.int().where(rows < expanded_rows, -1))

    compact_rows = torch.arange(route.rows, dtype=torch.int32, device=indices.device)
    sources = torch.bucketize(compact_rows, route.source_prefix, right=True, out_int32=True)
    leading = (
        sources * route.shape.grouping.tokens_per_rank + route.source_tokens,
        sources * indices.size(1) + route.local.byte().argmax(1).int(),
    )
    route.metadata = torch.column_stack((*leading, row_of_column)).masked_fill_(route.source_tokens[:, None] < 0, -1)


def place(route: CollectiveRoute, compact: Payload, options: OutputOptions, rows: int | None) -> Payload:
    """Turns the compact payload that was received into the results of `NormalMode.dispatch`."""
    if rows is None:
        assert compact.indices is not None
        rows = route.expanded_rows()
        _write_source_metadata(route, compact.indices, rows if options.expand else None)
    if not options.expand:
        if compact.scales is None or not options.column_major_scales:
            return compact
        scales = compact.scales.new_empty_strided(compact.scales.shape, (1, round_up(route.rows, 4)))
        return compact._replace(scales=scales.copy_(compact.scales))

    # A gather copies whole rows, and is many times faster than a scatter. It also fills the padding rows, with copies
    # from position 0.
    out, (used, used_positions) = options.new_outputs(compact, rows), route.expansion
    end = int(used[-1]) + 1 if len(used) else 0
    positions = used.new_zeros(end).index_copy_(0, used, used_positions)[:rows]
    tokens = positions.div(route.shape.row_columns(), rounding_mode="trunc")
    for target, source, picks in (
        (out.rows.view(torch.uint8), compact.rows.view(torch.uint8), tokens),
        (out.scales, compact.scales, tokens),
        (out.weights, None if compact.weights is None else compact.weights.view(-1), positions),
    ):
        if target is not None and source is not None:
            torch.index_select(source, 0, picks, out=target[: len(picks)])
            if options.zero_padding:
                is_padding = used.new_ones(max(end, len(target)), dtype=torch.bool).index_fill_(0, used, False)
                target.index_fill_(0, is_padding[: len(target)].nonzero()[:, 0], 0)
    return out


def named_rows(route: Route, received: int, rows: int) -> NamedRows:
    """Reads from the source metadata which of a combine's `rows` input rows to send back. Invalid ones are dropped."""
    named, room, error = route.padded_metadata()[:received, 2:], route.local[:received].sum(1), None
    valid = (named >= 0) & (named < rows)
    if len(bad := (~valid & (named != -1)).nonzero()):
        token, column = bad[0].tolist()
        error = errors.no_such_row(int(named[token, column]), token, rows)
    if len(bad := (valid.sum(1) > room).nonzero()[:, 0]):
        token = int(bad[0])
        error = error or errors.too_many_rows(int(valid[token].sum()), token, int(room[token]))
        valid[bad] = False
    return NamedRows(named, valid, error)
