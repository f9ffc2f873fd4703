"""The handle of `ElasticBuffer`."""

from __future__ import annotations

import torch

from deep_ep._backends.normal import Route
from deep_ep._common import checks, torch_private
from deep_ep._common.buffer_id import BufferId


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
            The caller may also assign a tensor with fewer rows, such as a slice. The tokens past its end name no rows.
        num_recv_tokens, num_expanded_tokens: The rows of compact and of expanded results.
    """

    # In DeepEP these describe its own forwarding between nodes, and are None on one node.
    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(self, buffer_id: BufferId, route: Route, num_experts: int, num_sms: int) -> None:
        """Only a dispatch makes a handle. The route itself says which buffer that was."""
        grouping = route.shape.grouping
        assert grouping is not None
        self._route, self.topk_idx, self._topk_version = route, route.indices, torch_private.version_of(route.indices)
        self.num_max_tokens_per_rank, self.expert_alignment, self.do_expand = grouping[:3]
        self.num_experts, self.num_sms = num_experts, num_sms

        self.psum_num_recv_tokens_per_scaleup_rank = route.source_prefix
        self.psum_num_recv_tokens_per_expert = route.prefix
        self.num_unaligned_recv_tokens_per_expert = route.counts
        self.num_recv_tokens_per_expert_list = grouping.aligned(route.per_expert)
        self.num_recv_tokens, self.num_expanded_tokens = route.rows, route.expanded_rows()

    @property
    def recv_src_metadata(self) -> torch.Tensor:
        return self._route.metadata

    @recv_src_metadata.setter
    def recv_src_metadata(self, value: torch.Tensor) -> None:
        rows, topk, device = self._route.rows, self._route.shape.topk, self._route.shape.device
        metadata = checks.tensor("recv_src_metadata", value, ("rows", 2 + topk), (torch.int32,), device)
        if len(metadata) > rows:
            raise ValueError(f"recv_src_metadata has {len(metadata)} rows; it must have at most {rows}")
        self._route.metadata = metadata.contiguous()

    @property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        """`[tokens, top-k]`: each token's position among this rank's tokens for the rank that a column names.

        It is set in a token's first column for each rank, and -1 in the others. It is computed whenever it is read.
        """
        ranks, indices = self.psum_num_recv_tokens_per_scaleup_rank.size(0), self.topk_idx.long()
        is_expert = (indices >= 0) & (indices < self.num_experts)
        targets = torch.where(is_expert, indices // (self.num_experts // ranks), ranks)  # An extra rank means none.
        goes_to = targets.new_zeros(len(targets), ranks + 1).scatter_(1, targets, 1)
        is_first = ~(targets[:, :, None] == targets[:, None]).tril(-1).any(2)
        return torch.where(is_expert & is_first, goes_to.cumsum(0).gather(1, targets) - 1, -1).int()


def route_in(handle: object) -> Route:
    if not isinstance(handle, EPHandle):
        raise TypeError(f"handle is a {type(handle).__name__}; it must be the EPHandle of a dispatch")
    return handle._route
