"""Every launch fits every supported GPU, which can be checked without having one."""

import hypothesis
import pytest
from hypothesis import strategies as st

from deep_ep import limits
from deep_ep.backends.native import loader

GPUS = {"sm80": (108, 163 << 10, 40 << 20), "sm86": (82, 99 << 10, 6 << 20), "sm90": (132, 227 << 10, 50 << 20)}


def payload(*row_bytes):
    core = loader.core()
    return core.Payload(*(core.Matrix(0, size, 4, size) for size in row_bytes))


@pytest.mark.parametrize("gpu", GPUS)
@hypothesis.seed(1)
@hypothesis.settings(max_examples=400, deadline=None, database=None)
@hypothesis.given(
    vectors=st.integers(1, 1100) | st.integers(1, limits.MAX_HIDDEN),
    topk=st.integers(0, limits.MAX_TOPK),
    scales=st.integers(0, limits.MAX_SCALE_COLUMNS),
    ranks=st.integers(1, loader.MAX_NODE_RANKS),
)
def test_launches_fit_even_the_smallest_buffer(gpu, vectors, topk, scales, ranks):
    core, row_bytes = loader.core(), 16 * vectors
    device = core.Limits(*GPUS[gpu], blocks=1)
    for_dispatch, for_combine = (
        limits.min_nvl_bytes(row_bytes, scales, ranks),
        limits.min_nvl_bytes(row_bytes, 0, ranks),
    )
    dispatch = core.dispatch_geometry(payload(row_bytes, 8 * topk, 4 * topk, 4 * scales), 1, 1, for_dispatch, device)
    combine = core.combine_geometry(payload(row_bytes, 0, 4 * topk, 0), ranks, 1, for_combine, device)

    for geometry, window in ((dispatch, for_dispatch), (combine, for_combine)):
        assert geometry.shared_bytes + 384 <= device.shared_bytes and geometry.threads <= 1024
        assert 0 < geometry.slots * geometry.slot_bytes <= window
        assert (geometry.pieces - 1) * geometry.piece_bytes < row_bytes <= geometry.pieces * geometry.piece_bytes
        assert geometry.piece_bytes <= 16 << 10
    assert dispatch.stages >= 2  # A stager and a puller.
    assert min(combine.crew.values()) >= 1 and combine.crew["summers"] * 2048 >= combine.piece_bytes


@hypothesis.seed(2)
@hypothesis.settings(max_examples=300, deadline=None, database=None)
@hypothesis.given(
    ranks=st.integers(1, loader.MAX_NODE_RANKS),
    capacity=st.integers(1, limits.MAX_CAPACITY),
    hidden=st.integers(1, limits.MAX_HIDDEN // 8).map(lambda vectors: 8 * vectors),
    local_experts=st.integers(1, limits.MAX_LOCAL_EXPERTS),
)
def test_the_size_hint_is_what_the_kernels_need(ranks, capacity, hidden, local_experts):
    needed = loader.core().region_bytes_needed(ranks, capacity, hidden, local_experts)
    assert limits.min_rdma_bytes(capacity, hidden, ranks, ranks * local_experts, False) == needed
