"""`Buffer`'s normal mode, for training and prefill: any number of tokens, on as few SMs as the caller allows."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from deep_ep import arguments, checks, limits
from deep_ep.backends.base import Call, Layout, Payload, Route
from deep_ep.backends.signature import Operation, Signature
from deep_ep.buffer.base import BufferBase
from deep_ep.buffer.handle import Handle, route_in
from deep_ep.config import Config
from deep_ep.endpoint import Rows
from deep_ep.events import EventOverlap
from deep_ep.streams import is_capturing

Dispatched = tuple[Rows, torch.Tensor | None, torch.Tensor | None, list[int] | None, Handle | None, EventOverlap]


class NormalMethods(BufferBase):
    """Three arguments recur. `previous_event` is what a call waits for instead of the current stream. With
    `async_finish` the current stream does not wait for the call; wait for the returned event before using the results.
    `allocate_on_comm_stream` has no effect, since results are always allocated on the stream that writes them.
    """

    num_sms: int

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Works out where this rank's tokens go. No other rank takes part.

        Args:
            topk_idx: int64 or int32 `[tokens, top-k]`; -1 is no expert. Ranks hold equal runs of experts, in order.

        Returns:
            Tokens per rank (int32 `[ranks]`); tokens per node (int32 `[nodes]`), or None unless the nvshmem backend
            joins several; tokens per expert (int32 `[experts]`); `is_token_in_rank` (bool `[tokens, ranks]`); the
            event.
        """
        backend = self._backend
        indices = checks.topk_idx(topk_idx, "tokens")
        backend.accept("topk_idx", indices.device)
        checks.token_count("topk_idx", len(indices), self.group_size)
        experts = checks.expert_count("num_experts", num_experts, self.group_size)
        backend.raise_failure()
        with self._scheduler.turn(indices.device, previous_event, async_finish) as turn:
            layout = backend.normal.layout(indices.contiguous(), experts)
            turn.tensors += [[indices], layout]
        return layout.per_rank, layout.per_node, layout.per_expert, layout.membership, turn.event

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
        if handle is not None:
            payload = arguments.dispatch_payload(x, topk_idx, topk_weights)
            self._admit(payload)
            out, event = self._dispatch_again(payload, handle, config, previous_event, async_finish)
            return arguments.rows_of(out), None, None, None, None, event

        payload, layout, signature = self._checked(
            x, topk_idx, topk_weights, num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank
        )
        backend.accept("x", device := payload.rows.device)
        alignment = checks.integer("expert_alignment", expert_alignment, 1)
        capacity = checks.integer("num_worst_tokens", num_worst_tokens, 0, limits.MAX_ROWS) or None
        if capacity and payload.indices is None:
            raise ValueError(f"num_worst_tokens is {capacity}, which needs topk_idx: its -1 marks the surplus rows")
        if not capacity and is_capturing(device):
            raise ValueError("num_worst_tokens is 0; in a CUDA graph it must be set, since the host cannot wait there")
        call = Call(signature, self._num_sms(config))

        with self._scheduler.turn(device, previous_event, async_finish) as turn:
            aligned = arguments.aligned_payload(payload)
            dense = Layout(layout.per_rank, layout.per_expert.contiguous(), layout.membership.contiguous())
            with backend.communicating("dispatch"):
                route = backend.normal.route(call, dense, aligned.indices, capacity)
                out = backend.normal.scatter(call, route, aligned)
            turn.tensors += [payload, layout, route.tensors(), out]

        counts = [*route.per_expert] if alignment == 1 else [limits.round_up(n, alignment) for n in route.per_expert]
        return arguments.rows_of(out), out.indices, out.weights, counts, self._handle(route, layout), turn.event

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

        The sum is taken in fp32, biases first and then ranks in ascending order, and is rounded once. Across
        nodes, each node's share of it is taken and rounded first.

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
        route = route_in(handle, self._id, rows.device)
        payload = arguments.combine_payload(rows, route, topk_weights)
        biases = arguments.biases(bias, rows, route.tokens)
        call = Call(arguments.signature(Operation.COMBINE, payload), self._num_sms(config))

        with self._scheduler.turn(rows.device, previous_event, async_finish) as turn:
            aligned, terms = arguments.aligned_payload(payload), [arguments.aligned_rows(term) for term in biases]
            with backend.communicating("combine"):
                out = backend.normal.reduce(call, route, aligned, terms)
            turn.tensors += [payload, biases, route.tensors(), out]
        return out.rows, out.weights, turn.event

    # DeepEP picks between two pairs of methods by the group's shape. Here one pair serves every group.
    internode_dispatch = dispatch
    internode_combine = combine

    def _checked(self, x: Any, *others: Any) -> tuple[Payload, Layout, Signature]:
        """The tensors of a dispatch without a handle.

        The host cannot run ahead of such a call, so its time shows. Tensors like earlier ones are not checked again.
        """
        indices, weights, per_rank, per_expert, membership = others
        parts = x if isinstance(x, tuple) else (x,)
        key: object = None
        with contextlib.suppress(AttributeError, KeyError):  # Arguments that are no tensors, or new shapes.
            key = parts is x, *[t if t is None else (t.shape, t.dtype, t.device, t.layout) for t in (*parts, *others)]
            signature = self._plans[key]
            return Payload(parts[0], indices, weights, *parts[1:]), Layout(per_rank, per_expert, membership), signature

        self._admit(payload := arguments.dispatch_payload(x, indices, weights))
        layout = arguments.dispatch_layout(payload.rows, self.group_size, per_rank, per_expert, membership)
        signature = arguments.signature(Operation.DISPATCH, payload, len(layout.per_expert))
        return payload, layout, self._remember(key, signature)

    def _admit(self, payload: Payload) -> None:
        """Checks that this buffer can carry such rows."""
        self._backend.accept("x", payload.rows.device)
        arguments.check_room(
            "num_nvl_bytes", self.num_nvl_bytes, payload, self.group_size, "Config.get_nvl_buffer_size_hint"
        )

    def _dispatch_again(
        self, payload: Payload, handle: object, config: Config | None, previous_event: object, async_finish: bool
    ) -> tuple[Payload, EventOverlap]:
        backend, device = self._backend, payload.rows.device
        route = route_in(handle, self._id, device)
        if payload.indices is not None:
            raise ValueError("topk_idx and topk_weights were given; with a handle they must be None")
        arguments.check_same_tokens(payload.rows, route)
        call = Call(arguments.signature(Operation.CACHED_DISPATCH, payload), self._num_sms(config))

        with self._scheduler.turn(device, previous_event, async_finish) as turn:
            aligned = arguments.aligned_payload(payload)
            with backend.communicating("dispatch"):
                out = backend.normal.scatter(call, route, aligned)
            turn.tensors += [payload, route.tensors(), out]
        return out, turn.event

    def _handle(self, route: Route, layout: Layout) -> Handle:
        prefix, source_tokens = route.rank_prefix, route.source_tokens[: route.rows]
        return Handle(prefix, route, prefix.select(1, self.rank), source_tokens, layout.membership, self._id)

    def _num_sms(self, config: object) -> int:
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"config is a {type(config).__name__}; it must be a deep_ep.Config or None")
        return min(checks.integer("num_sms", (config or self).num_sms), limits.MAX_ROWS)
