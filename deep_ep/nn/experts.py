"""The modules that hold a rank's experts, and name them by their global numbers.

A distributed checkpoint keeps one copy of each name, and an optimizer's checkpoint takes its names from
`named_parameters()`. So the names of the submodules themselves must differ between ranks.
"""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from deep_ep.errors import DeepEPError

# The versions in a state dict's metadata. In the first, every rank counts its experts from 0.
_LOCAL_NAMES, _GLOBAL_NAMES = 1, 2
RANGE_NAME = re.compile(r"(\d+)-(\d+)")  # The first and the last expert of a `GroupedExpertsHolder`.


def run_in_turn(experts: Iterable[Callable[[Tensor], Tensor]], rows: Tensor, counts: Tensor) -> Tensor:
    """Runs each expert on its rows. The unused rows of a layer with `max_rows` give zeros."""
    sizes = counts.tolist()
    *parts, unused = rows.split([*sizes, rows.size(0) - sum(sizes)])
    results = [expert(part) for expert, part in zip(experts, parts, strict=True)]
    return torch.cat([*results, results[0].new_zeros(unused.size(0), *results[0].shape[1:])])


class ExpertList(torch.nn.ModuleList):
    """A rank's experts, one module each. Indices count from 0 on every rank, and names from `first_expert`."""

    # The defaults are for a slice, and for a pickle of version 1. Neither knows its place among all the experts.
    first_expert, num_experts = 0, 0
    _version = _LOCAL_NAMES

    def place(self, first_expert: int, num_experts: int) -> None:
        self.first_expert, self.num_experts, self._version = first_expert, num_experts, _GLOBAL_NAMES
        self._replace_all(list(self))

    def forward(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Runs the experts in turn. Each runs even if it has no rows, so that it has a gradient after every step."""
        return run_in_turn(self, rows, counts)

    def __getitem__(self, index: Any) -> Any:
        return ExpertList(list(self)[index]) if isinstance(index, slice) else self._modules[self._name_of(index)]

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, self._name_of(index), module)

    def __delitem__(self, index: int | slice) -> None:
        experts = list(self)
        del experts[index]
        self._replace_all(experts)

    def insert(self, index: int, module: Module) -> None:
        experts = list(self)
        self._replace_all([*experts[:index], module, *experts[index:]])

    def append(self, module: Module) -> ExpertList:
        self.add_module(str(self.first_expert + len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> ExpertList:
        for module in list(modules):
            self.append(module)
        return self

    def extra_repr(self) -> str:
        return f"first_expert={self.first_expert}"

    def __repr__(self) -> str:
        """`ModuleList` labels its entries with their indices, so this adds where their names start."""
        return super().__repr__().replace("(", f"(\n  {self.extra_repr()}", 1)

    def _name_of(self, index: int) -> str:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index} is out of range")
        return str(self.first_expert + index % len(self))

    def _replace_all(self, experts: list[Module]) -> None:
        self._modules.clear()
        self.extend(experts)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *arguments: Any
    ) -> None:
        """Also takes a state dict with the experts of all ranks, and one of this rank with local names."""
        version = _checked_version(local_metadata)
        # With `full_state_dict=True`, torch fills in the module's own tensors for the names that it was not given.
        own = {id(tensor) for tensor in (*self.parameters(), *self.buffers())}
        given = {
            key: int(name)
            for key, value in state_dict.items()
            if key.startswith(prefix) and (name := _first_name(key, prefix)).isdecimal() and id(value) not in own
        }
        numbers = set(given.values())
        # What `full_state_dict=True` saves has no version. Unless it has all experts, it is most likely rank 0's.
        is_filled_in = any(id(value) in own for value in state_dict.values())
        may_be_local = version == _LOCAL_NAMES or (version is None and not is_filled_in)
        if numbers == set(range(self.num_experts)):
            for key in [key for key, number in given.items() if str(number) not in self._modules]:
                del state_dict[key]
        elif self.first_expert and numbers and max(numbers) < len(self) and may_be_local:
            if version is None:
                warnings.warn(
                    f"the state dict names {prefix}0 and has lost its version, so it is taken for this rank's own, "
                    f"from deep_ep 1.3, and loaded into {prefix}{self.first_expert} and up. If it is rank 0's, this "
                    "rank gets the wrong experts: save and load with torch.distributed.checkpoint instead",
                    stacklevel=2,
                )
            for key, number in given.items():
                rest = key.removeprefix(f"{prefix}{number}")
                state_dict[f"{prefix}{self.first_expert + number}{rest}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments)


class GroupedExpertsHolder(Module):
    """Holds one module for all of a rank's experts, under a name such as `4-7` for the experts 4 to 7.

    It stands in for that module: calls and attributes go to it. `unwrapped` is the module itself.
    """

    _version = _GLOBAL_NAMES

    def __init__(self, module: Module, first_expert: int, count: int) -> None:
        super().__init__()
        self.training = module.training
        self.add_module(f"{first_expert}-{first_expert + count - 1}", module)

    @property
    def unwrapped(self) -> Module:
        (module,) = self._modules.values()
        assert module is not None
        return module

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.unwrapped(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_modules" or RANGE_NAME.fullmatch(name):
            return super().__getattr__(name)
        return getattr(self.unwrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's wrappers mark a module with new private attributes. Those are meant for this one.
        is_mark = name.startswith("_") and name not in vars(self.unwrapped)
        if is_mark or name in vars(self) or name == "forward" or RANGE_NAME.fullmatch(name):
            super().__setattr__(name, value)
        else:
            setattr(self.unwrapped, name, value)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *arguments: Any
    ) -> None:
        """Also takes a state dict of this rank whose names lack the range."""
        (name,) = self._modules
        for key in [key for key in state_dict if key.startswith(prefix)]:
            if not RANGE_NAME.fullmatch(_first_name(key, prefix)):
                state_dict[f"{prefix}{name}.{key.removeprefix(prefix)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments)


def holds_experts(experts: Module | Callable[..., Any]) -> bool:
    """Whether the module is one of the two above, or wraps one as `torch.compile` and `checkpoint_wrapper` do."""
    while isinstance(experts, Module) and not isinstance(experts, ExpertList | GroupedExpertsHolder):
        children = list(experts.children())
        is_inner_layer = "dispatcher" in vars(experts)
        if len(children) != 1 or list(experts.parameters(recurse=False)) or is_inner_layer:
            return False
        (experts,) = children
    return isinstance(experts, Module)


def _first_name(key: str, prefix: str) -> str:
    return key.removeprefix(prefix).partition(".")[0]


def _checked_version(metadata: dict[str, Any]) -> int | None:
    if (version := metadata.get("version")) is not None and version > _GLOBAL_NAMES:
        raise DeepEPError(f"the experts in this state dict have format {version}; loading them needs a newer deep_ep")
    return version
