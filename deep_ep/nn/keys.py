"""Recognises the keys of a layer's experts in a state dict, whatever prefixes and wrappers' names they have."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from deep_ep._common import torch_private
from deep_ep.nn.experts import ExpertList, GroupedExpertsHolder
from deep_ep.nn.layer import ExpertParallel


class LayerKeys(NamedTuple):
    head: str  # A regular expression for all that comes before the experts' numbers, as the group `head`.
    names: tuple[str, ...]  # This rank's numbers or its range, as they appear in keys. Empty if keys have neither.
    is_list: bool
    ours: range  # The experts that this rank's tensors cover.
    experts: int

    def own_keys(self, head: str, tail: str) -> list[str]:
        return [f"{head}{name}.{tail}" for name in self.names] or [head + tail]

    def split_own(self, key: str) -> re.Match[str] | None:
        """Splits one of this rank's keys into `head`, `numbers` and `tail`."""
        numbers = rf"(?P<numbers>{'|'.join(self.names)})\." if self.names else ""
        return re.fullmatch(rf"{self.head}{numbers}(?P<tail>.*)", key)

    def split_any(self, key: str) -> re.Match[str] | None:
        """The same for any rank's key. For grouped experts `numbers` may be absent."""
        numbers = r"(?P<numbers>\d+)\." if self.is_list else r"(?:(?P<numbers>\d+-\d+)\.)?"
        return re.fullmatch(rf"{self.head}{numbers}(?P<tail>.*)", key)


def keys_of_layers(model: torch.nn.Module) -> list[LayerKeys]:
    """Describes the model's layers. One's path may be the end of another's, so the longest come first."""
    layers = [_describe(path, each) for path, each in model.named_modules() if isinstance(each, ExpertParallel)]
    return sorted(layers, key=lambda layer: -len(layer.head))


def _describe(path: str, layer: ExpertParallel) -> LayerKeys:
    dispatcher, kinds = layer.dispatcher, ExpertList | GroupedExpertsHolder
    holder = next((module for module in layer.modules() if isinstance(module, kinds)), None)
    # Some state dicts have the names that wrappers add to a path, and some do not.
    wrappers = rf"(?:(?:{'|'.join(torch_private.WRAPPER_NAMES)})\.)*"
    names = [name for name in path.split(".") if name and name not in torch_private.WRAPPER_NAMES]
    head = r"(?P<head>(?:.*?\.)??" + "".join(rf"{re.escape(name)}\.{wrappers}" for name in [*names, "experts"]) + ")"
    if holder is None:
        return LayerKeys(head, (), False, range(dispatcher.num_experts), dispatcher.num_experts)
    ours = range(dispatcher.first_expert, dispatcher.first_expert + dispatcher.num_local_experts)
    children = tuple(dict(holder.named_children()))
    return LayerKeys(head, children, isinstance(holder, ExpertList), ours, dispatcher.num_experts)
