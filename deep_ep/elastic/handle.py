"""The handle of `ElasticBuffer`."""

from __future__ import annotations

import torch

from deep_ep._backends.base import Route
from deep_ep._common import checks, limits
from deep_ep._plan.arguments import HeldRoute
from deep_ep._plan.elastic import expanded_rows


class EPHandle:
    """What `ElasticBuffer.dispatch` returns for `combine`, and for later dispatches along the same route.

    Its tensors are int32 on the device, and are valid once the dispatch has finished.

    Attributes:
        psum_num_recv_tokens_per_scaleup_rank: `[ranks]`: the tokens received up to and including each source.
        psum_num_recv_tokens_per_expert: `[local experts]`. Compact: the running total of the aligned counts. Expanded:
            each expert's first row plus its true count.
        num_unaligned_recv_tokens_per_expert: `[local experts]`: the true counts.
        num_recv_tokens_per_expert_list: The aligned counts; empty without `do_cpu_sync`.
        recv_src_metadata: `[num_recv_tokens, 2 + top-k]`. Column 0 is source rank x `num_max_tokens_per_rank` + token.
            Column 1 is source rank x top-k + the token's first top-k column with a local expert. The others have the
            expanded row of each top-k column, or -1. An expanded combine sends the rows that this names when it runs,
            so the caller may change them. A token may name rows in any columns, but no more than it has local experts.
        num_recv_tokens, num_expanded_tokens: The rows of compact and of expanded results.
    """

    def __init__(self, buffer_id: object, route: Route, num_experts: int, num_sms: int) -> None:
        groups = route.groups
        assert groups is not None
        grouping = groups.grouping
        self._held, self._groups = HeldRoute(route, buffer_id), groups
        self.topk_idx = grouping.indices
        self.do_expand = grouping.expanded
        self.num_experts = num_experts
        self.expert_alignment = alignment = grouping.alignment
        self.num_max_tokens_per_rank = grouping.tokens_per_rank
        self.num_sms = num_sms

        self.psum_num_recv_tokens_per_scaleup_rank = groups.source_prefix
        self.psum_num_recv_tokens_per_expert = groups.prefix
        self.num_unaligned_recv_tokens_per_expert = groups.counts
        self.num_recv_tokens_per_expert_list = [limits.round_up(count, alignment) for count in route.per_expert]
        self.num_recv_tokens = route.rows
        self.num_expanded_tokens = expanded_rows(route)

    @property
    def recv_src_metadata(self) -> torch.Tensor:
        return self._groups.metadata

    @recv_src_metadata.setter
    def recv_src_metadata(self, value: torch.Tensor) -> None:
        old = self._groups.metadata
        self._groups.metadata = checks.tensor(
            "recv_src_metadata", value, old.shape, (old.dtype,), old.device
        ).contiguous()


def route_in(handle: object) -> HeldRoute:
    if not isinstance(handle, EPHandle):
        raise TypeError(f"handle is a {type(handle).__name__}; it must be the EPHandle of a dispatch")
    return handle._held
