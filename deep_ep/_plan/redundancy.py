"""The two transfers for redundant experts, which `EPBuffer` offers and layers with spare slots use.

They do not run on the buffer's own endpoint, but on further ones, and so have streams and flags of their own. On the
kernels, the spare slots must lie in the memory of such an endpoint:

- The tensors of a `BufferAllocator` are placed in that of the first, where peers reach them directly.
- Any others are staged in that of the second, which the ranks replace together by a larger one whenever they need to.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep._backends.base import Options
from deep_ep._backends.normal import Call
from deep_ep._backends.redundancy import Redundancy, SlotTensors
from deep_ep._common import checks, limits
from deep_ep._common.signature import Operation, Signature, checksum, dtype_code
from deep_ep._common.streams import is_capturing
from deep_ep._plan import arguments
from deep_ep._plan.normal import Scheduling
from deep_ep._runtime.endpoint import Endpoint
from deep_ep._runtime.scheduler import CallScope, event_in
from deep_ep.events import EventOverlap

_LISTS = (list, tuple, torch.nn.ParameterList)

_Pair = tuple[Tensor, Tensor]  # For the slots, and for the experts.


class RedundancyCalls:
    def __init__(self, endpoint: Endpoint, group: dist.ProcessGroup) -> None:
        self._endpoint, self._group, node_of = endpoint, group, endpoint.id.node_of
        self._node_size, self._uses_kernels = node_of.count(node_of[endpoint.rank]), endpoint.id.backend != "collective"
        self._direct: Endpoint | None = None
        self._direct_addresses = range(0)
        self._staging: Endpoint | None = None
        self._captured: list[Endpoint] = []  # Those for staging that a CUDA graph may replay, even once replaced.

    def endpoints(self) -> list[Endpoint]:
        return [each for each in dict.fromkeys((self._direct, *self._captured, self._staging)) if each is not None]

    def memory_for_slots(self, size: int) -> Tensor:
        """Returns zeroed bytes for a `BufferAllocator`. All ranks must call it, with one size."""
        if not size or not self._uses_kernels or self._endpoint.uses_host_memory:
            if size and self._uses_kernels:  # Experts would be slow to run from host memory, so the slots are staged.
                self.reserve(size)
            return torch.zeros(size, dtype=torch.uint8, device=self._endpoint.backend.device)
        self._direct = self._open(size)
        memory = self._direct.backend.memory(False)
        self._direct_addresses = range(memory.data_ptr(), memory.data_ptr() + size)
        return memory

    def reserve(self, size: int) -> Endpoint:
        """Returns an endpoint that can stage this many bytes. All ranks must call it, with one size."""
        size, captures = size * self._uses_kernels, is_capturing(self._endpoint.backend.device)
        if self._staging is None or self._staging.options.num_nvl_bytes < size:
            if captures:
                raise ValueError(
                    f"the slots need {size} bytes to be staged in, which cannot be allocated in a CUDA graph; make the "
                    "call once before, or take the slots from a BufferAllocator"
                )
            larger, smaller = self._open(size), self._staging
            self._staging = larger
            if smaller is not None and smaller not in self._captured:
                smaller.destroy()
        elif captures and self._staging not in self._captured:
            self._captured.append(self._staging)
        return self._staging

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

        signature = Signature(Operation.LB_PREFETCH_DISPATCH)
        with self._call(signature, table, pairs, when) as (scope, backend, call, dense, placed):
            backend.copy_weights(call, dense, placed)
        return scope.event

    def reduce_grads(self, slot_grads: object, expert_grads: object, mapping: object, when: Scheduling) -> EventOverlap:
        names = "redundant_expert_grads", "expert_grads"
        copies, own = pair = self._checked_pair(names, slot_grads, expert_grads, arguments.SUMMABLE_TYPES)
        _check_sizes(names, copies.shape[1:].numel(), own[0].numel(), "elements", 4)
        table = self._checked_mapping(mapping, [pair])

        signature = Signature(Operation.LB_REDUCE_COMBINE, dtype=dtype_code(copies.dtype))
        with self._call(signature, table, [pair], when) as (scope, backend, call, dense, placed):
            backend.add_gradients(call, dense, placed[0])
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
            if tensor.data_ptr() % limits.ROW_ALIGNMENT:
                raise ValueError(f"{name} must start at a multiple of {limits.ROW_ALIGNMENT} bytes; clone it")
            return tensor

        pair = checked(names[0], for_slots, "slots"), checked(names[1], for_experts, "local experts")
        checks.integer(f"{names[1]}.size(0)", len(pair[1]), 1, limits.MAX_LOCAL_EXPERTS)
        return pair

    def _checked_mapping(self, mapping: object, pairs: Sequence[_Pair]) -> Tensor:
        table = checks.tensor("redundancy_mapping", mapping, (self._node_size, "slots"), checks.INDEX_TYPES)
        slots, local = table.size(1), len(pairs[0][1])
        for for_slots, for_experts in pairs:
            checks.tensor("a tensor for the slots", for_slots, (slots, *for_slots.shape[1:]), None, table.device)
            checks.tensor("a tensor for the experts", for_experts, (local, *for_experts.shape[1:]), None, table.device)
        if table.is_cpu and table.numel():  # On a GPU, the host would have to wait.
            for entry in table.aminmax():
                checks.integer("an entry of redundancy_mapping", entry, -1, len(table) * local - 1)
        return table

    def _open(self, size: int) -> Endpoint:
        if size and self._uses_kernels:
            torch.cuda.empty_cache()  # This may come late in a run, when torch's cache holds all the GPU's memory.
        backend, timeout = self._endpoint.id.backend, self._endpoint.timeout
        return Endpoint(self._group, Options(size), False, backend, timeout, "making room for redundant experts")

    def _place(self, pairs: Sequence[_Pair]) -> tuple[Endpoint, list[SlotTensors]]:
        addresses = self._direct_addresses
        if self._direct is not None and all(slots.data_ptr() in addresses for slots, _ in pairs):
            return self._direct, [SlotTensors(*pair, pair[0].data_ptr() - addresses.start) for pair in pairs]
        *offsets, size = itertools.accumulate((slots.nbytes for slots, _ in pairs), initial=0)
        return self.reserve(size), [SlotTensors(*pair, offset) for pair, offset in zip(pairs, offsets, strict=True)]

    @contextlib.contextmanager
    def _call(
        self, signature: Signature, table: Tensor, pairs: Sequence[_Pair], when: Scheduling
    ) -> Iterator[tuple[CallScope, Redundancy, Call, Tensor, list[SlotTensors]]]:
        """Holds the call's scope for the body. Its last two items are the mapping and the tensors for the backend."""
        event_in(when.previous_event)
        with self._endpoint.scheduler.lock:
            endpoint, placed = self._place(pairs)
            signature = signature._replace(
                hidden=checksum([(each.slot_bytes, each.offset) for each in placed]),
                num_experts=len(pairs[0][1]),  # Nodes may differ in their number of ranks.
                topk=table.size(1),
                # Each node has a mapping of its own, and the host would have to wait for one on a GPU.
                origin=checksum(table.tolist()) if table.is_cpu and len(table) == endpoint.ranks else 0,
            )
            with (
                endpoint.scheduler.scope(table.device, when.previous_event, True) as scope,
                endpoint.backend.communicating(signature.name, scope.streams),
            ):
                scope.tensors, dense = ([table], *pairs), table
                if table.dtype != torch.int32 or not table.is_contiguous():
                    with scope.streams.current():
                        dense = table.clamp(-1, 2**31 - 1).int().contiguous()
                yield scope, endpoint.backend.redundancy, Call(signature, when.num_sms, scope.streams), dense, placed


def _check_sizes(names: Sequence[str], for_slot: int, for_expert: int, unit: str, unit_bytes: int) -> None:
    multiple = limits.EXPERT_ALIGNMENT // unit_bytes
    if for_slot != for_expert or not for_expert or for_expert % multiple:
        raise ValueError(
            f"{names[0]} has {for_slot} {unit} for a slot, and {names[1]} has {for_expert} for an expert; they must be "
            f"equal, and a positive multiple of {multiple}"
        )
