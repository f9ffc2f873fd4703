"""Normal mode through `torch.distributed`.

Rows move in rounds that fit the workspace, so the only large allocations of a call are its outputs and its route.
Python loops run over rounds and ranks, never over tokens. Routes are worked out on the CPU, so that cutting a call into
rounds never waits for a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from deep_ep import errors
from deep_ep._backends.base import (
    COMPACT,
    Call,
    ExpandedRows,
    Grouping,
    Layout,
    NormalMode,
    OutputOptions,
    Payload,
    Route,
)
from deep_ep._backends.collective import expanded as expansion
from deep_ep._backends.collective import reduction, sums
from deep_ep._backends.collective.channel import CallHeader, Channel, find_bad_expert
from deep_ep._backends.collective.workspace import Arena, Workspace
from deep_ep._common.tensors import upload
from deep_ep._common.torch_private import outside_torch_modes


@dataclass(eq=False)
class CollectiveRoute(Route):
    device: torch.device
    ranks: int
    tokens: int
    rows: int
    local_experts: int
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

    def by_source(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Splits a tensor that has a row for each received token into one view for each source rank."""
        return rows[: sum(self.received_counts)].split(self.received_counts)


def _fields(payload: Payload) -> list[torch.Tensor]:
    return [field.detach() for field in payload if field is not None]


def _raw_fields(payload: Payload) -> list[torch.Tensor]:
    """Returns the payload's tensors with the rows viewed as bytes, since gloo and indexing each lack some dtypes."""
    return _fields(payload._replace(rows=payload.rows.detach().view(torch.uint8)))


def _bytes_per_token(fields: Sequence[torch.Tensor]) -> int:
    return sum(field.size(1) * field.element_size() for field in fields)


def _row_bytes(payload: Payload) -> int:
    return _bytes_per_token(_fields(payload._replace(indices=None, weights=None)))


