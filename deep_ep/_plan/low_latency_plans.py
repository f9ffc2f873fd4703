"""Checks the arguments of low-latency calls, and asks the backend for their plans.

A decoding step makes hundreds of calls with the same few shapes, so this is done once for each shape, and cached.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from deep_ep._backends.base import Backend
from deep_ep._backends.low_latency import Launch, Shape, StartCombine, StartDispatch
from deep_ep._common import checks, limits
from deep_ep._common.buffer_id import BufferId
from deep_ep._common.cast import Cast
from deep_ep._common.tensors import TensorSpec
from deep_ep.tracing.ranges import Range

Start = TypeVar("Start", StartDispatch, StartCombine)

_TYPES = (torch.bfloat16, torch.float16)


@dataclass(eq=False)
class Origin:
    """The buffer and the shape of the dispatch that a handle comes from. It is part of the key of a combine's plan."""

    buffer_id: BufferId
    shape: Shape

    @functools.cached_property
    def combine_input(self) -> TensorSpec:
        """Describes the buffer from which a combine of this dispatch takes its rows if `zero_copy` is set."""
        shape = self.shape
        return TensorSpec.contiguous(shape.dtype, shape.local_experts, shape.rows, shape.hidden)


class DispatchPlan(NamedTuple):
    """What every dispatch of one shape needs. `gpu` is the device's index, or None for the CPU."""

    start: StartDispatch
    launch: Launch
    gpu: int | None
    copies: bool  # Whether some inputs are not contiguous and aligned.
    origin: Origin


class CombinePlan(NamedTuple):
    """What every combine of one shape needs. `out` describes the result, in the form that `allocate` takes."""

    start: StartCombine
    launch: Launch
    gpu: int | None
    copies: bool
    device: torch.device
    out: tuple[TensorSpec]


def size_hint(capacity: object, hidden: object, ranks: object, experts: object, across_nodes: bool = True) -> int:
    """Checks the sizes, and returns the `num_rdma_bytes` that they need. The default suffices on every backend."""
    num_ranks = checks.integer("num_ranks", ranks, 1)
    num_experts = checks.expert_count("num_experts", experts, num_ranks)
    most_tokens = min(limits.MAX_CAPACITY, limits.MAX_ROWS // num_experts)
    return limits.min_rdma_bytes(
        checks.integer("num_max_dispatch_tokens_per_rank", capacity, 1, most_tokens),
        checks.integer("hidden", hidden, 1, limits.MAX_HIDDEN),
        num_ranks,
        num_experts,
        across_nodes,
    )


@dataclass
class Planner:
    """Makes the plans of one buffer."""

    backend: Backend
    buffer_id: BufferId
    ranks: int
    num_rdma_bytes: int

    def check_room(self, capacity: object, hidden: object, experts: object) -> None:
        needed = size_hint(capacity, hidden, self.ranks, experts, self.backend.name == "nvshmem")
        if self.num_rdma_bytes < needed:
            raise ValueError(
                f"num_rdma_bytes is {self.num_rdma_bytes}, but this call needs at least {needed} bytes: "
                f"Buffer.get_low_latency_rdma_size_hint({capacity}, {hidden}, {self.ranks}, {experts})"
            )

    def dispatch(
        self, x: object, topk_idx: object, totals: object, wait_cost: object, capacity: int, experts: int, cast: Cast
    ) -> DispatchPlan:
        rows = checks.tensor("x", x, ("tokens", "hidden"), _TYPES)
        (tokens, hidden), device = rows.shape, rows.device
        self.backend.accept("x", device)
        indices = checks.topk_idx(topk_idx, tokens, device)
        checks.hidden_size("x", hidden, rows.element_size())
        if cast and hidden % (multiple := cast.channels_per_scale_word):
            flag = "use_ue8m0" if cast is Cast.FP8_UE8M0 else "use_fp8"
            raise ValueError(f"x has hidden size {hidden}; with {flag}=True it must be a multiple of {multiple}")
        self.check_room(capacity, hidden, experts)
        if tokens > capacity:
            raise ValueError(f"x has {tokens} tokens, but num_max_dispatch_tokens_per_rank is {capacity}")
        checks.optional_target("cumulative_local_expert_recv_stats", totals, experts // self.ranks, torch.int32, device)
        checks.optional_target("dispatch_wait_recv_cost_stats", wait_cost, self.ranks, torch.int64, device)

        topk, copies = indices.size(1), not (is_dense(rows) and indices.is_contiguous())
        shape = Shape(
            self.ranks, int(capacity), hidden, int(experts), topk, rows.dtype, cast, tokens, indices.dtype, device
        )
        steps = self._with_trace_ranges("low_latency_dispatch", *self.backend.low_latency.plan_dispatch(shape))
        return DispatchPlan(*steps, device.index, copies, Origin(self.buffer_id, shape))

    def origin(self, handle: Any) -> Origin:
        """Returns the origin of a handle, after checking that this buffer can use it."""
        try:
            origin: Origin = handle[0]._deep_ep[0]
        except (AttributeError, LookupError, TypeError):
            raise TypeError(f"handle is a {type(handle).__name__} that low_latency_dispatch did not return") from None
        self.buffer_id.check_can_use(origin.buffer_id)
        self.backend.accept("handle", origin.shape.device)
        return origin

    def combine(
        self,
        x: object,
        topk_idx: object,
        topk_weights: object,
        out: object,
        wait_cost: object,
        handle: object,
        zero_copy: bool,
    ) -> CombinePlan:
        origin = self.origin(handle)
        sent, device = origin.shape, origin.shape.device
        # The experts' outputs may have another width than their inputs, unless they are in the zero-copy buffer.
        rows = checks.tensor(
            "x", x, (sent.local_experts, sent.rows, sent.hidden if zero_copy else "hidden"), _TYPES, device
        )
        checks.hidden_size("x", hidden := rows.size(2), rows.element_size())
        self.check_room(sent.capacity, hidden, sent.experts)
        indices = checks.tensor("topk_idx", topk_idx, (sent.tokens, sent.topk), checks.INDEX_TYPES, device)
        weights = checks.tensor("topk_weights", topk_weights, indices.shape, (torch.float32,), device)
        shape = sent._replace(
            hidden=hidden,
            dtype=sent.dtype if zero_copy else rows.dtype,
            cast=Cast.NONE,
            index_dtype=indices.dtype,
            origin=origin.buffer_id.number,
        )
        result = TensorSpec.contiguous(shape.dtype, shape.tokens, shape.hidden)
        target = None if out is None else checks.tensor("out", out, result.size, (result.dtype,), device)
        checks.optional_target("combine_wait_recv_cost_stats", wait_cost, self.ranks, torch.int64, device)
        if target is not None and not is_dense(target):
            raise ValueError(f"out has strides {target.stride()}; it must be contiguous, and aligned to 16 bytes")
        copies = not (is_dense(rows) and indices.is_contiguous() and weights.is_contiguous())
        steps = self._with_trace_ranges("low_latency_combine", *self.backend.low_latency.plan_combine(shape))
        return CombinePlan(*steps, device.index, copies, device, (result,))

    def _with_trace_ranges(self, name: str, start: Start, launch: Launch) -> tuple[Start, Launch]:
        """While tracing is on, wraps both functions of a plan in NVTX ranges."""
        if (writer := self.backend.writer) is None:
            return start, launch
        return Range(writer, f"{name} setup").around(start), Range(writer, name).around(launch)


def is_dense(rows: torch.Tensor) -> bool:
    return rows.is_contiguous() and rows.data_ptr() % limits.ROW_ALIGNMENT == 0
