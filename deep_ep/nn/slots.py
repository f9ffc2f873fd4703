"""Fills a rank's spare slots as a plan says, and returns their gradients.

`UsedSlots` is for a plan on the host, and `JoinedSlots` for one on the device.
"""

from __future__ import annotations

import abc
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._common.nodes import ranks_beside
from deep_ep._plan.balancing import BalancingCalls
from deep_ep.balance import BalancePlan
from deep_ep.events import EventOverlap
from deep_ep.nn.copyable import Copyable


class Arriving(NamedTuple):
    """A tensor for each position in an expert's list of tensors. It may be read once the event has been waited for."""

    tensors: list[Tensor]
    event: EventOverlap


class Slots(abc.ABC):
    """All ranks call both methods together, whether they send or hold a copy or not."""

    count: int  # The experts that `fetch` stacks.

    @abc.abstractmethod
    def fetch(self) -> Arriving:
        """Starts to copy the weights, into new tensors."""

    @abc.abstractmethod
    def return_gradient(self, position: int, gradient: Tensor) -> dict[int, Tensor]:
        """Takes a fetched tensor's gradient. Returns what this rank's own get, by index in `Copyable.tensors`."""


class UsedSlots(Slots):
    """For a plan on the host. Only the used slots are run."""

    def __init__(self, calls: BalancingCalls, experts: Copyable, plan: BalancePlan, device: torch.device) -> None:
        self._calls, self._experts = calls, experts
        rank, held, local = calls.endpoint.rank, plan.experts.tolist(), plan.counts.size(1) // len(plan.nodes)
        needed: list[list[int]] = [[] for _ in held]
        for expert in sorted({expert for slots in held for expert in slots} - {-1}):
            needed[expert // local].append(expert % local)
        stacked = list(map(experts.to_stack, needed))
        self._sends, self._stacked, self._length = bool(needed[rank]), stacked[rank], max(map(len, stacked))
        self.count = sum(expert >= 0 for expert in held[rank])

        # To the transfers, each rank has `_length` experts.
        members = ranks_beside(plan.nodes, rank)
        numbers = {
            member * local + expert: number
            for index, member in enumerate(members)
            for number, expert in enumerate(stacked[member], index * self._length)
        }
        mapping = [[numbers.get(expert, -1) for expert in held[member]] for member in members]
        self._mapping = torch.tensor(mapping, dtype=torch.int32).to(device, non_blocking=True)

    def fetch(self) -> Arriving:
        stacks = self._experts.stacks(self._stacked, self._length)
        slots = self._experts.empty_stacks(self._mapping.size(1))
        return Arriving([each[: self.count] for each in slots], self._calls.copy_weights(slots, stacks, self._mapping))

    def return_gradient(self, position: int, gradient: Tensor) -> dict[int, Tensor]:
        slots, shape = gradient, gradient.shape[1:]
        if self.count < self._mapping.size(1):
            slots = gradient.new_empty(self._mapping.size(1), *shape)
            slots[: self.count] = gradient
        sums = (gradient.new_zeros if self._sends else gradient.new_empty)(self._length, *shape)
        self._calls.add_gradients(slots, sums, self._mapping)
        return self._experts.gradients(position, self._stacked, sums) if self._sends else {}


class JoinedSlots(Slots):
    """For a plan that stays on the device, and experts with stacked tensors.

    The host does not know where the rows of the copies begin, so it cannot give them to a second call of the experts.
    Instead one call runs all, on tensors that have the rank's own experts and then all its slots.
    """

    def __init__(self, calls: BalancingCalls, experts: Copyable, plan: BalancePlan) -> None:
        self._calls, self._experts, self._mapping = calls, experts, plan.redundancy_mapping(calls.endpoint.rank)
        self._local = plan.counts.size(1) // len(plan.nodes)
        self.count = self._local + self._mapping.size(1)

    def fetch(self) -> Arriving:
        joined = self._experts.empty_stacks(self.count)
        own = [each[: self._local].copy_(tensor) for each, tensor in zip(joined, self._experts.tensors, strict=True)]
        slots = [each[self._local :].zero_() for each in joined]  # The experts see the unused ones too.
        return Arriving(joined, self._calls.copy_weights(slots, own, self._mapping))

    def return_gradient(self, position: int, gradient: Tensor) -> dict[int, Tensor]:
        own = gradient[: self._local].clone(memory_format=torch.contiguous_format)  # Autograd may share `gradient`.
        self._calls.add_gradients(gradient[self._local :], own, self._mapping)
        return {position: own}
