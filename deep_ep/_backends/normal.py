"""The interface that every backend implements for normal mode."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from deep_ep._common.buffer_id import BufferId
from deep_ep._common.limits import round_up
from deep_ep._common.signature import Signature
from deep_ep._common.streams import Streams
from deep_ep._common.tensors import Allocator, allocator_for


class Call(NamedTuple):
    """What all steps of one call share."""

    signature: Signature  # What the ranks compare.
    num_sms: int
    streams: Streams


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

    expand: bool = False  # A token gets one row for each of its local experts, and no indices are returned.
    zero_padding: bool = False  # Whether to zero the expanded rows that hold no token.
    column_major_scales: bool = False

    def new_outputs(self, payload: Payload, rows: int, new: Allocator | None = None) -> Payload:
        """Allocates the results of a call that sends `payload`. Passing `new` saves looking up its allocator."""
        (values, indices, weights, scales), (expand, _, column_major) = payload, self
        new = new or allocator_for(values.device)
        if expand:
            indices, weights = None, None if weights is None else new((rows,), (1,), weights.dtype)
        elif weights is not None:
            weights = new((rows, topk := weights.shape[1]), (topk, 1), weights.dtype)
        if indices is not None:
            indices = new((rows, topk := indices.shape[1]), (topk, 1), indices.dtype)
        if scales is not None:  # Column-major ones have each column aligned to 16 bytes.
            columns = scales.shape[1]
            scales = new((rows, columns), (1, round_up(rows, 4)) if column_major else (columns, 1), scales.dtype)
        return Payload(new((rows, hidden := values.shape[1]), (hidden, 1), values.dtype), indices, weights, scales)


COMPACT = OutputOptions()


class ExpandedRows(NamedTuple):
    """Says that a combine's input has expanded rows, and what a rank does with its rows of one token."""

    summed: bool  # Whether it adds them up and sends the rounded sum. Otherwise each row travels.
    factors: torch.Tensor | None = None  # Contiguous fp32 [rows], by which the rows of such a sum are multiplied.


class Grouping(NamedTuple):
    """`ElasticBuffer`'s request for a route that also groups the received tokens by expert.

    A dispatch along such a route does not zero the weights of other ranks' experts, as `Buffer`'s dispatch does.
    """

    tokens_per_rank: int  # The caller's `num_max_tokens_per_rank`.
    alignment: int  # Each expert's count is padded to a multiple of this.
    expanded: bool  # Whether the route's first dispatch, and so its combines, use expanded rows.
    fixed_expanded_rows: int  # The rows of expanded results if the host does not wait.
    copies_indices: bool  # Otherwise the route keeps the caller's `topk_idx`, which must then not change.
    # Whether a routing map says where tokens go. Their weights then have its shape, and all dispatches are expanded.
    is_mapped: bool = False

    def aligned(self, counts: list[int]) -> list[int]:
        return counts.copy() if self.alignment == 1 else [round_up(count, self.alignment) for count in counts]


class RouteShape(NamedTuple):
    """All that is known of a route before it is made."""

    buffer_id: BufferId
    device: torch.device
    tokens: int  # The number of tokens that this rank dispatches.
    local_experts: int
    topk: int  # 0 if there are no indices.
    index_dtype: torch.dtype
    # The rows of compact results. If None, the host waits to learn how many arrive.
    fixed_rows: int | None
    grouping: Grouping | None = None
    traced_layer: int = 0  # As in `Signature.in_layer`.

    def row_columns(self) -> int:
        """The columns of the source metadata that name expanded rows."""
        return self.local_experts if self.grouping and self.grouping.is_mapped else self.topk