class CollectiveNormalMode(NormalMode):
    def __init__(self, channel: Channel, workspace: Workspace) -> None:
        self._channel = channel
        self._workspace = workspace

    @outside_torch_modes()
    def layout(self, indices: torch.Tensor, experts: int) -> Layout:
        if error := find_bad_expert(indices, experts):
            raise error
        ranks = self._channel.size
        # Floor division leaves -1 as it is, so after adding one "no expert" is column 0, which is dropped.
        owners = indices.long().div(experts // ranks, rounding_mode="floor").add_(1)
        membership = indices.new_zeros(len(indices), ranks + 1, dtype=torch.bool).scatter_(1, owners, True)[:, 1:]
        per_expert = torch.bincount(indices.flatten() + 1, minlength=experts + 1)[1:]
        return Layout(membership.sum(0, dtype=torch.int32), per_expert.int(), membership.contiguous())

    def route_with_groups(self, call: Call, grouping: Grouping, copies_indices: bool, fixed_rows: int | None) -> Route:
        indices, experts = grouping.indices, call.signature.num_experts
        grouping = grouping._replace(indices=indices.clone()) if copies_indices else grouping
        self._channel.defer_bad_input(find_bad_expert(indices, experts))
        if grouping.expanded:
            self._channel.defer_bad_input(expansion.find_repeated_expert(indices))
        layout = self.layout(indices.where((indices >= 0) & (indices < experts), -1), experts)
        return self.route(call, layout, None, fixed_rows, grouping)

    def route(
        self,
        call: Call,
        layout: Layout,
        indices: torch.Tensor | None,
        fixed_rows: int | None,
        grouping: Grouping | None = None,
    ) -> Route:
        channel = self._channel
        (tokens, ranks), device = layout.membership.shape, layout.membership.device
        membership, per_expert = layout.membership.cpu(), layout.per_expert.cpu().view(ranks, -1)
        per_rank = membership.sum(0, dtype=torch.int32)
        sent, sent_counts = membership.t().nonzero()[:, 1].int(), per_rank.tolist()
        sent_to = sent.split(sent_counts)
        if indices is not None:
            channel.defer_bad_input(find_bad_expert(indices, len(layout.per_expert)))

        # The body that goes to each rank is:
        # | the token count for every rank | the count for each of its experts | the indices of the tokens it gets |
        counts_size = ranks + per_expert.size(1)
        ours = [torch.cat((per_rank, per_expert[rank], part)) for rank, part in enumerate(sent_to)]
        own_header = CallHeader(0, tokens, fixed_rows or 0, has_bad_input=channel.bad_input is not None)
        headers, theirs = channel.open_call(call.signature, own_header, device, ours)

        all_counts = torch.stack([message[:counts_size] for message in theirs])
        rank_prefix = all_counts[:, :ranks].cumsum(0, dtype=torch.int32)
        totals = rank_prefix[-1].tolist()
        for rank, header in enumerate(headers):
            if 0 < header.fixed_rows < totals[rank]:
                raise errors.overflowed(rank, totals[rank], header.fixed_rows)

        rows = fixed_rows or totals[channel.rank]
        padding = sent.new_full((rows - totals[channel.rank],), -1)
        counts = all_counts[:, ranks:].sum(0, dtype=torch.int32)
        channel.trace.routed(counts)
        source_tokens = torch.cat([*(message[counts_size:] for message in theirs), padding])
        received_counts = [len(message) - counts_size for message in theirs]
        route = CollectiveRoute(
            device=device,
            ranks=ranks,
            tokens=tokens,
            rows=rows,
            local_experts=per_expert.size(1),
            per_expert=[] if fixed_rows is not None else counts.tolist(),
            rank_prefix=upload(rank_prefix, device),
            source_tokens=upload(source_tokens, device),
            number=channel.calls,
            tokens_of=[header.tokens for header in headers],
            sent=upload(sent, device),
            sent_counts=sent_counts,
            received_counts=received_counts,
            sent_to=sent_to,
            received_from=source_tokens[: sum(received_counts)].split(received_counts),
        )
        if grouping is not None:
            route.groups = expansion.new_groups(grouping, upload(counts, device), route.rank_prefix[:, channel.rank])
        route.bad_input_rank = next((rank for rank, header in enumerate(headers) if header.has_bad_input), None)
        return route

    def dispatch(self, call: Call, route: Route, payload: Payload, options: OutputOptions = COMPACT) -> Payload:
        assert isinstance(route, CollectiveRoute)
        if not isinstance(groups := route.groups, expansion.CollectiveExpertGroups):
            return self._dispatch_compact(call, route, payload)
        expands = options.expanded_rows is not None
        if expands and not options.first:  # For the first dispatch, `route` has made this check.
            self._channel.defer_bad_input(expansion.find_repeated_expert(groups.grouping.indices))
        compact = self._dispatch_compact(
            call, route, payload._replace(indices=groups.grouping.indices if options.first or not expands else None)
        )
        return expansion.place(route, groups, compact, options)

    def _dispatch_compact(self, call: Call, route: CollectiveRoute, payload: Payload) -> Payload:
        channel = self._channel
        if not channel.is_open:  # A call that has just made the route has already done its handshake.
            channel.open_call(call.signature, CallHeader(route.number, route.tokens), route.device)
        channel.trace.sent(dict(enumerate(route.sent_counts)), _row_bytes(payload))
        out = COMPACT.new_outputs(payload, route.rows)
        fields, sent_to = _raw_fields(payload), route.sent.split(route.sent_counts)
        targets = list(zip(*map(route.by_source, _raw_fields(out)), strict=True))  # Indexed by source, then field.
        for field, target in zip(fields, targets[channel.rank], strict=True):
            torch.index_select(field, 0, sent_to[channel.rank], out=target)

        # Each round gathers some rows for every peer into the workspace. Peers receive them straight into `out`.
        step = self._workspace.tokens_per_round(channel.size * _bytes_per_token(fields))
        arena = Arena(self._workspace, payload.rows.device)
        send_buffers = {
            peer: [arena.take(step, field.size(1), field.dtype) for field in fields] for peer in channel.peers
        }
        for start in range(0, max(*route.sent_counts, *route.received_counts), step):
            sends = {}
            for peer in channel.peers:
                tokens = sent_to[peer][start : start + step]
                sends[peer] = [
                    torch.index_select(field, 0, tokens, out=room[: len(tokens)])
                    for field, room in zip(fields, send_buffers[peer], strict=True)
                ]
            channel.exchange(sends, {peer: [t[start : start + step] for t in targets[peer]] for peer in channel.peers})

        if out.indices is not None:
            out.indices.sub_(channel.rank * route.local_experts)
            foreign = (out.indices < 0) | (out.indices >= route.local_experts)
            foreign[sum(route.received_counts) :] = True
            out.indices.masked_fill_(foreign, -1)
            if out.weights is not None and route.groups is None:
                out.weights.masked_fill_(foreign, 0)
        return out

    def combine(
        self,
        call: Call,
        route: Route,
        payload: Payload,
        bias: Sequence[torch.Tensor],
        expanded: ExpandedRows | None = None,
    ) -> Payload:
        assert isinstance(route, CollectiveRoute)
        channel, header = self._channel, CallHeader(route.number, route.tokens)
        out = COMPACT.new_outputs(payload, route.tokens)
        x, sent_tokens, received_tokens = payload.rows.detach(), route.received_from, route.sent_to

        def compact(result: torch.Tensor, rows: torch.Tensor) -> reduction.Terms:
            return reduction.Terms(
                result, sent_tokens, received_tokens, route.by_source(rows.detach()), workspace_rows=channel.size
            )

        if expanded is None:
            channel.open_call(call.signature, header, route.device)
            terms = compact(out.rows, x)
        else:
            named = expansion.named_rows(route, sum(route.received_counts), len(x))
            channel.defer_bad_input(named.error)
            if expanded.summed:
                channel.open_call(call.signature, header, route.device)
                terms = compact(out.rows, named.by_token())._replace(
                    workspace_rows=channel.size + len(channel.peers), x=x, factors=expanded.factors
                )
            else:
                (rows, tokens), topk = named.one_by_one(route, route.received_counts), named.valid.size(1)
                _, arriving = channel.open_call(call.signature, header, route.device, tokens)
                workspace_rows = topk + len(channel.peers) * min(topk, route.local_experts)
                terms = reduction.Terms(out.rows, tokens, arriving, rows, workspace_rows, x)
        channel.trace.sent(dict(enumerate(map(len, terms.sent_tokens))), _row_bytes(payload))

        results = [terms._replace(bias=[term.detach() for term in bias])]
        if payload.weights is not None and out.weights is not None:
            results.append(compact(out.weights, payload.weights))
        reduction.reduce(channel, self._workspace, results, max(route.tokens_of))
        return out

    def weigh(self, gradients: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return sums.weigh(gradients, rows, factors)
