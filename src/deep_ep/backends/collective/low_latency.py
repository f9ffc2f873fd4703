"""Low-latency mode through `torch.distributed`: a parcel for each rank, packed and unpacked in whole-tensor steps."""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from deep_ep import fp8
from deep_ep.backends.collective.channel import find_bad_expert, refuse_capture
from deep_ep.backends.collective.courier import Courier, Parcel
from deep_ep.backends.collective.workspace import Region
from deep_ep.backends.low_latency import Launch, LowLatencyMode, Received, Shape, StartCombine, StartDispatch
from deep_ep.backends.signature import Operation
from deep_ep.shortcuts import StreamHandle, allocate
from deep_ep.tracing.ring import SECOND_SPAN


@dataclass
class _Returns:
    """What a dispatch leaves for its combine."""

    id: int = 0
    # For each source that it took tokens from: rows of the experts' outputs, and their (token x top-k + column) slots.
    by_source: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)


def _pack(*fields: torch.Tensor) -> torch.Tensor:
    """Matrices with a row for each item, one after another as bytes."""
    return torch.cat(
        [matrix.flatten().view(torch.uint8) for matrix in fields if matrix.numel()]
        or [fields[0].new_empty(0, dtype=torch.uint8)]
    )


def _unpack(body: torch.Tensor, words: Sequence[int]) -> list[torch.Tensor]:
    """The inverse, as int32 matrices with these numbers of columns."""
    items = len(body) // (4 * sum(words))
    parts = (body.view(torch.int32) if items else body.int()).split([items * width for width in words])
    return [part.view(items, width) for part, width in zip(parts, words, strict=True)]


def _words(rows: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's rows as int32, which every indexing operation supports."""
    return rows.detach().flatten(0, -2).view(torch.int32)


class _Inputs(NamedTuple):
    x: torch.Tensor
    indices: torch.Tensor
    wait_cost: torch.Tensor | None


class _Call(abc.ABC):
    operation: Operation

    def __init__(self, mode: CollectiveLowLatencyMode, shape: Shape, inputs: _Inputs, returns: _Returns) -> None:
        self.mode, self.shape, self.inputs, self.returns = mode, shape, inputs, returns
        self.route = returns.id

    def launch(self, number: int, stream: StreamHandle | None, send: bool, receive: bool) -> None:
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream.stream), torch.inference_mode():
            if send:
                self.send()
            if receive:
                self.receive()

    def send(self) -> None:
        self.mode.follow_zeroing()
        courier, signature = self.mode.courier, self.shape.signature(self.operation)
        entry = courier.open_entry(signature, self.shape.tokens)
        self.bad_expert = find_bad_expert(self.inputs.indices, self.shape.experts)
        parcels = self.pack(courier.targets())
        entry.sent({rank: parcel.rows for rank, parcel in parcels.items()}, self.shape.row_bytes)
        self.delivery = courier.send(signature, parcels, entry)
        entry.end()

    def receive(self) -> None:
        bodies, entry = None, self.delivery.entry
        entry.begin(SECOND_SPAN)
        try:
            if not self.mode.region.has_been_zeroed():
                bodies = self.mode.courier.receive(self.delivery, self.route, self.inputs.wait_cost)
        finally:
            if bodies is None:
                self.spoil()
                entry.end(failed=True)
        if bodies is not None:
            self.unpack({rank: body.to(self.inputs.x.device) for rank, body in bodies.items()})
            entry.end()
        if self.bad_expert is not None:
            raise copy.copy(self.bad_expert)

    @abc.abstractmethod
    def pack(self, targets: list[int]) -> dict[int, Parcel]: ...

    @abc.abstractmethod
    def unpack(self, bodies: dict[int, torch.Tensor]) -> None: ...

    @abc.abstractmethod
    def spoil(self) -> None: ...


