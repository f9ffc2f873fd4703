"""Groups that the platforms of the other tests do not cover."""

import os
from unittest import mock

import pytest

from deep_ep import Config, PeerTimeoutError
from tests.cases import ROUTINGS, Case, Inputs, dispatch, round_trip
from tests.low_latency_cases import Step, clean, make_buffer, mask_of
from tests.pool import MIB, Platform, Pool, on_ranks

pytestmark = pytest.mark.platforms("nvshmem_2x4", "strict")


def both_modes(rank, buffer):
    for seed, routing in enumerate(ROUTINGS):
        round_trip(rank, buffer, Case((70, 33, 0), 1032, topk=8, routing=routing, seed=seed), biases=seed % 3)
        Step(rank, Case((40, 0, 17), 512, topk=5, routing=routing, seed=seed)).run(buffer)


@pytest.mark.parametrize(
    "node_of",
    [[0, 0, 0, 1, 1, 1, 2, 2], [0, 1, 0, 2, 1, 0, 0, 0], [0, 1, 1, 1, 1, 1, 1, 1], [0] * 8],
    ids=["uneven", "interleaved", "one_alone", "one_node"],
)
@on_ranks(8)
def test_nodes_of_any_shape(rank, node_of):
    rank.node_of = node_of[: rank.size]
    with mock.patch("deep_ep._bootstrap.topology.find_nodes", lambda *_: rank.node_of):
        buffer = make_buffer(rank, num_nvl_bytes=MIB)
    both_modes(rank, buffer)
    round_trip(rank, buffer, Case(tokens=(9000, 100), hidden=8, routing="sparse"))  # Three rounds of bitmaps.


@on_ranks(8)
def test_gpus_that_cannot_map_each_other_are_nodes_of_their_own(rank):
    on_first = rank.node_of.count(0)
    with mock.patch("deep_ep._bootstrap.nvshmem.heap.Heap.maps", lambda *_: rank.index != 1):
        buffer = make_buffer(rank, num_nvl_bytes=MIB)
    rank.node_of = [min(peer, on_first) for peer in range(rank.size)]
    both_modes(rank, buffer)


@on_ranks(8)
def test_low_latency_mode_without_nvlink(rank):
    buffer = make_buffer(rank, num_nvl_bytes=MIB, allow_nvlink_for_low_latency_mode=False, enable_shrink=True)
    both_modes(rank, buffer)
    for masked in (True, False):
        buffer.low_latency_update_mask_buffer(rank.index ^ 1, masked)
        Step(rank, seed=masked).run(buffer, without=[rank.index ^ 1] * masked)
    clean(buffer)
    Step(rank).run(buffer)


@on_ranks(8)
def test_several_nodes_choose_nvshmem_unasked(rank):
    assert rank.buffer(backend="auto").backend == "nvshmem"
    with mock.patch.dict(os.environ, DEEP_EP_RANKS_PER_NODE=str(rank.size)):
        assert rank.buffer(backend="auto", allow_nvlink_for_low_latency_mode=False).backend == "cuda"


def smoke(rank):
    """Checks a large group. With more than 32 ranks, the last rank is in a second rank block."""
    last, few = rank.size - 1, Case(tokens=(9, 0, 4), hidden=512, topk=8, local_experts=2)
    buffer = make_buffer(rank, 9, local_experts=2, num_nvl_bytes=MIB, enable_shrink=True, timeout=100)
    round_trip(rank, buffer, few, Config(2), biases=1)
    Step(rank, few, 9).run(buffer)
    buffer.low_latency_update_mask_buffer(last, True)
    assert mask_of(rank, buffer) == {last}
    if rank.index != last:
        Step(rank, few, 9, "plain").run(buffer, without=[last])
    buffer.low_latency_clean_mask_buffer()
    rank.barrier()
    clean(buffer)
    Step(rank, few, 9).run(buffer)

    rank.barrier()
    buffer = rank.buffer(timeout=4)
    if rank.index != last:
        with pytest.raises(PeerTimeoutError) as caught:
            dispatch(buffer, Inputs(rank, few))
        assert caught.value.ranks == (last,)
    rank.barrier()


@pytest.mark.platforms("nvshmem_2x4")
@pytest.mark.parametrize(("ranks", "ranks_per_node"), [(16, 8), (35, 7)], ids=["16_ranks", "35_ranks"])
def test_large_groups(pool, platform, ranks, ranks_per_node):
    pool.stop()
    with Pool(ranks, lambda rank: {"NVSHMEM_CUMEM_GRANULARITY": str(64 * MIB)}) as own:
        own.run(
            smoke, ranks, Platform("nvshmem", "cuda", ranks // ranks_per_node, ranks_per_node, puts_are_copies=False)
        )
