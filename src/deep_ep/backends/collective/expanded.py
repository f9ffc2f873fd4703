"""ElasticBuffer's groups on the collective backend. Rows travel compact, and are expanded where they arrive."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from deep_ep import errors
from deep_ep.backends.base import Grouping, Groups, Payload, Placement, Route


@dataclass(eq=False)
class CollectiveGroups(Groups):
    starts: torch.Tensor  # Each expert's first expanded row.
    rows: torch.Tensor = field(init=False)  # [rows, top-k]: each column's expanded row, or -1.


def new_groups(grouping: Grouping, counts: torch.Tensor, source_prefix: torch.Tensor) -> CollectiveGroups:
    padded = (counts + grouping.alignment - 1) // grouping.alignment * grouping.alignment
    ends = padded.cumsum(0, dtype=torch.int32)
    if grouping.total_counts is not None:
        grouping.total_counts.add_(counts)
    prefix = ends - padded + counts if grouping.expanded else ends
    return CollectiveGroups(grouping, counts, prefix, source_prefix.contiguous(), ends - padded)


def find_repeated_expert(indices: torch.Tensor) -> errors.ExpertIdError | None:
    ordered = indices.sort(1).values
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).nonzero()
    if not len(repeats):
        return None
    token, column = repeats[0].tolist()
    return errors.repeated_expert(int(ordered[token, column]), token)


def _record_provenance(
    route: Route, groups: CollectiveGroups, indices: torch.Tensor, expanded_rows: int | None
) -> None:
    groups.local = indices >= 0
    experts, order = indices[groups.local].sort(stable=True)
    unpadded_starts = groups.counts.cumsum(0) - groups.counts
    rows = torch.arange(len(order), device=order.device) + (groups.starts - unpadded_starts)[experts]
    groups.rows = torch.full_like(indices, -1, dtype=torch.int64)
    groups.rows[groups.local] = torch.empty_like(rows).index_copy_(0, order, rows)

    sources = torch.bucketize(torch.arange(route.rows, device=rows.device), groups.source_prefix, right=True)
    leading = (
        sources * groups.grouping.tokens_per_rank + route.source_tokens,
        sources * indices.size(1) + groups.local.byte().argmax(1),
    )
    shown = groups.rows.where(groups.rows < (expanded_rows or 0), -1)
    groups.metadata = torch.column_stack((*leading, shown)).int().masked_fill_(route.source_tokens[:, None] < 0, -1)


def place(route: Route, groups: CollectiveGroups, compact: Payload, placement: Placement) -> Payload:
    if compact.indices is not None:
        _record_provenance(route, groups, compact.indices, placement.expanded_rows)
    if placement.expanded_rows is None:
        if compact.scales is None or not placement.column_major_scales:
            return compact
        return compact._replace(scales=placement.new_scales(compact.scales, route.rows).copy_(compact.scales))

    out = placement.new_outputs(compact, route.rows)
    tokens, columns = ((groups.rows >= 0) & (groups.rows < placement.expanded_rows)).nonzero(as_tuple=True)
    targets = groups.rows[tokens, columns]
    weights = None if compact.weights is None else compact.weights[tokens, columns, None]
    scales = None if compact.scales is None else compact.scales[tokens]
    for target, source in (
        (out.rows.view(torch.uint8), compact.rows.view(torch.uint8)[tokens]),
        (out.weights, weights),
        (out.scales, scales),
    ):
        if target is not None and source is not None:
            (target.zero_() if placement.zero_padding else target)[targets] = source
    return out


def named_rows(route: Route, rows: int) -> tuple[torch.Tensor, Exception | None]:
    """For each token the rows that the metadata names, moved to the left, then -1. Bad ones are dropped."""
    assert route.groups is not None
    named, error = route.groups.metadata[:, 2:].long().where(route.source_tokens[:, None] >= 0, -1), None
    if len(bad := ((named < -1) | (named >= rows)).nonzero()):
        token, column = bad[0].tolist()
        error = errors.no_such_row(int(named[token, column]), token, rows)
    valid, room = (named >= 0) & (named < rows), route.groups.local.sum(1)
    if len(bad := (valid.sum(1) > room).nonzero()[:, 0]):
        token = int(bad[0])
        error = error or errors.too_many_rows(int(valid[token].sum()), token, int(room[token]))
        valid[bad] = False
    order = valid.byte().sort(dim=1, descending=True, stable=True).indices
    most = int(valid.sum(1).max()) if len(named) else 0
    return named.where(valid, -1).gather(1, order[:, :most]), error


def side_by_side(x: torch.Tensor, named: torch.Tensor, width: int) -> torch.Tensor:
    """`[tokens, width x hidden]`. Where a token has fewer rows there are zeros, which leave a sum as it is."""
    rows = x.new_zeros(len(named), max(width, 1), x.size(1))
    rows[:, : named.size(1)][named >= 0] = x.detach()[named[named >= 0]]
    return rows.flatten(1)
