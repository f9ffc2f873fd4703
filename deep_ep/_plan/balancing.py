"""The calls that a balancing layer adds: it shares its counts, copies weights, and returns the copies' gradients.

Each is an expanded dispatch or combine in which other data takes the place of tokens. So it runs on every backend, with
the same waits and errors. It has an `Operation` of its own, so that errors and traces tell it from the tokens' calls.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from deep_ep._backends.normal import OutputOptions, Route
from deep_ep._common import limits
from deep_ep._common.signature import Operation
from deep_ep._plan.elastic import Routing
from deep_ep._plan.layer import LayerCalls

_EXPANDED = OutputOptions(expand=True)
_WIDTH_UNIT = 128  # A row has a multiple of this many elements, and so starts on a cache line.


class BalancingCalls(LayerCalls):
    def gather(self, values: Tensor) -> Tensor:
        """Returns every rank's vector of `values`, as the rows of a matrix on the CPU."""
        ranks = self.endpoint.ranks
        destinations = _in_columns([range(ranks)])
        rows = functional.pad(values, (0, _width(len(values), 1) - len(values))).expand(len(destinations), -1)
        arrived, _ = self.dispatch_rows(Operation.EXPERT_COUNTS, rows, destinations, ranks, len(destinations))
        gathered = arrived[:, : len(values)].cpu()
        self.endpoint.backend.raise_failure()  # The copy has waited for the call, which may have failed meanwhile.
        return gathered

    def dispatch_rows(
        self, operation: Operation, rows: Tensor, indices: Tensor, experts: int, capacity: int
    ) -> tuple[Tensor, Route]:
        routing = Routing(experts, capacity, 1, False, True, operation, self.layer)
        planned = self.calls.planned_dispatch(rows, indices.to(rows.device), None, None, routing, _EXPANDED)
        out, route, _ = self.calls.normal.dispatch(*planned, self.when)
        return out.rows, route

    def trace_loads(self, loads: Sequence[int], copies: int) -> None:
        self.endpoint.backend.trace_loads(self.endpoint.traced_layer(self.layer), loads, copies)


class WeightTransfer:
    """Moves the weights of one plan. An expert is cut into rows, and each row is routed to all the slots that hold it.

    Here the slots stand for experts. An expanded dispatch groups its rows by slot, which joins each copy up again. A
    combine adds up the copies' gradients in fp32, by rank and then slot.
    """

    def __init__(self, calls: BalancingCalls, held: Tensor, local_experts: int, device: torch.device) -> None:
        """`held` is the plan's `experts`."""
        self._calls, self._device, self._slots = calls, device, held.numel()
        rank, slots_of = calls.endpoint.rank, collections.defaultdict(list)
        for slot, expert in enumerate(held.flatten().tolist()):
            if expert >= 0:
                slots_of[expert].append(slot)
        # A row can name only so many slots, so an expert with more copies is sent more than once.
        sends = [expert for expert, slots in sorted(slots_of.items()) for _ in slots[:: limits.MAX_TOPK]]
        is_own = torch.tensor(sends) // local_experts == rank
        self._destinations = _in_columns([slots for _, slots in sorted(slots_of.items())])[is_own]
        self._most_sends = max(collections.Counter(expert // local_experts for expert in sends).values())
        self._route: Route | None = None
        self._rows_per_expert = 0

        self.sent = [expert % local_experts for expert in sends if expert // local_experts == rank]
        self.used_slots = int((held[rank] >= 0).sum())

    def send(self, weights: Sequence[Sequence[Tensor]], like: Sequence[Tensor]) -> list[Tensor]:
        """Takes the tensors of each expert in `sent`, and returns those of this rank's used slots, stacked.

        `like` has the shapes and types of one expert's tensors. A repeated call does not make the host wait.
        """
        size = sum(each.nbytes for each in like)
        self._rows_per_expert = count = max(1, -(-size // limits.MAX_CHUNK_BYTES))
        experts = [[each.reshape(-1).view(torch.uint8) for each in expert] for expert in weights]
        rows = self._rows_of(experts, size, torch.uint8)
        calls = self._calls
        if self._route is None:
            indices, capacity = self._destinations.repeat_interleave(count, 0), self._most_sends * count
            arrived, self._route = calls.dispatch_rows(Operation.WEIGHT_DISPATCH, rows, indices, self._slots, capacity)
        else:
            operation, expected = Operation.CACHED_WEIGHT_DISPATCH, self.used_slots * count
            out, _ = calls.calls.cached_dispatch(rows, None, self._route, expected, _EXPANDED, calls.when, operation)
            arrived = out.rows

        copies = [each.new_empty(self.used_slots, *each.shape) for each in like]
        for copy, part in zip(copies, self._parts_of(arrived, [each.nbytes for each in like]), strict=True):
            copy.view(-1).view(torch.uint8).view(part.shape).copy_(part)
        return copies

    def return_gradients(self, gradients: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Takes gradients that are stacked by used slot, and returns their sums, stacked by the experts in `sent`."""
        assert self._route is not None
        sizes = [each.shape[1:].numel() for each in gradients]
        slots = [[each[slot].reshape(-1) for each in gradients] for slot in range(self.used_slots)]
        rows, calls = self._rows_of(slots, sum(sizes), dtype), self._calls
        out, _ = calls.calls.combine(rows, self._route, None, None, calls.when, Operation.WEIGHT_GRADIENT_COMBINE)
        parts = zip(self._parts_of(out.rows, sizes), gradients, strict=True)
        return [part.view(len(part), *each.shape[1:]) for part, each in parts]

    def _rows_of(self, experts: Sequence[Sequence[Tensor]], size: int, dtype: torch.dtype) -> Tensor:
        """Joins each expert's vectors, which have `size` elements in all, and cuts the result into rows."""
        width = _width(size, self._rows_per_expert)
        padding = torch.zeros(self._rows_per_expert * width - size, dtype=dtype, device=self._device)
        pieces = [piece.to(dtype) for expert in experts for piece in (*expert, padding)]
        return torch.cat(pieces or [padding[:0]]).view(-1, width)

    def _parts_of(self, rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        """Undoes `_rows_of`. Each result is `[experts, size]`."""
        return rows.view(-1, self._rows_per_expert * rows.size(1))[:, : sum(sizes)].split(sizes, 1)


def _width(size: int, rows: int) -> int:
    return limits.round_up(max(1, -(-size // rows)), _WIDTH_UNIT)


def _in_columns(lists: Sequence[Sequence[int]]) -> Tensor:
    """Returns the lists as top-k indices, filled up with -1. A list that is too long for a row goes on in the next."""
    columns = min(max(map(len, lists)), limits.MAX_TOPK)
    rows = [each[start : start + columns] for each in lists for start in range(0, len(each), columns)]
    return torch.tensor([[*row, *[-1] * (columns - len(row))] for row in rows], dtype=torch.int32)
