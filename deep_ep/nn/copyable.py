"""The kinds of experts that a layer can copy to other ranks: where an expert's tensors are, and how to run copies."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from deep_ep._common import torch_private
from deep_ep.errors import DeepEPError
from deep_ep.nn import sharding
from deep_ep.nn.experts import ExpertList, GroupedExpertsHolder, run_in_turn
from deep_ep.nn.likeness import cannot_copy, describe, named_tensors

Apply = Callable[[Any], Tensor]  # Given experts, runs them on rows that it holds.


class Copyable(abc.ABC):
    """A rank's experts during one call."""

    tensors: list[Tensor]  # All their parameters and buffers, as plain tensors.
    positions: int  # The length of one expert's list of tensors. So many of `tensors` hold the first expert.
    description: dict[str, object]  # What must be equal on all ranks.

    @abc.abstractmethod
    def tensors_of(self, expert: int) -> list[Tensor]:
        """Returns the tensors of one local expert. The same position in this list means the same on every rank."""

    @abc.abstractmethod
    def needs_gradients(self) -> list[bool]:
        """For each position in an expert's list of tensors, whether any local expert trains it."""

    @abc.abstractmethod
    def to_stack(self, needed: Sequence[int]) -> Sequence[int]:
        """Returns the local experts that a rank stacks in order to send the `needed` ones. All ranks answer alike."""

    @abc.abstractmethod
    def stacks(self, experts: Sequence[int], length: int) -> list[Tensor]:
        """Returns a tensor for each position, which has room for `length` experts and begins with these."""

    @abc.abstractmethod
    def gradients(self, position: int, experts: Sequence[int], stack: Tensor) -> dict[int, Tensor]:
        """Turns the gradient of such a stack into gradients by index in `tensors`."""

    @abc.abstractmethod
    def run_copies(self, copies: Sequence[Tensor], count: int, apply: Apply) -> Tensor:
        """Gives `apply` experts that consist of the copies. Each of those is stacked by slot."""

    def empty_stacks(self, length: int) -> list[Tensor]:
        """Returns a new tensor for each position, with room for `length` experts."""
        return [each.new_empty(length, *each.shape) for each in self.tensors_of(0)]


class StackedExperts(Copyable):
    """One module, each of whose tensors has the local experts as its first dimension."""

    def __init__(self, module: Module, local_experts: int) -> None:
        self._module, self.description, named = module, describe(module), named_tensors(module)
        self._whole, self.tensors = list(named.values()), [sharding.local_part(each) for each in named.values()]
        self.positions, self._local_experts = len(self.tensors), local_experts
        for (name, whole), local in zip(named.items(), self.tensors, strict=True):
            if local.shape != (local_experts, *whole.shape[1:]):
                raise cannot_copy(
                    f"{name} has shape {list(local.shape)} on this rank. Each parameter and buffer must have the "
                    f"{local_experts} local experts as its first dimension, and hold them whole"
                )

    def tensors_of(self, expert: int) -> list[Tensor]:
        return [each[expert] for each in self.tensors]

    def needs_gradients(self) -> list[bool]:
        return [each.requires_grad for each in self.tensors]

    def to_stack(self, needed: Sequence[int]) -> Sequence[int]:
        return range(self._local_experts)  # They are stacked already, so they are sent from where they lie.

    def stacks(self, experts: Sequence[int], length: int) -> list[Tensor]:
        return self.tensors

    def gradients(self, position: int, experts: Sequence[int], stack: Tensor) -> dict[int, Tensor]:
        return {position: stack}

    def run_copies(self, copies: Sequence[Tensor], count: int, apply: Apply) -> Tensor:
        pairs = zip(self._whole, copies, strict=True)
        try:
            return _run_with(self._module, {id(own): sharding.wrap_like(own, copy) for own, copy in pairs}, apply)
        except (IndexError, ValueError) as error:
            raise DeepEPError(
                f"spare_slots is set, and the experts failed when they were called on {count} experts: {error}. They "
                "must take their number from `counts` or from their tensors, and not from an attribute"
            ) from error


