"""Works out which ranks share a node, checks that their settings agree, and chooses a backend for them."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from typing import Any

from deep_ep._backends.base import Backend, Options
from deep_ep._backends.collective import CollectiveBackend
from deep_ep._backends.native import loader
from deep_ep._backends.point_to_point import PointToPoint
from deep_ep._bootstrap import host_memory, ipc, nvshmem
from deep_ep._bootstrap.group import CONSTRUCTION, VERSION, Bootstrap, first_contact
from deep_ep._common import settings
from deep_ep._common.nodes import number_in_order
from deep_ep.errors import DeepEPError, NvshmemUnavailableError
from deep_ep.version import __version__


def find_nodes(hosts: Sequence[str], ranks_per_node: int | None) -> list[int]:
    """Returns each rank's node, numbering nodes in the order of their first ranks.

    A node is a host or, given `ranks_per_node`, that many of a host's ranks.
    """
    seen: collections.Counter[str] = collections.Counter()
    nodes = []
    for host in hosts:
        nodes.append((host, seen[host] // ranks_per_node if ranks_per_node else 0))
        seen[host] += 1
    return number_in_order(nodes)


def _doing(purpose: str) -> dict[str, Any]:
    """The settings that ranks compare in every first contact."""
    return {VERSION: __version__, "what they are doing": purpose}


def connect_ranks(p2p: PointToPoint, requested: str, options: Options, operation: str = CONSTRUCTION) -> Bootstrap:
    """Makes first contact with the other ranks, and raises if their settings differ from this rank's."""
    agreed = {
        **_doing("making a buffer"),
        "backend": requested,
        "num_nvl_bytes": options.num_nvl_bytes,
        "num_rdma_bytes": options.num_rdma_bytes,
        "enable_shrink": options.enable_shrink,
        "DEEP_EP_RANKS_PER_NODE": settings.ranks_per_node(),
        "DEEP_EP_PEER_ACCESS": int(settings.peer_access()),
    }
    return Bootstrap(p2p, agreed, requested != "collective", operation)


def gather(p2p: PointToPoint, purpose: str, value: Any) -> list[Any]:
    """Returns every rank's `value`, a small JSON value. It needs no buffer, but the ranks must agree on `purpose`."""
    members = first_contact(p2p, purpose, _doing(purpose), use_gpu=False, value=value)
    return [member.value for member in members]


def survey_nodes(p2p: PointToPoint) -> list[int]:
    """Returns each rank's node, as a buffer on this group would find them."""
    purpose, ranks_per_node = "asking for the domain size", settings.ranks_per_node()
    agreed = {**_doing(purpose), "DEEP_EP_RANKS_PER_NODE": ranks_per_node}
    return find_nodes([member.host for member in first_contact(p2p, purpose, agreed, use_gpu=True)], ranks_per_node)


def _open_cuda(bootstrap: Bootstrap, options: Options) -> Backend:
    """Puts the windows in GPU memory if the peers really reach each other's, and otherwise in host memory."""
    obstacle = "DEEP_EP_PEER_ACCESS is 0"
    if settings.peer_access():
        try:
            return ipc.connect(bootstrap, options)
        except ipc.NoSharedMemoryError as error:
            obstacle = f"the GPUs cannot reach each other's memory: {error}"
    try:
        backend = host_memory.connect(bootstrap, options)
    except ipc.NoSharedMemoryError as error:
        raise ipc.NoSharedMemoryError(f"{obstacle}. Nor can the ranks share host memory: {error}") from error
    if settings.peer_access():
        message = f"deep_ep is sending tokens through host memory, because {obstacle}"
        warnings.warn(f"{message}. DEEP_EP_PEER_ACCESS=0 does so without this warning", stacklevel=1)
    return backend


def open_backend(bootstrap: Bootstrap, requested: str, options: Options) -> Backend:
    """Opens the requested backend, or for "auto" the fastest that fits the group. All ranks choose the same one."""
    p2p, ranks_per_node = bootstrap.p2p, settings.ranks_per_node()
    node_of = find_nodes([member.host for member in bootstrap.members], ranks_per_node)
    without_gpu = [rank for rank, member in enumerate(bootstrap.members) if member.gpu is None]

    if requested == "nvshmem":
        return nvshmem.connect(bootstrap, node_of, options, "the nvshmem backend was asked for")
    if without_gpu:
        obstacle = f"rank {without_gpu[0]} has no NVIDIA GPU that torch can use"
    elif any(node_of):
        split = f"DEEP_EP_RANKS_PER_NODE={ranks_per_node} splits the group into {max(node_of) + 1} nodes"
        obstacle = f"the group's GPUs are on {bootstrap.hosts} hosts" if bootstrap.hosts > 1 else split
        if requested == "cuda":
            raise NvshmemUnavailableError(
                f"{obstacle}, and the cuda backend serves one node. Choose nvshmem, which comes with deep-ep[nvshmem]; "
                "or set DEEP_EP_BACKEND=collective"
            )
        return nvshmem.connect(bootstrap, node_of, options, obstacle)
    elif p2p.size > loader.MAX_NODE_RANKS:
        obstacle = f"it takes up to {loader.MAX_NODE_RANKS} ranks, and the group has {p2p.size}"
    else:
        try:
            return _open_cuda(bootstrap, options)
        except ipc.NoSharedMemoryError as error:
            obstacle = str(error)

    if requested == "cuda":
        raise DeepEPError(f'the cuda backend cannot be used: {obstacle}. backend="collective" works anywhere')
    if len(without_gpu) < p2p.size:
        warnings.warn(f"deep_ep is using its slower collective backend, and not cuda: {obstacle}", stacklevel=1)
    return CollectiveBackend(p2p, bootstrap.first_free_channel, node_of, options)
