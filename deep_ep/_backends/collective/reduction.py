"""A combine's rounds. Round i finishes tokens [i x step, (i + 1) x step) of every rank."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from deep_ep._backends.collective import sums
from deep_ep._backends.collective.channel import Channel
from deep_ep._backends.collective.workspace import Arena, Workspace

ByRank = Sequence[torch.Tensor]


class Terms(NamedTuple):
    """Of one result."""

    out: torch.Tensor
    owed: ByRank  # The token of each term that leaves, ascending,
    due: ByRank  # and of each that arrives.
    parts: ByRank  # Those that leave. Each is a row, or given `x` the number of a row in that.
    staged_rows: int  # The most that a token takes in the workspace.
    x: torch.Tensor | None = None
    bias: Sequence[torch.Tensor] = ()

    @property
    def bytes_per_token(self) -> int:
        return self.out.size(1) * (self.staged_rows * self.out.element_size() + sums.SCRATCH_BYTES)

    def take(self, rows: int, arena: Arena) -> torch.Tensor:
        return arena.take(rows, self.out.size(1), self.out.dtype)

    def by_round(self, edges: torch.Tensor) -> Iterator[tuple[ByRank, ByRank]]:
        """The parts that leave, and the tokens of those that arrive."""
        leaving = (_cut(part, tokens, edges) for part, tokens in zip(self.parts, self.owed, strict=True))
        arriving = (_cut(tokens, tokens, edges) for tokens in self.due)
        return zip(zip(*leaving, strict=True), zip(*arriving, strict=True), strict=True)

    def write(self, part: torch.Tensor, room: torch.Tensor) -> torch.Tensor:
        return room.copy_(part) if self.x is None else torch.index_select(self.x, 0, part, out=room)

    def ready_to_send(self, part: torch.Tensor, arena: Arena) -> torch.Tensor:
        return part.contiguous() if self.x is None else self.write(part, self.take(len(part), arena))


def _cut(items: torch.Tensor, tokens: torch.Tensor, edges: torch.Tensor) -> list[torch.Tensor]:
    """The stretches of `items` whose ascending `tokens` lie between successive `edges`."""
    return [items[start:stop] for start, stop in itertools.pairwise(torch.searchsorted(tokens, edges).tolist())]


def reduce(channel: Channel, workspace: Workspace, results: Sequence[Terms], most_tokens: int) -> None:
    """`most_tokens` is the most that any rank has."""
    # One token's room is left for the rows of zeros.
    step = max(1, workspace.tokens_per_round(sum(terms.bytes_per_token for terms in results)) - 1)
    starts, device = range(0, most_tokens, step), results[0].out.device
    edges = torch.tensor([*starts, most_tokens], dtype=torch.int32, device=device)

    for start, *cuts in zip(starts, *(terms.by_round(edges) for terms in results), strict=True):
        arena, pools = Arena(workspace, device), []
        sends: dict[int, list[torch.Tensor]] = {peer: [] for peer in channel.peers}
        receives: dict[int, list[torch.Tensor]] = {peer: [] for peer in channel.peers}
        for terms, (parts, due) in zip(results, cuts, strict=True):
            # A pool has the round's terms by rank, and then zeros, for the tokens that have fewer than others.
            sizes = [*map(len, due), 1]
            pools.append(terms.take(sum(sizes), arena))
            *rooms, zeros = pools[-1].split(sizes)
            zeros.zero_()
            terms.write(parts[channel.rank], rooms[channel.rank])
            for peer in channel.peers:
                sends[peer].append(terms.ready_to_send(parts[peer], arena))
                receives[peer].append(rooms[peer])
        channel.exchange(sends, receives)

        tokens = slice(start, start + step)
        for terms, (_, due), pool in zip(results, cuts, pools, strict=True):
            out = terms.out[tokens]
            table = sums.tabulate(torch.cat(due) - start, len(out))
            sums.add_up(out, pool, table, arena.take, [term[tokens] for term in terms.bias])
