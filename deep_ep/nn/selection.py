"""Takes this rank's experts from a state dict in memory, which may have other ranks' experts or other names."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch

from deep_ep.errors import DeepEPError
from deep_ep.nn.keys import LayerKeys, keys_of_layers

Pieces = dict[range, Any]  # The values that one key has for several ranges of experts.


def select_experts(
    state_dict: Mapping[str, Any], model: torch.nn.Module, *, local_names: bool = False
) -> dict[str, Any]:
    """Returns the state dict with only this rank's experts, under the names that they have in `model`.

    It changes nothing, and needs no other rank. Grouped experts are cut or joined along their first dimension.

    Args:
        state_dict: Has the state of `model`, of its optimizers by parameter names, or of both, under any keys. It may
            come from a model in one process, or from `dcp_to_torch_save`.
        local_names: Says that this rank saved it with deep_ep 1.3, which counts each rank's experts from 0.
    """
    return _select(state_dict, keys_of_layers(model), local_names)


def _select(state: Mapping[Any, Any], layers: list[LayerKeys], local_names: bool) -> dict[Any, Any]:
    selected: dict[Any, Any] = {}
    pieces: dict[tuple[LayerKeys, str, str], Pieces] = collections.defaultdict(dict)
    for key, value in state.items():
        if match := _match(key, layers):
            layer, parts = match
            pieces[layer, parts["head"], parts["tail"]][_held(layer, parts["numbers"], local_names)] = value
        elif key == "param_groups" and isinstance(value, list):
            selected[key] = [group | {"params": _own_names(group["params"], layers)} for group in value]
        else:
            selected[key] = _select(value, layers, local_names) if isinstance(value, Mapping) else value

    for (layer, head, tail), found in pieces.items():
        if layer.is_list:
            selected |= {f"{head}{held.start}.{tail}": each for held, each in found.items() if held.start in layer.ours}
        else:
            (key,) = layer.own_keys(head, tail)
            selected[key] = _cut(key, found, layer.ours)
    if hasattr(state, "_metadata"):  # Other modules read their versions from it.
        selected = collections.OrderedDict(selected)
        vars(selected)["_metadata"] = state._metadata
    return selected


def _match(key: object, layers: list[LayerKeys]) -> tuple[LayerKeys, re.Match[str]] | None:
    return next(((layer, parts) for layer in layers if (parts := layer.split_any(str(key)))), None)


def _own_names(names: list[Any], layers: list[LayerKeys]) -> list[Any]:
    """A checkpoint has only one rank's list of a parameter group's names, so any expert in it stands for ours."""
    own: list[Any] = []
    for name in names:
        match = _match(name, layers)
        own += match[0].own_keys(match[1]["head"], match[1]["tail"]) if match else [name]
    return list(dict.fromkeys(own))


def _held(layer: LayerKeys, numbers: str | None, local_names: bool) -> range:
    """The experts that a key's value is for."""
    if numbers is None:
        return layer.ours if local_names else range(layer.experts)
    first, _, last = numbers.partition("-")
    if local_names and (last or int(first) >= len(layer.ours)):
        raise DeepEPError(f"local_names is True, but the state dict has experts.{numbers}, which is a global name")
    if int(last or first) >= layer.experts:
        raise DeepEPError(
            f"the state dict has experts.{numbers}, but the model's layer has only {layer.experts} experts"
        )
    shift = layer.ours.start if local_names else 0
    return range(int(first) + shift, int(last or first) + shift + 1)


def _cut(key: str, found: Pieces, ours: range) -> Any:
    """Returns the value of grouped experts for the range `ours`."""
    if ours in found:
        return found[ours]
    needed = {held: found[held] for held in sorted(found, key=lambda held: held.start) if set(held) & set(ours)}
    if missing := set(ours).difference(itertools.chain(*needed)):
        raise DeepEPError(f"the state dict lacks expert {min(missing)}, which this rank needs for {key}")
    sample = next(iter(needed.values()))
    if isinstance(sample, Mapping):  # An optimizer's state of one parameter.
        return {name: _cut(key, {held: value[name] for held, value in needed.items()}, ours) for name in sample}
    if not isinstance(sample, torch.Tensor) or sample.dim() == 0:  # Such as a step, which is the same for all experts.
        return sample
    for held, value in needed.items():
        if len(value) != len(held):
            raise DeepEPError(
                f"the state dict has shape {list(value.shape)} for {len(held)} experts of {key}; the first dimension "
                "must be the experts. If this rank saved it with deep_ep 1.3, pass local_names=True"
            )
    return torch.cat(
        [value[max(0, ours.start - held.start) : ours.stop - held.start] for held, value in needed.items()]
    )
