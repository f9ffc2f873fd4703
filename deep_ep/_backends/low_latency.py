"""The backends' interface for low-latency mode."""

from __future__ import annotations

import abc
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import torch

from deep_ep._common.cast import Cast
from deep_ep._common.signature import Operation, Signature, dtype_code
from deep_ep._common.streams import StreamHandle
from deep_ep._common.tensors import TensorSpec


class Shape(NamedTuple):
    """Everything about a call but its data."""

    # The same on all ranks:
    ranks: int
    capacity: int  # Tokens on each rank.
    hidden: int
    experts: int
    topk: int
    dtype: torch.dtype
    cast: Cast
    # This rank's own:
    tokens: int
    index_dtype: torch.dtype
    device: torch.device

    @property
    def rows(self) -> int:
        """The room that each expert has."""
        return self.ranks * self.capacity

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    @property
    def row_bytes(self) -> int:
        """As it travels, with its scales."""
        return self.hidden + 4 * self.hidden // self.cast.channels_per_scale_word if self.cast else 2 * self.hidden

    def signature(self, operation: Operation) -> Signature:
        return Signature(
            operation,
            hidden=self.hidden,
            dtype=dtype_code(self.dtype),
            num_experts=self.experts,
            topk=self.topk,
            capacity=self.capacity,
            cast=self.cast,
        )

    def dispatch_outputs(self) -> list[TensorSpec]:
        """The fields of `Received`, without the scales if there are none."""
        local, rows = self.local_experts, self.rows
        specs = [
            TensorSpec.contiguous(torch.float8_e4m3fn if self.cast else self.dtype, local, rows, self.hidden),
            TensorSpec.contiguous(torch.int32, local),
            TensorSpec.contiguous(torch.int32, local, rows),
            TensorSpec.contiguous(torch.int64, local, self.ranks),
        ]
        if self.cast:
            words = self.hidden // self.cast.channels_per_scale_word
            specs.append(TensorSpec((local, rows, words), (rows * words, 1, rows), self.cast.scale_dtype))
        return specs


class Received(NamedTuple):
    """A dispatch's outputs. An expert's rows are ordered by source rank, then token."""

    x: torch.Tensor
    counts: torch.Tensor
    source_tokens: torch.Tensor
    ranges: torch.Tensor  # For each expert and source: first row << 32 | count
    scales: torch.Tensor | None = None


class Launch(Protocol):
    def __call__(self, call: Any, number: int, stream: StreamHandle | None, send: bool, receive: bool, /) -> None:
        """Runs either half of a started call, or both. `number` counts the buffer's calls.

        The caller keeps the call's tensors alive, and receives call n - 2 before it sends call n. A send does not wait
        for the peers' half of its call. A receive after a reset gives counts of 0 or rows of NaN, and does not wait.
        """


# Both take contiguous, aligned tensors, and first raise the error of an earlier call if there is one. `wait_cost` is
# int64 [ranks], to add the time spent waiting for each rank to.


class StartDispatch(Protocol):
    def __call__(
        self, x: torch.Tensor, indices: torch.Tensor, total_counts: torch.Tensor | None, wait_cost: torch.Tensor | None
    ) -> tuple[Any, list[torch.Tensor], Any]:
        """Returns the call, its `dispatch_outputs`, and what the combine needs in order to send the rows back."""


class StartCombine(Protocol):
    def __call__(
        self,
        x: torch.Tensor,
        indices: torch.Tensor,
        weights: torch.Tensor,
        returns: Any,
        out: torch.Tensor,
        wait_cost: torch.Tensor | None,
    ) -> Any:
        """Returns the call: for each token the weighted sum in fp32 of its columns in order, rounded once."""


class LowLatencyMode(abc.ABC):
    @abc.abstractmethod
    def plan_dispatch(self, shape: Shape) -> tuple[StartDispatch, Launch]: ...

    @abc.abstractmethod
    def plan_combine(self, shape: Shape) -> tuple[StartCombine, Launch]: ...

    @abc.abstractmethod
    def clean(self) -> None:
        """Resets all ranks together, whatever their regions hold."""

    @abc.abstractmethod
    def update_mask(self, mask: Collection[int] = (), unmask: Collection[int] = ()) -> None: ...

    @abc.abstractmethod
    def query_mask(self, status: torch.Tensor) -> None: ...

    @abc.abstractmethod
    def raise_failure(self) -> None:
        """A failure stands until the next reset."""
