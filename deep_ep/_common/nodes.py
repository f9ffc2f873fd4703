"""Which ranks share a node. `node_of` has each rank's node. A node's ranks need not be consecutive, or equally many."""

from __future__ import annotations

from collections.abc import Hashable, Sequence


def number_in_order(keys: Sequence[Hashable]) -> list[int]:
    """Returns `node_of`, given keys that are equal within a node. Nodes are numbered by their first ranks."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def ranks_by_node(node_of: Sequence[int]) -> list[list[int]]:
    """Returns each node's ranks. Nodes are in the order of their first ranks."""
    return [ranks_beside(node_of, node_of.index(node)) for node in dict.fromkeys(node_of)]


def ranks_beside(node_of: Sequence[int], rank: int) -> list[int]:
    """Returns the ranks of this rank's node, itself included."""
    return [each for each, node in enumerate(node_of) if node == node_of[rank]]


def position(node_of: Sequence[int], rank: int) -> tuple[int, int]:
    """Returns a rank's node and its local rank."""
    return node_of[rank], node_of[:rank].count(node_of[rank])
