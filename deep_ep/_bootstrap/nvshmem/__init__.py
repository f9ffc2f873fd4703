"""Opens the `nvshmem` backend. Only this folder calls nvshmem4py, and importing it does not load NVSHMEM."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from deep_ep._backends.base import Options
from deep_ep._backends.native import NativeBackend, loader
from deep_ep._backends.native.window import Window
from deep_ep._bootstrap.group import Bootstrap, StepError
from deep_ep._bootstrap.nvshmem.world import World
from deep_ep._common.nodes import number_in_order, ranks_beside
from deep_ep.errors import NvshmemUnavailableError, SetupError


def check_nodes(node_of: Sequence[int]) -> None:
    """Raises unless the kernels support this many ranks, spread over nodes in this way."""
    ranks, sizes = len(node_of), collections.Counter(node_of).values()
    if ranks > loader.MAX_RANKS:
        raise SetupError(f"the group has {ranks} ranks", f"use at most {loader.MAX_RANKS}")
    if max(sizes) > loader.MAX_NODE_RANKS:
        raise SetupError(
            f"a node has {max(sizes)} ranks", f"set DEEP_EP_RANKS_PER_NODE={loader.MAX_NODE_RANKS} or less"
        )
    if ranks > loader.MAX_LINKS * min(sizes):
        raise SetupError(
            f"the smallest node has {min(sizes)} of the group's {ranks} ranks",
            f"give every node at least {-(-ranks // loader.MAX_LINKS)}",
        )


def puts_are_copies(world: World, pes: Sequence[int]) -> bool:
    """Whether NVSHMEM reaches all of these PEs with ordinary stores, and so without a NIC."""
    return all(map(world.heap.maps, pes))


def connect(bootstrap: Bootstrap, node_of: Sequence[int], options: Options, why: str) -> NativeBackend:
    """Starts or joins NVSHMEM, and allocates the window from it. `why` tells an error why NVSHMEM was needed."""
    p2p = bootstrap.p2p
    try:
        bootstrap.run_on_all(lambda: check_nodes(node_of))
        world = World.join(bootstrap)
        # If some GPUs of a node cannot map each other's memory, each rank of that node becomes a node of its own.
        neighbours = ranks_beside(node_of, p2p.rank)
        reports = bootstrap.run_on_all(lambda: (world.pe, options.low_latency_mode))
        pes, low_latency = [pe for pe, _ in reports], any(mode for _, mode in reports)
        maps_own_node = bootstrap.run_on_all(lambda: all(world.heap.maps(pes[rank]) for rank in neighbours))
        broken = {node for node, mapped in zip(node_of, maps_own_node, strict=True) if not mapped}
        nodes = number_in_order([(node, rank if node in broken else 0) for rank, node in enumerate(node_of)])
        if broken:
            bootstrap.run_on_all(lambda: check_nodes(nodes))
    except StepError as error:
        raise NvshmemUnavailableError(f"{why}, but on rank {error.rank} {error.problem}") from error

    # Symmetric memory has one size on all ranks, so all make room for low-latency mode if any rank asks for it.
    agreed = dataclasses.replace(options, low_latency_mode=low_latency)
    window: Any = None

    def describe() -> dict[str, int]:
        nonlocal window
        window = Window(world.module, p2p.rank, nodes, agreed, p2p.timeout)
        return window.describe(bootstrap.sharers)

    descriptions = bootstrap.run_on_all(describe)
    window.puts_are_copies = all(bootstrap.run_on_all(lambda: puts_are_copies(world, pes)))
    block = world.allocate(bootstrap, window.bytes)
    bootstrap.run_on_all(lambda: window.open(block, [block.address_on(pe) for pe in pes], descriptions, pes))
    return NativeBackend("nvshmem", window)
