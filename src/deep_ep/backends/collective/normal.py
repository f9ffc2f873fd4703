"""Normal mode through `torch.distributed`.

Rows move in rounds that fit the workspace, so a call allocates its outputs and its route and nothing else of their
size. Loops are over rounds and ranks; each step in them handles many tokens at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from deep_ep import errors
from deep_ep.backends.base import COMPACT, Call, Grouping, Layout, NormalMode, Payload, Placement, Route
from deep_ep.backends.collective import expanded as expansion
from deep_ep.backends.collective.channel import Channel, Hello, find_bad_expert
from deep_ep.backends.collective.workspace import Carver, Workspace

# Larger rounds save no more on latency, and fall out of the CPU's cache.
_MAX_ROUND_BYTES = 32 << 20


@dataclass(eq=False)
class CollectiveRoute(Route):
    number: int  # Of the call that made it.
    tokens_of: list[int]  # Each rank's own.
    sent: torch.Tensor  # Our token indices, by destination rank and then ascending.
    sent_counts: list[int]
    received_counts: list[int]

    def sent_to(self) -> tuple[torch.Tensor, ...]:
        return self.sent.split(self.sent_counts)

    def by_source(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return rows[: sum(self.received_counts)].split(self.received_counts)


def _fields(payload: Payload) -> list[torch.Tensor]:
    return [field.detach() for field in payload if field is not None]


def _raw_fields(payload: Payload) -> list[torch.Tensor]:
    """With the rows as bytes, since neither gloo nor indexing knows every dtype."""
    return _fields(payload._replace(rows=payload.rows.detach().view(torch.uint8)))


def _bytes_per_token(fields: Sequence[torch.Tensor]) -> int:
    return sum(field.size(1) * field.element_size() for field in fields)


def _row_bytes(payload: Payload) -> int:
    return _bytes_per_token(_fields(payload._replace(indices=None, weights=None)))


class CollectiveNormalMode(NormalMode):
    def __init__(self, channel: Channel, workspace: Workspace) -> None:
        self._channel = channel
        self._workspace = workspace

    def layout(self, indices: torch.Tensor, experts: int, within_call: bool = False) -> Layout:
        if error := find_bad_expert(indices, experts):
            if not within_call:
                raise error
            self._channel.note(error)
            indices = indices.where((indices >= 0) & (indices < experts), -1)
        ranks = self._channel.size
        # Floor division leaves -1 as it is, so after adding one "no expert" is column 0, which is dropped.
        owners = indices.long().div(experts // ranks, rounding_mode="floor").add_(1)
        membership = indices.new_zeros(len(indices), ranks + 1, dtype=torch.bool).scatter_(1, owners, True)[:, 1:]
        per_expert = torch.bincount(indices.flatten() + 1, minlength=experts + 1)[1:]
        return Layout(membership.sum(0, dtype=torch.int32), per_expert.int(), membership.contiguous())

    def route(
        self,
        call: Call,
        layout: Layout,
        indices: torch.Tensor | None,
        capacity: int | None,
        grouping: Grouping | None = None,
    ) -> Route:
        channel = self._channel
        tokens, ranks = layout.membership.shape
        per_rank, per_expert = layout.membership.sum(0, dtype=torch.int32), layout.per_expert.view(ranks, -1)
        sent, sent_counts = layout.membership.t().nonzero()[:, 1].int(), per_rank.tolist()
        if indices is not None:
            channel.note(find_bad_expert(indices, len(layout.per_expert)))
        hellos = channel.open_call(call.signature, [Hello(0, tokens, count, capacity or 0) for count in sent_counts])

        # To each rank: | our tokens for every rank | for each of its experts | which tokens it gets |
        tally_size = ranks + per_expert.size(1)
        ours = [torch.cat((per_rank, per_expert[rank], part)) for rank, part in enumerate(sent.split(sent_counts))]
        theirs = [sent.new_empty(tally_size + hello.rows) for hello in hellos]
        theirs[channel.rank] = ours[channel.rank]
        channel.exchange(
            {peer: [ours[peer]] for peer in channel.peers}, {peer: [theirs[peer]] for peer in channel.peers}
        )

        tallies = torch.stack([message[:tally_size] for message in theirs])
        rank_prefix = tallies[:, :ranks].cumsum(0, dtype=torch.int32)
        totals = rank_prefix[-1].tolist()
        for rank, hello in enumerate(hellos):
            if 0 < hello.capacity < totals[rank]:
                raise errors.overflowed(rank, totals[rank], hello.capacity)

        rows = capacity or totals[channel.rank]
        padding = sent.new_full((rows - totals[channel.rank],), -1)
        counts = tallies[:, ranks:].sum(0, dtype=torch.int32)
        channel.entry.routed(counts)
        return CollectiveRoute(
            tokens=tokens,
            rows=rows,
            local_experts=per_expert.size(1),
            per_expert=[] if capacity is not None else counts.tolist(),
            rank_prefix=rank_prefix,
            source_tokens=torch.cat([*(message[tally_size:] for message in theirs), padding]),
            groups=grouping and expansion.new_groups(grouping, counts, rank_prefix[:, channel.rank]),
            number=channel.calls,
            tokens_of=[hello.tokens for hello in hellos],
            sent=sent,
            sent_counts=sent_counts,
            received_counts=[hello.rows for hello in hellos],
        )

    def scatter(self, call: Call, route: Route, payload: Payload, placement: Placement = COMPACT) -> Payload:
        assert isinstance(route, CollectiveRoute)
        if not isinstance(groups := route.groups, expansion.CollectiveGroups):
            return self._scatter_compact(call, route, payload)
        if placement.expanded_rows is not None:
            self._channel.note(expansion.find_repeated_expert(groups.grouping.indices))
        compact = self._scatter_compact(
            call, route, payload._replace(indices=groups.grouping.indices if placement.first else None)
        )
        return expansion.place(route, groups, compact, placement)

    def _scatter_compact(self, call: Call, route: CollectiveRoute, payload: Payload) -> Payload:
        channel = self._channel
        channel.open_call(call.signature, [Hello(route.number, route.tokens)] * channel.size)
        channel.entry.sent(dict(enumerate(route.sent_counts)), _row_bytes(payload))
        out = payload.new_empty(route.rows)
        fields, sent_to = _raw_fields(payload), route.sent_to()
        targets = list(zip(*map(route.by_source, _raw_fields(out)), strict=True))  # By source, then field.
        for field, target in zip(fields, targets[channel.rank], strict=True):
            torch.index_select(field, 0, sent_to[channel.rank], out=target)

        # Each round gathers some rows for every peer into the workspace. They are received straight into place.
        step = self._tokens_per_round(channel.size * _bytes_per_token(fields))
        carver = Carver(self._workspace, payload.rows.device)
        staging = {peer: [carver.take(step, field.size(1), field.dtype) for field in fields] for peer in channel.peers}
        for start in range(0, max(*route.sent_counts, *route.received_counts), step):
            sends = {}
            for peer in channel.peers:
                tokens = sent_to[peer][start : start + step]
                sends[peer] = [
                    torch.index_select(field, 0, tokens, out=room[: len(tokens)])
                    for field, room in zip(fields, staging[peer], strict=True)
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

    def reduce(
        self, call: Call, route: Route, payload: Payload, bias: Sequence[torch.Tensor], expanded: bool = False
    ) -> Payload:
        assert isinstance(route, CollectiveRoute)
        channel, out = self._channel, payload.new_empty(route.tokens)
        if expanded:
            named, error = expansion.named_rows(route, len(payload.rows))
            channel.note(error)
            hellos = channel.open_call(
                call.signature, [Hello(route.number, route.tokens, named.size(1))] * channel.size
            )
            payload = payload._replace(
                rows=expansion.side_by_side(payload.rows, named, max(hello.rows for hello in hellos))
            )
        else:
            channel.open_call(call.signature, [Hello(route.number, route.tokens)] * channel.size)
        channel.entry.sent(dict(enumerate(route.received_counts)), _row_bytes(payload))
        fields = _fields(payload)

        # Round i finishes tokens [i x step, (i + 1) x step) of every rank. Per token and field the workspace holds a
        # row from each peer, the fp32 sum, and one term widened to fp32.
        step = self._tokens_per_round(
            channel.size * _bytes_per_token(fields) + 8 * sum(f.size(1) for f in _fields(out))
        )
        carver = Carver(self._workspace, payload.rows.device)
        staging = {peer: [carver.take(step, field.size(1), field.dtype) for field in fields] for peer in channel.peers}
        scratch = [[carver.take(step, field.size(1), torch.float32) for _ in range(2)] for field in _fields(out)]

        starts = range(0, max(route.tokens_of), step)
        edges = route.sent.new_tensor([*starts, max(route.tokens_of)])
        owed = zip(*(_cut(tokens, edges) for tokens in route.by_source(route.source_tokens)), strict=True)
        due = zip(*(_cut(tokens, edges) for tokens in route.sent_to()), strict=True)
        rows_of, sent_to = list(zip(*map(route.by_source, fields), strict=True)), route.sent_to()

        for start, owed_to, due_from in zip(starts, owed, due, strict=True):
            sends = {rank: [rows[part] for rows in rows_of[rank]] for rank, part in enumerate(owed_to)}
            terms = {
                peer: [room[: due_from[peer].stop - due_from[peer].start] for room in staging[peer]]
                for peer in channel.peers
            }
            own_terms = sends.pop(channel.rank)
            channel.exchange({peer: [rows.contiguous() for rows in sends[peer]] for peer in sends}, terms)
            terms[channel.rank] = own_terms

            places = [tokens[part] - start for tokens, part in zip(sent_to, due_from, strict=True)]
            for field, (target, (sums, widened)) in enumerate(zip(_fields(out), scratch, strict=True)):
                finished = target[start : start + step]
                total = sums[: len(finished)].zero_()
                for term in bias if field == 0 else ():
                    total += widened[: len(total)].copy_(term.detach()[start : start + step])
                for rank, place in enumerate(places):
                    for term in terms[rank][field].split(total.size(1), 1):  # Expanded rows lie side by side.
                        total.index_add_(0, place, widened[: len(place)].copy_(term))
                finished.copy_(total)
        return out

    def _tokens_per_round(self, bytes_per_token: int) -> int:
        """The same on all ranks, which have agreed on the buffer's size and on the call's."""
        return max(1, min(self._workspace.size, _MAX_ROUND_BYTES) // bytes_per_token)


def _cut(tokens: torch.Tensor, edges: torch.Tensor) -> list[slice]:
    """The stretches of the ascending `tokens` that lie between successive `edges`."""
    return [slice(*pair) for pair in itertools.pairwise(torch.searchsorted(tokens, edges).tolist())]
