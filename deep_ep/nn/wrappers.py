"""Refuses a data-parallel wrapper that would mix the experts of different ranks.

DDP and FSDP take a parameter to be the same on all ranks of their group. That is wrong for an expert if the group
holds another rank of the layer's group. A wrapper that ignores the experts, or spans only copies of them, is allowed.

    DDP, replicate   are refused in their constructor, before they have overwritten anything.
    FSDP1, FSDP2     show themselves only after they have sharded the parameters. They are refused in that same call,
                     and the layer then refuses to run or to be saved.

A wrapper that the layer does not see being made, such as FSDP2 on a single expert, is refused at the next dispatch or
`state_dict()`.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from deep_ep._common import torch_private
from deep_ep.errors import DeepEPError, name_ranks
from deep_ep.nn import registry
from deep_ep.nn.experts import ExpertList, GroupedExpertsHolder
from deep_ep.nn.gated import GatedExperts

_HOW_TO_IGNORE = {
    "DDP": "call deep_ep.nn.exclude_experts_from_ddp(model) as the last step before wrapping, or give replicate "
    "ignored_modules=[layer]",
    "FSDP1": "build the model again and pass ignored_states=[layer], with every ExpertParallel layer",
    "FSDP2": "build the model again and pass ignored_params=set(deep_ep.nn.expert_parameters(model))",
}

_HOW_TO_AVERAGE_COPIES = (
    "First wrap the layer alone over the ranks that hold the same experts, with "
    "fully_shard(layer, mesh=copies) or, unless they are DTensors, DistributedDataParallel(layer, process_group=copies)"
)

_guards: weakref.WeakSet[WrapperGuard] = weakref.WeakSet()


class WrapperGuard:
    """Watches over one `ExpertParallel`."""

    def __init__(self, layer: Module, registered: registry.Layer | None, damage: str | None = None) -> None:
        self._layer = weakref.ref(layer)
        self.damage = damage  # The error to raise from now on, once a wrapper has mixed the experts.
        self.peers: set[int] = set()  # The other ranks of the layer's group, by their numbers in the default group.
        self._last_seen: object = None
        if registered is not None and registered.connection.buffer.group_size > 1:
            self.peers = set(registered.connection.job_ranks()) - {dist.get_rank()}
            # A shallow copy of a layer shares its dispatcher, which goes on asking the original's guard.
            registered.before_dispatch = registered.before_dispatch or self._check_if_wrappers_changed
            _guards.add(self)
            _watch_for_wrappers()

    def check(self) -> None:
        """Raises if a wrapper that exists has mixed the experts."""
        if self.peers and self.damage is None:
            modules = self._expert_modules()
            for module in modules:
                if isinstance(module, DistributedDataParallel):
                    self.damage = self.damage or self._problem_with_ddp(module, module.module)
                self.note_fsdp1(module)
            self.damage = self.damage or self._problem("FSDP2", torch_private.fsdp2_ranks_for(modules))
        if self.damage is not None:
            raise DeepEPError(self.damage)

    def note_fsdp1(self, wrapper: Module) -> None:
        modules, groups = torch_private.fsdp1_modules_and_groups(wrapper)
        if modules and not modules.isdisjoint(self._expert_modules()):
            self.damage = self.damage or self._problem("FSDP1", _ranks_in(groups))

    def prepare_ddp(self, ddp: DistributedDataParallel, module: Module) -> None:
        """Raises if `ddp`, which is being constructed around `module`, would manage the experts' parameters."""
        ours, ignored = set(self._expert_modules()), ddp.parameters_to_ignore
        if self.peers.isdisjoint(_ranks_in([ddp.process_group])):
            spread = {each.down_proj for each in ours if isinstance(each, GatedExperts) and each.mesh is not None}
            if any(each in spread and name not in ignored for name, each in module.named_parameters()):
                raise DeepEPError(
                    "DDP cannot manage GatedExperts that have a mesh, since their weights are DTensors. To keep their "
                    "copies equal, use fully_shard(layer, mesh=copies), which also works inside DDP"
                )
            return
        for path, holder in module.named_modules():
            if holder in ours and isinstance(holder, ExpertList | GroupedExpertsHolder):
                ignored |= _with_global_names(ignored, path, holder)
            if holder in ours:  # DDP would also copy rank 0's buffers, such as running statistics, over the others.
                ignored |= {name for name, _ in holder.named_buffers(path, recurse=False)}
        if problem := self._problem_with_ddp(ddp, module):
            raise DeepEPError(problem)
        self._warn_of_unwrapped_copies("DDP", _ranks_in([ddp.process_group]), module)

    def _warn_of_unwrapped_copies(self, wrapper: str, ranks: set[int], model: Module) -> None:
        if self._has_copies_among(ranks) and self._is_unwrapped_in(model):
            warnings.warn(
                f"{wrapper} spans more ranks than an ExpertParallel layer's group, and ignores the experts. Unless you "
                f"all-reduce their gradients yourself, their copies will drift apart. {_HOW_TO_AVERAGE_COPIES}",
                stacklevel=1,
            )

    def _has_copies_among(self, ranks: set[int]) -> bool:
        """Whether a data-parallel wrapper's ranks go beyond the layer's group, and so hold copies of the experts."""
        return bool(ranks - self.peers - {dist.get_rank()})

    def _is_unwrapped_in(self, model: Module) -> bool:
        """Whether the experts have parameters to train, and no wrapper inside `model` manages them."""
        modules = self._expert_modules()
        ours = {each for owner in modules for each in owner.parameters(recurse=False) if each.requires_grad}
        inner = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        is_in_ddp = any(not ours.isdisjoint(each.parameters()) for each in inner)
        return bool(ours) and not is_in_ddp and not torch_private.fsdp2_ranks_for(modules)

    def _check_if_wrappers_changed(self) -> None:
        """Runs in every dispatch, so it looks at the parameters only if there may be a new wrapper."""
        ddp = torch_private.ddp_in_forward()
        if (seen := (ddp and weakref.ref(ddp), torch_private.count_composable_wrappers())) != self._last_seen:
            if ddp is not None:
                self.damage = self.damage or self._problem_with_ddp(ddp, ddp.module)
            self.check()
            if (layer := self._layer()) is not None and not torch_private.fsdp2_ranks_for(self._expert_modules()):
                self._warn_of_unwrapped_copies("FSDP2", torch_private.fsdp2_ranks_around(layer), ddp or layer)
            self._last_seen = seen
        elif self.damage is not None:
            raise DeepEPError(self.damage)

    def _expert_modules(self) -> list[Module]:
        experts = getattr(self._layer(), "experts", None)
        return list(experts.modules()) if isinstance(experts, Module) else []

    def _problem_with_ddp(self, ddp: DistributedDataParallel, module: Module) -> str | None:
        ours = {each for owner in self._expert_modules() for each in owner.parameters(recurse=False)}
        if any(each in ours and name not in ddp.parameters_to_ignore for name, each in module.named_parameters()):
            return self._problem("DDP", _ranks_in([ddp.process_group]))
        return None

    def _problem(self, wrapper: str, ranks: set[int]) -> str | None:
        if self.peers.isdisjoint(ranks):
            return None
        message = (
            f"{wrapper} takes this rank's experts to be the same as those of {name_ranks(sorted(ranks & self.peers))}, "
            f"and would mix them. To keep it away from them, {_HOW_TO_IGNORE[wrapper]}"
        )
        if self._has_copies_among(ranks):
            message += f". Its other ranks hold copies of the experts, which must stay equal. {_HOW_TO_AVERAGE_COPIES}"
        if not getattr(getattr(self._layer(), "dispatcher", None), "average_gradients", False):
            message += ". Give the layer average_gradients=True, so that its gradients are averaged as the others are"
        return message


