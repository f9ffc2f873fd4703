"""The transfers of redundant experts through `torch.distributed`. The host reads the mapping, and so waits for it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._backends.collective.channel import CallHeader, Channel
from deep_ep._backends.normal import Call
from deep_ep._backends.redundancy import Redundancy, SlotTensors
from deep_ep._common.nodes import ranks_beside


class _Copy(NamedTuple):
    holder: int
    slot: int
    owner: int
    expert: int  # Local to its owner.


class CollectiveRedundancy(Redundancy):
    def __init__(self, channel: Channel, node_of: Sequence[int]) -> None:
        self._channel, self._rank = channel, channel.rank
        self._members = ranks_beside(node_of, channel.rank)

    @torch.no_grad()
    def copy_weights(self, call: Call, mapping: Tensor, pairs: Sequence[SlotTensors]) -> None:
        copies = self._open(call, mapping, pairs[0])
        sent = collections.Counter(each.holder for each in copies if each.owner == self._rank)
        self._channel.trace.sent(sent, sum(pair.slot_bytes for pair in pairs))
        moves = [
            (each.owner, _bytes(pair.experts[each.expert]), each.holder, _bytes(pair.slots[each.slot]))
            for each in copies
            for pair in pairs
        ]
        self._move(moves)

    @torch.no_grad()
    def add_gradients(self, call: Call, mapping: Tensor, pair: SlotTensors) -> None:
        copies = self._open(call, mapping, pair)
        self._channel.trace.sent(
            collections.Counter(each.owner for each in copies if each.holder == self._rank), pair.slot_bytes
        )
        # A rank's own slot stands in for what it only sends.
        terms = [torch.empty_like(pair.slots[0]) if each.owner == self._rank else pair.slots[0] for each in copies]
        self._move(
            [
                (each.holder, _bytes(pair.slots[each.slot]), each.owner, _bytes(term))
                for each, term in zip(copies, terms, strict=True)
            ]
        )
        sums: dict[int, Tensor] = {}
        for each, term in zip(copies, terms, strict=True):
            if each.owner == self._rank:
                sums[each.expert] = sums.get(each.expert, pair.experts[each.expert]).flatten().float() + term.flatten()
        for expert, total in sums.items():
            pair.experts[expert].view(-1).copy_(total)

    def _open(self, call: Call, mapping: Tensor, pair: SlotTensors) -> list[_Copy]:
        """Makes the handshake. Returns the copies that this rank owns or holds, by holder and then slot."""
        self._channel.open_call(call.signature, CallHeader(), mapping.device)
        members, local = self._members, len(pair.experts)
        copies = [
            _Copy(holder, slot, members[expert // local], expert % local)
            for holder, held in zip(members, mapping.tolist(), strict=True)
            for slot, expert in enumerate(held)
            if 0 <= expert < len(members) * local
        ]
        return [each for each in copies if self._rank in (each.holder, each.owner)]

    def _move(self, moves: Sequence[tuple[int, Tensor, int, Tensor]]) -> None:
        """A move is a rank and its tensor to read, and a rank and its tensor to fill."""
        sends, receives = collections.defaultdict(list), collections.defaultdict(list)
        for sender, source, receiver, target in moves:
            if sender == receiver:
                target.copy_(source)
            elif sender == self._rank:
                sends[receiver].append(source)
            else:
                receives[sender].append(target)
        self._channel.exchange(sends, receives)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
