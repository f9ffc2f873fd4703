"""Construction: ranks find out where each other are, check that they agree, and choose a backend together."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence

from deep_ep import settings
from deep_ep.backends import nvshmem
from deep_ep.backends.base import Backend, Options
from deep_ep.backends.collective import CollectiveBackend
from deep_ep.backends.native import ipc, loader
from deep_ep.errors import DeepEPError, NvshmemUnavailableError
from deep_ep.mailbox import Mailbox
from deep_ep.meeting import Meeting
from deep_ep.version import __version__


def find_nodes(hosts: Sequence[str], ranks_per_node: int | None) -> list[int]:
    """Each rank's node. Nodes are numbered in the order of their first ranks."""
    seen: collections.Counter[str] = collections.Counter()
    nodes = []
    for host in hosts:
        nodes.append((host, seen[host] // ranks_per_node if ranks_per_node else 0))
        seen[host] += 1
    return nvshmem.number_in_order(nodes)


def meet(mailbox: Mailbox, requested: str, options: Options) -> Meeting:
    agreed = {
        "the deep_ep version": __version__,
        "backend": requested,
        "num_nvl_bytes": options.num_nvl_bytes,
        "num_rdma_bytes": options.num_rdma_bytes,
        "enable_shrink": options.enable_shrink,
        "DEEP_EP_RANKS_PER_NODE": settings.ranks_per_node(),
    }
    return Meeting(mailbox, agreed, use_gpu=requested != "collective")


def open_backend(meeting: Meeting, requested: str, options: Options) -> Backend:
    mailbox, ranks_per_node = meeting.mailbox, settings.ranks_per_node()
    node_of = find_nodes([member.host for member in meeting.members], ranks_per_node)
    without_gpu = [rank for rank, member in enumerate(meeting.members) if member.gpu is None]

    if requested == "nvshmem":
        return nvshmem.connect(meeting, node_of, options, "the nvshmem backend was asked for")
    if without_gpu:
        obstacle = f"rank {without_gpu[0]} has no NVIDIA GPU that torch can use"
    elif any(node_of):
        split = f"DEEP_EP_RANKS_PER_NODE={ranks_per_node} splits the group into {max(node_of) + 1} nodes"
        obstacle = f"the group's GPUs are on {meeting.hosts} hosts" if meeting.hosts > 1 else split
        if requested == "cuda":
            raise NvshmemUnavailableError(
                f"{obstacle}, and the cuda backend serves one node. Choose nvshmem, which comes with deep-ep[nvshmem]; "
                "or set DEEP_EP_BACKEND=collective"
            )
        return nvshmem.connect(meeting, node_of, options, obstacle)
    elif mailbox.size > loader.MAX_NODE_RANKS:
        obstacle = f"it takes up to {loader.MAX_NODE_RANKS} ranks, and the group has {mailbox.size}"
    else:
        try:
            return ipc.connect(meeting, options)
        except ipc.NoPeerAccessError as error:
            obstacle = str(error)

    if requested == "cuda":
        raise DeepEPError(f'the cuda backend cannot be used: {obstacle}. backend="collective" works anywhere')
    if len(without_gpu) < mailbox.size:
        warnings.warn(f"deep_ep is using its slower collective backend, and not cuda: {obstacle}", stacklevel=1)
    return CollectiveBackend(mailbox, meeting.first_free_channel, node_of, options)
