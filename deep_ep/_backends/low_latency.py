"""The interface that every backend implements for low-latency mode.

A backend makes a plan once for each `Shape`. The plan is a pair of functions: `start` binds one call's tensors and
returns an object that stands for the call, and `launch` runs that call's send, its receive, or both.
"""

from __future__ import annotations

import abc
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import torch

from deep_ep._common.cast import Cast
from deep_ep._common.signature import Operation, Signature, dtype_code
from deep_ep._common.streams import Streams
from deep_ep._common.tensors import TensorSpec


class Shape(NamedTuple):
    """The sizes and types of a call: everything that a plan depends on."""

    # These must be the same on all ranks.
    ranks: int
    capacity: int  # The most tokens that one rank may send.
    hidden: int
    experts: int
    topk: int
    dtype: torch.dtype
    cast: Cast
    # These may differ between ranks.
    tokens: int
    index_dtype: torch.dtype
    device: torch.device
    origin: int = 0  # In a combine, the number of the buffer that made the handle. Ranks must agree on it.

    @property
    def rows(self) -> int:
        """The rows that each expert has room for in a dispatch's output."""
        return self.ranks * self.capacity

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    @property
    def row_bytes(self) -> int:
        """The size of a row as it is sent: after any cast, and including its scales."""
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
            origin=self.origin,
        )

    def dispatch_outputs(self) -> list[TensorSpec]:
        """Describes the tensors of `Received`, in order. The scales are left out if there is no cast."""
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

    x: torch.Tensor  # [local experts, rows, hidden]
    counts: torch.Tensor  # [local experts]: how many of each expert's rows are filled.
    source_tokens: torch.Tensor  # [local experts, rows]: each row's token index on the rank that sent it.
    ranges: torch.Tensor  # [local experts, ranks]: for each expert and source, first row << 32 | count.
    scales: torch.Tensor | None = None


class Launch(Protocol):
    def __call__(
        self, call: Any, request_id: int, streams: Streams, send: bool, receive: bool, send_may_wait: bool, /
    ) -> None:
        """Runs the send of a started call, its receive, or both. `request_id` numbers the host's low-latency calls.

        The caller must keep the call's tensors alive, and must receive call n - 2 before it sends call n. A send does
        not wait for the peers to make the same call. It may wait for them to make call n - 1 if that has not been
        received, and `send_may_wait` says so. If the mode has been reset since the send, the receive does not wait, and
        gives counts of 0 in a dispatch or rows of NaN in a combine.
        """


# Both start functions take contiguous, aligned tensors, and first raise the error of an earlier call if there is one.
# `wait_cost` is int64 [ranks]. The call adds to it the time that it spends waiting for each rank.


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
        """Returns the call, which will fill `out` with each token's weighted sum.

        The sum is taken in fp32 in column order, and is rounded once. `returns` comes from `StartDispatch`.
        """


class LowLatencyMode(abc.ABC):
    @abc.abstractmethod
    def plan_dispatch(self, shape: Shape) -> tuple[StartDispatch, Launch]: ...

    @abc.abstractmethod
    def plan_combine(self, shape: Shape) -> tuple[StartCombine, Launch]: ...

    @abc.abstractmethod
    def clean(self) -> None:
        """Resets low-latency mode on all unmasked ranks together, whatever their regions hold."""

    @abc.abstractmethod
    def update_mask(self, mask: Collection[int] = (), unmask: Collection[int] = ()) -> None:
        """Masks and unmasks ranks. This rank neither sends to a masked rank nor waits for it."""

    @abc.abstractmethod
    def query_mask(self, status: torch.Tensor) -> None:
        """Fills `status` with 1 for each masked rank, and 0 for the others."""

    @abc.abstractmethod
    def break_off(self, operation: Operation) -> None:
        """Fails the mode because this rank ran out of memory in a call, and tells the peers so."""

    @abc.abstractmethod
    def raise_failure(self) -> None:
        """Raises low-latency mode's failure, if it has one. It lasts until a clean, or until the region is zeroed."""
