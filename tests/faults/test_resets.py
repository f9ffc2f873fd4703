"""Low-latency mode fails clearly, and a clean or a zeroing brings it back from any state."""

import time
from dataclasses import replace

import pytest
import torch

from deep_ep import ExpertIdError, MismatchError, PeerTimeoutError
from deep_ep._backends.native import loader
from deep_ep._backends.native.window import drain_network
from tests.cases import Case, round_trip
from tests.low_latency_cases import Step, clean, make_buffer
from tests.pool import MIB, PEER_TIMEOUT, on_ranks
from tests.refusals import both

LIMIT = 1.0


def region_of(buffer):
    return buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True)


def zero(buffer):
    # A real network has delivered every put by now, but the strict network must be told to.
    if buffer.backend == "nvshmem":
        torch.cuda.synchronize()
        assert drain_network(loader.nvshmem(), torch.cuda.current_device(), PEER_TIMEOUT)
        torch.distributed.barrier(buffer.group)
    region_of(buffer).zero_()
    assert not region_of(buffer).any()
    torch.distributed.barrier(buffer.group)


@on_ranks(3)
def test_the_region_can_be_scratch_between_calls(rank):
    buffer = make_buffer(rank)
    assert len(region_of(buffer)) == buffer.num_rdma_bytes
    for seed, scribble in enumerate(
        [torch.Tensor.random_, lambda t: t.fill_(255), lambda t: t.fill_(1), torch.Tensor.zero_]
    ):
        Step(rank, seed=seed).run(buffer)
        copy = scribble(region_of(buffer)).clone()
        # The other ranks are in their clean by now, and must not touch this rank's region.
        time.sleep(0.05 * (rank.index == 1))
        assert torch.equal(region_of(buffer), copy)
        clean(buffer)
    Step(rank).run(buffer)


@pytest.mark.parametrize("reset", [clean, zero])
@on_ranks(3)
def test_a_timeout_stands_until_a_reset(rank, reset):
    Step(rank).run(make_buffer(rank))
    buffer, step = make_buffer(rank, num_nvl_bytes=MIB, timeout=LIMIT), Step(rank)
    step.run(buffer)
    rank.barrier()
    if rank.index != 2:
        start = time.monotonic()
        for _ in range(3):
            with pytest.raises(PeerTimeoutError, match=r"low_latency_dispatch .*gave up on rank 2") as caught:
                step.dispatch(buffer)
        assert caught.value.ranks == (2,) and time.monotonic() - start < LIMIT + 2
    rank.barrier()
    reset(buffer)
    for seed in range(3):
        Step(rank, seed=seed).run(buffer)
    round_trip(rank, buffer)


@pytest.mark.parametrize("reset", [clean, zero])
@on_ranks(2)
def test_calls_left_open_by_a_reset_come_to_nothing(rank, reset):
    buffer, step = make_buffer(rank), Step(rank)
    step.run(buffer)
    rank.barrier()
    if rank.index == 0:
        _, counts, _, _, _ = buffer.low_latency_dispatch(**step.dispatch_arguments(), return_recv_hook=True)
        counts.fill_(9)
        buffer.check()
    rank.barrier()
    reset(buffer)
    for seed in range(3):
        Step(rank, seed=seed).run(buffer)
    assert rank.index != 0 or not counts.any()


@on_ranks(2, exactly=True)
def test_a_clean_that_times_out_does_not_break_the_next(rank):
    Step(rank).run(make_buffer(rank))
    buffer = make_buffer(rank, timeout=LIMIT)
    for lonely in (0, 0, 1):
        if rank.index == lonely:
            with pytest.raises(PeerTimeoutError, match=f"clean_low_latency_buffer gave up on rank {1 - lonely}"):
                clean(buffer)
                buffer.check()
        rank.barrier()
    for late in (1, 0):
        time.sleep(0.1 * (rank.index == late))
        clean(buffer)
        Step(rank, seed=late).run(buffer)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"capacity": 39}, f"num_max_dispatch_tokens_per_rank is ({both(40, 39)})"),
        ({"hidden": 256}, f"hidden is ({both(512, 256)})"),
        ({"local_experts": 3}, f"num_experts is ({both('{ours}', '{theirs}')})"),
        ({"form": "power_of_two"}, r"round_scale.*\(True, True, False\) on rank 2"),
    ],
    ids=["capacity", "hidden", "experts", "format"],
)
@on_ranks(3)
def test_different_sizes(rank, change, pattern):
    buffer, options = make_buffer(rank), dict(change) if rank.index == 2 else {}
    capacity, form = options.pop("capacity", 40), options.pop("form", "fp8")
    with pytest.raises(MismatchError, match=pattern.format(ours=4 * rank.size, theirs=3 * rank.size)):
        Step(rank, replace(Case(hidden=512), **options), capacity, form).dispatch(buffer)
    clean(buffer)
    Step(rank).run(buffer)


@on_ranks(2)
def test_different_calls_and_handles(rank):
    buffer, step = make_buffer(rank), Step(rank)
    handles = [step.dispatch(buffer) for _ in range(2)]
    with pytest.raises(MismatchError, match="different dispatches"):
        step.combine(buffer, handles[rank.index > 0])
    clean(buffer)
    with pytest.raises(MismatchError, match="rank 0 called low_latency_combine"):
        step.dispatch(buffer) if rank.index else step.combine(buffer, handles[0])


@pytest.mark.parametrize("expert", ["one_too_many", -2, 2**40])
@on_ranks(2)
def test_a_bad_expert_id_raises_on_its_own_rank(rank, expert):
    buffer, step = make_buffer(rank), Step(rank)
    step.indices[0][5, 1] = expert = step.experts if expert == "one_too_many" else expert
    if rank.index == 0:
        with pytest.raises(ExpertIdError, match=f"expert id {expert} for token 5"):
            step.dispatch(buffer)
    else:
        step.dispatch(buffer)
    Step(rank).run(buffer)
