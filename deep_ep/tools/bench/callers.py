"""The ways in which a program can call us, behind one interface."""

from __future__ import annotations

import abc
import enum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from deep_ep import Buffer, Config, ElasticBuffer
from deep_ep.tools.bench.batch import Batch

MODES, INTERFACES = ("normal", "low-latency"), ("buffer", "elastic")


class Suite(NamedTuple):
    mode: str
    interface: str
    layout: str

    @property
    def expanded(self) -> bool:
        """Whether a token has a row for each of its experts, and not one on each of their ranks."""
        return self.layout == "expanded"

    @property
    def fused(self) -> bool:
        """Whether these are the low-latency kernels, which also cast and weight, and choose their own SMs."""
        return (self.mode, self.interface) == ("low-latency", "buffer")


SUITES = (
    Suite("normal", "buffer", "compact"),
    Suite("normal", "elastic", "compact"),
    Suite("normal", "elastic", "expanded"),
    Suite("low-latency", "buffer", "expanded"),
    Suite("low-latency", "elastic", "expanded"),
)


class Operation(enum.Enum):
    DISPATCH = "dispatch"
    FP8_DISPATCH = "dispatch, FP8"
    CACHED_DISPATCH = "dispatch, cached"
    COMBINE = "combine"


class Received(NamedTuple):
    """A dispatch's results. None stands for what it does not return."""

    x: Any  # Rows, or FP8 rows and their scales.
    handle: Any
    counts: Any = None
    indices: torch.Tensor | None = None
    weights: torch.Tensor | None = None


class Caller(abc.ABC):
    def __init__(self, suite: Suite, batch: Batch) -> None:
        self.suite, self.batch = suite, batch

    @abc.abstractmethod
    def dispatch(self, fp8: bool) -> Received: ...

    def dispatch_again(self, handle: Any) -> Received:
        """In normal mode only."""
        raise NotImplementedError

    @abc.abstractmethod
    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor: ...

    def used_rows(self, rows: torch.Tensor, counts: Any) -> torch.Tensor:
        """Which of a dispatch's rows hold tokens, counting through all dimensions but the last."""
        return torch.arange(len(rows), device=rows.device)


class BufferCaller(Caller):
    """Of either interface."""

    buffer: Buffer | ElasticBuffer
    default_sms: int | None = None  # None if they cannot be chosen.
    sms: int | None = None  # For the next calls.


class _Normal(BufferCaller):
    buffer: Buffer

    def __init__(self, suite: Suite, batch: Batch, group: dist.ProcessGroup) -> None:
        super().__init__(suite, batch)
        self.default_sms = Buffer.num_sms
        self.buffer = Buffer(group, Config().get_nvl_buffer_size_hint(2 * batch.shape.hidden, batch.ranks))
        self._layout = self.buffer.get_dispatch_layout(batch.indices, batch.shape.experts)

    def dispatch(self, fp8: bool) -> Received:
        batch, (per_rank, per_node, per_expert, in_rank, _) = self.batch, self._layout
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
        return Received(x, handle, counts, indices, weights)

    def dispatch_again(self, handle: Any) -> Received:
        return Received(self.buffer.dispatch(self.batch.x, handle, config=self._config())[0], handle)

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

    def dispatch(self, fp8: bool) -> Received:
        batch, shape = self.batch, self.batch.shape
        x, counts, handle, _, _ = self.buffer.low_latency_dispatch(
            batch.x, batch.indices, shape.tokens, shape.experts, use_fp8=fp8
        )
        return Received(x, handle, counts)

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        return self.buffer.low_latency_combine(y, self.batch.indices, self.batch.weights, handle)[0]

    def used_rows(self, rows: torch.Tensor, counts: Any) -> torch.Tensor:
        return (torch.arange(rows.size(1), device=rows.device) < counts[:, None]).flatten().nonzero()[:, 0]


class _Elastic(BufferCaller):
    """Its low-latency mode is the one in which the host does not wait."""

    buffer: ElasticBuffer

    def __init__(self, suite: Suite, batch: Batch, group: dist.ProcessGroup) -> None:
        super().__init__(suite, batch)
        self.buffer = ElasticBuffer(group, num_max_tokens_per_rank=batch.shape.tokens)
        self.default_sms = self.buffer.get_theoretical_num_sms(batch.shape.experts, batch.shape.topk)

    def dispatch(self, fp8: bool) -> Received:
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
        return Received(x, handle, handle.num_unaligned_recv_tokens_per_expert, indices, weights)

    def dispatch_again(self, handle: Any) -> Received:
        x = self.buffer.dispatch(self.batch.x, handle=handle, num_sms=self.sms or 0, do_expand=self.suite.expanded)[0]
        return Received(x, handle)

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        return self.buffer.combine(y, handle, num_sms=self.sms or 0)[0]

    def used_rows(self, rows: torch.Tensor, counts: Any) -> torch.Tensor:
        return super().used_rows(rows if self.suite.mode == "normal" else rows[: int(counts.sum())], counts)


def open_caller(suite: Suite, batch: Batch) -> BufferCaller:
    kind = _LowLatency if suite.fused else _Normal if suite.interface == "buffer" else _Elastic
    return kind(suite, batch, dist.group.WORLD)  # type: ignore[arg-type]
