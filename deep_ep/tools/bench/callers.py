"""Wraps each of deep-ep's interfaces and modes in one `Caller` interface, so that all are checked and timed alike."""

from __future__ import annotations

import abc
import enum
import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from deep_ep import Buffer, BufferBase, Config, ElasticBuffer, EPBuffer, HybridEPBuffer
from deep_ep.hybrid_ep_buffer import indices_to_map
from deep_ep.tools.bench.batch import Batch

MODES = ("normal", "low-latency")
INTERFACES = {"buffer": "Buffer", "elastic": "ElasticBuffer", "ep": "EPBuffer", "hybrid": "HybridEPBuffer"}
DEFAULT_INTERFACES = ("buffer", "elastic")


class Suite(NamedTuple):
    """One way to call deep-ep. Each suite gets one table of results."""

    mode: str
    interface: str
    layout: str

    @property
    def expanded(self) -> bool:
        """Whether a token has one row for each of its experts, rather than one on each rank that it goes to."""
        return self.layout == "expanded"

    @property
    def fused(self) -> bool:
        """Whether the suite uses the low-latency kernels, which also cast, apply weights and choose their SMs."""
        return (self.mode, self.interface) == ("low-latency", "buffer")


SUITES = (
    Suite("normal", "buffer", "compact"),
    *(Suite("normal", interface, layout) for interface in ("elastic", "ep") for layout in ("compact", "expanded")),
    Suite("normal", "hybrid", "expanded"),
    *(Suite("low-latency", interface, "expanded") for interface in INTERFACES),
)


class CallKind(enum.Enum):
    DISPATCH = "dispatch"
    FP8_DISPATCH = "dispatch, FP8"
    CACHED_DISPATCH = "dispatch, cached"
    COMBINE = "combine"


class DispatchOutput(NamedTuple):
    """A dispatch's results. A field is None if this kind of dispatch does not return it."""

    x: Any  # The rows, or a pair of FP8 rows and their scales.
    handle: Any
    counts: Any = None
    indices: torch.Tensor | None = None
    weights: torch.Tensor | None = None


class Caller(abc.ABC):
    def __init__(self, suite: Suite, batch: Batch) -> None:
        self.suite = suite
        self.batch = batch  # It may be replaced by one with the same experts, and no more tokens.

    @abc.abstractmethod
    def dispatch(self, fp8: bool) -> DispatchOutput: ...

    def dispatch_again(self, handle: Any) -> DispatchOutput:
        """Makes a cached dispatch with an earlier dispatch's handle. Only normal mode has one."""
        raise NotImplementedError

    @abc.abstractmethod
    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor: ...

    def used_rows(self, rows: torch.Tensor, counts: Any) -> torch.Tensor:
        """Returns the indices of the rows that hold tokens, with all dimensions but the last flattened into one."""
        return torch.arange(len(rows), device=rows.device)


class BufferCaller(Caller):
    """A caller that uses one of deep-ep's buffers."""

    buffer: Buffer | BufferBase
    default_sms: int | None = None  # None if the number of SMs cannot be chosen.
    sms: int | None = None  # The number of SMs for the next calls, or None for the default.

    def used_rows(self, rows: torch.Tensor, counts: Any) -> torch.Tensor:
        return super().used_rows(rows if self.suite.mode == "normal" else rows[: int(counts.sum())], counts)


class _Normal(BufferCaller):
    buffer: Buffer

    def __init__(self, suite: Suite, batch: Batch, group: dist.ProcessGroup) -> None:
        super().__init__(suite, batch)
        self.default_sms = Buffer.num_sms
        self.buffer = Buffer(group, Config().get_nvl_buffer_size_hint(2 * batch.shape.hidden, batch.ranks))
        buffer = self.buffer
        self._layout_of = functools.cache(lambda each: buffer.get_dispatch_layout(each.indices, each.shape.experts))

    def dispatch(self, fp8: bool) -> DispatchOutput:
        batch, (per_rank, per_node, per_expert, in_rank, _) = self.batch, self._layout_of(self.batch)
        x, indices, weights, counts, handle, _ = self.buffer.dispatch(
            batch.x_fp8 if fp8 else batch.x,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=batch.indices,
            topk_weights=batch.weights,
            config=self._config(),
        )
        return DispatchOutput(x, handle, counts, indices, weights)

    def dispatch_again(self, handle: Any) -> DispatchOutput:
        return DispatchOutput(self.buffer.dispatch(self.batch.x, handle, config=self._config())[0], handle)

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        return self.buffer.combine(y, handle, config=self._config())[0]

    def _config(self) -> Config | None:
        return None if self.sms is None else Config(self.sms)


