"""`HybridEPBuffer`'s signatures. `_plan` does the work."""

from __future__ import annotations

from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from deep_ep._backends.base import Options
from deep_ep._common import checks, limits
from deep_ep._common.nodes import position
from deep_ep._common.torch_private import never_compiled
from deep_ep._plan import routing_maps
from deep_ep._plan.hybrid import (
    MAX_EXPERTS,
    SIGNED_TYPES,
    HybridCalls,
    HybridHandle,
    Permuted,
    Sizes,
    Tokens,
    optional_size,
)
from deep_ep._runtime.endpoint import Endpoint
from deep_ep.elastic import BufferBase, ElasticBuffer
from deep_ep.hybrid_ep_buffer.sizes import Configurer, HybridEpConfigInstance

_DEFAULT_SMS = 32  # Its calls are on the caller's stream, so nothing is meant to run beside them.


class HybridEPBuffer(BufferBase):
    """Gives each local expert its rows, ready for a grouped GEMM, and brings the results back.

    All ranks of the group construct it together, and then make the same calls in the same order. A call is ordered on
    the current stream, as a torch operator is. The buffer is freed with its last reference.
    """

    @never_compiled
    def __init__(
        self,
        group: dist.ProcessGroup,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
        *,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """
        Args:
            group: A gloo or NCCL process group. On GPUs, the buffer belongs to the current device.
            hidden_dim, max_num_of_tokens_per_rank: First guesses. Calls may have any sizes.
            num_local_experts: The default of `num_of_experts_per_rank`.
            num_sms_dispatch_api, num_sms_combine_api: The SMs that move rows between ranks, by default 32.
            backend, timeout: As for `Buffer`.

        The other arguments have no effect.
        """
        self._local_experts = checks.integer("num_local_experts", num_local_experts, 1, limits.MAX_LOCAL_EXPERTS)
        sizes = HybridEpConfigInstance(
            checks.integer("hidden_dim", hidden_dim, 0, limits.MAX_HIDDEN),
            checks.integer("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank),
            self._local_experts,
        )
        dispatch_sms = optional_size("num_sms_dispatch_api", num_sms_dispatch_api) or _DEFAULT_SMS
        combine_sms = optional_size("num_sms_combine_api", num_sms_combine_api) or _DEFAULT_SMS
        options = Options(ElasticBuffer.get_buffer_size_hint(group, 0, 0))
        super().__init__(endpoint := Endpoint(group, options, False, backend, timeout))
        self._calls = HybridCalls(endpoint, dispatch_sms, combine_sms)

        self.group, self.configurer, self.use_fp8 = group, Configurer(sizes), use_fp8
        self.node_rank, self.local_rank = position(endpoint.id.node_of, self.rank)
        self.num_of_nodes = max(endpoint.id.node_of) + 1
        self.num_of_hybrid_ep_ranks_per_nvlink_domain = endpoint.id.node_of.count(self.node_rank)

    @never_compiled
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | Tensor | None = None,
        pad_multiple: int | None = None,
        num_of_tokens_per_rank: int | None = None,
        handle: HybridHandle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> Permuted:
        """Returns a row for each pair of a token and a local expert, ordered by expert, source rank and token.

        Args:
            hidden: `[tokens, hidden]`. Ranks may have any numbers of tokens.
            routing_map: bool `[tokens, experts]`. A token may name any number of experts.
            topk_idx: In its place, signed integers `[tokens, top-k]`; -1 is no expert. If both are given, the map
                decides.
            probs: fp32 `[tokens, experts]`, to travel with the tokens.
            topk_weights: In its place with `topk_idx`, fp32 `[tokens, top-k]`.
            num_of_experts_per_rank: By default the constructor's `num_local_experts`.
            num_of_experts: That times the number of ranks.
            scaling_factor: fp32 or int32 `[tokens, groups]`, for a `hidden` of one-byte values.
            pad_multiple: Rounds up each expert's number of rows. The padding is zero.
            non_blocking: The host does not wait, so a CUDA graph can capture the call. The results then have
                `num_permuted_tokens` rows, a multiple of `pad_multiple`. Rows that do not fit are dropped, the last
                expert's first, and `handle[-1]` becomes 1. The rows past the last expert are undefined.
            use_host_meta: If given, the opposite of `non_blocking`.
            handle: From an earlier call, to send the same pairs to the same rows without a wait. It replaces the
                routing and `pad_multiple`. `num_permuted_tokens` is then the number of rows to return, even if that
                cuts some off; the counts and the flag stay those of the first call, and a combine needs that call's
                number of rows. A blocking call without a handle ignores that argument.

        The other arguments have no effect.

        Returns:
            The rows; each row's probability, or None; their scales, or None; each local expert's padded number of rows,
            as int64, on the CPU unless the call is non-blocking; the handle, which is a tuple.
        """
        given = Tokens(hidden, scaling_factor, routing_map, probs, topk_idx, topk_weights)
        rows = optional_size("num_permuted_tokens", num_permuted_tokens)
        if handle is not None:
            return self._endpoint.finish(self._calls.cached_dispatch(given, _checked_handle(handle), rows))

        local = self._local_experts if num_of_experts_per_rank is None else num_of_experts_per_rank
        waits = not non_blocking if use_host_meta is None else bool(use_host_meta)
        results = self._calls.dispatch(
            given, Sizes(local, num_of_experts, pad_multiple, not waits, None if waits else rows)
        )
        self.configurer.buffer_config.grow(
            hidden_dim=hidden.size(1), max_num_of_tokens_per_rank=len(hidden), num_of_experts_per_rank=len(results[3])
        )
        return self._endpoint.finish(results)

    @never_compiled
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: HybridHandle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        non_blocking: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the sum of each token's rows, without weighting them. The host does not wait.

        Each rank adds up its own rows of a token in fp32 and rounds the sum. Those sums are then added in the same way.

        Args:
            hidden: bf16, fp16 or fp32 rows, in the layout of the handle's dispatch. Unused rows are ignored.
            probs: fp32, one for each row. They are carried, and not multiplied in.

        The other arguments have no effect.

        Returns:
            `[tokens, hidden]`; the probabilities as `[tokens, experts]`, with 0 where there is no row, or None.
        """
        return self._endpoint.finish(self._calls.combine(hidden, probs, _checked_handle(handle)))

    def dispatch(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """DeepEP's calls without a permutation are not provided."""
        raise NotImplementedError(
            "HybridEPBuffer has only dispatch_with_permute and combine_with_unpermute. For one row for each token, use "
            "ElasticBuffer or Buffer"
        )

    combine = dispatch


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Returns the `routing_map` and `probs` for top-k indices and weights, and skips any index that is no expert."""
    checks.tensor("topk_idx", topk_idx, (num_of_tokens, "top-k"), SIGNED_TYPES)
    if topk_weights is not None:
        checks.tensor("topk_weights", topk_weights, topk_idx.shape, None, topk_idx.device)
    experts = checks.integer("num_of_experts", num_of_experts, 1, MAX_EXPERTS)
    return routing_maps.from_indices(topk_idx, topk_weights, experts)


def _checked_handle(handle: object) -> HybridHandle:
    if not isinstance(handle, HybridHandle):
        found = "None" if handle is None else f"a {type(handle).__name__}"
        raise TypeError(f"handle is {found}; it must be the fifth of the results that dispatch_with_permute returns")
    return handle
