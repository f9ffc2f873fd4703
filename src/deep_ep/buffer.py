"""`Buffer`, with DeepEP's signatures: it checks the arguments, picks the stream, and shapes the backend's results."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import arguments, checks, limits, settings, topology
from deep_ep.arguments import Handle
from deep_ep.backends.base import Backend, BufferSizes, Call, Layout, Payload, Route
from deep_ep.backends.native import loader
from deep_ep.backends.signature import Operation
from deep_ep.config import Config
from deep_ep.errors import DeepEPError
from deep_ep.events import EventHandle, EventOverlap
from deep_ep.lifetime import Lease
from deep_ep.mailbox import Mailbox
from deep_ep.streams import Scheduler, is_capturing

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # A tensor, or FP8 values and their scales.
Dispatched = tuple[Rows, torch.Tensor | None, torch.Tensor | None, list[int] | None, Handle | None, EventOverlap]


class Buffer:
    """Sends tokens to the ranks that hold their experts, and brings the results back.

    All ranks of the group construct it together, and then make the same calls in the same order.

    Three arguments recur. `previous_event` is what the call waits for instead of the current stream. With
    `async_finish` the current stream does not wait for the call; wait for the returned event before using the results.
    `allocate_on_comm_stream` has no effect, since results are always allocated on the stream that writes them.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """
        Args:
            group: A gloo or NCCL process group. On GPUs, the buffer belongs to the current device.
            num_nvl_bytes: Memory for `dispatch` and `combine`, through which any number of tokens can stream.
                `Config.get_nvl_buffer_size_hint` gives a good size.
            num_rdma_bytes: Memory for low-latency mode.
            explicitly_destroy: Says that `destroy` will be called; it is then a warning to drop the buffer without.
            backend: "cuda" or "collective". By default `DEEP_EP_BACKEND`, or else the fastest that works.
            timeout: Seconds that any wait for a peer may last. By default `DEEP_EP_TIMEOUT`, or else 300.

        The other arguments concern network hardware, and have no effect within a node.
        """
        if group is None and comm is not None:
            raise TypeError(
                "comm= (an MPI communicator) is not supported; call torch.distributed.init_process_group, "
                "and pass torch.distributed.group.WORLD as group"
            )
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}; it must be a torch.distributed.ProcessGroup that this rank is in")
        self.group = group
        self.rank: int = group.rank()
        self.group_size: int = group.size()
        self.num_nvl_bytes = checks.integer("num_nvl_bytes", num_nvl_bytes, 0, limits.MAX_BUFFER_BYTES)
        self.num_rdma_bytes = checks.integer("num_rdma_bytes", num_rdma_bytes, 0, limits.MAX_BUFFER_BYTES)
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self.timeout = settings.timeout(timeout)

        sizes = BufferSizes(self.num_nvl_bytes, self.num_rdma_bytes)
        chosen = topology.open_backend(Mailbox(group, self.timeout), settings.backend(backend), sizes)
        self.backend = chosen.name
        self._id = object()
        self._scheduler = Scheduler()
        self._lease = Lease(chosen, self._scheduler)
        weakref.finalize(self, self._lease.drop, explicitly_destroy).atexit = False

    def destroy(self) -> None:
        """Frees the buffer once this rank's calls have ended. It does not involve peers, and can be repeated."""
        self._lease.end()

    def check(self) -> None:
        """Waits for this rank's calls, and raises the error of any that failed after it had returned."""
        backend = self._backend
        self._scheduler.synchronize()
        backend.raise_failure()
        backend.raise_bad_expert()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether this build has kernels that use sm90's copy engine."""
        return bool(loader.core().has_sm90_features)

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets how many SMs a call may occupy when it is given no `config`."""
        Buffer.num_sms = checks.integer("new_num_sms", new_num_sms)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        checks.integer("num_ranks", num_ranks, 1)
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Buffer.get_dispatch_config(num_ranks)

    @staticmethod
    def capture() -> EventOverlap:
        """The point that the current stream has reached, for use as a `previous_event`."""
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The high-priority stream that orders this buffer's calls, or None without CUDA."""
        device = self._backend.device
        return self._scheduler.comm_stream(device) if device.type == "cuda" else None

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """A view of the buffer's own memory from byte `offset`: of shape `size`, or flat and to the end."""
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype is {dtype!r}; it must be a torch.dtype")
        total = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        offset = checks.integer("offset", offset, 0, total)
        if offset % dtype.itemsize:
            raise ValueError(f"offset is {offset}; for {dtype} it must be a multiple of {dtype.itemsize}")
        shape = [(total - offset) // dtype.itemsize] if size is None else [checks.integer("size", n) for n in size]
        end = offset + math.prod(shape) * dtype.itemsize
        if end > total:
            raise ValueError(f"size is {shape}, which at offset {offset} needs {end} bytes; the buffer has {total}")
        if end == offset:
            return torch.empty(shape, dtype=dtype, device=self._backend.device)
        return self._backend.memory(use_rdma_buffer)[offset:end].view(dtype).view(shape)

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Works out where this rank's tokens go. No other rank takes part.

        Args:
            topk_idx: int64 or int32 `[tokens, top-k]`; -1 is no expert. Ranks hold equal runs of experts, in order.

        Returns:
            Tokens per rank (int32 `[ranks]`); None, for tokens per node; tokens per expert (int32 `[experts]`);
            `is_token_in_rank` (bool `[tokens, ranks]`); the event.
        """
        backend = self._backend
        indices = checks.topk_idx(topk_idx, "tokens")
        backend.accept("topk_idx", indices.device)
        checks.token_count("topk_idx", len(indices), self.group_size)
        experts = checks.expert_count("num_experts", num_experts, self.group_size)
        backend.raise_failure()
        with self._scheduler.turn(indices.device, previous_event, async_finish) as turn:
            layout = backend.normal.layout(indices.contiguous(), experts)
            turn.tensors += [indices, *layout]
        return layout.per_rank, None, layout.per_expert, layout.membership, turn.event

    def dispatch(
        self,
        x: Rows,
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """Sends each token once to every rank that `is_token_in_rank` names.

        Args:
            x: `[tokens, hidden]` of any dtype, or a pair of one-byte values and their fp32 or int32 scales.
            handle: From an earlier dispatch, to take the same route again. It replaces the layout and top-k arguments.
            num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert: From `get_dispatch_layout`.
            topk_idx, topk_weights: `[tokens, top-k]`, to travel with the tokens. The weights are fp32.
            expert_alignment: Rounds up the returned counts. It does not change the rows.
            num_worst_tokens: Fixes the number of rows returned, so that the host need not wait and a CUDA graph can
                capture the call. Surplus rows have indices of -1, and the counts are an empty list.

        Returns:
            The rows, ordered by source rank and then token, in the form of `x`; their indices, local to this rank or
            -1; their weights, 0 where the index is -1; tokens per local expert; the handle; the event. Given a
            handle, all but the first and last are None.
        """
        backend = self._backend
        payload = arguments.dispatch_payload(x, topk_idx, topk_weights)
        self._admit(payload)
        if handle is not None:
            out, event = self._dispatch_again(payload, handle, config, previous_event, async_finish)
            return _rows_of(out), None, None, None, None, event

        device = payload.rows.device
        layout = arguments.dispatch_layout(
            payload.rows, self.group_size, num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank
        )
        alignment = checks.integer("expert_alignment", expert_alignment, 1)
        capacity = checks.integer("num_worst_tokens", num_worst_tokens, 0, limits.MAX_ROWS) or None
        if capacity and payload.indices is None:
            raise ValueError(f"num_worst_tokens is {capacity}, which needs topk_idx: its -1 marks the surplus rows")
        if not capacity and is_capturing(device):
            raise ValueError("num_worst_tokens is 0; in a CUDA graph it must be set, since the host cannot wait there")
        call = Call(arguments.signature(Operation.DISPATCH, payload, len(layout.per_expert)), _num_sms(config))

        with self._scheduler.turn(device, previous_event, async_finish) as turn:
            aligned, dense = arguments.aligned_payload(payload), Layout(*(tensor.contiguous() for tensor in layout))
            with backend.communicating("dispatch"):
                route = backend.normal.route(call, dense, aligned.indices, capacity)
                out = backend.normal.scatter(call, route, aligned)
            turn.tensors += [*payload, *layout, *route.tensors(), *out]

        counts = [limits.round_up(count, alignment) for count in route.per_expert]
        return _rows_of(out), out.indices, out.weights, counts, self._handle(route, layout), turn.event

    def combine(
        self,
        x: torch.Tensor,
        handle: tuple[Any, ...],
        topk_weights: torch.Tensor | None = None,
        bias: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each row to the token that it came from, and adds up each token's rows without weighting them.

        The sum is taken in fp32, biases first and then ranks in ascending order, and is rounded once.

        Args:
            x: bf16, fp16 or fp32 `[rows, hidden]`, with a row for each that the handle's dispatch returned.
            topk_weights: fp32 `[rows, top-k]`. They are summed in the same way, not multiplied in.
            bias: One or two tensors like the result.

        Returns:
            `[tokens, hidden]`; the summed weights `[tokens, top-k]`, or None; the event.
        """
        backend = self._backend
        rows = checks.tensor("x", x, ("rows", "hidden"), arguments.SUMMABLE_TYPES)
        self._admit(Payload(rows))
        route = arguments.route_in(handle, self._id, rows.device)
        payload = arguments.combine_payload(rows, route, topk_weights)
        biases = arguments.biases(bias, rows, route.tokens)
        call = Call(arguments.signature(Operation.COMBINE, payload), _num_sms(config))

        with self._scheduler.turn(rows.device, previous_event, async_finish) as turn:
            aligned, terms = arguments.aligned_payload(payload), [arguments.aligned_rows(term) for term in biases]
            with backend.communicating("combine"):
                out = backend.normal.reduce(call, route, aligned, terms)
            turn.tensors += [*payload, *biases, *route.tensors(), *out]
        return out.rows, out.weights, turn.event

    # DeepEP picks between two pairs of methods by the group's shape. Here one pair serves every group.
    internode_dispatch = dispatch
    internode_combine = combine

    @property
    def _backend(self) -> Backend:
        if self._lease.backend is None:
            raise DeepEPError("this buffer has been destroyed")
        return self._lease.backend

    def _admit(self, payload: Payload) -> None:
        """Checks that this buffer can carry such rows."""
        rows, scales = payload.rows, payload.scales
        self._backend.accept("x", rows.device)
        row_bytes = rows.size(1) * rows.element_size()
        needed = limits.min_nvl_bytes(row_bytes, 0 if scales is None else scales.size(1), self.group_size)
        if self.num_nvl_bytes < needed:
            raise ValueError(
                f"num_nvl_bytes is {self.num_nvl_bytes}, but this call needs at least {needed} bytes. "
                "Config.get_nvl_buffer_size_hint gives a size that is also fast"
            )

    def _dispatch_again(
        self, payload: Payload, handle: object, config: Config | None, previous_event: object, async_finish: bool
    ) -> tuple[Payload, EventOverlap]:
        backend, device = self._backend, payload.rows.device
        route = arguments.route_in(handle, self._id, device)
        if payload.indices is not None:
            raise ValueError("topk_idx and topk_weights were given; with a handle they must be None")
        if len(payload.rows) != route.tokens:
            raise ValueError(
                f"x has {len(payload.rows)} tokens; it must have {route.tokens}, as in the handle's dispatch"
            )
        call = Call(arguments.signature(Operation.CACHED_DISPATCH, payload), _num_sms(config))

        with self._scheduler.turn(device, previous_event, async_finish) as turn:
            aligned = arguments.aligned_payload(payload)
            with backend.communicating("dispatch"):
                out = backend.normal.scatter(call, route, aligned)
            turn.tensors += [*payload, *route.tensors(), *out]
        return out, turn.event

    def _handle(self, route: Route, layout: Layout) -> Handle:
        prefix = route.rank_prefix
        return Handle(prefix, route, prefix[:, self.rank], route.source_tokens, layout.membership, self._id)


def _num_sms(config: object) -> int:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config is a {type(config).__name__}; it must be a deep_ep.Config or None")
    return min(checks.integer("num_sms", (config or Buffer).num_sms), limits.MAX_ROWS)


def _rows_of(payload: Payload) -> Rows:
    return payload.rows if payload.scales is None else (payload.rows, payload.scales)