class RouteInputs(NamedTuple):
    """The contiguous tensors from which a route is made: a layout, or for one with a grouping indices or a map."""

    # They are checked for bad ids, which `Backend.raise_bad_input` then raises. If the first dispatch has indices, they
    # must be these.
    indices: torch.Tensor | None
    membership: torch.Tensor | None = None  # The layout's, or the routing map: bool [tokens, experts].
    per_expert: torch.Tensor | None = None
    total_counts: torch.Tensor | None = None  # With a grouping: totals to which each local expert's count is added.


class Route:
    """Says which ranks get each token. Received rows are ordered by source rank, then by token index.

    A backend may make a tensor only when it is first read. If the host waits for the counts, the three fields after
    `shape` are valid only after the first dispatch.
    """

    shape: RouteShape
    rows: int  # The rows of compact results.
    per_expert: list[int]  # The tokens received by each local expert. Empty with `fixed_rows`.
    # The lowest rank whose expert ids were invalid. It is the same on all ranks, and known only with `per_expert`.
    bad_input_rank: int | None = None
    rank_prefix: torch.Tensor  # int32 [ranks, ranks]: (i, j) counts the tokens that ranks 0 to i send to rank j.
    source_prefix: torch.Tensor  # int32 [ranks]: this rank's column of `rank_prefix`.
    source_tokens: torch.Tensor  # int32 [rows]: each row's token index on the rank that sent it.

    # Only a route with a grouping has the rest. csrc/layout/expert_groups.hpp defines it in full.
    indices: torch.Tensor  # This rank's `topk_idx`.
    counts: torch.Tensor  # int32 [local experts]: the tokens received, without padding.
    prefix: torch.Tensor  # int32 [local experts]: where each expert's rows end.
    # The source metadata, which the first dispatch writes.
    metadata: torch.Tensor  # int32 [rows, 2 + `row_columns`]: DeepEP's `recv_src_metadata`.
    local: torch.Tensor  # bool [rows, top-k]: whether the column's expert is on this rank. Not for a routing map.

    def expanded_rows(self) -> int:
        """The rows of expanded results: exact if the host has waited for the counts."""
        grouping = self.shape.grouping
        assert grouping is not None
        return sum(grouping.aligned(self.per_expert)) if self.per_expert else grouping.fixed_expanded_rows

    def padded_metadata(self) -> torch.Tensor:
        """`metadata` with a row for each compact row. The caller may have cut it short, and the rest names no rows."""
        missing = self.rows - self.metadata.shape[0]
        return torch.nn.functional.pad(self.metadata, (0, 0, 0, missing), value=-1) if missing else self.metadata

    def tensors(self) -> Iterator[torch.Tensor]:
        """Yields the route's tensors, including those of a subclass, so that `record_stream` can be called on them."""
        yield from [value for value in vars(self).values() if isinstance(value, torch.Tensor)]


class NormalMode(abc.ABC):
    """A backend's normal mode. A route can be used any number of times."""

    @abc.abstractmethod
    def layout(self, streams: Streams, indices: torch.Tensor, experts: int) -> Layout:
        """Works out where this rank's tokens go, without communicating."""

    @abc.abstractmethod
    def route(self, call: Call, shape: RouteShape, inputs: RouteInputs) -> Route:
        """Exchanges token counts with all ranks. The backend may put off the host's wait for them until `dispatch`."""

    @abc.abstractmethod
    def dispatch(
        self, call: Call, route: Route, payload: Payload, options: OutputOptions, rows: int | None = None
    ) -> Payload:
        """Sends the payload along the route, and returns what this rank receives.

        `rows` is the number of rows to return. It is None in the route's first dispatch, and only there.

        A route with a grouping adds its own indices to the payload. The returned indices number this rank's own experts
        from 0. Any other expert becomes -1, and its weight becomes 0 unless the route has a grouping.
        """

    def route_and_dispatch(
        self, call: Call, shape: RouteShape, inputs: RouteInputs, payload: Payload, options: OutputOptions
    ) -> tuple[Payload, Route]:
        route = self.route(call, shape, inputs)
        return self.dispatch(call, route, payload, options), route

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
