"""`ElasticBuffer`'s two calls. They check the arguments, pick the stream, and shape the backend's results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from deep_ep import arguments, checks, limits
from deep_ep.backends.base import Call, Grouping, Payload, Placement
from deep_ep.backends.signature import Operation, Signature
from deep_ep.elastic import weights
from deep_ep.elastic.base import ElasticBase
from deep_ep.elastic.handle import EPHandle, most_expanded_rows, open_handle
from deep_ep.endpoint import Rows
from deep_ep.events import EventHandle, EventOverlap
from deep_ep.streams import Turn, event_in, is_capturing


class ElasticBuffer(ElasticBase):
    """Sends tokens to the ranks that hold their experts, and brings the results back.

    All ranks of the group construct it together, and then make the same calls in the same order.

    Some arguments recur. `num_sms` is how many SMs a call may occupy, or 0 to leave that to the buffer.
    `previous_event` is what it waits for instead of the current stream; it also waits for
    `previous_event_before_epilogue`. With `async_with_compute_stream` the current stream does not wait for the call;
    wait for the returned event before using the results. `allocate_on_comm_stream` and `num_qps` have no effect.
    """

    def dispatch(
        self,
        x: Rows,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]:
        """Sends each token once to every rank that has one of its experts.

        Args:
            x: `[tokens, hidden]` of any dtype, or a pair of one-byte values and their fp32 or int32 scales.
            topk_idx: int64 or int32 `[tokens, top-k]`; -1 is no expert. Ranks hold equal runs of experts, in order.
            topk_weights: fp32 `[tokens, top-k]`, to travel with the tokens.
            cumulative_local_expert_recv_stats: int32 `[local experts]`, to add the counts to.
            num_max_tokens_per_rank: The same on all ranks, but it may vary by call. By default the constructor's.
            expert_alignment: Rounds up the counts, and the first row of each expert in expanded results.
            handle: From an earlier dispatch, to take the same route again. It replaces `topk_idx` and the sizes.
            do_handle_copy: If False the handle keeps `topk_idx` itself, which must then not change.
            do_cpu_sync: If False the host does not wait, so a CUDA graph can capture the call. The results then have
                room for the worst case, and the handle's tensors say how much of it is used.
            do_expand: Gives a row for each of a token's local experts, grouped by expert, and not one for the token.
            do_zero_padding: Zeroes the rows between experts.
            use_tma_aligned_col_major_sf: Returns the scales with strides (1, rows rounded up to 4).

        Returns:
            The rows, in the form of `x`, ordered by source rank and then token; their indices, local to this rank or
            -1, or None if expanded or given a handle; their weights, one for each row if expanded; the handle; the
            event.
        """
        backend, payload = self._backend, arguments.rows_payload(x)
        rows, expand, first = payload.rows, bool(do_expand), handle is None
        backend.accept("x", rows.device)
        sms = self._num_sms(num_sms)
        if handle is None:
            experts = checks.expert_count("num_experts", num_experts, self.group_size)
            grouping = self._grouping(
                rows,
                topk_idx,
                experts,
                num_max_tokens_per_rank,
                expert_alignment,
                expand,
                cumulative_local_expert_recv_stats,
            )
            capacity = self._capacity(grouping, experts, do_cpu_sync in (None, True))
            operation = Operation.EXPANDED_DISPATCH if expand else Operation.COMPACT_DISPATCH
        else:
            route, groups = open_handle(handle, self._id, rows.device)
            grouping, experts = groups.grouping, handle.num_experts
            arguments.check_same_tokens(rows, route)
            if topk_idx is not None:
                raise ValueError("topk_idx was given; with a handle it must be None")
            operation = Operation.CACHED_EXPANDED_DISPATCH if expand else Operation.CACHED_DISPATCH
        if topk_weights is not None:
            checked = checks.tensor("topk_weights", topk_weights, grouping.indices.shape, (torch.float32,), rows.device)
            payload = payload._replace(weights=checked)
        self._check_room(payload, grouping)
        call = Call(_dispatch_signature(operation, payload, grouping, experts), sms)

        with self._turn(rows.device, previous_event, previous_event_before_epilogue, async_with_compute_stream) as turn:
            turn.tensors += [payload, (topk_idx, cumulative_local_expert_recv_stats)]
            aligned = arguments.aligned_payload(payload)
            with backend.communicating("dispatch"):
                if handle is None:
                    indices = _keep(grouping.indices, do_handle_copy)
                    layout = backend.normal.layout(indices, experts, within_call=True)
                    route = backend.normal.route(call, layout, None, capacity, grouping._replace(indices=indices))
                    handle, aligned = (
                        EPHandle(self._id, route, experts, sms),
                        aligned._replace(indices=None if expand else indices),
                    )
                placement = Placement(
                    handle.num_expanded_tokens if expand else None,
                    bool(do_zero_padding),
                    bool(use_tma_aligned_col_major_sf),
                    first,
                )
                out = backend.normal.scatter(call, route, aligned, placement)
            turn.tensors += [route.tensors(), out]
        return (
            arguments.rows_of(out),
            out.indices,
            out.weights.view(-1) if expand and out.weights is not None else out.weights,
            handle,
            turn.event,
        )

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each row to the token that it came from, and adds up each token's rows without weighting them.

        The sum is taken in fp32, biases first, then by rank and within it by column, and is rounded once. Across
        nodes, each node's share of it is taken and rounded first.

        Args:
            x: bf16, fp16 or fp32 rows, in the layout of the handle's dispatch. Expanded, there may be any number:
                `handle.recv_src_metadata` says which count.
            topk_weights: fp32, shaped as that dispatch returns them. They are not multiplied in.
            bias: One or two tensors like the result.

        Returns:
            `[tokens, hidden]`; the weights `[tokens, top-k]`, each from its expert's rank and 0 for no expert, or
            None; the event.
        """
        backend = self._backend
        rows = checks.tensor("x", x, ("rows", "hidden"), arguments.SUMMABLE_TYPES)
        backend.accept("x", rows.device)
        route, groups = open_handle(handle, self._id, rows.device)
        expanded = groups.grouping.expanded
        checks.hidden_size("x", rows.size(1), rows.element_size())
        payload = Payload(rows) if expanded else arguments.combine_payload(rows, route, None)
        given = None if topk_weights is None else weights.check(topk_weights, rows, groups)
        biases = arguments.biases(bias, rows, route.tokens)
        self._check_room(payload, groups.grouping)
        signature = arguments.signature(Operation.EXPANDED_COMBINE if expanded else Operation.COMBINE, payload)
        call = Call(signature._replace(cast=int(given is not None)), self._num_sms(num_sms))

        with self._turn(rows.device, previous_event, previous_event_before_epilogue, async_with_compute_stream) as turn:
            aligned = Payload(
                arguments.aligned_rows(rows), weights=None if given is None else weights.own_columns(given, groups)
            )
            terms = [arguments.aligned_rows(term) for term in biases]
            with backend.communicating("combine"):
                out = backend.normal.reduce(call, route, aligned, terms, expanded)
            turn.tensors += [(rows, given), biases, route.tensors(), out]
        return out.rows, out.weights, turn.event

    def _grouping(
        self,
        rows: torch.Tensor,
        topk_idx: object,
        experts: int,
        most_tokens: object,
        alignment: object,
        expand: bool,
        totals: torch.Tensor | None,
    ) -> Grouping:
        indices = checks.topk_idx(topk_idx, len(rows), rows.device)
        given = self.num_max_tokens_per_rank if most_tokens is None else most_tokens
        tokens_per_rank = checks.integer("num_max_tokens_per_rank", given, 0, limits.MAX_ROWS // self.group_size)
        if len(rows) > tokens_per_rank:
            raise ValueError(
                f"x has {len(rows)} tokens, but num_max_tokens_per_rank is {tokens_per_rank}; "
                "pass the maximum over all ranks"
            )
        checks.optional_target(
            "cumulative_local_expert_recv_stats", totals, experts // self.group_size, torch.int32, rows.device
        )
        unit = 1 if alignment is None else checks.integer("expert_alignment", alignment, 1, limits.MAX_ALIGNMENT)
        return Grouping(indices, tokens_per_rank, unit, expand, totals)

    def _capacity(self, grouping: Grouping, experts: int, host_waits: bool) -> int | None:
        """The compact rows to make room for, unless the host is to wait for their number."""
        tokens, local_experts = self.group_size * grouping.tokens_per_rank, experts // self.group_size
        if (
            rows := most_expanded_rows(tokens, grouping.indices.size(1), local_experts, grouping.alignment)
        ) > limits.MAX_ROWS:
            raise ValueError(
                f"num_max_tokens_per_rank is {grouping.tokens_per_rank}, which could make {rows} expanded rows; "
                f"the most is {limits.MAX_ROWS}"
            )
        if host_waits and is_capturing(grouping.indices.device):
            raise ValueError("do_cpu_sync is not False; in a CUDA graph it must be, since the host cannot wait there")
        return None if host_waits else tokens

    def _check_room(self, payload: Payload, grouping: Grouping) -> None:
        parts = max(self.group_size, grouping.indices.size(1) if grouping.expanded else 0)
        arguments.check_room("num_bytes", self.num_bytes, payload, parts, "ElasticBuffer.get_buffer_size_hint")

    @contextlib.contextmanager
    def _turn(self, device: torch.device, previous: object, also: object, asynchronous: bool) -> Iterator[Turn]:
        second = event_in(also)
        with self._scheduler.turn(device, previous, asynchronous) as turn:
            if second is not None:
                second.current_stream_wait()
            yield turn


def _keep(indices: torch.Tensor, copy: bool) -> torch.Tensor:
    return indices.clone(memory_format=torch.contiguous_format) if copy else indices.contiguous()


def _dispatch_signature(operation: Operation, payload: Payload, grouping: Grouping, experts: int) -> Signature:
    signature = arguments.signature(operation, payload._replace(indices=grouping.indices), experts)
    return signature._replace(
        topk=grouping.indices.size(1), capacity=grouping.tokens_per_rank, cast=int(payload.weights is not None)
    )