def _ranks_in(groups: Iterable[dist.ProcessGroup]) -> set[int]:
    return {rank for group in groups for rank in dist.get_process_group_ranks(group)}


def _with_global_names(ignored: set[str], path: str, holder: ExpertList | GroupedExpertsHolder) -> set[str]:
    """The experts' parameters that `ignored` names as deep_ep 1.3 did, by the names that they have."""
    prefix, names = f"{path}." if path else "", set()
    for index, (number, expert) in enumerate(holder.named_children()):
        local_prefix = f"{prefix}{index}." if isinstance(holder, ExpertList) else prefix
        names |= {f"{prefix}{number}.{name}" for name, _ in expert.named_parameters() if local_prefix + name in ignored}
    return names


@functools.cache
def _watch_for_wrappers() -> None:
    """DDP and FSDP1 tell the modules that they wrap nothing. But torch reports when they register one as a child."""
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: Module, name: str, child: Module | None) -> None:
    if name == "module" and child is not None and isinstance(parent, DistributedDataParallel):
        if hasattr(parent, "parameters_to_ignore") and hasattr(parent, "process_group"):
            parameters, modules = set(child.parameters()), set(child.modules())
            for guard in list(_guards):
                # `replicate` gives DDP a list of the parameters, and not their modules.
                ours = guard._expert_modules()
                if ours and (not modules.isdisjoint(ours) or not parameters.isdisjoint(ours[0].parameters())):
                    guard.prepare_ddp(parent, child)
    elif name == torch_private.FSDP1_CHILD:
        intact = [guard for guard in _guards if guard.damage is None]
        for guard in intact:
            guard.note_fsdp1(parent)
        if problem := next((guard.damage for guard in intact if guard.damage), None):
            raise DeepEPError(problem)
