"""What only the kernels have: graphs, races, and failures that come to light later."""

import os
import random
import time
from unittest import mock

import pytest
import torch

from deep_ep import DeepEPError, PeerTimeoutError
from deep_ep._bootstrap import ipc
from tests.cases import Case
from tests.low_latency_cases import Step, clean, make_buffer, mask_of
from tests.pool import on_kernels, on_ranks

pytestmark = on_kernels


class CapturedStep:
    def __init__(self, rank, buffer, capacity, with_combine, **options):
        self.rank, self.capacity = rank, capacity
        step = self.step(0)
        self.static = step.dispatch_arguments(), step.combine_arguments()
        self.graph, self.combined = torch.cuda.CUDAGraph(), None
        with torch.cuda.graph(self.graph):
            self.dispatched = self.finished(buffer.low_latency_dispatch(**self.static[0], **options))
            if with_combine:
                self.combined = self.finished(
                    buffer.low_latency_combine(**self.static[1], handle=self.dispatched[2], **options)
                )

    def step(self, seed):
        return Step(self.rank, Case(self.capacity, 512, routing="sparse", seed=seed), self.capacity)

    @staticmethod
    def finished(result):
        *_, event, hook = result
        with event:
            if hook:
                hook()
        return result

    def replay_and_check(self, seed):
        step = self.step(seed)
        for static, fresh in zip(self.static, (step.dispatch_arguments(), step.combine_arguments()), strict=True):
            for name in {"x", "topk_idx", "topk_weights"} & set(static):
                static[name].copy_(fresh[name])
        self.graph.replay()
        step.check_dispatched(self.dispatched)
        if self.combined:
            step.check_combined(self.combined[0])


@on_ranks(3)
def test_graphs_of_different_capacities_replay_in_any_order(rank):
    buffer = make_buffer(rank)
    Step(rank).run(buffer)
    graphs = [
        CapturedStep(rank, buffer, 40, with_combine=False),
        CapturedStep(rank, buffer, 8, with_combine=True, return_recv_hook=True),
        CapturedStep(rank, buffer, 1, with_combine=True, async_finish=True),
    ]
    for seed, which in enumerate([0, 0, 0, 0, 1, 2, None, 2, 0, 1, 1, None, 0], start=1):
        Step(rank, seed=seed).run(buffer) if which is None else graphs[which].replay_and_check(seed)
    buffer.check()


@on_ranks(4)
def test_a_fast_rank_cannot_overwrite_a_slow_one(rank):
    """Calls are queued back to back with two open at a time, and each rank stalls at other points."""
    buffer, stalls = make_buffer(rank), random.Random(rank.index)
    steps = [Step(rank, seed=seed, form=("fp8", "plain")[seed % 2]) for seed in range(12)]
    arguments = [(step.dispatch_arguments(), step.combine_arguments()) for step in steps]

    def after_a_stall(call, **options):
        torch.cuda._sleep(stalls.choice([0, 0, 1_000_000]))
        return call(**options, return_recv_hook=True)

    dispatched = [after_a_stall(buffer.low_latency_dispatch, **each) for each, _ in arguments]
    combined = [
        after_a_stall(buffer.low_latency_combine, **each, handle=result[2])
        for (_, each), result in zip(arguments, dispatched, strict=True)
    ]
    for step, first, second in zip(steps, dispatched, combined, strict=True):
        second[2]()
        step.check_dispatched(first)
        step.check_combined(second[0])


@on_ranks(3, exactly=True)
def test_all_blocks_agree_on_a_rank_that_arrives_at_the_deadline(rank):
    """Rank 0's delay closes in on the point at which rank 2 gives up. Either outcome is right; a mixture is not."""
    limit = 0.06
    step = Step(rank, Case(128, 2048), 128)
    step.run(make_buffer(rank, 128, 2048))
    buffer, arguments = make_buffer(rank, 128, 2048, enable_shrink=True, timeout=limit), step.dispatch_arguments()
    delay, change, outcomes = limit, limit / 2, set()
    for _ in range(16):
        rank.barrier()
        time.sleep(delay * (rank.index == 0))
        result = buffer.low_latency_dispatch(**arguments)
        masked = mask_of(rank, buffer)
        step.check_dispatched(result, without=masked)

        too_late = torch.tensor(0 in masked and rank.index == 2, device=rank.device).int()
        torch.distributed.all_reduce(too_late, group=rank.group)
        outcomes.add(bool(too_late))
        delay, change = max(delay - change if too_late else delay + change, 0), change * 0.6
        buffer.low_latency_clean_mask_buffer()
        buffer.check()
        rank.barrier()
        clean(buffer)
        buffer.check()
    assert outcomes == {False, True}


@on_ranks(2, exactly=True)
def test_failed_calls_are_poisoned_and_share_one_timeout(rank):
    step = Step(rank)
    step.run(make_buffer(rank))
    buffer, arguments = make_buffer(rank, timeout=0.7), step.combine_arguments()
    if rank.index == 0:
        start = time.monotonic()
        _, counts, handle, _, _ = buffer.low_latency_dispatch(**step.dispatch_arguments())
        outputs = [buffer.low_latency_combine(**arguments, handle=handle)[0] for _ in range(5)]
        with pytest.raises(PeerTimeoutError, match="low_latency_dispatch gave up on rank 1"):
            buffer.check()
        assert time.monotonic() - start < 2
        assert not counts.any() and not handle[1].any() and all(x.isnan().all() for x in outputs)
    rank.barrier()
    if rank.index == 1:
        with pytest.raises(PeerTimeoutError, match="rank 0 gave up on rank 1"):
            step.run(buffer)


@on_ranks(1)
def test_scratch_without_a_clean_is_reported(rank):
    buffer = make_buffer(rank)
    buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True).random_()
    with pytest.raises(DeepEPError, match="call clean_low_latency_buffer"):
        Step(rank).run(buffer)
    clean(buffer)
    Step(rank).run(buffer)


@pytest.mark.needs_peer_access
@on_ranks(8)
def test_a_full_size_step_needs_only_the_hinted_memory(rank):
    make_buffer(rank).destroy()  # The first buffer also loads the kernels, and starts NCCL on an NCCL group.
    torch.cuda.synchronize()
    rank.barrier()
    free = torch.cuda.mem_get_info()[0]
    buffer = make_buffer(rank, 128, 7168, 32)
    taken = free - torch.cuda.mem_get_info()[0]
    rank.barrier()
    if rank.backend == "cuda":
        assert taken <= rank.size * (buffer.num_rdma_bytes + (4 << 20)), (taken, buffer.num_rdma_bytes)
    else:  # NVSHMEM's heap grows in large steps.
        assert buffer._endpoint.backend.window.bytes <= 2 * buffer.num_rdma_bytes + (16 << 20)
    Step(rank, Case(128, 7168, 8, 32), 128).run(buffer)
    torch.cuda.empty_cache()


@pytest.mark.platforms("native")
@pytest.mark.needs_peer_access
@on_ranks(4)
def test_ranks_with_and_without_atomics_on_their_peers(rank):
    """As on PCIe cards, half of them set their flags by a plain store."""
    with mock.patch.object(ipc, "has_peer_atomics", return_value=rank.index % 2 == 0) as asked:
        buffer = make_buffer(rank, enable_shrink=True)
    asked.assert_called_once()
    other_pair = [peer for peer in range(rank.size) if peer // 2 != rank.index // 2]
    for seed, masked in enumerate([False, False, True, False, False]):
        for peer in other_pair:
            buffer.low_latency_update_mask_buffer(peer, masked)
        Step(rank, seed=seed).run(buffer, without=other_pair if masked else ())
        rank.barrier()


@pytest.mark.platforms("native")
@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" in os.environ, reason="under MPS a rank cannot fill the GPU")
@on_ranks(2)
def test_two_buffers_on_two_streams_may_start_in_opposite_orders(rank):
    """At this size a receive has a full block for every SM, so the other buffer's send needs one to be left free."""
    buffers = [make_buffer(rank, 512, 7168, timeout=3) for _ in range(2)]
    steps = [Step(rank, Case(tokens=8, hidden=7168, seed=seed), 512, "plain") for seed in range(2)]
    results = {}
    torch.cuda.synchronize()
    for which in (rank.index, 1 - rank.index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[which] = buffers[which].low_latency_dispatch(**steps[which].dispatch_arguments())
        time.sleep(0.2)  # By then the receive is waiting for the peer, which has started with the other buffer.
    torch.cuda.synchronize()
    for which, result in results.items():
        buffers[which].check()
        steps[which].check_dispatched(result)


@pytest.mark.platforms("native")
@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" in os.environ, reason="under MPS a rank cannot fill the GPU")
@on_ranks(2)
def test_two_buffers_with_two_open_calls_each_may_start_in_opposite_orders(rank):
    """A buffer's second send waits for the peer's first, and has enough tokens for two blocks on every SM."""
    buffers = [make_buffer(rank, 512, 7168, timeout=3) for _ in range(2)]
    step, streams = Step(rank, Case(tokens=512, hidden=7168), 512, "plain"), [torch.cuda.Stream() for _ in range(2)]
    results = []
    torch.cuda.synchronize()
    for which in (rank.index, 1 - rank.index):
        with torch.cuda.stream(streams[which]):
            for _ in range(2):
                results.append(buffers[which].low_latency_dispatch(**step.dispatch_arguments(), return_recv_hook=True))
        time.sleep(0.2)
    for *_, hook in results:
        hook()
    torch.cuda.synchronize()
    for buffer in buffers:
        buffer.check()
    for result in results:
        step.check_dispatched(result)
