"""Long runs, and counters that pass 2^32."""

import random

import pytest
import torch

import deep_ep
from deep_ep._backends.native.window import _View
from tests import oracle
from tests.cases import ROUTINGS, Case, Combination, Inputs, round_trip
from tests.elastic_cases import Batch
from tests.elastic_cases import make_buffer as make_elastic_buffer
from tests.low_latency_cases import FORMATS, Step, make_buffer
from tests.pool import MIB, needs_overlap, on_ranks
from tests.tracing.test_records import own_calls

pytestmark = pytest.mark.platforms("native", "nvshmem_2x2")
JOBS, CAPACITY, CHECKS = 20, 96, 10


def normal_job(rank, buffer, case, choose):
    """Returns a job, which makes a dispatch and a combine, and the job's expected outputs.

    A job returns the results of both calls, and a list of the parts of them that are defined.
    """
    inputs, config = Inputs(rank, case), deep_ep.Config(choose.choice([1, 2, 8, 16]))
    sent, back = inputs.dispatch_arguments(), Combination(inputs)

    def job():
        there = buffer.dispatch(**sent, config=config)
        again = buffer.combine(**back.arguments, handle=there[4], config=config)
        return (there, again), [*there[:3], *again[:2]]

    (there, again), expected = job()
    inputs.check_dispatched(there)
    back.check(again)
    return job, expected


def low_latency_job(rank, buffer, case, choose):
    step, hooked = Step(rank, case, CAPACITY, choose.choice(list(FORMATS))), choose.random() < 0.5
    sent, back = step.dispatch_arguments(), step.combine_arguments()
    defined = (~back["x"][:, :, 0].isnan()).nonzero(as_tuple=True)

    def job():
        there = buffer.low_latency_dispatch(**sent, return_recv_hook=hooked)
        x, _, hook = buffer.low_latency_combine(**back, handle=there[2], return_recv_hook=hooked)
        if hooked:
            hook()
        rows = there[0] if isinstance(there[0], tuple) else [there[0]]
        return (there, x), [*(oracle.as_integers(each)[defined] for each in rows), there[1], x]

    (there, x), expected = job()
    step.check_dispatched(there)
    step.check_combined(x)
    return job, expected


def elastic_job(rank, buffer, case, choose):
    batch = Batch(rank, case, spare=1, do_expand=True, do_cpu_sync=choose.random() < 0.5)
    sent, (back, total), rows = batch.dispatch_arguments(), batch.combination(), int(batch.expansion[1][-1])

    def job():
        there = buffer.dispatch(**sent)
        x = buffer.combine(**back, handle=there[3])[0]
        return (there, x), [there[0][:rows], there[2][:rows], x]

    (there, x), expected = job()
    batch.check_dispatched(there)
    oracle.assert_identical(x, total)
    return job, expected


def soak(rank, calls):
    """Makes mixed calls back to back, with a random delay on one rank now and then.

    Each job is checked against the oracle once, and from then on against those results, on the GPU.
    """
    together, alone = random.Random(0), random.Random(1 + rank.index)
    buffer, elastic = make_buffer(rank, CAPACITY, 2048, 8, num_nvl_bytes=MIB), make_elastic_buffer(rank, MIB)
    jobs = []
    for seed in range(JOBS):
        for make, used in ((normal_job, buffer), (low_latency_job, buffer), (elastic_job, elastic)):
            tokens = tuple(together.choice([0, 1, together.randint(2, CAPACITY), CAPACITY]) for _ in range(4))
            sizes = 512 * together.randint(1, 4), together.randint(1, 8), together.randint(2, 8)
            job, expected = make(rank, used, Case(tokens, *sizes, together.choice(ROUTINGS), seed=seed), together)
            jobs.append((job, [oracle.as_integers(each) for each in expected]))

    wrong, memory = torch.zeros((), dtype=torch.bool, device=rank.device), []
    for iteration in range(1, calls // 2 + 1):
        job, expected = together.choice(jobs)
        if alone.random() < 0.02:
            torch.cuda._sleep(alone.randrange(400_000))
        wrong |= torch.cat(
            [(oracle.as_integers(a) != b).flatten() for a, b in zip(job()[1], expected, strict=True)]
        ).any()
        if iteration % (calls // 2 // CHECKS) == 0:
            buffer.check(), elastic.check()
            assert not wrong
            with open("/proc/self/statm") as pages:
                memory.append((torch.cuda.memory_reserved(), int(pages.read().split()[1]) * 4096))
    print(f"rank {rank.index}: GPU and host bytes went from {memory[0]} to {memory[-1]}")
    assert all(last - first <= 32 * MIB for first, last in zip(memory[0], memory[-1], strict=True))


@needs_overlap(4)
@on_ranks(4)
def test_a_hundred_thousand_mixed_calls(rank):
    soak(rank, 100_000)


@needs_overlap(4)
@pytest.mark.platforms("strict")
@on_ranks(4)
def test_mixed_calls_on_the_strict_network(rank):
    """This network sends runs and packs, and reorders them. One thread copies each put, so there are fewer calls."""
    soak(rank, 10_000)


@on_ranks(4)
def test_sequence_numbers_pass_2_to_the_32(rank, tmp_path):
    buffer = make_buffer(rank, num_nvl_bytes=MIB)
    round_trip(rank, buffer)
    step, calls = Step(rank), 40
    for _ in range(calls):
        buffer.low_latency_dispatch(**step.dispatch_arguments())
    buffer.check()
    rank.barrier()

    # A rank's own state begins with normal mode's count of kernels and its sequence number.
    address = buffer._endpoint.backend.window.native.own_state_address
    progress = torch.as_tensor(_View(None, address, 16), device=rank.device).view(torch.int64)
    assert progress[0] == 4
    progress.fill_(2**32 - 7)
    # The low-latency state holds the latest call numbers, either alone or in flags above a count. They advance by a
    # multiple of 3, so that each call keeps its phase.
    state, leap = (
        buffer.get_local_buffer_tensor(torch.int64, (1024,), use_rdma_buffer=True),
        (2**32 - calls - 3) // 3 * 3,
    )
    for shift in (0, 24):
        state[torch.isin(state, torch.arange(calls - 2, calls + 1, device=rank.device) << shift)] += leap << shift
    torch.cuda.synchronize()
    rank.barrier()

    with deep_ep.trace(tmp_path):
        for seed in range(4):
            round_trip(rank, buffer, Case(seed=seed))
            Step(rank, seed=seed).run(buffer)
    records = own_calls(rank, tmp_path)
    for numbers in (records["sequence"][records["operation"] <= 3], records["sequence"][records["operation"] > 3]):
        assert 2**32 - 8 < numbers[0] < 2**32 < numbers[-1]
