"""ElasticBuffer's groups on the collective backend. Rows travel compact, and are expanded where they arrive."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from deep_ep import errors
from deep_ep._backends.base import ExpertGroups, Grouping, OutputOptions, Payload, Route


@dataclass(eq=False)
class CollectiveExpertGroups(ExpertGroups):
    starts: torch.Tensor  # Each expert's first expanded row.
    indices: torch.Tensor = field(init=False)  # As they arrived with the first dispatch.

    @functools.cached_property
    def expansion(self) -> torch.Tensor:
        """`[2, n]`: the expanded rows that are used, ascending, and each one's slot: compact row x top-k + column."""
        slots = (self.indices.view(-1) >= 0).nonzero()[:, 0]
        experts, order = self.indices.take(slots).sort(stable=True)
        ordinals = torch.arange(len(slots), device=slots.device) - torch.searchsorted(experts, experts)
        return torch.stack((self.starts.index_select(0, experts) + ordinals, slots.take(order)))


class NamedRows(NamedTuple):
    """What an expanded combine returns to each rank, by token and then column."""

    rows: Sequence[torch.Tensor]
    tokens: Sequence[torch.Tensor]
    topk: int
    error: Exception | None


def new_groups(grouping: Grouping, counts: torch.Tensor, source_prefix: torch.Tensor) -> CollectiveExpertGroups:
    padded = (counts + grouping.alignment - 1) // grouping.alignment * grouping.alignment
    ends = padded.cumsum(0, dtype=torch.int32)
    if grouping.total_counts is not None:
        grouping.total_counts.add_(counts)
    prefix = ends - padded + counts if grouping.expanded else ends
    return CollectiveExpertGroups(grouping, counts, prefix, source_prefix.contiguous(), ends - padded)


def find_repeated_expert(indices: torch.Tensor) -> errors.ExpertIdError | None:
    ordered = indices.sort(1).values
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).nonzero()
    if not len(repeats):
        return None
    token, column = repeats[0].tolist()
    return errors.repeated_expert(int(ordered[token, column]), token)


def _write_source_metadata(
    route: Route, groups: CollectiveExpertGroups, indices: torch.Tensor, expanded_rows: int | None
) -> None:
    groups.indices, groups.local = indices.to(torch.int32, copy=True), indices >= 0
    shown = torch.full_like(groups.indices, -1)
    if expanded_rows is not None:
        rows, slots = groups.expansion
        shown.view(-1).index_copy_(0, slots, rows.int().where(rows < expanded_rows, -1))

    arrivals = torch.arange(route.rows, dtype=torch.int32, device=indices.device)
    sources = torch.bucketize(arrivals, groups.source_prefix, right=True, out_int32=True)
    leading = (
        sources * groups.grouping.tokens_per_rank + route.source_tokens,
        sources * indices.size(1) + groups.local.byte().argmax(1).int(),
    )
    groups.metadata = torch.column_stack((*leading, shown)).masked_fill_(route.source_tokens[:, None] < 0, -1)


def place(route: Route, groups: CollectiveExpertGroups, compact: Payload, options: OutputOptions) -> Payload:
    if compact.indices is not None:
        _write_source_metadata(route, groups, compact.indices, options.expanded_rows)
    if options.expanded_rows is None:
        if compact.scales is None or not options.column_major_scales:
            return compact
        return compact._replace(scales=options.new_scales(compact.scales, route.rows).copy_(compact.scales))

    # A gather copies whole rows, and is many times faster than a scatter. It fills the padding from slot 0.
    out, (used, used_slots) = options.new_outputs(compact, route.rows), groups.expansion
    end = int(used[-1]) + 1 if len(used) else 0
    slots = used.new_zeros(end).index_copy_(0, used, used_slots)[: options.expanded_rows]
    tokens = slots.div(groups.local.size(1), rounding_mode="trunc")
    for target, source, picks in (
        (out.rows.view(torch.uint8), compact.rows.view(torch.uint8), tokens),
        (out.scales, compact.scales, tokens),
        (out.weights, None if compact.weights is None else compact.weights.view(-1, 1), slots),
    ):
        if target is not None and source is not None:
            torch.index_select(source, 0, picks, out=target[: len(picks)])
            if options.zero_padding:
                is_padding = used.new_ones(max(end, len(target)), dtype=torch.bool).index_fill_(0, used, False)
                target.index_fill_(0, is_padding[: len(target)].nonzero()[:, 0], 0)
    return out


def named_rows(route: Route, received_counts: Sequence[int], rows: int) -> NamedRows:
    """Those that the metadata names, out of this many `rows`. Bad ones are dropped."""
    assert route.groups is not None
    bounds = [0, *itertools.accumulate(received_counts)]
    named, room, error = route.groups.metadata[: bounds[-1], 2:], route.groups.local[: bounds[-1]].sum(1), None
    valid = (named >= 0) & (named < rows)
    if len(bad := (~valid & (named != -1)).nonzero()):
        token, column = bad[0].tolist()
        error = errors.no_such_row(int(named[token, column]), token, rows)
    if len(bad := (valid.sum(1) > room).nonzero()[:, 0]):
        token = int(bad[0])
        error = error or errors.too_many_rows(int(valid[token].sum()), token, int(room[token]))
        valid[bad] = False

    arrivals, columns = valid.nonzero().t().contiguous()
    sizes = torch.searchsorted(arrivals, arrivals.new_tensor(bounds)).diff().tolist()
    return NamedRows(
        named[arrivals, columns].split(sizes), route.source_tokens.take(arrivals).split(sizes), named.size(1), error
    )
