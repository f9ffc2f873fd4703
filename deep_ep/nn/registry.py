"""Lets operators, which take only tensors and numbers, reach a layer or a handle.

Each is passed as a key: a CPU scalar that holds its number in a table. It stays there as long as the key's memory
lives, so whatever holds the key keeps it alive, be that a module, a pending backward pass or an exported graph. And a
number in a tensor is no part of a compiled graph, so one graph serves all layers of one shape.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import secrets
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from deep_ep._common import torch_private
from deep_ep._plan.layer import LayerCalls
from deep_ep.elastic import ElasticBuffer, EPHandle
from deep_ep.errors import DeepEPError
from deep_ep.nn.connection import Connection

Value = TypeVar("Value")

FROM_ANOTHER_PROCESS = "this Dispatcher was made in another process; make the layer anew, and load its state_dict"


class Table(Generic[Value]):
    def __init__(self, message_if_unknown: str) -> None:
        self.values: dict[int, Value] = {}
        self._message_if_unknown = message_if_unknown
        # With a large, random start, a key from another process, or one that was rounded, names nothing.
        self._numbers = itertools.count(2**50 + secrets.randbits(50))

    def add(self, value: Value) -> torch.Tensor:
        """Returns a new key for the value. It is a float, so that it can have a gradient."""
        key = torch.tensor(number := next(self._numbers), dtype=torch.float64, device="cpu")
        self.values[number] = value
        weakref.finalize(key.untyped_storage(), self.values.pop, number).atexit = False
        return key

    def __getitem__(self, key: torch.Tensor) -> Value:
        if (value := self.values.get(int(key))) is None:
            raise DeepEPError(self._message_if_unknown)
        return value


@dataclasses.dataclass
class Layer:
    connection: Connection
    number: int  # The same on all ranks.
    num_experts: int
    use_fp8_dispatch: bool
    dispatcher: weakref.ref[Any]
    before_dispatch: Callable[[], None] | None = None  # May raise. It runs inside the operator, so also when compiled.


@dataclasses.dataclass
class _HeldKey:
    memory: torch.UntypedStorage | None


@dataclasses.dataclass
class Dispatch:
    """What the later calls along a dispatch's route need."""

    connection: Connection
    buffer: ElasticBuffer  # The connection may move to another buffer.
    calls: LayerCalls
    handle: EPHandle
    is_spoiled: torch.Tensor | None = None  # With `max_rows`: whether a fault kept the tokens from being sent.
    _held_keys: list[weakref.ref[_HeldKey]] = dataclasses.field(default_factory=list)

    def spoil(self, result: torch.Tensor) -> torch.Tensor:
        """Fills a result for the tokens with NaN if they were not sent, since zeros could pass for a sum."""
        return result if self.is_spoiled is None else result.masked_fill_(self.is_spoiled, math.nan)

    def keep_for_backward(self, key: torch.Tensor) -> None:
        """Has the autograd node that is being made hold the key's memory, if that node may save only a copy of it.

        Hooks such as `save_on_cpu` make that copy. The node is an operator's own, or that of a whole compiled graph.
        """
        if torch_private.saved_tensors_may_be_copied() and (node := torch_private.autograd_node_in_forward()):
            vars(node).setdefault("deep_ep_keys", []).append(held := _HeldKey(key.untyped_storage()))
            self._held_keys.append(weakref.ref(held))

    def end_backward(self) -> None:
        """Lets go of those keys when autograd frees its saved tensors. The nodes live on for as long as the loss."""
        if self._held_keys and not torch_private.backward_keeps_graph():
            for reference in self._held_keys:
                if held := reference():
                    held.memory = None


class Received(NamedTuple):
    rows: torch.Tensor
    weights: torch.Tensor
    dispatch: Dispatch


layers: Table[Layer] = Table(FROM_ANOTHER_PROCESS)
# Only a compiled graph uses this. Each list has one item, until the graph takes it.
received: Table[list[Received]] = Table("the compiled graph has lost the rows of this dispatch")
dispatches: Table[Dispatch] = Table(
    "the handle of this dispatch is gone or was changed. Keep the handle that dispatch returned, and not a copy of it; "
    "a hook on saved tensors must leave float64 scalars exact"
)
