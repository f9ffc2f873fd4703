"""Describes what a copy of an expert takes from the module that runs it, so that experts can be compared.

Only parameters and buffers travel. A copy runs on the code and the other attributes of the rank that holds it, so those
must be alike in all experts.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from deep_ep._common import torch_private
from deep_ep._plan.arguments import SUMMABLE_TYPES

_PLAIN = (int, float, str, torch.dtype)


def cannot_copy(why: str) -> ValueError:
    return ValueError(f"spare_slots is set, but the experts cannot be copied to other ranks: {why}")


def named_tensors(module: Module) -> dict[str, Tensor]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def describe(root: Module) -> dict[str, object]:
    """Raises if the module depends on values that cannot travel."""
    found: dict[str, object] = {}
    for path, module in root.named_modules():
        _check_part(path, module)
        found[f"the type of {path or 'the module'}"] = type(module).__name__
        for name, value in vars(module).items():
            if not name.startswith("_"):
                found.update(_settings(f"{path}.{name}" if path else name, value))
    for name, tensor in named_tensors(root).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise cannot_copy(f"{name} has no shape yet. Run lazy modules once before they go into the layer")
        if tensor.requires_grad and tensor.dtype not in SUMMABLE_TYPES:
            raise cannot_copy(f"{name} is {tensor.dtype}. A trained weight must be bf16, fp16 or fp32")
        found[name] = f"{tensor.dtype} {list(tensor.shape)}"
    return found


def _check_part(path: str, module: Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise cannot_copy("they are TorchScript, which cannot run on other weights. Use torch.compile instead")
    if isinstance(module, torch.nn.utils.parametrize.ParametrizationList) and torch_private.caches_parametrizations():
        raise cannot_copy("under parametrize.cached(), a copy would get the cached weights of another expert")
    if path and any(map(vars(module).get, torch_private.OWN_FORWARD_NAMES)) and named_tensors(module):
        raise cannot_copy(
            f"their part {path} has a forward of its own, as torch.compile gives it, which recomputation would run on "
            "the wrong weights. Make torch.compile the outermost wrapper of the experts"
        )


def _settings(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yields the numbers, strings and functions in an attribute. Of an unknown object, it takes only the first two."""
    if isinstance(value, _PLAIN):
        yield name, value
    elif isinstance(value, Tensor):
        raise cannot_copy(
            f"{name} is a tensor that the module does not hold as a parameter or buffer. Register it as one, or, in "
            "place of pruning or the old weight_norm, use torch.nn.utils.parametrize"
        )
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _settings(f"{name}[{key!r}]", item)
    elif isinstance(value, functools.partial):
        for part in ("func", "args", "keywords"):
            yield from _settings(f"{name}.{part}", getattr(value, part))
    elif callable(value):
        yield name, getattr(value, "__name__", type(value).__name__)
    else:
        for key, item in getattr(value, "__dict__", {}).items():
            if isinstance(item, _PLAIN) and not key.startswith("_"):
                yield f"{name}.{key}", item
