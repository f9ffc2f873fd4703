"""Low-latency mode through `torch.distributed`.

A call sends one message to each unmasked rank. This file packs and unpacks the bodies of those messages with
whole-tensor operations, and `transport` carries them.
"""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from deep_ep._backends.collective import sums
from deep_ep._backends.collective.channel import find_bad_expert, refuse_capture
from deep_ep._backends.collective.transport import LowLatencyTransport, Outgoing
from deep_ep._backends.collective.workspace import Region
from deep_ep._backends.low_latency import Launch, LowLatencyMode, Received, Shape, StartCombine, StartDispatch
from deep_ep._backends.point_to_point import NO_BODY
from deep_ep._common.cast import quantize
from deep_ep._common.signature import Operation
from deep_ep._common.streams import Streams
from deep_ep._common.tensors import allocate, is_out_of_memory
from deep_ep._common.torch_private import outside_torch_modes
from deep_ep.errors import DeepEPError
from deep_ep.tracing.ring import SECOND_SPAN

_WIDEST = torch.complex128  # `index_copy_` copies one element at a time, so rows are viewed as this 16-byte type.


@dataclass
class _Returns:
    """What a dispatch leaves for its combine: which rows to send back, and where each of them goes."""

    id: int = 0  # The dispatch's call number.
    rows: torch.Tensor = NO_BODY  # The rows of the experts' outputs to send back, ordered by source rank.
    return_rows: torch.Tensor = NO_BODY  # Where each of those rows goes on its source: token x top-k + column.
    sizes: dict[int, int] = field(default_factory=dict)  # How many rows go to each source that the dispatch accepted.


