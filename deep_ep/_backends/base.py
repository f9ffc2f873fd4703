"""The interface that every backend implements, and the types of its normal mode.

Backends do not check their arguments, because `_plan` has already done so.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from deep_ep._backends.low_latency import LowLatencyMode
from deep_ep._common.limits import round_up
from deep_ep._common.signature import Signature
from deep_ep._common.tensors import allocator_for, is_out_of_memory
from deep_ep.errors import DeepEPError
from deep_ep.tracing.format import LOADS, Header
from deep_ep.tracing.ranges import Range
from deep_ep.tracing.ring import TraceRing
from deep_ep.tracing.writer import Writer, warn_of_tracing


@dataclass(frozen=True)
class Options:
    """The arguments of a buffer's constructor that backends need."""

    num_nvl_bytes: int
    num_rdma_bytes: int = 0
    enable_shrink: bool = False
    low_latency_mode: bool = False
    allow_nvlink_for_low_latency_mode: bool = True


# Takes `OutputOptions.new_outputs` and its two arguments, and returns its result.
Allocate = Callable[[Callable[["Payload", int], "Payload"], "Payload", int], "Payload"]


def allocate_here(new_outputs: Callable[[Payload, int], Payload], payload: Payload, rows: int) -> Payload:
    return new_outputs(payload, rows)


class Call(NamedTuple):
    """What all steps of one normal-mode call share."""

    signature: Signature  # What the ranks compare.
    num_sms: int
    # Chooses the stream that the memory of the call's outputs belongs to. A backend that does not wait on the host
    # must use it, or the outputs of asynchronous calls cannot be reused in time.
    allocate: Allocate = allocate_here


class Layout(NamedTuple):
    """Where this rank's tokens go. These are the tensors that `get_dispatch_layout` returns."""

    per_rank: torch.Tensor  # int32 [ranks]
    per_expert: torch.Tensor  # int32 [experts]
    membership: torch.Tensor  # bool [tokens, ranks]: DeepEP's `is_token_in_rank`.
    per_node: torch.Tensor | None = None  # int32 [nodes], if there are several


class Payload(NamedTuple):
    """The tensors that travel together, each with one row for each token.

    Each row of `rows` is dense and aligned. `indices` and `weights` are contiguous, and `scales` may have any strides.
    All are matrices, except that the weights of expanded rows are a vector.
    """

    rows: torch.Tensor
    indices: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    scales: torch.Tensor | None = None


class OutputOptions(NamedTuple):
    """How a dispatch lays out its results. By default they are compact: one row for each received token."""

    # If set, the results are expanded and have this many rows. A token then gets one row for each of its local experts,
    # and no indices are returned.
    expanded_rows: int | None = None
    zero_padding: bool = False  # Whether to zero the expanded rows that hold no token.
    column_major_scales: bool = False
    first: bool = False  # Whether this is the route's first dispatch, which writes its groups' source metadata.

    def new_outputs(self, payload: Payload, compact_rows: int) -> Payload:
        """Allocates the results of a call that sends `payload`, and in which this rank gets `compact_rows` tokens."""
        (values, indices, weights, scales), (expanded_rows, _, column_major, _) = payload, self
        new, rows = allocator_for(values.device), compact_rows if expanded_rows is None else expanded_rows
        if expanded_rows is not None:
            indices, weights = None, None if weights is None else new((rows,), (1,), weights.dtype)
        elif weights is not None:
            weights = new((rows, topk := weights.shape[1]), (topk, 1), weights.dtype)
        if indices is not None:
            indices = new((rows, topk := indices.shape[1]), (topk, 1), indices.dtype)
        if scales is not None:  # Column-major ones have each column aligned to 16 bytes.
            columns = scales.shape[1]
            scales = new((rows, columns), (1, round_up(rows, 4)) if column_major else (columns, 1), scales.dtype)
        return Payload(new((rows, hidden := values.shape[1]), (hidden, 1), values.dtype), indices, weights, scales)


class ExpandedRows(NamedTuple):
    """Says that a combine's input has expanded rows, and what a rank does with its rows of one token."""

    summed: bool  # Whether it adds them up and sends the rounded sum. Otherwise each row travels.
    factors: torch.Tensor | None = None  # Contiguous fp32 [rows], by which the rows of such a sum are multiplied.


COMPACT = OutputOptions()
_NO_RANGE = contextlib.nullcontext()


class Grouping(NamedTuple):
    """`ElasticBuffer`'s request for a route that also groups the received tokens by expert (`ExpertGroups`).

    A dispatch along such a route does not zero the weights of other ranks' experts, as `Buffer`'s dispatch does.
    """

    indices: torch.Tensor  # This rank's `topk_idx`. It must not change while the route is in use.
    tokens_per_rank: int  # The caller's `num_max_tokens_per_rank`.
    alignment: int  # Each expert's count is padded to a multiple of this.
    expanded: bool  # Whether the route's first dispatch, and so its combines, use expanded rows.
    total_counts: torch.Tensor | None  # Running totals to which the count of each local expert is added.


