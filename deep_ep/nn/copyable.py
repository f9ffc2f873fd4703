"""The kinds of experts that a layer can copy to other ranks: where an expert's tensors are, and how to run copies.

Only parameters and buffers travel. A copy runs on the code and the other attributes of the rank that holds it, so those
must be alike in all experts.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from deep_ep._common import torch_private
from deep_ep._plan.arguments import SUMMABLE_TYPES
from deep_ep.nn import sharding
from deep_ep.nn.experts import ExpertList, GroupedExpertsHolder

Apply = Callable[[Any], Tensor]  # Given experts, runs them on rows that it holds.


class Copyable(abc.ABC):
    """A rank's experts during one call."""

    tensors: list[Tensor]  # All their parameters and buffers, as plain tensors.
    description: dict[str, object]  # What must be equal on all ranks.

    @abc.abstractmethod
    def tensors_of(self, expert: int) -> list[Tensor]:
        """Returns the tensors of one local expert. The same place in this list means the same on every rank."""

    @abc.abstractmethod
    def needs_gradients(self) -> list[bool]:
        """For each place in an expert's list of tensors, whether any local expert trains it."""

    @abc.abstractmethod
    def gradients(self, place: int, experts: Sequence[int], values: Tensor) -> dict[int, Tensor]:
        """Turns the gradients of some experts' tensors at one place into gradients by index in `tensors`."""

    @abc.abstractmethod
    def run_copies(self, copies: Sequence[Tensor], count: int, apply: Apply) -> Tensor:
        """Gives `apply` experts that consist of the copies. Each of those is stacked by slot."""


class StackedExperts(Copyable):
    """One module, each of whose tensors has the local experts as its first dimension."""

    def __init__(self, module: Module, local_experts: int) -> None:
        self._module, self._named = module, _named_tensors(module)
        self.tensors = [sharding.local_part(each) for each in self._named.values()]
        for (name, whole), local in zip(self._named.items(), self.tensors, strict=True):
            if local.shape != (local_experts, *whole.shape[1:]):
                raise _cannot_copy(
                    f"{name} has shape {list(local.shape)} on this rank. Each parameter and buffer must have the "
                    f"{local_experts} local experts as its first dimension, and hold them whole"
                )
        self.description = _describe(module)

    def tensors_of(self, expert: int) -> list[Tensor]:
        return [each[expert] for each in self.tensors]

    def needs_gradients(self) -> list[bool]:
        return [each.requires_grad for each in self.tensors]

    def gradients(self, place: int, experts: Sequence[int], values: Tensor) -> dict[int, Tensor]:
        gradient = torch.zeros_like(self.tensors[place])
        for expert, value in zip(experts, values, strict=True):
            gradient[expert] += value
        return {place: gradient}

    def run_copies(self, copies: Sequence[Tensor], count: int, apply: Apply) -> Tensor:
        named = zip(self._named.items(), copies, strict=True)
        return _run_with(self._module, {name: sharding.wrap_like(own, copy) for (name, own), copy in named}, apply)


class ListedExperts(Copyable):
    """One module for each expert. The first of them runs all copies."""

    def __init__(self, modules: ExpertList) -> None:
        self._first, self.description = modules[0], _describe(modules[0])
        self._names = list(_named_tensors(self._first))
        self.tensors = []
        for index, module in enumerate(modules):
            if index and (theirs := _describe(module)) != self.description:
                key = next(key for key in self.description | theirs if self.description.get(key) != theirs.get(key))
                raise _cannot_copy(
                    f"they must be alike, but {key} is {self.description.get(key, 'absent')} in the first local "
                    f"expert, and {theirs.get(key, 'absent')} in local expert {index}"
                )
            self.tensors += _named_tensors(module).values()
        if any(map(sharding.ranks_of, self.tensors)):
            raise _cannot_copy("they are a list of modules with DTensors, so this rank may not hold them whole")

    def tensors_of(self, expert: int) -> list[Tensor]:
        return self.tensors[expert * len(self._names) : (expert + 1) * len(self._names)]

    def needs_gradients(self) -> list[bool]:
        places = len(self._names)
        return [any(each.requires_grad for each in self.tensors[place::places]) for place in range(places)]

    def gradients(self, place: int, experts: Sequence[int], values: Tensor) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for expert, value in zip(experts, values, strict=True):
            index = expert * len(self._names) + place
            found[index] = found[index] + value if index in found else value
        return found

    def run_copies(self, copies: Sequence[Tensor], count: int, apply: Apply) -> Tensor:
        unstacked = [each.unbind() for each in copies]

        def run_slot(slot: int, rows: Tensor) -> Tensor:
            tensors = {name: each[slot] for name, each in zip(self._names, unstacked, strict=True)}
            return _run_with(self._first, tensors, lambda expert: expert(rows))

        return apply(lambda rows, counts: torch.cat(list(map(run_slot, range(count), rows.split(counts.tolist())))))


