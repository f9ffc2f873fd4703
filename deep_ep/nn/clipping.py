"""Clips the gradients of a model whose experts differ between ranks, by one norm over all of them."""

from __future__ import annotations

import collections
import dataclasses
import math

import torch
import torch.distributed as dist
from torch.nn import Module, Parameter

from deep_ep._common import torch_private
from deep_ep.errors import DeepEPError
from deep_ep.nn import registry, sharding
from deep_ep.nn.layer import ExpertParallel
from deep_ep.nn.parameters import check_is_model

Groups = tuple[dist.ProcessGroup, ...]


@torch.no_grad()
def clip_grad_norm_(
    model: Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clips by the norm of all ranks' experts and the other parameters together, and returns that norm.

    It takes a module where torch's function takes parameters, because it needs the layers' groups. All ranks must call
    it, once the gradients have been all-reduced. Parameters may be plain tensors, or DTensors on any meshes.
    """
    check_is_model(model)
    if not (norm_type := float(norm_type)) > 0:
        raise ValueError(f"norm_type is {norm_type}; it must be above 0, or inf")
    parts = _Part()
    parts.collect(model, set(), set())
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    total = parts.total(norm_type, device)
    norm = total if math.isinf(norm_type) else total ** (1 / norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm of order {norm_type} is {norm.item()}, so they cannot be clipped")

    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    gradients = [sharding.local_part(each.grad) for each in model.parameters() if each.grad is not None]
    for alike in _by_device_and_dtype(gradients):
        torch_private.multiply_each(alike, factor.to(alike[0].device, _wide_dtype(alike[0])))
    return norm.float()


@dataclasses.dataclass
class _Part:
    """A part of a model: some parameters, and the smaller parts that are spread over groups of ranks.

    Its form depends only on the model, and not on which gradients this rank has, so all ranks make the same reductions.
    """

    parameters: list[Parameter] = dataclasses.field(default_factory=list)
    spread: dict[Groups, _Part] = dataclasses.field(default_factory=lambda: collections.defaultdict(_Part))

    def collect(self, module: Module, seen: set[object], peers: set[int], outer: _Part | None = None) -> None:
        """Adds the module. If it belongs to experts, `peers` hold the other ones, and `outer` has their layer."""
        if module in seen:
            return
        seen.add(module)
        if torch_private.fsdp1_modules_and_groups(module)[0]:
            raise ValueError("model is wrapped in FSDP1, whose shards clip_grad_norm_ cannot see; use fully_shard")
        for parameter in module.parameters(recurse=False):
            if parameter not in seen:
                seen.add(parameter)
                # A DTensor that is spread over the layer's group says so itself, and must not be summed twice.
                part = outer if outer is not None and peers and sharding.ranks_of(parameter) >= peers else self
                groups = sharding.shard_groups(parameter)
                (part.spread[groups] if groups else part).parameters.append(parameter)
        for name, child in module.named_children():
            if name == "experts" and isinstance(module, ExpertParallel):
                self.spread[(_group_of(module),)].collect(child, seen, module._guard.peers, self)
            else:
                self.collect(child, seen, peers, outer)

    def total(self, order: float, device: torch.device) -> torch.Tensor:
        """The sum of the gradients' absolute values to the power of `order`, or for inf the largest of them."""
        largest, terms = math.isinf(order), [torch.zeros(1, dtype=torch.float64, device=device)]
        for alike in _by_device_and_dtype([_local_gradient(each) for each in self.parameters if each.grad is not None]):
            norms = torch.stack(torch_private.norm_of_each(alike, order, dtype=_wide_dtype(alike[0])))
            terms.append(norms.to(device, torch.float64) ** (1 if largest else order))
        for groups, part in self.spread.items():
            term = part.total(order, device)[None]
            for group in groups:
                term = _all_reduce(term, group, largest)
            terms.append(term)
        return torch.cat(terms).max() if largest else torch.cat(terms).sum()


def _group_of(layer: ExpertParallel) -> dist.ProcessGroup:
    if (registered := layer.dispatcher._layer) is None:
        raise DeepEPError(registry.FROM_ANOTHER_PROCESS)
    return registered.connection.buffer.group


def _local_gradient(parameter: Parameter) -> torch.Tensor:
    if (mesh := getattr(parameter, "device_mesh", None)) is None:
        assert parameter.grad is not None
        return parameter.grad
    # A DTensor's gradient may be a partial sum. If it is spread as its parameter is, this does nothing.
    return parameter.grad.redistribute(mesh, parameter.placements).to_local()  # type: ignore[union-attr, attr-defined]


def _all_reduce(value: torch.Tensor, group: dist.ProcessGroup, largest: bool) -> torch.Tensor:
    if group.size() == 1:
        return value
    carried = value if value.is_cuda or torch_private.carries_cpu_tensors(group) else value.cuda()
    if largest:  # The maximum over ranks may drop a NaN on some of them.
        carried = carried.nan_to_num(nan=math.inf, posinf=math.inf)
    dist.all_reduce(carried, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, group)
    return carried.to(value.device)


def _by_device_and_dtype(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Leaves out empty tensors, which have no largest value."""
    lists = collections.defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            lists[tensor.device, tensor.dtype].append(tensor)
    return list(lists.values())


def _wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