class ExpertGroups:
    """How the received tokens group by local expert. csrc/layout/expert_groups.hpp defines the fields in full.

    All tensors are int32, except `local`. Here and in `Route`, a backend may make a tensor only when it is first read.
    """

    grouping: Grouping
    counts: torch.Tensor  # [local experts]: the tokens received, without padding.
    prefix: torch.Tensor  # [local experts]: where each expert's rows end.
    source_prefix: torch.Tensor  # [ranks]: the compact rows from all sources up to and including this one.
    # The source metadata. These fields are valid only after the route's first dispatch.
    rows: int  # As in `Route`.
    metadata: torch.Tensor  # [rows, 2 + top-k]: DeepEP's `recv_src_metadata`.
    local: torch.Tensor  # bool [rows, top-k]: whether the column's expert is on this rank.

    def padded_metadata(self) -> torch.Tensor:
        """`metadata` with a row for each compact row. The caller may have cut it short, and the rest names no rows."""
        missing = self.rows - self.metadata.shape[0]
        return torch.nn.functional.pad(self.metadata, (0, 0, 0, missing), value=-1) if missing else self.metadata


class Route:
    """Says which ranks get each token. Received rows are ordered by source rank, then by token index."""

    device: torch.device
    ranks: int
    tokens: int  # The number of tokens that this rank dispatches.
    rows: int  # The rows of compact outputs: the number received, or the number that the caller fixed.
    local_experts: int
    per_expert: list[int]  # The tokens received by each local expert. Empty if the caller fixed the number.
    rank_prefix: torch.Tensor  # int32 [ranks, ranks]: (i, j) counts the tokens that ranks 0 to i send to rank j.
    source_tokens: torch.Tensor  # int32 [rows]: each row's token index on the rank that sent it.
    groups: ExpertGroups | None = None  # Only `ElasticBuffer`'s routes have these.
    # The lowest rank whose expert ids were invalid. It is the same on all ranks, and known only with `per_expert`.
    bad_input_rank: int | None = None

    def tensors(self) -> Iterator[torch.Tensor]:
        """Yields the route's tensors, including those of a subclass, so that `record_stream` can be called on them."""
        for record in [self] if self.groups is None else [self, self.groups]:
            yield from [value for value in vars(record).values() if isinstance(value, torch.Tensor)]
        if self.groups is not None:
            yield self.groups.grouping.indices


