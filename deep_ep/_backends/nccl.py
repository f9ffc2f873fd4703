"""Transfers of GPU memory on a group's NCCL backend. They are ordered on the current stream, with no wait on the host.

NCCL has no tags. It matches the transfers between two ranks only by their order, and cannot take one back.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

TensorsByPeer = Mapping[int, Sequence[torch.Tensor]]  # For each peer, its tensors in the order in which they travel.


def gpu_id(group: dist.ProcessGroup, device: torch.device) -> int:
    """Returns a number that tells this GPU from others, or 0 if the group does not carry its tensors by NCCL."""
    if device.type != "cuda":
        return 0
    try:
        backends = dist.get_backend_config(group)
    except (TypeError, ValueError):  # torch.distributed did not make this group, and so would not post its transfers.
        return 0
    return 1 + zlib.crc32(str(torch.cuda.get_device_properties(device).uuid).encode()) if "cuda:nccl" in backends else 0


def exchange(group: dist.ProcessGroup, sends: TensorsByPeer, receives: TensorsByPeer) -> None:
    """Sends the contiguous tensors in `sends`, and fills those in `receives`. Empty tensors are skipped."""
    batch = [
        dist.P2POp(start, tensor, dist.get_global_rank(group, peer), group)
        for peer in sorted({*sends, *receives})
        for start, tensors_by_peer in ((dist.irecv, receives), (dist.isend, sends))
        for tensor in tensors_by_peer.get(peer, ())
        if tensor.numel()
    ]
    for work in dist.batch_isend_irecv(batch) if batch else ():
        work.wait()  # On NCCL this blocks the stream, and not the host.


def connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """Passes a byte to the next rank. A group's first batch must include all ranks, also those that have no rows."""
    rank, size, (ours, theirs) = group.rank(), group.size(), torch.zeros(2, 1, dtype=torch.uint8, device=device)
    exchange(group, {(rank + 1) % size: [ours]}, {(rank - 1) % size: [theirs]})