class _LowLatency(BufferCaller):
    buffer: Buffer

    def __init__(self, suite: Suite, batch: Batch, group: dist.ProcessGroup) -> None:
        super().__init__(suite, batch)
        shape = batch.shape
        size = Buffer.get_low_latency_rdma_size_hint(shape.tokens, shape.hidden, batch.ranks, shape.experts)
        self.buffer = Buffer(group, 0, size, low_latency_mode=True)

    def dispatch(self, fp8: bool) -> DispatchOutput:
        batch, shape = self.batch, self.batch.shape
        x, counts, handle, _, _ = self.buffer.low_latency_dispatch(
            batch.x, batch.indices, shape.tokens, shape.experts, use_fp8=fp8
        )
        return DispatchOutput(x, handle, counts)

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        return self.buffer.low_latency_combine(y, self.batch.indices, self.batch.weights, handle)[0]

    def used_rows(self, rows: torch.Tensor, counts: Any) -> torch.Tensor:
        return (torch.arange(rows.size(1), device=rows.device) < counts[:, None]).flatten().nonzero()[:, 0]


class _Elastic(BufferCaller):
    """Calls an `ElasticBuffer` or an `EPBuffer`. Low-latency mode here means `do_cpu_sync=False`."""

    buffer: ElasticBuffer

    def __init__(self, suite: Suite, batch: Batch, group: dist.ProcessGroup) -> None:
        super().__init__(suite, batch)
        kind = EPBuffer if suite.interface == "ep" else ElasticBuffer
        self.buffer = kind(group, num_max_tokens_per_rank=batch.shape.tokens)
        self.default_sms = self.buffer.get_theoretical_num_sms(batch.shape.experts, batch.shape.topk)

    def dispatch(self, fp8: bool) -> DispatchOutput:
        batch = self.batch
        x, indices, weights, handle, _ = self.buffer.dispatch(
            batch.x_fp8 if fp8 else batch.x,
            batch.indices,
            batch.weights,
            num_experts=batch.shape.experts,
            num_sms=self.sms or 0,
            do_cpu_sync=self.suite.mode == "normal",
            do_expand=self.suite.expanded,
        )
        return DispatchOutput(x, handle, handle.num_unaligned_recv_tokens_per_expert, indices, weights)

    def dispatch_again(self, handle: Any) -> DispatchOutput:
        x = self.buffer.dispatch(self.batch.x, handle=handle, num_sms=self.sms or 0, do_expand=self.suite.expanded)[0]
        return DispatchOutput(x, handle)

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        return self.buffer.combine(y, handle, num_sms=self.sms or 0)[0]


class _Hybrid(BufferCaller):
    """Calls a `HybridEPBuffer`. Low-latency mode here means `non_blocking=True`, with room for the worst case."""

    buffer: HybridEPBuffer

    def __init__(self, suite: Suite, batch: Batch, group: dist.ProcessGroup) -> None:
        super().__init__(suite, batch)
        shape = batch.shape
        self.buffer = HybridEPBuffer(group, shape.hidden, shape.tokens, batch.local_experts)
        self._map_of = functools.cache(
            lambda each: indices_to_map(each.indices, each.weights, len(each.x), shape.experts)
        )
        self._most_rows = batch.ranks * shape.tokens * min(shape.topk, batch.local_experts)

    def dispatch(self, fp8: bool) -> DispatchOutput:
        values, scales = self.batch.x_fp8 if fp8 else (self.batch.x, None)
        routing_map, all_probs = self._map_of(self.batch)
        rows, probs, row_scales, counts, handle = self.buffer.dispatch_with_permute(
            hidden=values,
            scaling_factor=scales,
            routing_map=routing_map,
            probs=all_probs,
            non_blocking=self.suite.mode != "normal",
            num_permuted_tokens=self._most_rows,
        )
        return DispatchOutput((rows, row_scales) if fp8 else rows, handle, counts, None, probs)

    def dispatch_again(self, handle: Any) -> DispatchOutput:
        return DispatchOutput(self.buffer.dispatch_with_permute(hidden=self.batch.x, handle=handle)[0], handle)

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        return self.buffer.combine_with_unpermute(hidden=y, handle=handle)[0]


def open_caller(suite: Suite, batch: Batch) -> BufferCaller:
    kind = _LowLatency if suite.fused else {"buffer": _Normal, "hybrid": _Hybrid}.get(suite.interface, _Elastic)
    return kind(suite, batch, dist.group.WORLD)  # type: ignore[arg-type]
