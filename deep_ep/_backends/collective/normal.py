"""Normal mode through `torch.distributed`.

Rows move in rounds that fit the workspace, so the only large allocations of a call are its outputs and its route.
Python loops run over rounds and ranks, never over tokens. Routes are worked out on the CPU, so that cutting a call into
rounds never waits for a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from deep_ep import errors
from deep_ep._backends.collective import expanded as expansion
from deep_ep._backends.collective import reduction, sums
from deep_ep._backends.collective.channel import CallHeader, Channel, find_bad_expert
from deep_ep._backends.collective.route import CollectiveRoute
from deep_ep._backends.collective.workspace import Arena, Workspace
from deep_ep._backends.normal import (
    COMPACT,
    Call,
    ExpandedRows,
    Layout,
    NormalMode,
    OutputOptions,
    Payload,
    Route,
    RouteInputs,
    RouteShape,
)
from deep_ep._common.streams import Streams
from deep_ep._common.tensors import upload
from deep_ep._common.torch_private import outside_torch_modes


def _fields(payload: Payload) -> list[torch.Tensor]:
    return [field.detach() for field in payload if field is not None]


def _raw_fields(payload: Payload) -> list[torch.Tensor]:
    """Returns the payload's tensors with the rows viewed as integers, since gloo and indexing each lack some dtypes."""
    rows = payload.rows.detach().view(torch.uint8)
    if rows.is_cuda:  # A GPU gathers one element at a time, so wide ones are faster.
        # A view needs a row stride that is a multiple of the new size, even if there is no second row.
        rows = (rows if len(rows) > 1 else rows.as_strided(rows.shape, (rows.size(1), 1))).view(torch.int64)
    return _fields(payload._replace(rows=rows))


def _bytes_per_token(fields: Sequence[torch.Tensor]) -> int:
    return sum(field.size(1) * field.element_size() for field in fields)


def _row_bytes(payload: Payload) -> int:
    return _bytes_per_token(_fields(payload._replace(indices=None, weights=None)))