def _words(rows: torch.Tensor) -> torch.Tensor:
    """Views a contiguous tensor as a matrix of int32, a type that every indexing operation supports."""
    # The strides are set, because a dimension of size 0 or 1 may have any stride in a contiguous tensor.
    width = rows.size(-1)
    return rows.detach().as_strided((rows.numel() // width, width), (width, 1)).view(torch.int32)


class _Inputs(NamedTuple):
    x: torch.Tensor
    indices: torch.Tensor
    wait_cost: torch.Tensor | None


class _Call(abc.ABC):
    """One low-latency call. The send and the receive are here, and a subclass defines the bodies of the messages."""

    operation: Operation

    def __init__(self, mode: CollectiveLowLatencyMode, shape: Shape, inputs: _Inputs, returns: _Returns) -> None:
        self.mode, self.shape, self.inputs, self.returns = mode, shape, inputs, returns
        self.route = returns.id  # In a combine, the call number of its dispatch. In a dispatch it is 0.
        self.has_begun_to_send = False

    def launch(self, number: int, streams: Streams, send: bool, receive: bool, send_may_wait: bool) -> None:
        # A hook receives on the stream of its send, which may not be the current one.
        on_stream = contextlib.nullcontext() if streams.launch is None else torch.cuda.stream(streams.launch.stream)
        try:
            # Inference mode can write to all of the caller's tensors, wherever they were made.
            with streams.current(), on_stream, outside_torch_modes(), torch.inference_mode():
                if send:
                    self.send()
                if receive:
                    self.receive()
        except BaseException as error:
            # With masks, a rank that had no memory for its messages may repeat the call.
            may_repeat = self.mode.transport.shrink and is_out_of_memory(error) and not self.has_begun_to_send
            if not isinstance(error, DeepEPError) and not may_repeat:
                self.mode.transport.break_off(self.operation, error)
            raise

    def send(self) -> None:
        self.mode.clean_if_zeroed()
        transport, signature = self.mode.transport, self.shape.signature(self.operation)
        trace = transport.start_trace(signature, self.shape.tokens)
        self.bad_expert = find_bad_expert(self.inputs.indices, self.shape.experts)
        outgoing = self.pack(transport.targets())
        trace.sent({rank: part.rows for rank, part in outgoing.items()}, self.shape.row_bytes)
        self.has_begun_to_send = True
        self.open_call = transport.send(signature, outgoing, trace)
        trace.end()

    def receive(self) -> None:
        bodies, trace = None, self.open_call.trace
        trace.begin(SECOND_SPAN)
        try:
            if not self.mode.region.has_been_zeroed():
                bodies = self.mode.transport.receive(self.open_call, self.route, self.inputs.wait_cost)
        finally:
            if bodies is None:
                self.poison()
                trace.end(failed=True)
        if bodies is not None:
            self.unpack({rank: body.to(self.inputs.x.device) for rank, body in bodies.items()})
            trace.end()
        if self.bad_expert is not None:
            raise copy.copy(self.bad_expert)

    @abc.abstractmethod
    def pack(self, targets: list[int]) -> dict[int, Outgoing]:
        """Returns what to send to each of the target ranks."""

    @abc.abstractmethod
    def unpack(self, bodies: dict[int, torch.Tensor]) -> None:
        """Writes the outputs from the bodies that were received, which are given by source rank in ascending order."""

    @abc.abstractmethod
    def poison(self) -> None:
        """Marks the outputs of a failed call: counts of 0 in a dispatch, and rows of NaN in a combine."""


class _Dispatch(_Call):
    """A message's body holds, for each token that goes to its rank: | row | scales | expert ids | token index |."""

    operation = Operation.LOW_LATENCY_DISPATCH

    def __init__(
        self,
        mode: CollectiveLowLatencyMode,
        shape: Shape,
        inputs: _Inputs,
        out: Received,
        total_counts: torch.Tensor | None,
    ) -> None:
        super().__init__(mode, shape, inputs, _Returns())
        self.out, self.total_counts = out, total_counts

    def pack(self, targets: list[int]) -> dict[int, Outgoing]:
        shape, x, indices = self.shape, self.inputs.x.detach(), self.inputs.indices.long().clamp(-1, self.shape.experts)
        fields = map(_words, quantize(x, shape.cast) if shape.cast else (x,))
        tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
        items = torch.column_stack((*fields, indices.int(), tokens))
        owners, outgoing = indices.div(shape.local_experts, rounding_mode="floor"), {}
        for rank in targets:
            chosen = (owners == rank).any(1).nonzero()[:, 0]
            outgoing[rank] = Outgoing(items.index_select(0, chosen).view(-1), rows=len(chosen))
        return outgoing

    def unpack(self, bodies: dict[int, torch.Tensor]) -> None:
        shape, out, returns, local = self.shape, self.out, self.returns, self.shape.local_experts
        widths = [_words(out.x).size(1), 0 if out.scales is None else out.scales.size(2), shape.topk, 1]
        arrived = torch.cat([out.counts[:0], *bodies.values()]).view(-1, sum(widths))
        rows, scales, experts, tokens = arrived.split(widths, 1)
        sources = out.ranges.new_tensor([len(bodies.get(rank, ())) // sum(widths) for rank in range(shape.ranks)])
        sources, experts = torch.repeat_interleave(sources), experts - self.mode.transport.rank * local

        # `unique` sorts the (expert, token) pairs, which puts each expert's tokens in order. It also gives only one row
        # to a token that names an expert twice.
        items, columns = ((experts >= 0) & (experts < local)).nonzero(as_tuple=True)
        pairs, pair_of = (experts[items, columns].long() << 32 | items).unique(return_inverse=True)
        expert, item = pairs >> 32, pairs & 0xFFFFFFFF
        counts = (expert * shape.ranks + sources[item]).bincount(minlength=shape.experts).view(local, shape.ranks)
        filled = counts.sum(1)
        place = torch.arange(len(pairs), device=pairs.device) - (filled.cumsum(0) - filled)[expert]
        row = expert * shape.rows + place

        _words(out.x).view(_WIDEST).index_copy_(0, row, rows.index_select(0, item).view(_WIDEST))
        if out.scales is not None:
            out.scales.view(torch.int32)[expert, place] = scales.index_select(0, item)
        out.source_tokens.view(-1).index_copy_(0, row, tokens[item, 0])
        out.ranges.copy_((counts.cumsum(1) - counts) << 32 | counts)
        out.counts.copy_(filled)

        sizes = sources[items].bincount(minlength=shape.ranks).tolist()
        returns.id, returns.sizes = self.open_call.number, {source: sizes[source] for source in bodies}
        returns.rows, returns.return_rows = row[pair_of], tokens[items, 0] * shape.topk + columns
        self.open_call.trace.routed(filled)
        if self.total_counts is not None:
            self.total_counts += out.counts

    def poison(self) -> None:
        self.out.counts.zero_()
        self.out.ranges.zero_()


class _Combine(_Call):
    """A message's body holds, for each top-k column that its rank sent here: | expert output | return row |."""

    operation = Operation.LOW_LATENCY_COMBINE

    def __init__(
        self,
        mode: CollectiveLowLatencyMode,
        shape: Shape,
        inputs: _Inputs,
        weights: torch.Tensor,
        returns: _Returns,
        out: torch.Tensor,
    ) -> None:
        super().__init__(mode, shape, inputs, returns)
        self.weights, self.out = weights, out.detach()

    def pack(self, targets: list[int]) -> dict[int, Outgoing]:
        x, returns = _words(self.inputs.x), self.returns
        outgoing = dict.fromkeys(targets, Outgoing(NO_BODY))
        if returns.sizes:
            items = x.new_empty(len(returns.rows), x.size(1) + 1)
            torch.index_select(x, 0, returns.rows, out=items[:, :-1])
            items[:, -1] = returns.return_rows
            for rank, part in zip(returns.sizes, items.split(list(returns.sizes.values())), strict=True):
                if rank in outgoing:
                    outgoing[rank] = Outgoing(part.view(-1), self.route, len(part))
        return outgoing

    def unpack(self, bodies: dict[int, torch.Tensor]) -> None:
        indices, out, width = self.inputs.indices, self.out, self.shape.hidden // 2 + 1
        items = torch.cat([*bodies.values(), out.new_zeros(width, dtype=torch.int32)]).view(-1, width)
        zeros = len(items) - 1  # The last item is a row of zeros, for the columns to which no row came back.
        table = torch.full_like(indices, zeros, dtype=torch.int64)
        table.view(-1).index_copy_(0, items[:zeros, -1].long(), torch.arange(zeros, device=out.device))
        table.masked_fill_((indices < 0) | (indices >= self.shape.experts), zeros)

        def take(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
            return out.new_empty(rows, columns, dtype=dtype)

        weights = self.weights.masked_fill(table == zeros, 0)
        sums.add_up(out, items[:, :-1].view(out.dtype), table, take, weights=weights)

    def poison(self) -> None:
        self.out.view(torch.int16).fill_(-1)


class CollectiveLowLatencyMode(LowLatencyMode):
    def __init__(self, transport: LowLatencyTransport, region: Region) -> None:
        self.transport = transport
        self.region = region

    def plan_dispatch(self, shape: Shape) -> tuple[StartDispatch, Launch]:
        specs = shape.dispatch_outputs()

        @outside_torch_modes()
        def start(
            x: torch.Tensor, indices: torch.Tensor, total_counts: torch.Tensor | None, wait_cost: torch.Tensor | None
        ) -> tuple[Any, list[torch.Tensor], Any]:
            self._check_can_start(shape)
            out = allocate(specs, shape.device)
            call = _Dispatch(self, shape, _Inputs(x, indices, wait_cost), Received(*out), total_counts)
            return call, out, call.returns

        return start, _Call.launch

    def plan_combine(self, shape: Shape) -> tuple[StartCombine, Launch]:
        def start(
            x: torch.Tensor,
            indices: torch.Tensor,
            weights: torch.Tensor,
            returns: Any,
            out: torch.Tensor,
            wait_cost: torch.Tensor | None,
        ) -> Any:
            self._check_can_start(shape)
            return _Combine(self, shape, _Inputs(x, indices, wait_cost), weights, returns, out)

        return start, _Call.launch

    def _check_can_start(self, shape: Shape) -> None:
        refuse_capture(shape.device)
        self.raise_failure()

    @outside_torch_modes()
    def clean(self) -> None:
        self.region.mark()
        self.transport.reset()

    def clean_if_zeroed(self) -> None:
        """Callers reset the kernels' state by zeroing the region, so this backend treats that as a clean too."""
        if self.region.has_been_zeroed():
            self.clean()

    def update_mask(self, mask: Collection[int] = (), unmask: Collection[int] = ()) -> None:
        self.transport.masked = self.transport.masked.union(mask).difference(unmask)

    @outside_torch_modes()
    @torch.inference_mode()
    def query_mask(self, status: torch.Tensor) -> None:
        status.copy_(status.new_tensor([rank in self.transport.masked for rank in range(len(status))]))

    def break_off(self, operation: Operation) -> None:
        self.transport.break_off(operation, MemoryError())

    def raise_failure(self) -> None:
        if self.transport.failure is not None:
            with outside_torch_modes():
                if not self.region.has_been_zeroed():
                    self.transport.raise_failure()
