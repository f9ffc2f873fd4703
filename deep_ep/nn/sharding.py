"""Says how a DTensor is spread over ranks. A plain tensor is spread over none."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

# These look for a `device_mesh` attribute, because importing DTensor takes a second that most programs need not spend.


def ranks_of(tensor: torch.Tensor) -> set[int]:
    """The ranks of the tensor's mesh, by their numbers in the default group."""
    mesh = getattr(tensor, "device_mesh", None)
    return set() if mesh is None else set(mesh.mesh.flatten().tolist())


def shard_groups(tensor: Any) -> tuple[dist.ProcessGroup, ...]:
    """The groups whose ranks hold different parts of the tensor."""
    if (mesh := getattr(tensor, "device_mesh", None)) is None:
        return ()
    return tuple(
        mesh.get_group(dimension)
        for dimension, placement in enumerate(tensor.placements)
        if not placement.is_replicate() and mesh.size(dimension) > 1
    )


def local_part(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor
