"""With `enable_shrink`, low-latency mode goes on without some ranks, and takes them back."""

import os
import time

import pytest
import torch

from tests.low_latency_cases import Step, clean, make_buffer, mask_of
from tests.pool import Pool, on_ranks

LIMIT = 1.0


def shrinking_buffer(rank, timeout=LIMIT):
    Step(rank).run(make_buffer(rank))  # Warm up, so that no rank is slow for other reasons.
    return make_buffer(rank, enable_shrink=True, timeout=timeout)


def zero_the_region(rank, buffer):
    buffer.check()
    rank.barrier()
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    buffer.check()
    rank.barrier()


def clean_together(rank, buffer):
    buffer.low_latency_clean_mask_buffer()
    rank.barrier()
    clean(buffer)


@pytest.mark.parametrize("rejoin", [clean_together, zero_the_region])
@on_ranks(4)
def test_a_masked_rank_is_skipped_and_can_rejoin(rank, rejoin):
    buffer = make_buffer(rank, enable_shrink=True)
    for absent in (1, 3):
        assert mask_of(rank, buffer) == set()
        buffer.low_latency_update_mask_buffer(absent, True)
        assert mask_of(rank, buffer) == {absent}
        for seed in range(2 if rank.index != absent else 0):
            Step(rank, seed=seed).run(buffer, without=[absent])
        rejoin(rank, buffer)
        Step(rank, seed=5).run(buffer)


@on_ranks(4)
def test_ranks_that_keep_calling_rejoin_by_unmasking_alone(rank):
    buffer = make_buffer(rank, enable_shrink=True)
    other_half = [peer for peer in range(rank.size) if peer % 2 != rank.index % 2]
    for seed, masked in enumerate([False, True, True, False, True, False]):
        for peer in other_half:
            buffer.low_latency_update_mask_buffer(peer, masked)
        Step(rank, seed=seed).run(buffer, without=other_half if masked else ())
        rank.barrier()


@on_ranks(2)
def test_a_rank_unmasked_after_the_dispatch_has_nothing_to_add(rank):
    buffer, peer = make_buffer(rank, enable_shrink=True), rank.index ^ 1
    for seed in range(3):
        Step(rank, seed=seed).run(buffer)  # Leaves rows in every phase.
    rank.barrier()
    buffer.low_latency_update_mask_buffer(peer, True)
    step = Step(rank, seed=9)
    handle = step.dispatch(buffer, without=[peer])
    buffer.low_latency_update_mask_buffer(peer, False)
    step.combine(buffer, handle, without=[peer])


@pytest.mark.parametrize("stops_before", ["dispatch", "combine", "clean"])
@on_ranks(3)
def test_a_rank_that_times_out_is_masked(rank, stops_before):
    buffer, step = shrinking_buffer(rank), Step(rank)
    if stops_before == "combine":
        handle, arguments = step.dispatch(buffer), step.combine_arguments()
    rank.barrier()

    if rank.index != 1:
        start = time.monotonic()
        if stops_before == "combine":
            step.check_combined(buffer.low_latency_combine(**arguments, handle=handle)[0], without=[1])
        elif stops_before == "clean":
            clean(buffer)
        for seed in range(4):
            Step(rank, seed=seed).run(buffer, without=[1])
        assert mask_of(rank, buffer) == {1}
        took = time.monotonic() - start
        assert LIMIT < took < LIMIT + 2, f"{took:.2f} s, though only the first call should wait"
    clean_together(rank, buffer)
    for seed in range(10):  # Far enough to meet any message that was left over.
        Step(rank, seed=seed).run(buffer)


def go_on_after_an_exit(rank):
    buffer = shrinking_buffer(rank)
    Step(rank).run(buffer)
    rank.barrier()
    if rank.index == 2:
        os._exit(0)
    for seed in range(3):
        Step(rank, seed=seed).run(buffer, without=[2])
    assert mask_of(rank, buffer) == {2}


def test_a_rank_that_exits_is_masked(platform):
    with Pool(3) as pool:
        pool.run(go_on_after_an_exit, 3, platform, may_exit=[2])


@pytest.mark.platforms("collective", "native", "nvshmem")  # The strict network would hold back the eviction.
@on_ranks(2, exactly=True)
def test_a_masked_rank_that_is_still_alive_writes_nothing(rank):
    buffer, step = shrinking_buffer(rank), Step(rank)
    handle, arguments = step.dispatch(buffer), step.combine_arguments()
    rank.barrier()
    if rank.index == 0:
        buffer.low_latency_update_mask_buffer(1, True)
        step.check_combined(buffer.low_latency_combine(**arguments, handle=handle)[0], without=[1])
        region = buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True)
        before = region.clone()
        buffer.check()
    rank.barrier()
    if rank.index == 1:
        step.check_combined(buffer.low_latency_combine(**arguments, handle=handle)[0], without=[0])
        assert mask_of(rank, buffer) == {0}
    rank.barrier()
    if rank.index == 0:
        assert (region != before)[65536:].sum() == 0  # The first bytes hold the low-latency state.
        Step(rank, seed=1).run(buffer, without=[1])
