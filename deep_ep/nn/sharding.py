"""Device meshes, and how a DTensor is spread over one. A plain tensor is spread over no ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# Importing DTensor takes a second that most programs need not spend. So these functions look for a `device_mesh`
# attribute, and import it only to make one.


def one_dimensional(name: str, mesh: object) -> DeviceMesh:
    """Returns the argument if it is a mesh of one dimension that this rank is in."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"{name} is a {type(mesh).__name__}; it must be a DeviceMesh. "
            "DeviceMesh.from_group(group, device_type) makes one of a process group"
        )
    if mesh.ndim != 1:
        example = f", such as mesh[{mesh.mesh_dim_names[-1]!r}]" if mesh.mesh_dim_names else ""
        raise ValueError(f"{name} has {mesh.ndim} dimensions; pass only the one that shares out the experts{example}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"{name} has ranks {mesh.mesh.tolist()}; it must include this one, {dist.get_rank()}")
    return mesh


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


def local_slices(tensor: Any) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole tensor."""
    if not hasattr(tensor, "device_mesh"):
        return tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def join_first_dimension(local: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Returns the DTensor of which each rank holds an equal part of the first dimension. It sends nothing."""
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(local, mesh, [Shard(0)])


def wrap_like(model: Any, local: torch.Tensor) -> torch.Tensor:
    """Returns a tensor whose `local_part` is `local`. It is a DTensor if `model` is one. It sends nothing."""
    if not hasattr(model, "device_mesh"):
        return local
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, model.device_mesh, model.placements)


def spread_like(model: Any, whole: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of `whole`, as a DTensor that is spread as `model` is. It sends nothing."""
    from torch.distributed.tensor import DTensor

    local = whole[local_slices(model)].clone(memory_format=torch.contiguous_format)  # A view would hold on to it all.
    return DTensor.from_local(local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())


def own_share(whole: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Returns this rank's share of the rows of a tensor that all ranks have. Its backward pass gathers the gradient."""
    if mesh.size() == 1:
        return whole
    from torch.distributed.tensor import DTensor, Replicate, Shard

    return DTensor.from_local(whole, mesh, [Replicate()]).redistribute(placements=[Shard(0)]).to_local()


def gather_shares(share: torch.Tensor, mesh: DeviceMesh, rows: int) -> torch.Tensor:
    """Undoes `own_share` for a matrix that has this many rows in all."""
    if mesh.size() == 1:
        return share
    from torch.distributed.tensor import DTensor, Shard

    width = share.size(1)
    return DTensor.from_local(share, mesh, [Shard(0)], shape=torch.Size((rows, width)), stride=(width, 1)).full_tensor()
