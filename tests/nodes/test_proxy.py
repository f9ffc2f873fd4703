"""Calls between mock hosts, through NVSHMEM's real request channel and proxy thread."""

import atexit
import os
import random

import pytest

from benchmarks import network_model as model
from deep_ep import PeerTimeoutError
from tests.cases import ROUTINGS, Case, Inputs, combine, dispatch, round_trip
from tests.low_latency_cases import FORMATS, Step, make_buffer
from tests.nodes.test_shapes import both_modes
from tests.nodes.test_strict import goes_wrong_somewhere
from tests.pool import MIB, Pool, on_ranks

pytestmark = pytest.mark.platforms("proxy")
on_two_ranks = pytest.mark.platforms("proxy_2x1")
JITTER_NS, SOAK_ROUNDS = 50_000, 20


@on_ranks(8)
def test_both_modes(rank):
    both_modes(rank, make_buffer(rank, num_nvl_bytes=MIB, backend="auto"))
    assert rank.proxy.read_counts().puts > 0


@on_ranks(8)
def test_a_soak_under_jitter(rank):
    buffer, choose = make_buffer(rank, 64, 2048, num_nvl_bytes=MIB), random.Random(0)
    with rank.proxy.settings(jitter_ns=JITTER_NS):
        for seed in range(SOAK_ROUNDS):
            tokens, routing = (choose.randint(0, 64), choose.randint(0, 64), 64), choose.choice(ROUTINGS)
            round_trip(rank, buffer, Case(tuple(8 * each for each in tokens), 2048, routing=routing, seed=seed))
            Step(rank, Case(tokens, 2048, routing=routing, seed=seed), 64, choose.choice(list(FORMATS))).run(buffer)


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
    ours, theirs = (
        int(inputs.memberships[rank.index][:, peer].sum()),
        int(inputs.memberships[peer][:, rank.index].sum()),
    )
    rank.proxy.read_counts()
    buffer.dispatch(inputs.x, handle)
    counts, expected = rank.proxy.read_counts(), model.normal(1, ours, theirs, 2048)
    assert (counts.puts, counts.fences, counts.bytes) == (expected.puts, expected.puts, expected.bytes)
    assert counts.puts + counts.sets + counts.adds == expected.operations


def end_right_after_a_combine(rank, ending):
    """Rank 1's transport is so slow that its rows are still queued when its combine has ended."""
    buffer, step = make_buffer(rank, timeout=4), Step(rank)
    handle = step.dispatch(buffer)
    if rank.index == 1:
        with rank.proxy.settings(cost_ns=10_000_000):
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
