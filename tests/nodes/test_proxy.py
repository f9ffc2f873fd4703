"""Calls between mock hosts, through NVSHMEM's real request channel and proxy thread."""

import atexit
import contextlib
import os
import random
import statistics
import time

import pytest
import torch

from benchmarks import network_model as model
from deep_ep import PeerTimeoutError
from tests.cases import ROUTINGS, Case, Combination, Inputs, combine, dispatch, round_trip
from tests.low_latency_cases import FORMATS, Step, make_buffer
from tests.nodes.test_shapes import both_modes
from tests.nodes.test_strict import goes_wrong_somewhere, runs_and_packets
from tests.pool import MIB, Pool, on_ranks

pytestmark = pytest.mark.platforms("proxy")
on_two_ranks = pytest.mark.platforms("proxy_2x1")
JITTER_NS, SOAK_ROUNDS = 50_000, 20


@on_ranks(8)
def test_both_modes(rank):
    both_modes(rank, make_buffer(rank, num_nvl_bytes=MIB, backend="auto"))
    assert rank.proxy.read_counts().puts > 0


def soak(rank, buffer, **settings):
    choose = random.Random(0)
    with rank.proxy.settings(jitter_ns=JITTER_NS, **settings):
        for seed in range(SOAK_ROUNDS):
            tokens, routing = (choose.randint(0, 64), choose.randint(0, 64), 64), choose.choice(ROUTINGS)
            round_trip(rank, buffer, Case(tuple(8 * each for each in tokens), 2048, routing=routing, seed=seed))
            Step(rank, Case(tokens, 2048, routing=routing, seed=seed), 64, choose.choice(list(FORMATS))).run(buffer)


@on_ranks(8)
def test_a_soak_under_jitter(rank):
    soak(rank, make_buffer(rank, 64, 2048, num_nvl_bytes=MIB))


@on_ranks(8)
def test_the_soak_fails_without_fences(rank):
    buffer = make_buffer(rank, 64, 2048, num_nvl_bytes=MIB, timeout=5)

    def soak_without_fences():
        # A time-out proves nothing: the peers of a rank that has seen a wrong result get one, but so might a slow GPU.
        with contextlib.suppress(PeerTimeoutError):
            soak(rank, buffer, no_fences=True)

    assert goes_wrong_somewhere(rank, soak_without_fences)


@pytest.mark.parametrize("no_fences", [False, True])
@on_ranks(8)
def test_the_jitter_shows_a_missing_fence(rank, no_fences):
    buffer, inputs = rank.buffer(timeout=5), Inputs(rank, Case(tokens=200, hidden=4096))
    handle = dispatch(buffer, inputs)
    with rank.proxy.settings(jitter_ns=JITTER_NS, no_fences=no_fences):
        assert goes_wrong_somewhere(rank, lambda: combine(buffer, inputs, handle)) == no_fences


@on_two_ranks
@on_ranks(2)
def test_the_model_counts_the_operations_of_the_transport(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case(tokens=(900, 600), hidden=1024, routing="sparse"))
    handle, peer = dispatch(buffer, inputs), 1 - rank.index
    our_runs, ours = runs_and_packets(inputs.memberships[rank.index][:, peer])
    their_runs, _ = runs_and_packets(inputs.memberships[peer][:, rank.index])
    rank.proxy.read_counts()
    buffer.dispatch(inputs.x, handle)
    counts, expected = rank.proxy.read_counts(), model.normal(1, our_runs, their_runs, ours, 2048)
    assert (counts.puts, counts.fences, counts.bytes) == (expected.puts, expected.puts, expected.bytes)
    assert counts.puts + counts.sets + counts.adds == expected.operations


def milliseconds(rank, call):
    """The median time of a call whose fences block for 20 microseconds, as libfabric's may."""
    times = []
    with rank.proxy.settings(fence_ns=20_000):
        for _ in range(7):
            rank.barrier()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times.append(1e3 * (time.perf_counter() - start))
        rank.proxy.read_counts()
    return statistics.median(times)


@on_two_ranks
@on_ranks(2)
def test_full_size_batches_take_few_puts(rank):
    """With `pytest -s`, this also prints the figures in docs/performance.md."""
    sizes = {"hidden": 7168, "topk": 8, "local_experts": 128}
    buffer = make_buffer(rank, 128, 7168, local_experts=128, num_nvl_bytes=64 * MIB)
    inputs, step = Inputs(rank, Case(4096, **sizes)), Step(rank, Case(128, **sizes), 128)
    handle = dispatch(buffer, inputs)
    combine(buffer, inputs, handle)
    step.run(buffer)
    sent, returned = inputs.dispatch_arguments(), Combination(inputs).arguments | {"handle": handle}
    decoded, summed = step.dispatch_arguments(), step.combine_arguments()

    def decode():
        buffer.low_latency_combine(**summed | {"handle": buffer.low_latency_dispatch(**decoded)[2]})

    for name, call, most_puts in [
        ("dispatch", lambda: buffer.dispatch(**sent), 300),
        ("combine", lambda: buffer.combine(**returned), 300),
        ("low-latency round trip", decode, 16),
    ]:
        rank.proxy.read_counts()
        call()
        counts = rank.proxy.read_counts()
        puts, atomics, time_taken = counts.puts, counts.sets + counts.adds, milliseconds(rank, call)
        print(f"rank {rank.index}, {name}: {puts} puts, {atomics} atomics, {time_taken:.2f} ms")
        assert 0 < puts <= most_puts and atomics <= 2 * puts


def end_right_after_a_combine(rank, ending):
    """Rank 1's transport is so slow that its rows are still queued when its combine has ended."""
    buffer, step = make_buffer(rank, timeout=4), Step(rank)
    handle = step.dispatch(buffer)
    if rank.index == 1:
        with rank.proxy.settings(cost_ns=200_000_000):
            step.combine(buffer, handle)
            {"destroy": buffer.destroy, "exit_handlers": atexit._run_exitfuncs, "no_drain": lambda: None}[ending]()
            os._exit(0)
    if ending == "no_drain":
        with pytest.raises(PeerTimeoutError):
            step.combine(buffer, handle)
    else:
        step.combine(buffer, handle)


@on_two_ranks
@pytest.mark.parametrize("ending", ["destroy", "exit_handlers", "no_drain"])
def test_a_rank_that_exits_at_once_loses_no_rows(pool, platform, ending):
    pool.stop()
    with Pool(2, lambda rank: platform.environment_of(rank, 2)) as own:
        own.run(end_right_after_a_combine, 2, platform, may_exit=[1], ending=ending)