def copyable(experts: object, local_experts: int) -> Copyable:
    """Returns the experts of an `ExpertParallel` in the form for their kind, or raises if they cannot be copied."""
    if isinstance(experts, GroupedExpertsHolder):
        experts = experts.unwrapped
    if not isinstance(experts, Module):
        raise _cannot_copy(f"they are a {type(experts).__name__}, whose weights the layer cannot find. Pass a module")
    for module in experts.modules():
        if isinstance(module, DistributedDataParallel) or torch_private.is_fsdp_wrapper(module):
            raise _cannot_copy("DDP or FSDP wraps them, or a part of them. Wrap the whole layer instead")
        if isinstance(module, ExpertList) and module is not experts:
            raise _cannot_copy("their list is inside a wrapper. Wrap each expert, or the whole layer, instead")
    return ListedExperts(experts) if isinstance(experts, ExpertList) else StackedExperts(experts, local_experts)


def _cannot_copy(why: str) -> ValueError:
    return ValueError(f"spare_slots is set, but the experts cannot be copied to other ranks: {why}")


def _named_tensors(module: Module) -> dict[str, Tensor]:
    """The names are the true paths. `checkpoint_wrapper` has a `named_parameters` that leaves itself out of them."""
    return dict(itertools.chain(Module.named_parameters(module), Module.named_buffers(module)))


def _describe(root: Module) -> dict[str, object]:
    """Returns what a copy takes from the module that runs it. It raises if that includes values which cannot travel."""
    found: dict[str, object] = {}
    for path, module in root.named_modules():
        prefix = f"{path}." * bool(path)
        found[f"the type of {path or 'the module'}"] = type(module).__name__
        for name, value in vars(module).items():
            if name in torch_private.OWN_FORWARD_NAMES and value and path and _named_tensors(module):
                raise _cannot_copy(
                    f"their part {path} has a forward of its own, as torch.compile gives it, which recomputation would "
                    "run on the wrong weights. Make torch.compile the outermost wrapper of the experts"
                )
            if name.startswith("_") or name == "training":
                continue
            if isinstance(value, Tensor):
                raise _cannot_copy(f"{prefix}{name} is a tensor, but no parameter or buffer. Register it as one")
            if isinstance(value, int | float | str):
                found[prefix + name] = value
            elif callable(value):
                found[prefix + name] = getattr(value, "__name__", type(value).__name__)
    for name, tensor in _named_tensors(root).items():
        if tensor.requires_grad and tensor.dtype not in SUMMABLE_TYPES:
            raise _cannot_copy(f"{name} is {tensor.dtype}. A trained weight must be bf16, fp16 or fp32")
        found[name] = f"{tensor.dtype} {list(tensor.shape)}"
    return found


class _Applier(Module):
    """Lets `functional_call`, which can only call a module, do anything with one."""

    def __init__(self, inner: Module, apply: Apply) -> None:
        super().__init__()
        self.inner, self._apply_to = inner, apply

    def forward(self) -> Tensor:
        return self._apply_to(_snapshot(self.inner))


def _run_with(module: Module, tensors: dict[str, Tensor], apply: Apply) -> Tensor:
    """Gives `apply` the module with other tensors in place of its own.

    `functional_call` puts them in place only until it returns, but a checkpoint inside the module runs again in the
    backward pass. So what runs is a snapshot, which keeps them.
    """
    replaced = {f"inner.{name}": tensor for name, tensor in tensors.items()}
    return torch.func.functional_call(_Applier(module, apply), replaced, ())


def _snapshot(module: Module) -> Module:
    """Returns a module with the tensors and attributes that this one has now, and with snapshots as its children."""
    snapshot = object.__new__(type(module))
    children = {name: child if child is None else _snapshot(child) for name, child in module._modules.items()}
    tensors = {"_parameters": dict(module._parameters), "_buffers": dict(module._buffers)}
    vars(snapshot).update(vars(module), _modules=children, **tensors)
    return snapshot