class CollectiveNormalMode(NormalMode):
    def __init__(self, channel: Channel, workspace: Workspace) -> None:
        self._channel = channel
        self._workspace = workspace

    @outside_torch_modes()
    def layout(self, streams: Streams, indices: torch.Tensor, experts: int) -> Layout:
        with streams.current():
            if error := find_bad_expert(indices, experts):
                raise error
            return self._layout(indices, experts)

    def _layout(self, indices: torch.Tensor, experts: int) -> Layout:
        ranks = self._channel.size
        # Floor division leaves -1 as it is, so after adding one "no expert" is column 0, which is dropped.
        owners = indices.long().div(experts // ranks, rounding_mode="floor").add_(1)
        membership = indices.new_zeros(len(indices), ranks + 1, dtype=torch.bool).scatter_(1, owners, True)[:, 1:]
        per_expert = torch.bincount(indices.flatten() + 1, minlength=experts + 1)[1:]
        return Layout(membership.sum(0, dtype=torch.int32), per_expert.int(), membership.contiguous())

    def route(self, call: Call, shape: RouteShape, inputs: RouteInputs) -> Route:
        (indices, membership, per_expert, total_counts), channel = inputs, self._channel
        experts = shape.local_experts * channel.size
        if indices is not None:
            channel.defer_bad_input(find_bad_expert(indices, experts))
        if (grouping := shape.grouping) is None:
            assert membership is not None and per_expert is not None
            return self._exchange_counts(call, shape, membership, per_expert)[0]

        if grouping.is_mapped:  # From here on it counts as indices with a column for every expert.
            assert membership is not None
            indices = torch.arange(experts, dtype=torch.int32, device=shape.device).where(membership, -1)
        assert indices is not None
        if grouping.expanded and not grouping.is_mapped:
            channel.defer_bad_input(expansion.find_repeated_expert(indices))
        layout = self._layout(indices.where((indices >= 0) & (indices < experts), -1), experts)
        route, counts = self._exchange_counts(call, shape, layout.membership, layout.per_expert)
        route.indices, route.counts = (
            indices.clone() if grouping.copies_indices else indices,
            upload(counts, shape.device),
        )
        expansion.group_by_expert(route, grouping, total_counts)
        return route

    def _exchange_counts(
        self, call: Call, shape: RouteShape, membership: torch.Tensor, per_expert: torch.Tensor
    ) -> tuple[CollectiveRoute, torch.Tensor]:
        """Opens the call. Returns the route, and the tokens for each local expert on the CPU."""
        channel, ranks, tokens, device, fixed_rows = (
            self._channel,
            self._channel.size,
            shape.tokens,
            shape.device,
            shape.fixed_rows,
        )
        membership, per_expert = membership.cpu(), per_expert.cpu().view(ranks, -1)
        per_rank = membership.sum(0, dtype=torch.int32)
        sent, sent_counts = membership.t().nonzero()[:, 1].int(), per_rank.tolist()
        sent_to = sent.split(sent_counts)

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
            shape=shape,
            rows=rows,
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
        route.source_prefix = route.rank_prefix[:, channel.rank].contiguous()
        route.bad_input_rank = next((rank for rank, header in enumerate(headers) if header.has_bad_input), None)
        return route, counts

    def dispatch(
        self, call: Call, route: Route, payload: Payload, options: OutputOptions, rows: int | None = None
    ) -> Payload:
        assert isinstance(route, CollectiveRoute)
        if (grouping := route.shape.grouping) is None:
            return self._dispatch_compact(call, route, payload)
        if rows is None or not options.expand:
            payload = payload._replace(indices=route.indices)
        elif not grouping.is_mapped:  # For the first dispatch, `route` has made this check.
            self._channel.defer_bad_input(expansion.find_repeated_expert(route.indices))
        compact = self._dispatch_compact(call, route, payload)
        if grouping.is_mapped:
            first, local = self._channel.rank * route.shape.local_experts, route.shape.local_experts
            own = (each if each is None else each[:, first : first + local].contiguous() for each in compact[1:3])
            compact = compact._replace(indices=next(own), weights=next(own))
        return expansion.place(route, compact, options, rows)

    def _dispatch_compact(self, call: Call, route: CollectiveRoute, payload: Payload) -> Payload:
        channel = self._channel
        if not channel.is_open:  # A call that has just made the route has already done its handshake.
            channel.open_call(call.signature, CallHeader(route.number, route.shape.tokens), route.shape.device)
        channel.trace.sent(dict(enumerate(route.sent_counts)), _row_bytes(payload))
        out = COMPACT.new_outputs(payload, route.rows)
        fields, sent_to = _raw_fields(payload), route.sent.split(route.sent_counts)
        targets = list(zip(*map(route.by_source, _raw_fields(out)), strict=True))  # Indexed by source, then field.
        for field, target in zip(fields, targets[channel.rank], strict=True):
            torch.index_select(field, 0, sent_to[channel.rank], out=target)

        # Each round gathers some rows for every peer into the workspace. Peers receive them straight into `out`.
        step = self._workspace.tokens_per_round(channel.size * _bytes_per_token(fields), channel.on_gpus)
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
            out.indices.sub_(channel.rank * route.shape.local_experts)
            foreign = (out.indices < 0) | (out.indices >= route.shape.local_experts)
            foreign[sum(route.received_counts) :] = True
            out.indices.masked_fill_(foreign, -1)
            if out.weights is not None and route.shape.grouping is None:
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
        channel, header = self._channel, CallHeader(route.number, route.shape.tokens)
        out = COMPACT.new_outputs(payload, route.shape.tokens)
        x, sent_tokens, received_tokens = payload.rows.detach(), route.received_from, route.sent_to

        def compact(result: torch.Tensor, rows: torch.Tensor) -> reduction.Terms:
            return reduction.Terms(
                result, sent_tokens, received_tokens, route.by_source(rows.detach()), workspace_rows=channel.size
            )

        if expanded is None:
            channel.open_call(call.signature, header, route.shape.device)
            terms = compact(out.rows, x)
        else:
            named = expansion.named_rows(route, sum(route.received_counts), len(x))
            channel.defer_bad_input(named.error)
            if expanded.summed:
                channel.open_call(call.signature, header, route.shape.device)
                terms = compact(out.rows, named.by_token())._replace(
                    workspace_rows=channel.size + len(channel.peers), x=x, factors=expanded.factors
                )
            else:
                (rows, tokens), topk = named.one_by_one(route, route.received_counts), named.valid.size(1)
                _, arriving = channel.open_call(call.signature, header, route.shape.device, tokens)
                workspace_rows = topk + len(channel.peers) * min(topk, route.shape.local_experts)
                terms = reduction.Terms(out.rows, tokens, arriving, rows, workspace_rows, x)
        channel.trace.sent(dict(enumerate(map(len, terms.sent_tokens))), _row_bytes(payload))

        results = [terms._replace(bias=[term.detach() for term in bias])]
        if payload.weights is not None and out.weights is not None:
            results.append(compact(out.weights, payload.weights))
        reduction.reduce(channel, self._workspace, results, max(route.tokens_of))
        return out

    def weigh(self, gradients: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return sums.weigh(gradients, rows, factors)
