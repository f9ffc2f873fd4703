"""The interface that every backend implements for the transfers of redundant experts.

They run on a backend that was opened for them alone, so they have flags of their own. Its `num_nvl_bytes` of memory is
where the ranks of a node reach each other's spare slots.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from deep_ep._backends.normal import Call


class SlotTensors(NamedTuple):
    """Both tensors are contiguous and aligned."""

    slots: Tensor  # [slots, ...]
    experts: Tensor  # [local experts, ...]
    # Where `slots` lies in the backend's memory or, if it lies elsewhere, is staged. It is the same on all ranks.
    offset: int

    @property
    def slot_bytes(self) -> int:
        return self.slots.shape[1:].numel() * self.slots.itemsize


class Redundancy(abc.ABC):
    """`mapping` is int32 `[ranks on this node, slots]`. An entry that is no expert of the node marks an unused slot."""

    @abc.abstractmethod
    def copy_weights(self, call: Call, mapping: Tensor, pairs: Sequence[SlotTensors]) -> None:
        """Copies the bytes of each expert into the slots that hold it."""

    @abc.abstractmethod
    def add_gradients(self, call: Call, mapping: Tensor, pair: SlotTensors) -> None:
        """Adds each used slot to its expert in fp32, by rank and then slot, and rounds the sum once."""
