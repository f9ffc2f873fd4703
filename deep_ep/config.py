"""`Config`, which has DeepEP's tuning arguments and its hints for buffer sizes."""

from __future__ import annotations

import dataclasses

from deep_ep._common import checks, limits

# The kernels keep their rings within a part of the L2 cache, so on today's GPUs more than this would go unused.
_USEFUL_BYTES = 32 << 20
_RANKS_PER_NODE = 8


@dataclasses.dataclass(unsafe_hash=True)  # Hashable, because DeepEP's `Config` can be a dictionary key.
class Config:
    """How a dispatch or combine runs.

    `num_sms` is the only field with an effect: how many SMs the call may occupy. It may differ between ranks, and
    between calls on one handle. The chunk sizes are accepted for compatibility with DeepEP; the kernels size their own
    rings.
    """

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.integer(name, value)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """A `num_nvl_bytes` that runs rows of this size at full speed, however many there are."""
        row_bytes, ranks = checks.integer("hidden_bytes", hidden_bytes), checks.integer("num_ranks", num_ranks, 1)
        return max(_USEFUL_BYTES, limits.min_nvl_bytes(row_bytes, limits.MAX_SCALE_COLUMNS, ranks))

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The `num_rdma_bytes` for normal mode: 0 for up to 8 ranks, which callers take to be one node."""
        size = self.get_nvl_buffer_size_hint(hidden_bytes, num_ranks)
        return size if num_ranks > _RANKS_PER_NODE else 0
