"""The interface between the public classes and the backends. Arguments have been checked by the time they get here."""

from __future__ import annotations

import abc
import contextlib
import copy
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from deep_ep._backends.low_latency import LowLatencyMode
from deep_ep._common.limits import round_up
from deep_ep._common.signature import Signature
from deep_ep._common.tensors import empty
from deep_ep.errors import DeepEPError
from deep_ep.tracing.format import Header
from deep_ep.tracing.ranges import Range
from deep_ep.tracing.ring import Ring
from deep_ep.tracing.writer import Writer


@dataclass(frozen=True)
class Options:
    """The constructor's arguments that backends need."""

    num_nvl_bytes: int
    num_rdma_bytes: int = 0
    enable_shrink: bool = False
    low_latency_mode: bool = False
    allow_nvlink_for_low_latency_mode: bool = True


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
        values, *others = self
        device = values.device
        return Payload(
            empty((rows, values.shape[1]), values.dtype, device),
            *[None if each is None else empty((rows, each.shape[1]), each.dtype, device) for each in others],
        )


class OutputOptions(NamedTuple):
    """How a dispatch lays out its results. By default they are compact: a row for each token that arrives."""

    expanded_rows: int | None = None  # Room for a row for each of a token's local experts. No indices travel then.
    zero_padding: bool = False
    column_major_scales: bool = False
    first: bool = False  # Of a route with groups, whose provenance it fills in.

    def new_outputs(self, payload: Payload, compact_rows: int) -> Payload:
        rows = compact_rows
        if self.expanded_rows is not None:
            rows = self.expanded_rows
            payload = payload._replace(
                indices=None, weights=None if payload.weights is None else payload.weights[:, :1]
            )
        if payload.scales is None or not self.column_major_scales:
            return payload.new_empty(rows)
        return payload._replace(scales=None).new_empty(rows)._replace(scales=self.new_scales(payload.scales, rows))

    @staticmethod
    def new_scales(like: torch.Tensor, rows: int) -> torch.Tensor:
        """Column-major, with each column aligned to 16 bytes."""
        return like.new_empty_strided((rows, like.size(1)), (1, round_up(rows, 4)))


COMPACT = OutputOptions()
_NO_RANGE = contextlib.nullcontext()


class Grouping(NamedTuple):
    """Asks for a route with groups. Along such a route, weights travel unmasked."""

    indices: torch.Tensor  # Our own, which must stay as they are.
    tokens_per_rank: int
    alignment: int
    expanded: bool
    total_counts: torch.Tensor | None  # To add the counts to.


@dataclass(eq=False)
class ExpertGroups:
    """How the received tokens group by local expert, as in csrc/layout/expert_groups.hpp. All but `local` is int32."""

    grouping: Grouping
    counts: torch.Tensor  # [local experts]
    prefix: torch.Tensor  # [local experts]
    source_prefix: torch.Tensor  # [ranks]
    # The provenance, which is there once the first dispatch has been made:
    metadata: torch.Tensor = field(init=False)  # [rows, 2 + top-k]
    local: torch.Tensor = field(init=False)  # bool [rows, top-k]


@dataclass(eq=False)
class Route:
    """Who gets which token. Received rows are ordered by source rank, then by token index."""

    tokens: int  # Our own.
    rows: int  # Of the outputs: the number received, or the capacity that the caller fixed.
    local_experts: int
    per_expert: list[int]  # Empty if the caller fixed the capacity.
    rank_prefix: torch.Tensor  # int32 [ranks, ranks]: (i, j) counts the tokens that ranks 0 to i send to rank j.
    source_tokens: torch.Tensor  # int32 [rows], or longer.
    groups: ExpertGroups | None

    def tensors(self) -> Iterator[torch.Tensor]:
        for record in [self] if self.groups is None else [self, self.groups]:
            yield from (value for value in vars(record).values() if isinstance(value, torch.Tensor))
        if self.groups is not None:
            yield self.groups.grouping.indices


class NormalMode(abc.ABC):
    """Dispatch is `route` followed by `scatter`; combine is `reduce`. A route can be used any number of times."""

    @abc.abstractmethod
    def layout(self, indices: torch.Tensor, experts: int, within_call: bool = False) -> Layout:
        """Local to this rank. If peers are waiting for the call that it is part of, a bad id must not raise yet."""

    @abc.abstractmethod
    def route(
        self,
        call: Call,
        layout: Layout,
        indices: torch.Tensor | None,
        capacity: int | None,
        grouping: Grouping | None = None,
    ) -> Route:
        """`indices` are only checked. Given a `capacity`, the host need not wait to learn the number of rows.

        Without a `grouping`, it may put off that wait: `rows` and `per_expert` are then set by the first `scatter`.
        """

    @abc.abstractmethod
    def scatter(self, call: Call, route: Route, payload: Payload, options: OutputOptions = COMPACT) -> Payload:
        """Indices come out local, or -1 with weight 0."""

    @abc.abstractmethod
    def reduce(
        self, call: Call, route: Route, payload: Payload, bias: Sequence[torch.Tensor], expanded: bool = False
    ) -> Payload:
        """For each token the sum in fp32 of the biases, then of the ranks in ascending order, rounded once.

        Expanded rows are those that the route's metadata names, in column order; the weights are compact even then.
        On the nvshmem backend each node's ranks are added up and rounded first, and the nodes take their place.
        """


class Backend(abc.ABC):
    name: str
    node_of: Sequence[int]  # By rank.
    normal: NormalMode
    low_latency: LowLatencyMode

    def __init__(self) -> None:
        self._failure: DeepEPError | None = None
        self.writer: Writer | None = None  # While calls are traced.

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
    def raise_bad_input(self) -> None:
        """Raises, once, if a call has met an expert id or a row number that makes no sense."""

    @abc.abstractmethod
    def record(self, on: bool) -> Sequence[Ring]:
        """Whether calls that are made or planned from now on leave records. If so, returns each mode's ring."""

    def trace(self, file: tuple[Path, Header] | None) -> None:
        """Closes the trace file, and begins another if given its folder and header."""
        if self.writer is not None:
            self.writer.flush(close=True)
        self.writer = None
        self.record(False)
        if file is not None:
            self.writer = Writer(*file, self.record(True), weakref.ref(self))

    def range(self, name: str) -> contextlib.AbstractContextManager[None]:
        return _NO_RANGE if self.writer is None else Range(self.writer, name)

    def poll_failure(self) -> DeepEPError | None:
        """A failure that happened after its call had returned."""
        return None

    def abandon(self, normal: bool, low_latency: bool) -> None:  # noqa: B027 - only kernels outlive the host's part
        """Whether each mode's calls are to fail, and no longer wait for peers."""

    def raise_failure(self) -> None:
        """A failure of normal mode is final: once a call has broken off, ranks no longer agree on where they are."""
        self._failure = self._failure or self.poll_failure()
        if self._failure is not None:
            raise copy.copy(self._failure)

    @contextlib.contextmanager
    def communicating(self, operation: str) -> Iterator[None]:
        """Wraps the part of a call that peers take part in."""
        try:
            with self.range(operation):
                self.raise_failure()
                yield
        except BaseException as error:
            # A copy has no traceback, which would keep the call's tensors and the buffer alive.
            broken_off = f"an earlier {operation} was broken off by {type(error).__name__}; make a new buffer"
            self._failure = copy.copy(error) if isinstance(error, DeepEPError) else DeepEPError(broken_off)
            self.abandon(normal=True, low_latency=False)
            raise
        self.raise_bad_input()  # Only now, so that no peer is left waiting for us.
