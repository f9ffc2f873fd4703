"""Helpers for a whole model, whose experts differ between ranks while its other parameters do not."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterator

import torch
from torch.nn import Module, Parameter

from deep_ep._common import torch_private
from deep_ep.nn import sharding
from deep_ep.nn.layer import ExpertParallel


def expert_parameters(model: Module) -> Iterator[Parameter]:
    """Yields the parameters of this rank's experts, in all `ExpertParallel` layers of the model."""
    ours = _expert_tensors(model)
    return (parameter for parameter in model.parameters() if parameter in ours)


def parameter_groups(model: Module) -> list[dict[str, list[Parameter]]]:
    """Returns the parameters for an optimizer, with the plain tensors in one group and the DTensors in another.

    The `foreach` and fused optimizers refuse a group that has both, and `foreach` is the default on a GPU.
    """
    check_is_model(model)
    by_kind = collections.defaultdict(list)
    for parameter in model.parameters():
        by_kind[bool(sharding.ranks_of(parameter))].append(parameter)
    return [{"params": by_kind[is_dtensor]} for is_dtensor in sorted(by_kind)]


def exclude_experts_from_ddp(model: Module) -> None:
    """Makes `DistributedDataParallel(model)` leave the experts alone. `model` is the very module to be wrapped.

    Call it last, just before wrapping, since it records the parameters' names and other wrappers change those.
    """
    for path, layer in model.named_modules():
        if isinstance(layer, ExpertParallel) and layer._guard.peers and not layer.dispatcher.average_gradients:
            warnings.warn(
                f"DDP averages gradients over the ranks, but the experts of {path or 'this layer'} get their sum, "
                "which is larger. Make the layer with average_gradients=True, unless you scale them yourself",
                stacklevel=2,
            )
    ours = _expert_tensors(model)
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    torch_private.make_ddp_ignore(model, [name for name, tensor in named if tensor in ours])


def check_is_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the model itself, and not its parameters")


def _expert_tensors(model: Module) -> set[torch.Tensor]:
    layers = (module for module in model.modules() if isinstance(module, ExpertParallel))
    holders = [layer.experts for layer in layers if isinstance(layer.experts, Module)]
    return {tensor for experts in holders for tensor in (*experts.parameters(), *experts.buffers())}
