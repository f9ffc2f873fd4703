"""The sizes that a call may have. They are the same on every backend, so what runs on a laptop runs on a cluster."""

MAX_HIDDEN = 65536
MAX_TOPK = 32
MAX_LOCAL_EXPERTS = 1024
MAX_SCALE_COLUMNS = 2048
MAX_ROWS = 2_000_000_000  # Bounds tokens x ranks. Row numbers are int32, and this leaves room to round them up.
MAX_CAPACITY = 65536  # The most tokens on one rank in low-latency mode.
MAX_ALIGNMENT = 65536  # The largest `expert_alignment` in ElasticBuffer.
MAX_BUFFER_BYTES = 2**40
# A rank that is itself waiting for another sends this many heartbeats in each time-out. While they arrive, its peers
# keep waiting for it, but for no more than MAX_TIMEOUTS time-outs in all. csrc/kernels/heartbeat.cuh has both numbers.
HEARTBEATS_PER_TIMEOUT = 16
MAX_TIMEOUTS = 3
ROW_ALIGNMENT = 16  # The size and the address of a row are multiples of this many bytes.
EXPERT_ALIGNMENT = 32  # The same for the size of a redundant expert's tensor.

# These repeat constants of the kernels, so that sizes can be checked without a native module.
MAX_CHUNK_BYTES = 16 << 10
_LINE_BYTES = 128
_STATE_BYTES = 8192
_PHASES = 3
_STAGED_SEGMENTS = 32
_MAX_ROUTING_BYTES = MAX_TOPK * (8 + 4)  # An int64 index and an fp32 weight for each top-k column.


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def min_nvl_bytes(row_bytes: int, scale_columns: int, ranks: int) -> int:
    """The smallest buffer that can dispatch and combine such rows.

    For each rank, it must hold one chunk of a row together with the token's indices, weights and scales.
    """
    return ranks * round_up(min(row_bytes, MAX_CHUNK_BYTES) + _MAX_ROUTING_BYTES + 4 * scale_columns, _LINE_BYTES)


def min_rdma_bytes(capacity: int, hidden: int, ranks: int, experts: int, across_nodes: bool) -> int:
    """The smallest low-latency region for these sizes and any top-k, as csrc/layout/region.hpp lays it out."""
    counts, records, row = 4 * (experts // ranks + 1), 8 * capacity * MAX_TOPK, 2 * hidden
    headers, messages = ranks * (round_up(counts, _LINE_BYTES) + records), capacity * round_up(row, _LINE_BYTES)
    dispatch, combine = headers + ranks * messages, capacity * MAX_TOPK * row
    staged = ranks * -(-(headers + messages) // _STAGED_SEGMENTS) if across_nodes else 0
    return _STATE_BYTES + _PHASES * round_up(max(dispatch, combine, staged), ranks * _LINE_BYTES)
