"""The shape of a group in DeepEP's terms: how many nodes it has, and how many ranks are on each."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist

from deep_ep._common.torch_private import never_compiled
from deep_ep._runtime.endpoint import nodes_of


def physical_size(node_of: Sequence[int], rank: int) -> tuple[int, int]:
    return max(node_of) + 1, node_of.count(node_of[rank])


@never_compiled
def get_physical_domain_size(group: dist.ProcessGroup) -> tuple[int, int]:
    """Returns the number of nodes in `group`, and the number of its ranks on this rank's node.

    All ranks must make the first such call on a group together, unless they have already made a buffer on it.
    """
    return physical_size(nodes_of(group), group.rank())


@never_compiled
def get_logical_domain_size(group: dist.ProcessGroup, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """Returns `get_physical_domain_size(group)` or, without `allow_hybrid_mode`, one domain that holds all ranks."""
    physical = get_physical_domain_size(group)
    return physical if allow_hybrid_mode else (1, group.size())
