"""Runs a normal-mode combine in rounds that fit the workspace.

Round i finishes tokens [i x step, (i + 1) x step) of every rank. A term is one row that is added to a token's sum.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from deep_ep._backends.collective import sums
from deep_ep._backends.collective.channel import Channel
from deep_ep._backends.collective.workspace import Arena, Workspace
from deep_ep._common.tensors import upload

ByRank = Sequence[torch.Tensor]


class Terms(NamedTuple):
    """The terms that this rank sends and receives for one result of a combine: its rows, or its weights."""

    out: torch.Tensor  # The result, with a row for each of this rank's tokens.
    # For each rank, the token of each term that goes to it, and of each that comes from it. They ascend, and are on the
    # CPU.
    sent_tokens: ByRank
    received_tokens: ByRank
    # For each rank, the terms that go to it. They are rows, unless `x` is given. Then they are a vector of row numbers
    # in `x`, or a table of them in which each line is added up to one term, and -1 is no row.
    parts: ByRank
    workspace_rows: int  # The most rows that one token needs in the workspace.
    x: torch.Tensor | None = None
    bias: Sequence[torch.Tensor] = ()
    factors: torch.Tensor | None = None  # What each row of `x` is multiplied by when a table's line is added up.

    def bytes_per_token(self, on_gpus: bool) -> int:
        """The workspace that one token needs. A GPU's sums take what scratch space they lack from torch."""
        return self.out.size(1) * (self.workspace_rows * self.out.element_size() + (not on_gpus) * sums.SCRATCH_BYTES)

    def take(self, rows: int, arena: Arena) -> torch.Tensor:
        return arena.take(rows, self.out.size(1), self.out.dtype)

    def by_round(self, edges: torch.Tensor) -> Iterator[tuple[ByRank, ByRank]]:
        """Yields, for each round, the terms to send to each rank and the tokens of those to receive from each."""
        leaving = (_cut(part, tokens, edges) for part, tokens in zip(self.parts, self.sent_tokens, strict=True))
        arriving = (_cut(tokens, tokens, edges) for tokens in self.received_tokens)
        return zip(zip(*leaving, strict=True), zip(*arriving, strict=True), strict=True)

    def write(self, part: torch.Tensor, room: torch.Tensor, arena: Arena) -> torch.Tensor:
        """Writes the rows of these terms into `room`, and returns it."""
        if self.x is None:
            return room.copy_(part)
        if part.dim() == 1:
            return torch.index_select(self.x, 0, part, out=room)
        table = part.clamp_min(0)
        factors = None if self.factors is None else self.factors[table]
        # A copy of the arena leaves the scratch space free for whatever is taken next.
        sums.add_up(room, self.x, table, copy.copy(arena).take, weights=factors, gaps=part < 0)
        return room

    def ready_to_send(self, part: torch.Tensor, arena: Arena) -> torch.Tensor:
        """Returns the rows of these terms as one contiguous tensor."""
        return part.contiguous() if self.x is None else self.write(part, self.take(len(part), arena), arena)


def _cut(items: torch.Tensor, tokens: torch.Tensor, edges: torch.Tensor) -> list[torch.Tensor]:
    """Splits `items` into one slice for each round. `tokens` has each item's token, and `edges` the rounds' bounds."""
    return [items[start:stop] for start, stop in itertools.pairwise(torch.searchsorted(tokens, edges).tolist())]


def reduce(channel: Channel, workspace: Workspace, results: Sequence[Terms], most_tokens: int) -> None:
    """Exchanges and adds up the terms of all results. `most_tokens` is the largest token count of any rank."""
    # The room of one token is set aside for the row of zeros in each pool.
    bytes_per_token = sum(terms.bytes_per_token(channel.on_gpus) for terms in results)
    step = max(1, workspace.tokens_per_round(bytes_per_token, channel.on_gpus) - 1)
    starts, device = range(0, most_tokens, step), results[0].out.device
    edges = torch.tensor([*starts, most_tokens], dtype=torch.int32, device="cpu")

    for start, *cuts in zip(starts, *(terms.by_round(edges) for terms in results), strict=True):
        arena, pools = Arena(workspace, device), []
        sends: dict[int, list[torch.Tensor]] = {peer: [] for peer in channel.peers}
        receives: dict[int, list[torch.Tensor]] = {peer: [] for peer in channel.peers}
        for terms, (parts, received_tokens) in zip(results, cuts, strict=True):
            # A pool holds the round's terms by source rank, and then a row of zeros. That row pads the sums of tokens
            # that have fewer terms than others.
            sizes = [*map(len, received_tokens), 1]
            pools.append(terms.take(sum(sizes), arena))
            *rooms, zeros = pools[-1].split(sizes)
            zeros.zero_()
            terms.write(parts[channel.rank], rooms[channel.rank], arena)
            for peer in channel.peers:
                sends[peer].append(terms.ready_to_send(parts[peer], arena))
                receives[peer].append(rooms[peer])
        channel.exchange(sends, receives)

        tokens = slice(start, start + step)
        for terms, (_, received_tokens), pool in zip(results, cuts, pools, strict=True):
            out = terms.out[tokens]
            table = upload(sums.tabulate(torch.cat(received_tokens) - start, len(out)), device)
            sums.add_up(out, pool, table, arena.take, [term[tokens] for term in terms.bias])