class _Dispatch(_Call):
    """A parcel holds, for each token that goes to its rank: | row | scales | local experts or -1 | token index |."""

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

    def pack(self, targets: list[int]) -> dict[int, Parcel]:
        x, indices, local = self.inputs.x.detach(), self.inputs.indices.long(), self.shape.local_experts
        fields = [_words(field) for field in (fp8.quantize(x, self.shape.cast) if self.shape.cast else (x,))]
        owners = indices.div(local, rounding_mode="floor")
        parcels = {}
        for rank in targets:
            chosen = (owners == rank).any(1).nonzero()[:, 0]
            experts = torch.where(owners[chosen] == rank, indices[chosen] % local, -1)
            parcels[rank] = Parcel(
                _pack(*(field.index_select(0, chosen) for field in fields), experts.int(), chosen.int()),
                rows=len(chosen),
            )
        return parcels

    def unpack(self, bodies: dict[int, torch.Tensor]) -> None:
        shape, out = self.shape, self.out
        self.returns.id = self.delivery.number
        room, scale_words = shape.rows, 0 if out.scales is None else out.scales.size(2)
        filled = torch.zeros(shape.local_experts, dtype=torch.int64, device=out.x.device)
        for source in range(shape.ranks):
            if source not in bodies:
                out.ranges[:, source] = filled << 32
                continue
            rows, scales, experts, tokens = _unpack(bodies[source], [_words(out.x).size(1), scale_words, shape.topk, 1])
            items, columns = (experts >= 0).nonzero(as_tuple=True)
            # Sorting puts each expert's tokens in order, and a token that names an expert twice is there once.
            pairs, pair_of = (experts[items, columns].long() << 32 | items).unique(return_inverse=True)
            expert, item = pairs >> 32, pairs & 0xFFFFFFFF
            counts = torch.bincount(expert, minlength=shape.local_experts)
            place = torch.arange(len(pairs), device=pairs.device) + (filled - (counts.cumsum(0) - counts))[expert]
            row = expert * room + place

            _words(out.x).index_copy_(0, row, rows.index_select(0, item))
            if out.scales is not None:
                out.scales.view(torch.int32)[expert, place] = scales[item]
            out.source_tokens[expert, place] = tokens[item, 0]
            out.ranges[:, source] = filled << 32 | counts
            self.returns.by_source[source] = row[pair_of], (tokens[items, 0] * shape.topk + columns).int()
            filled += counts
        out.counts.copy_(filled)
        self.delivery.entry.routed(filled)
        if self.total_counts is not None:
            self.total_counts += out.counts

    def spoil(self) -> None:
        self.out.counts.zero_()
        self.out.ranges.zero_()


class _Combine(_Call):
    """A parcel holds, for each of its rank's columns that came here: | the expert's row | slot |."""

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

    def pack(self, targets: list[int]) -> dict[int, Parcel]:
        x = _words(self.inputs.x)
        parcels = {rank: Parcel(_pack(x[:0])) for rank in targets}
        for rank, (rows, slots) in self.returns.by_source.items():
            if rank in parcels:
                parcels[rank] = Parcel(_pack(x.index_select(0, rows), slots), self.route, len(rows))
        return parcels

    def unpack(self, bodies: dict[int, torch.Tensor]) -> None:
        indices, weights = self.inputs.indices, self.weights
        terms = self.out.new_zeros(*indices.shape, self.shape.hidden)
        arrived = torch.zeros_like(indices, dtype=torch.bool)
        for body in bodies.values():
            rows, slots = _unpack(body, [self.shape.hidden // 2, 1])
            _words(terms).index_copy_(0, slots[:, 0].long(), rows)
            arrived.view(-1)[slots[:, 0]] = True
        skipped = ~arrived | (indices < 0) | (indices >= self.shape.experts)
        terms[skipped & arrived] = 0

        total = torch.zeros_like(self.out, dtype=torch.float32)
        for term, weight in zip(terms.unbind(1), weights.masked_fill(skipped, 0).unbind(1), strict=True):
            total += term.float().mul_(weight[:, None])
        self.out.copy_(total)

    def spoil(self) -> None:
        self.out.view(torch.int16).fill_(-1)


class CollectiveLowLatencyMode(LowLatencyMode):
    def __init__(self, courier: Courier, region: Region) -> None:
        self.courier = courier
        self.region = region

    def plan_dispatch(self, shape: Shape) -> tuple[StartDispatch, Launch]:
        blanks = shape.dispatch_outputs()

        def start(
            x: torch.Tensor, indices: torch.Tensor, total_counts: torch.Tensor | None, wait_cost: torch.Tensor | None
        ) -> tuple[Any, list[torch.Tensor], Any]:
            self._admit(shape)
            out = allocate(blanks, shape.device)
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
            self._admit(shape)
            return _Combine(self, shape, _Inputs(x, indices, wait_cost), weights, returns, out)

        return start, _Call.launch

    def _admit(self, shape: Shape) -> None:
        refuse_capture(shape.device)
        self.raise_failure()

    def clean(self) -> None:
        self.region.mark()
        self.courier.reset()

    def follow_zeroing(self) -> None:
        """Zeroing the region is how callers reset the kernels' state, so here it stands for a clean."""
        if self.region.has_been_zeroed():
            self.clean()

    def update_mask(self, mask: Collection[int] = (), unmask: Collection[int] = ()) -> None:
        self.courier.masked = self.courier.masked.union(mask).difference(unmask)

    def query_mask(self, status: torch.Tensor) -> None:
        status.copy_(status.new_tensor([rank in self.courier.masked for rank in range(len(status))]))

    def raise_failure(self) -> None:
        if self.courier.failure is not None and not self.region.has_been_zeroed():
            self.courier.raise_failure()
