"""`EPBuffer`'s two transfers for redundant experts.

An expert's tensor is cut into rows. A compact dispatch takes them to the ranks that hold the expert, and a combine
brings their gradients back. The mapping stays on the device, so the host never waits. To size the results, it is enough
that a rank gets at most one expert for each slot.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._backends.normal import Payload, RouteInputs
from deep_ep._common import checks, limits
from deep_ep._common.signature import Operation
from deep_ep._plan import arguments
from deep_ep._plan.compact import CompactCalls, routed_by
from deep_ep._plan.normal import Scheduling
from deep_ep._runtime.endpoint import Endpoint
from deep_ep._runtime.scheduler import CallScope
from deep_ep.events import EventOverlap

_LISTS = (list, tuple, torch.nn.ParameterList)


class _Slots(NamedTuple):
    """What a mapping means for this rank."""

    holders: Tensor  # bool [local experts, ranks]: which ranks hold a copy of each.
    is_used: Tensor  # bool [slots, 1]
    arrivals: Tensor  # [slots]: the place of each slot's expert among those that arrive. Each arrives once.

    def layout(self, rows_per_expert: int) -> RouteInputs:
        return routed_by(self.holders.repeat_interleave(rows_per_expert, 0))


class RedundancyCalls:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, node_of = endpoint, endpoint.id.node_of
        members = [rank for rank, node in enumerate(node_of) if node == node_of[endpoint.rank]]
        self._local_rank = members.index(endpoint.rank)
        self._members = torch.tensor(members, device=endpoint.backend.device)  # A CUDA graph could not copy it there.

    def prefetch_weights(self, targets: object, sources: object, mapping: object, when: Scheduling) -> EventOverlap:
        names = "redundant_expert_weights", "expert_weights"
        lists = [list(each) if isinstance(each, _LISTS) else [each] for each in (targets, sources)]
        if len(lists[0]) != len(lists[1]) or not lists[0]:
            raise ValueError(
                f"{names[0]} has {len(lists[0])} tensors and {names[1]} has {len(lists[1])}; they must have the same "
                "number, at least 1"
            )
        pairs = [self._checked_pair(names, *each) for each in zip(*lists, strict=True)]
        for target, source in pairs:
            _check_sizes(names, target.shape[1:].numel() * target.itemsize, source[0].nbytes, "bytes", 1)
        table = self._checked_mapping(mapping, pairs)

        with self._calls("lb_prefetch_weights", table, pairs, when) as (scope, calls, slots):
            for target, source in pairs if table.numel() else ():
                width = _row_bytes(size := source[0].nbytes)
                rows, layout = Payload(_as_bytes(source).view(-1, width)), slots.layout(size // width)
                arrived, _ = calls.route_and_dispatch(
                    Operation.LB_PREFETCH_DISPATCH, rows, layout, target.nbytes // width
                )
                held = _as_bytes(target)
                torch.where(slots.is_used, arrived.rows.view(-1, size)[slots.arrivals], held, out=held)
        return scope.event

    def reduce_grads(self, slot_grads: object, expert_grads: object, mapping: object, when: Scheduling) -> EventOverlap:
        names = "redundant_expert_grads", "expert_grads"
        copies, own = pair = self._checked_pair(names, slot_grads, expert_grads, arguments.SUMMABLE_TYPES)
        _check_sizes(names, copies.shape[1:].numel(), size := own[0].numel(), "elements", 4)
        table = self._checked_mapping(mapping, [pair])

        with self._calls("lb_reduce_grads", table, [pair], when) as (scope, calls, slots):
            if table.numel():
                width, rows = _row_bytes(4 * size) // 4, copies.new_zeros(len(copies), size, dtype=torch.float32)
                for slot in (slice(each, each + 1) for each in range(len(copies))):
                    rows.index_add_(
                        0, slots.arrivals[slot], copies[slot].flatten(1).float().where(slots.is_used[slot], 0)
                    )
                # A combine needs the route of a dispatch, for which the shortest rows will do.
                empty = Payload(rows.new_zeros(own.numel() // width, limits.ROW_ALIGNMENT // 4))
                layout, rows = slots.layout(size // width), rows.view(-1, width)
                _, route = calls.route_and_dispatch(Operation.LB_REDUCE_DISPATCH, empty, layout, len(rows))
                sums = calls.combine(Operation.LB_REDUCE_COMBINE, rows, route, [own.view(-1, width).float()])
                own.copy_(sums.view(own.shape))
        return scope.event

    def _checked_pair(
        self, names: Sequence[str], for_slots: object, for_experts: object, dtypes: Sequence[torch.dtype] | None = None
    ) -> tuple[Tensor, Tensor]:
        def checked(name: str, value: object, first: str) -> Tensor:
            others = ["size"] * max(1, getattr(value, "ndim", 0) - 1)
            tensor = checks.tensor(name, value, (first, *others), dtypes).detach()
            if hasattr(tensor, "to_local"):
                raise TypeError(f"{name} is a DTensor; it must be a plain tensor, such as that of its to_local()")
            if tensor.is_meta:
                raise ValueError(f"{name} is on meta; wrap an allocator's tensors only after making their buffer")
            self._endpoint.backend.accept(name, tensor.device)
            if not tensor.is_contiguous():
                raise ValueError(f"{name} has strides {tensor.stride()}; it must be contiguous")
            return tensor

        pair = checked(names[0], for_slots, "slots"), checked(names[1], for_experts, "local experts")
        checks.integer(f"{names[1]}.size(0)", len(pair[1]), 1, limits.MAX_LOCAL_EXPERTS)
        return pair

    def _checked_mapping(self, mapping: object, pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        table = checks.tensor("redundancy_mapping", mapping, (len(self._members), "slots"), checks.INDEX_TYPES)
        slots, local = table.size(1), len(pairs[0][1])
        for for_slots, for_experts in pairs:
            checks.tensor("a tensor for the slots", for_slots, (slots, *for_slots.shape[1:]), None, table.device)
            checks.tensor("a tensor for the experts", for_experts, (local, *for_experts.shape[1:]), None, table.device)
        for entry in (
            table.aminmax() if table.is_cpu and table.numel() else ()
        ):  # On a GPU, the host would have to wait.
            checks.integer("an entry of redundancy_mapping", entry, -1, len(table) * local - 1)
        return table

    @contextlib.contextmanager
    def _calls(
        self, name: str, table: Tensor, pairs: Sequence[tuple[Tensor, Tensor]], when: Scheduling
    ) -> Iterator[tuple[CallScope, CompactCalls, _Slots]]:
        backend, local = self._endpoint.backend, len(pairs[0][1])
        with (
            self._endpoint.scheduler.scope(table.device, when.previous_event, True) as scope,
            backend.communicating(name, scope.streams),
            scope.streams.current(),
        ):
            scope.tensors = [table], *pairs
            agreed = {"num_experts": len(table) * local, "topk": table.size(1)}
            if table.is_cpu and len(table) == self._endpoint.ranks:  # Each node has a mapping of its own.
                agreed["origin"] = zlib.crc32(str(table.tolist()).encode()) >> 1
            yield scope, CompactCalls(self._endpoint, when.num_sms, **agreed), self._slots(table, local)

    def _slots(self, table: Tensor, local: int) -> _Slots:
        holds = table[:, :, None] == torch.arange(len(table) * local, device=table.device)  # [node, slots, experts]
        ours, first = holds[self._local_rank], self._local_rank * local
        holders = holds.new_zeros(local, self._endpoint.ranks)
        holders.index_copy_(1, self._members.to(table.device), holds[:, :, first : first + local].any(1).T)
        # Experts arrive by source rank and then index, which is the order of their numbers.
        arrivals = (ours * (ours.any(0).cumsum(0) - 1)).sum(1)
        return _Slots(holders, ours.any(1, keepdim=True), arrivals)


def _check_sizes(names: Sequence[str], for_slot: int, for_expert: int, unit: str, unit_bytes: int) -> None:
    multiple = limits.EXPERT_ALIGNMENT // unit_bytes
    if for_slot != for_expert or not for_expert or for_expert % multiple:
        raise ValueError(
            f"{names[0]} has {for_slot} {unit} for a slot, and {names[1]} has {for_expert} for an expert; they must be "
            f"equal, and a positive multiple of {multiple}"
        )


@functools.cache
def _row_bytes(size: int) -> int:
    """The longest row that divides an expert's bytes, and moves as one chunk."""
    return max(
        width for width in range(0, limits.MAX_CHUNK_BYTES + 1, limits.EXPERT_ALIGNMENT)[1:] if size % width == 0
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8).view(len(tensor), -1)
