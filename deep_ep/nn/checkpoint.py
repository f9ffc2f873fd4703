"""Loads a distributed checkpoint whose experts are named or divided differently from the model's."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, create_default_local_load_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from deep_ep._common import checks, torch_private
from deep_ep.errors import DeepEPError
from deep_ep.nn.experts import RANGE_NAME, ExpertList, GroupedExpertsHolder
from deep_ep.nn.layer import ExpertParallel


def load(
    state_dict: dict[str, Any],
    model: torch.nn.Module,
    checkpoint_id: str | os.PathLike[str] | None = None,
    *,
    saved_ranks: int | None = None,
    saved_key: Callable[[str, int], str] | None = None,
    allow_partial_load: bool = False,
    **options: Any,
) -> None:
    """Fills `state_dict` as `torch.distributed.checkpoint.load` does. All ranks must call it.

    Unlike that function, it also loads grouped experts on another number of ranks, and checkpoints of deep_ep 1.3. If
    such a checkpoint has lost experts, all ranks raise `DeepEPError`, and nothing is loaded.

    Args:
        state_dict: Has the state of `model`, of its optimizers, or of both, under any keys.
        saved_ranks, saved_key: For a checkpoint of deep_ep 1.3 in which each rank used keys of its own. They are the
            size of the layers' group at the time, and a function that gives the key that a rank used for one of
            `state_dict`'s, with nested keys joined by dots. An example is `lambda key, rank: f"rank{rank}.{key}"`.
        allow_partial_load: Leaves as they are the keys that the checkpoint lacks. Lost experts still raise.
        options: For `torch.distributed.checkpoint.load`, such as `storage_reader` or `process_group`.
    """
    if (saved_ranks is None) != (saved_key is None):
        raise ValueError("only one of saved_ranks and saved_key was given; pass both or neither")
    layers = [_describe(path, each) for path, each in model.named_modules() if isinstance(each, ExpertParallel)]
    if saved_ranks is not None:
        for layer in layers:
            if layer.experts % checks.integer("saved_ranks", saved_ranks, 1):
                raise ValueError(f"saved_ranks is {saved_ranks}; it must divide the {layer.experts} experts")
    planner = _Planner(layers, saved_ranks or 1, saved_key or (lambda key, rank: key))
    planner.allow_partial_load = allow_partial_load
    try:
        state_dict_loader.load(state_dict, checkpoint_id=checkpoint_id, planner=planner, **options)
    except CheckpointException as failure:
        if ours := [error for error, _ in failure.failures.values() if isinstance(error, DeepEPError)]:
            raise ours[0] from None
        raise


class _Layer(NamedTuple):
    pattern: re.Pattern[str]  # Splits one of this layer's keys into what comes before and after its experts' numbers.
    is_list: bool
    ours: range  # The experts that this rank's tensors cover.
    experts: int


def _describe(path: str, layer: ExpertParallel) -> _Layer:
    dispatcher, kinds = layer.dispatcher, ExpertList | GroupedExpertsHolder
    holder = next((module for module in layer.modules() if isinstance(module, kinds)), None)
    ours = range(dispatcher.first_expert, dispatcher.first_expert + dispatcher.num_local_experts)
    # Some state dicts have the names that wrappers add to a path, and some do not.
    wrappers = rf"(?:(?:{'|'.join(torch_private.WRAPPER_NAMES)})\.)*"
    names = [name for name in path.split(".") if name and name not in torch_private.WRAPPER_NAMES]
    head = r"(?P<head>(?:.*?\.)??" + "".join(rf"{re.escape(name)}\.{wrappers}" for name in [*names, "experts"]) + ")"
    numbers = "" if holder is None else rf"(?P<numbers>{'|'.join(dict(holder.named_children()))})\."
    pattern = re.compile(head + numbers + "(?P<tail>.*)")
    covered = range(dispatcher.num_experts) if holder is None else ours
    return _Layer(pattern, isinstance(holder, ExpertList), covered, dispatcher.num_experts)


class _Planner(DefaultLoadPlanner):
    """Reads each key from where the checkpoint has it, which may be under another name or under several."""

    def __init__(self, layers: list[_Layer], saved_ranks: int, saved_key: Callable[[str, int], str]) -> None:
        super().__init__()
        # A layer's path may be the end of another's, so the longer is tried first.
        self._layers = sorted(layers, key=lambda layer: -len(layer.pattern.pattern.partition("(?P<numbers>")[0]))
        self._saved_ranks, self._saved_key = saved_ranks, saved_key

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        self._stored = self.metadata.state_dict_metadata
        return LoadPlan([item for key, value in self.state_dict.items() for item in self._reads(key, value)])

    def _reads(self, key: str, value: Any) -> list[ReadItem]:
        # An optimizer's group lists its parameters' names. A checkpoint keeps only one rank's list, so ours stays.
        if re.search(r"(^|\.)param_groups\.\d+\.params$", key):
            return []
        if key in self._stored and _shape(self._stored[key]) == _shape(value):
            return self._read_whole(key, value, key)
        for layer in self._layers:
            if parts := layer.pattern.fullmatch(key):
                return (self._read_listed if layer.is_list else self._read_grouped)(key, value, layer, parts)
        return self._read_whole(key, value, key if key in self._stored else self._saved_key(key, 0))

    def _read_listed(self, key: str, value: Any, layer: _Layer, parts: re.Match[str]) -> list[ReadItem]:
        def source_of(expert: int) -> str:
            rank, index = divmod(expert, layer.experts // self._saved_ranks)
            return self._saved_key(f"{parts['head']}{index}.{parts['tail']}", rank)

        if (source := source_of(int(parts["numbers"]))) not in self._stored:
            found = [expert for expert in range(layer.experts) if source_of(expert) in self._stored]
            if found and found == list(range(len(found))) and layer.experts % len(found) == 0:
                raise _lost(key, len(found), layer.experts)
        return self._read_whole(key, value, source)

    def _read_grouped(self, key: str, value: Any, layer: _Layer, parts: re.Match[str]) -> list[ReadItem]:
        sources = dict(self._grouped_sources(layer, parts["head"], parts["tail"]))
        if not sources:
            return self._read_whole(key, value, key)  # torch says that it is missing.
        shape = _shape(value)
        if len(layer.ours) < layer.experts and shape and list(sources.values()) == [range(layer.experts)]:
            (name,) = sources
            if _shape(self._stored[name]) == shape:  # One name for all ranks, and only one rank's share under it.
                raise _lost(key, len(layer.ours), layer.experts)
        needed = {name: held for name, held in sources.items() if set(held) & set(layer.ours)}
        if (found := sum(map(len, sources.values()))) != layer.experts:
            raise _lost(key, found, layer.experts)
        if list(needed.values()) == [layer.ours] and _shape(self._stored[next(iter(needed))]) == shape:
            return self._read_whole(key, value, next(iter(needed)))
        if not shape:  # A scalar, such as an optimizer's step or learning rate, is the same for all experts.
            return self._read_whole(key, value, next(iter(needed)))

        for name, held in needed.items():
            stored = _shape(self._stored[name])
            if shape[0] == len(layer.ours) and stored[1:] == shape[1:] and stored[0] < len(held) == layer.experts:
                raise _lost(key, stored[0], layer.experts)
            if shape[0] != len(layer.ours) or stored != (len(held), *shape[1:]):
                raise DeepEPError(
                    f"{name} has shape {list(stored)} for {len(held)} experts, and {key} {list(shape)} for "
                    f"{len(layer.ours)}; to load on another number of ranks, the first dimension must be the experts"
                )
        offsets = {name: layer.ours.start - held.start for name, held in needed.items()}
        return [item for name, offset in offsets.items() for item in self._read_slice(key, value, name, offset)]

    def _grouped_sources(self, layer: _Layer, head: str, tail: str) -> Iterator[tuple[str, range]]:
        """Yields the checkpoint's keys for one tensor of grouped experts, each with the experts that it should hold."""
        share = layer.experts // self._saved_ranks
        for rank in range(self._saved_ranks):
            if (name := self._saved_key(head + tail, rank)) in self._stored:
                yield name, range(rank * share, (rank + 1) * share)
        for name in self._stored:
            if name.startswith(head) and (ends := RANGE_NAME.fullmatch(name[len(head) :].removesuffix(f".{tail}"))):
                yield name, range(int(ends[1]), int(ends[2]) + 1)

    def _read_whole(self, key: str, value: Any, source: str) -> list[ReadItem]:
        assert self.metadata is not None
        items = create_default_local_load_plan({source: value}, self.metadata, not self.allow_partial_load).items
        return [dataclasses.replace(item, dest_index=dataclasses.replace(item.dest_index, fqn=key)) for item in items]

    def _read_slice(self, key: str, value: Any, source: str, offset: int) -> Iterator[ReadItem]:
        """Reads the part that `value` and `source` have in common. Row 0 of `value` is row `offset` of `source`."""
        stored, whole = self._stored[source], ChunkStorageMetadata(torch.Size([0] * value.dim()), value.size())
        assert isinstance(stored, TensorStorageMetadata)
        for index, chunk in enumerate(value.__create_chunk_list__() if hasattr(value, "device_mesh") else [whole]):
            moved = ChunkStorageMetadata(torch.Size([chunk.offsets[0] + offset, *chunk.offsets[1:]]), chunk.sizes)
            for item in create_read_items_for_chunk_list(source, stored, [moved]):
                yield dataclasses.replace(item, dest_index=MetadataIndex(key, chunk.offsets, index))


def _shape(value: Any) -> tuple[int, ...]:
    """Of a tensor, or of its description in a checkpoint. Other values have none."""
    if isinstance(value, TensorStorageMetadata):
        return tuple(value.size)
    return tuple(value.shape) if isinstance(value, torch.Tensor) else ()


def _lost(key: str, found: int, experts: int) -> DeepEPError:
    return DeepEPError(
        f"the checkpoint has only {found} of the {experts} experts for {key}. With deep_ep 1.3 all ranks gave their "
        "experts the same names, and a distributed checkpoint keeps one copy of each name, so the others were lost "
        "when it was saved. Use another checkpoint; if each rank used keys of its own, pass saved_ranks and saved_key"
    )