class NormalMode(abc.ABC):
    """A backend's normal mode. A dispatch without a handle is `route` followed by `dispatch`.

    A route can be used any number of times.
    """

    @abc.abstractmethod
    def layout(self, indices: torch.Tensor, experts: int) -> Layout:
        """Works out where this rank's tokens go, without communicating."""

    @abc.abstractmethod
    def route(self, call: Call, layout: Layout, indices: torch.Tensor | None, fixed_rows: int | None) -> Route:
        """Exchanges token counts with all ranks, and returns the route.

        `indices` are checked for bad ids, which `Backend.raise_bad_input` then raises. If the first dispatch has
        indices, they must be these.

        Given `fixed_rows`, the outputs have that many rows, so the host need not wait to learn how many arrive.
        Otherwise the host waits, but the backend may put that wait off until `await_counts` or the first `dispatch`,
        which then sets the route's `rows` and `per_expert`.
        """

    @abc.abstractmethod
    def route_with_groups(self, call: Call, grouping: Grouping, copies_indices: bool, fixed_rows: int | None) -> Route:
        """The same from the grouping's contiguous indices, with no layout. The route keeps them, or a copy."""

    def await_counts(self, call: Call, route: Route) -> None:  # noqa: B027
        """Completes a route with groups. It must come before the route's first dispatch."""

    @abc.abstractmethod
    def dispatch(self, call: Call, route: Route, payload: Payload, options: OutputOptions = COMPACT) -> Payload:
        """Sends the payload along the route, and returns what this rank receives.

        The returned indices number this rank's own experts from 0. Any other expert becomes -1, and its weight becomes
        0 unless the route has groups.
        """

    @abc.abstractmethod
    def combine(
        self,
        call: Call,
        route: Route,
        payload: Payload,
        bias: Sequence[torch.Tensor],
        expanded: ExpandedRows | None = None,
    ) -> Payload:
        """Sends rows back along the route, and returns the sum for each of this rank's tokens.

        The sum is taken in fp32, biases first and then ranks in ascending order, and is rounded once. On the nvshmem
        backend the rows of each node are added up and rounded first, and those sums take the place of the ranks.

        With `expanded`, a rank's rows for a token are those that the route's source metadata names, in column order.
        The weights still have one row for each received token.
        """

    @abc.abstractmethod
    def weigh(self, gradients: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        """The backward pass of `rows * factors[:, None]`, with no fp32 copy of the rows. It does not communicate.

        It turns the `gradients` of that product into those of `rows`, in place, and returns those of `factors`.
        """


class Backend(abc.ABC):
    """One buffer's way of moving tokens. This base class handles what all backends share: failures and trace files."""

    name: str
    node_of: Sequence[int]  # The node of each rank.
    normal: NormalMode
    low_latency: LowLatencyMode

    def __init__(self) -> None:
        self._failure: DeepEPError | None = None
        self.writer: Writer | None = None  # Writes the trace file. It is None while tracing is off.
        self._loads: TraceRing | None = None  # What the host adds to that file.

    @property
    @abc.abstractmethod
    def device(self) -> torch.device:
        """The device that holds the buffer's own memory."""

    @abc.abstractmethod
    def accept(self, name: str, device: torch.device) -> None:
        """Raises unless the backend can make a call now with tensors on `device`. Errors name the argument `name`."""

    @abc.abstractmethod
    def memory(self, rdma: bool) -> torch.Tensor:
        """Returns the buffer's `num_rdma_bytes` of memory if `rdma`, or else its `num_nvl_bytes`, as uint8."""

    @abc.abstractmethod
    def raise_bad_input(self) -> None:
        """Raises if a call has found an invalid expert id or row number. Each such error is raised only once."""

    @abc.abstractmethod
    def record(self, on: bool) -> Sequence[TraceRing]:
        """Turns trace records on or off for calls made or planned from here on. If on, returns each mode's ring."""

    def trace(self, file: tuple[Path, Header] | None) -> None:
        """Closes the current trace file. Given a folder and a header, it then starts a new one."""
        if self.writer is not None:
            self.writer.flush(close=True)
        self.writer = self._loads = None
        self.record(False)
        if file is not None:
            try:
                loads = TraceRing(len(self.node_of))
                self.writer, self._loads = Writer(*file, [*self.record(True), loads], weakref.ref(self)), loads
            except Exception as error:  # A lack of disk space, memory or threads costs the trace, but not the job.
                self.record(False)
                warn_of_tracing(f"cannot trace to {file[0]}, and goes on without", error)

    def trace_loads(self, layer: int, loads: Sequence[int], copies: int) -> None:
        """Records the rows that each rank would have had without balancing, and the number of copies that were made."""
        if self._loads is not None:
            self._loads.append(operation=LOADS, layer=layer, tokens=copies, peers=[(0, rows) for rows in loads])

    def range(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Returns a context that marks a call with an NVTX range while tracing is on, and otherwise does nothing."""
        return _NO_RANGE if self.writer is None else Range(self.writer, name)

    def poll_failure(self) -> DeepEPError | None:
        """Returns the error of a normal-mode call that failed after it had returned to the host, if there is one."""
        return None

    def abandon(self, normal: bool, low_latency: bool) -> None:  # noqa: B027
        """Sets whether each mode's kernels must stop waiting for peers and fail.

        It does nothing by default, because only kernels can still be running after a call has returned.
        """

    @abc.abstractmethod
    def break_off(self, out_of_memory: bool) -> None:
        """Tells the peers that this rank will not finish its normal-mode call, so that they need not wait for it."""

    def close(self) -> None:
        """Ends the backend's use once its calls have ended. It raises any error of theirs that nothing has raised."""
        self.raise_bad_input()

    def raise_failure(self) -> None:
        """Raises normal mode's failure, if it has one.

        Such a failure is permanent: once a call has broken off, the ranks no longer agree on how far they have got.
        """
        self._failure = self._failure or self.poll_failure()
        if self._failure is not None:
            raise copy.copy(self._failure)

    def communicating(self, operation: str) -> contextlib.AbstractContextManager[None]:
        """Wraps the part of a normal-mode call that peers take part in. Any exception in it fails normal mode."""
        return _Communicating(self, operation)

    def fail(self, operation: str, error: BaseException) -> None:
        """Fails normal mode because of an exception within a call, unless it has already failed."""
        if self._failure is None:
            # Store a copy of the error. The original's traceback would keep the call's tensors and buffer alive.
            message = f"an earlier {operation} was broken off by {type(error).__name__}; make a new buffer"
            self._failure = copy.copy(error) if isinstance(error, DeepEPError) else DeepEPError(message)
            self.break_off(is_out_of_memory(error))


class _Communicating:
    """The context of `Backend.communicating`. A generator would take three times as long."""

    __slots__ = ("_backend", "_operation", "_range")

    def __init__(self, backend: Backend, operation: str) -> None:
        self._backend, self._operation, self._range = backend, operation, backend.writer and backend.range(operation)

    def __enter__(self) -> None:
        if self._range:
            self._range.__enter__()
        try:
            self._backend.raise_failure()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._range:
            self._range.__exit__(kind, error, traceback)
        if error is not None:
            self._backend.fail(self._operation, error)
