"""Every launch fits every supported GPU, which can be checked without having one."""

import hypothesis
import pytest
from hypothesis import strategies as st

from benchmarks import network_model
from deep_ep._backends.native import loader
from deep_ep._common import limits

GPUS = {"sm80": (108, 163 << 10, 40 << 20), "sm86": (82, 99 << 10, 6 << 20), "sm90": (132, 227 << 10, 50 << 20)}


@pytest.fixture(scope="module", params=["core", "nvshmem"])
def module(request):
    if request.param == "nvshmem" and not loader.nvshmem_package():
        pytest.skip("needs the nvshmem module")
    return getattr(loader, request.param)()


def payload(*row_bytes):
    return [(0, size, 4, size) for size in row_bytes]


@pytest.mark.parametrize("gpu", GPUS)
@hypothesis.seed(1)
@hypothesis.settings(max_examples=400, deadline=None, database=None)
@hypothesis.given(
    vectors=st.integers(1, 1100) | st.integers(1, limits.MAX_HIDDEN),
    topk=st.integers(0, limits.MAX_TOPK),
    scales=st.integers(0, limits.MAX_SCALE_COLUMNS),
    ranks=st.integers(1, loader.MAX_NODE_RANKS),
)
def test_launches_fit_even_the_smallest_buffer(module, gpu, vectors, topk, scales, ranks):
    row_bytes = 16 * vectors
    device = module.Limits(*GPUS[gpu], blocks=1)
    for_dispatch, for_combine = (
        limits.min_nvl_bytes(row_bytes, scales, ranks),
        limits.min_nvl_bytes(row_bytes, 0, ranks),
    )
    dispatch = module.dispatch_geometry(
        payload(row_bytes, 8 * topk, 4 * topk, 4 * scales), module.RowForm.EXPANDED, 32, 1, for_dispatch, device
    )
    combine = module.combine_geometry(payload(row_bytes, 0, 4 * topk, 0), ranks, 32, for_combine, device)

    for geometry, window in ((dispatch, for_dispatch), (combine, for_combine)):
        assert geometry.shared_bytes + 384 <= device.shared_bytes and geometry.threads <= 1024
        assert 0 < geometry.slots * geometry.slot_bytes <= window
        assert (
            (geometry.chunks_per_row - 1) * geometry.chunk_bytes
            < row_bytes
            <= geometry.chunks_per_row * geometry.chunk_bytes
        )
        assert geometry.chunk_bytes <= 16 << 10 and 0 < geometry.link_bytes <= 4 << 20
        assert geometry.span in (1, 2, 4, 8, 16, 32, 64) and (geometry.span == 1 or geometry.link_slots >= 4)
    assert dispatch.stages >= 2  # One stage for a producer, and one for a consumer.
    assert min(combine.roles.values()) >= 1 and combine.roles["reducers"] * 2048 >= combine.chunk_bytes
    assert combine.roles["depth"] >= 2  # One of them can be the spare stage.


@hypothesis.seed(2)
@hypothesis.settings(max_examples=300, deadline=None, database=None)
@hypothesis.given(
    ranks=st.integers(1, loader.MAX_RANKS),
    capacity=st.integers(1, limits.MAX_CAPACITY),
    hidden=(st.integers(1, 100) | st.integers(1, limits.MAX_HIDDEN // 8)).map(lambda vectors: 8 * vectors),
    local_experts=st.integers(1, limits.MAX_LOCAL_EXPERTS),
)
def test_the_size_hint_is_what_the_kernels_need(module, ranks, capacity, hidden, local_experts):
    needed = module.region_bytes_needed(ranks, capacity, hidden, local_experts)
    assert limits.min_rdma_bytes(capacity, hidden, ranks, ranks * local_experts, module.across_nodes) == needed
    if module.across_nodes or ranks <= loader.MAX_NODE_RANKS:
        experts = module.Experts(local_experts, limits.MAX_TOPK, True)
        shape = module.Shape(ranks, capacity, hidden, experts, module.Element.BFLOAT16, module.Cast.NONE)
        assert module.region_holds(needed, shape) and not module.region_holds(8192, shape)


@pytest.mark.parametrize("module", ["nvshmem"], indirect=True)
def test_by_the_model_bytes_limit_normal_mode(module):
    options = network_model.parse([])
    for ranks in (16, 32, 64, 128, 256):
        calls = network_model.calls_of(ranks, options)
        assert all(calls[name].operations / 1.5e6 < calls[name].bytes / 50e9 for name in ("dispatch", "combine"))


@pytest.mark.parametrize("module", ["nvshmem"], indirect=True)
@hypothesis.seed(3)
@hypothesis.settings(max_examples=100, deadline=None, database=None)
@hypothesis.given(sizes=st.lists(st.integers(4, 16), min_size=1, max_size=8), order=st.randoms(use_true_random=True))
def test_gateways_share_the_sources_evenly(module, sizes, order):
    node_of = [node for node, size in enumerate(sizes) for _ in range(size)]
    order.shuffle(node_of)
    nodes, members = (
        module.Nodes(node_of),
        [[r for r, n in enumerate(node_of) if n == node] for node in range(len(sizes))],
    )
    for node, ranks in enumerate(members):
        gateways = [nodes.gateway(source, node) for source in range(len(node_of))]
        links = [gateways.count(rank) for rank in ranks]
        assert [gateways[rank] for rank in ranks] == ranks and sum(links) == len(node_of)
        assert max(links) - min(links) <= 1 and max(links) <= nodes.most_links


@pytest.mark.parametrize("module", ["nvshmem"], indirect=True)
def test_between_equal_nodes_a_token_keeps_its_local_rank(module):
    nodes = module.Nodes([rank // 8 for rank in range(256)])
    assert all(nodes.gateway(source, node) == 8 * node + source % 8 for source in range(256) for node in range(32))
