"""The interface between the public classes and the backends. Arguments have been checked by the time they get here."""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from deep_ep.backends.low_latency import LowLatencyMode
from deep_ep.backends.signature import Signature
from deep_ep.errors import DeepEPError


@dataclass(frozen=True)
class Options:
    """The constructor's arguments that backends need."""

    num_nvl_bytes: int
    num_rdma_bytes: int
    enable_shrink: bool
    low_latency_mode: bool
    allow_nvlink_for_low_latency_mode: bool


class Call(NamedTuple):
    signature: Signature
    num_sms: int


class Layout(NamedTuple):
    per_rank: torch.Tensor  # int32 [ranks]
    per_expert: torch.Tensor  # int32 [experts]
    membership: torch.Tensor  # bool [tokens, ranks]
    per_node: torch.Tensor | None = None  # int32 [nodes], if there are several


class Payload(NamedTuple):
    """What travels with each token. Each row of `rows` is dense and aligned, and only `scales` has other strides."""

    rows: torch.Tensor
    indices: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    scales: torch.Tensor | None = None

    def new_empty(self, rows: int) -> Payload:
        """Contiguous room for `rows` tokens like these."""
        return Payload(
            self.rows.new_empty(rows, self.rows.size(1)),
            *(None if field is None else field.new_empty(rows, field.size(1)) for field in self[1:]),
        )


@dataclass(eq=False)
class Route:
    """Who gets which token. Received rows are ordered by source rank, then by token index."""

    tokens: int  # Our own.
    rows: int  # Of the outputs: the number received, or the capacity that the caller fixed.
    local_experts: int
    per_expert: list[int]  # Empty if the caller fixed the capacity.
    rank_prefix: torch.Tensor  # int32 [ranks, ranks]: (i, j) counts the tokens that ranks 0 to i send to rank j.
    source_tokens: torch.Tensor  # int32 [rows]

    def tensors(self) -> list[torch.Tensor]:
        return [value for value in vars(self).values() if isinstance(value, torch.Tensor)]


class NormalMode(abc.ABC):
    """Dispatch is `route` followed by `scatter`; combine is `reduce`. A route can be used any number of times."""

    @abc.abstractmethod
    def layout(self, indices: torch.Tensor, experts: int) -> Layout:
        """Local to this rank."""

    @abc.abstractmethod
    def route(self, call: Call, layout: Layout, indices: torch.Tensor | None, capacity: int | None) -> Route:
        """`indices` are only checked. Given a `capacity`, the host need not wait to learn the number of rows."""

    @abc.abstractmethod
    def scatter(self, call: Call, route: Route, payload: Payload) -> Payload:
        """Indices come out local, or -1 with weight 0."""

    @abc.abstractmethod
    def reduce(self, call: Call, route: Route, payload: Payload, bias: Sequence[torch.Tensor]) -> Payload:
        """For each token the sum in fp32 of the biases, then of the ranks in ascending order, rounded once.

        On the nvshmem backend each node's ranks are added up and rounded first, and the nodes take their place.
        """


class Backend(abc.ABC):
    name: str
    normal: NormalMode
    low_latency: LowLatencyMode

    def __init__(self) -> None:
        self._failure: DeepEPError | None = None

    @property
    @abc.abstractmethod
    def device(self) -> torch.device:
        """Where the buffer's own memory is."""

    @abc.abstractmethod
    def accept(self, name: str, device: torch.device) -> None:
        """Raises unless a call can be made now whose argument `name` is on `device`."""

    @abc.abstractmethod
    def memory(self, rdma: bool) -> torch.Tensor:
        """The buffer's `num_rdma_bytes` or `num_nvl_bytes`, as uint8."""

    @abc.abstractmethod
    def raise_bad_expert(self) -> None:
        """Raises, once, if a call has met an expert id out of range."""

    def poll_failure(self) -> DeepEPError | None:
        """A failure that happened after its call had returned."""
        return None

    def abandon(self) -> None:  # noqa: B027 - there is nothing to stop unless calls outlive the host's part in them
        """Stops whatever is still waiting for peers."""

    def raise_failure(self) -> None:
        """A failure of normal mode is final: once a call has broken off, ranks no longer agree on where they are."""
        self._failure = self._failure or self.poll_failure()
        if self._failure is not None:
            raise copy.copy(self._failure)

    @contextlib.contextmanager
    def communicating(self, operation: str) -> Iterator[None]:
        """Wraps the part of a call that peers take part in."""
        self.raise_failure()
        try:
            yield
        except BaseException as error:
            # A copy has no traceback, which would keep the call's tensors and the buffer alive.
            broken_off = f"an earlier {operation} was broken off by {type(error).__name__}; make a new buffer"
            self._failure = copy.copy(error) if isinstance(error, DeepEPError) else DeepEPError(broken_off)
            self.abandon()
            raise
        self.raise_bad_expert()  # Only now, so that no peer is left waiting for us.
