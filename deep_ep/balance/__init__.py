"""Plans which experts are copied to other ranks for one batch, so that no rank has many more rows than the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from deep_ep._common import checks, limits
from deep_ep._common.nodes import ranks_by_node
from deep_ep.balance import on_device
from deep_ep.balance.search import choose_moves

# Copying an expert takes as long as training it on this many rows. Both times grow with the expert's size, so the
# number is the GPU's FLOP/s over the link's bytes/s, for any expert.
MIN_ROWS_ON_NVLINK, MIN_ROWS_ON_PCIE = 1500, 12_000
_NUMBERS_PER_EXPERT = 1 << 32  # More than any rank has tokens.


@dataclasses.dataclass(frozen=True, eq=False)
class BalancePlan:
    """What `plan_balance` returns. Its tensors are on the device of the counts.

    Attributes:
        counts, nodes: What it was made from.
        experts: int32 `[ranks, spare_slots]`: the expert that each slot holds. A rank's unused slots come last, as -1.
        rows: int64 `[ranks, spare_slots]`: the rows that each slot serves.
    """

    counts: Tensor
    nodes: tuple[int, ...]
    experts: Tensor
    rows: Tensor

    def loads(self) -> Tensor:
        """Returns the rows that each rank serves under this plan, as int64 `[ranks]`."""
        return self._rows_by_holder().sum(1)

    def redundancy_mapping(self, rank: int) -> Tensor:
        """Returns `experts` for this rank's node, with ranks and experts numbered within it, as DeepEP takes it."""
        ranks, local = len(self.nodes), self.counts.size(1) // len(self.nodes)
        rank = checks.integer("rank", rank, 0, ranks - 1)
        node, size = next((at, len(each)) for at, each in enumerate(ranks_by_node(self.nodes)) if rank in each)
        members = on_device.node_table(self.nodes, self.experts.device)[node, :size]
        experts = self.experts[members]
        within_node = torch.searchsorted(members, experts // local) * local + experts % local
        return within_node.where(experts >= 0, -1).int()

    def reroute(self, topk_idx: Tensor, rank: int) -> Tensor:
        """Returns the indices for a dispatch in which each rank has its own experts, and then its spare slots.

        `topk_idx` must be what this rank's row of the counts was taken from. Tokens beyond those counts get an index
        that is out of range. The host does not wait for its device.

        An expert's tokens are numbered by source rank and then token. The ranks that hold the expert take consecutive
        ranges of those numbers, in rank order.
        """
        checks.tensor("topk_idx", topk_idx, ("tokens", "top-k"), checks.INDEX_TYPES)
        checks.integer("rank", rank, 0, len(self.nodes) - 1)
        ends, targets = self._ranges(rank).to(topk_idx.device, non_blocking=not topk_idx.is_cpu)
        experts, order = topk_idx.flatten().clamp(-1, self.counts.size(1)).int().sort(stable=True)
        ordinals = torch.arange(len(experts), device=experts.device) - torch.searchsorted(experts, experts)
        found = torch.searchsorted(ends[:-1], ordinals.add_(experts, alpha=_NUMBERS_PER_EXPERT), right=True)
        rerouted = torch.empty_like(found).scatter_(0, order, targets[found]).view(topk_idx.shape)
        return rerouted.to(topk_idx.dtype).where(topk_idx >= 0, topk_idx)

    def _ranges(self, rank: int) -> Tensor:
        """Returns which of a rank's tokens go to each holder of an expert, which is its owner or a slot.

        The rank's token number i for expert e gets the number e * `_NUMBERS_PER_EXPERT` + i. The first line of the
        result has the ascending ends of ranges of those numbers, and the second each range's new index. An expert's
        last range is for tokens that were not counted. Its index is out of range, so that the dispatch reports them.
        """
        totals, ids = self.counts.sum(0), torch.arange(self.counts.size(1), device=self.counts.device)
        held = torch.cat([ids.view(len(self.nodes), -1), self.experts.clamp(min=0)], 1).flatten()
        experts, holders = held.sort(stable=True)
        own_starts = totals.cumsum(0) - totals + self.counts[:rank].sum(0)
        ends = self._rows_by_holder().flatten()[holders].cumsum(0) - own_starts[experts]
        ends = ends.clamp(min=0).minimum(self.counts[rank, experts]).add(experts, alpha=_NUMBERS_PER_EXPERT)
        ends, order = torch.cat([ends, (ids + 1) * _NUMBERS_PER_EXPERT - 1]).sort(stable=True)
        return torch.stack([ends, torch.cat([holders, torch.full_like(ids, len(held))])[order]])

    def _rows_by_holder(self) -> Tensor:
        """`[ranks, local experts + spare slots]`. An unused slot has no rows, so it takes none from expert 0."""
        kept = self.counts.sum(0).index_add(0, self.experts.flatten().clamp(min=0), self.rows.flatten(), alpha=-1)
        return torch.cat([kept.view(len(self.nodes), -1), self.rows], 1)


def plan_balance(
    counts: Tensor, spare_slots: int, *, min_rows: int = MIN_ROWS_ON_NVLINK, nodes: Sequence[int] | None = None
) -> BalancePlan:
    """Chooses copies of experts that lower the load of the busiest rank. Equal arguments give equal plans.

    It does not communicate. With counts on a GPU it runs there, and the host does not wait, so a CUDA graph can capture
    it after one call outside. That takes hundreds of launches, so pass counts on the CPU if the host may wait for them.

    Args:
        counts: int64 or int32 `[ranks, experts]`: how many of each rank's tokens have chosen each expert. On a GPU,
            a negative one counts as 0.
        spare_slots: How many copies each rank has room for.
        min_rows: The cost of a copy, in rows. Each copy serves at least this many, and there are none unless the
            busiest rank gains this many. The default is for NVLink; PCIe needs about 12,000.
        nodes: Each rank's node, by default the same for all. Copies stay within their node.
    """
    counts = checks.tensor("counts", counts, ("ranks", "experts"), checks.INDEX_TYPES).to(torch.int64, copy=True)
    ranks, experts = counts.shape
    checks.expert_count("counts.size(1)", experts, checks.integer("counts.size(0)", ranks, 1))
    slots = checks.integer("spare_slots", spare_slots, 0, limits.MAX_LOCAL_EXPERTS - experts // ranks)
    least = checks.integer("min_rows", min_rows, 1, torch.iinfo(torch.int64).max)
    if nodes is not None and not isinstance(nodes, Sequence):
        raise TypeError(f"nodes is a {type(nodes).__name__}; it must be a list with each rank's node")
    nodes = (0,) * ranks if nodes is None else tuple(checks.integer("an entry of nodes", each) for each in nodes)
    if len(nodes) != ranks:
        raise ValueError(f"nodes has {len(nodes)} entries; it must have one for each of the {ranks} ranks of counts")
    if not counts.is_cpu:
        held_experts, served = on_device.choose_slots(counts.clamp_(min=0).sum(0), nodes, slots, least)
        return BalancePlan(counts, nodes, held_experts.int(), served)

    checks.integer("the lowest of counts", counts.min())
    held, rows, used = [[-1] * slots for _ in nodes], [[0] * slots for _ in nodes], [0] * ranks
    for expert, rank, moved in choose_moves(counts.sum(0).tolist(), nodes, slots, least):
        held[rank][used[rank]], rows[rank][used[rank]] = expert, moved
        used[rank] += 1
    return BalancePlan(counts, nodes, counts.new_tensor(held, dtype=torch.int32), counts.new_tensor(rows))