class ListedExperts(Copyable):
    """One module for each expert. The first of them runs all copies."""

    def __init__(self, modules: ExpertList) -> None:
        self._first, self.description = modules[0], describe(modules[0])
        self.positions = len(named_tensors(self._first))
        self.tensors = []
        for index, module in enumerate(modules):
            if index and (theirs := describe(module)) != self.description:
                key = next(key for key in self.description | theirs if self.description.get(key) != theirs.get(key))
                raise cannot_copy(
                    f"they must be alike, but {key} is {self.description.get(key, 'absent')} in the first local "
                    f"expert, and {theirs.get(key, 'absent')} in local expert {index}"
                )
            self.tensors += named_tensors(module).values()
        if any(map(sharding.ranks_of, self.tensors)):
            raise cannot_copy("they are a list of modules with DTensors, so this rank may not hold them whole")

    def tensors_of(self, expert: int) -> list[Tensor]:
        return self.tensors[expert * self.positions : (expert + 1) * self.positions]

    def needs_gradients(self) -> list[bool]:
        return [
            any(each.requires_grad for each in self.tensors[position :: self.positions])
            for position in range(self.positions)
        ]

    def to_stack(self, needed: Sequence[int]) -> Sequence[int]:
        return needed

    def stacks(self, experts: Sequence[int], length: int) -> list[Tensor]:
        stacks = self.empty_stacks(length)
        for index, expert in enumerate(experts):
            for stack, tensor in zip(stacks, self.tensors_of(expert), strict=True):
                stack[index] = tensor
        return stacks

    def gradients(self, position: int, experts: Sequence[int], stack: Tensor) -> dict[int, Tensor]:
        return {expert * self.positions + position: stack[index] for index, expert in enumerate(experts)}

    def run_copies(self, copies: Sequence[Tensor], count: int, apply: Apply) -> Tensor:
        unstacked = [each.unbind() for each in copies]

        def run_slot(slot: int, rows: Tensor) -> Tensor:
            tensors = {id(own): each[slot] for own, each in zip(self.tensors_of(0), unstacked, strict=True)}
            return _run_with(self._first, tensors, lambda expert: expert(rows))

        return apply(functools.partial(run_in_turn, [functools.partial(run_slot, slot) for slot in range(count)]))


def copyable(experts: object, local_experts: int) -> Copyable:
    """Returns the experts of an `ExpertParallel` in the form for their kind, or raises if they cannot be copied."""
    if isinstance(experts, GroupedExpertsHolder):
        experts = experts.unwrapped
    if not isinstance(experts, Module):
        raise cannot_copy(f"they are a {type(experts).__name__}, whose weights the layer cannot find. Pass a module")
    for module in experts.modules():
        if isinstance(module, DistributedDataParallel) or torch_private.is_fsdp_wrapper(module):
            raise cannot_copy("DDP or FSDP wraps them, or a part of them. Wrap the whole layer instead")
        if isinstance(module, ExpertList) and module is not experts:
            raise cannot_copy("their list is inside a wrapper. Wrap each expert, or the whole layer, instead")
    return ListedExperts(experts) if isinstance(experts, ExpertList) else StackedExperts(experts, local_experts)


def _run_with(module: Module, tensors: dict[int, Tensor], apply: Apply) -> Tensor:
    """Gives `apply` the module with other tensors in place of its own. `tensors` has them by the id of those.

    They are in place only during this call, but a checkpoint inside the module runs again in the backward pass. So what
    runs is a snapshot, which keeps them. `torch.func.functional_call` would fail to restore a part that has two names.
    """
    tables: list[dict[str, Any]] = [each for part in module.modules() for each in (part._parameters, part._buffers)]
    before = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: tensors.get(id(own), own) for name, own in table.items()})
        return apply(_snapshot(module))
    finally:
        for table, own_tensors in zip(tables, before, strict=True):
            table.update(own_tensors)


def _snapshot(module: Module) -> Module:
    """Returns a module with the tensors and attributes that this one has now, and with snapshots as its children."""
    snapshot = object.__new__(type(module))
    children = {name: child if child is None else _snapshot(child) for name, child in module._modules.items()}
    tensors = {"_parameters": dict(module._parameters), "_buffers": dict(module._buffers)}
    vars(snapshot).update(vars(module), _modules=children, **tensors)
    return snapshot
