"""Schedules in which a simpler ring protocol would deadlock or overwrite. They are most effective under MPS."""

import pytest
import torch

from deep_ep import Config
from deep_ep._backends.native.normal import NativeNormalMode
from tests.cases import ROUTINGS, Case, Combination, Inputs, dispatch, round_trip
from tests.pool import on_kernels, on_ranks

pytestmark = on_kernels

SM86_SHARED_BYTES = 99 << 10


def with_limits(buffer, **changes):
    """Makes a buffer plan for a smaller GPU than it has. With no L2 cache, rings have one slot."""
    window = buffer._endpoint.backend.window
    limits = {name: getattr(window.limits, name) for name in ("sms", "shared_bytes", "l2_bytes", "blocks")}
    window.limits = window.module.Limits(**limits | changes)
    buffer._endpoint.backend.normal = NativeNormalMode(window)
    return buffer


def with_indices(rank, per_source, hidden=136):
    """Returns inputs with these top-k indices. Each rank has one expert, so that an index is also a rank."""
    inputs = Inputs(rank, Case(tuple(map(len, per_source)), hidden, topk=len(per_source[0][0]), local_experts=1))
    inputs.indices = [torch.tensor(indices, device=rank.device) for indices in per_source]
    return inputs


SCHEDULES = {
    "each_rank_starts_with_itself": [[[0, 1]] * 2, [[1, 0]] * 2],
    "a_slot_changes_readers": [[[1], [2], [1], [2], [2], [1]], [[0]], [[1], [0]]],
    "empty_tokens_between": [[[1], [-1], [1], [-1], [-1], [1]], [[-1], [0], [1], [0]]],
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("hidden", [136, 20000], ids=["whole", "in_chunks"])
def test_one_slot(pool, platform, schedule, hidden):
    pool.run(
        follow_schedule, len(SCHEDULES[schedule]), platform, exactly=True, per_source=SCHEDULES[schedule], hidden=hidden
    )


def follow_schedule(rank, per_source, hidden):
    buffer, inputs = with_limits(rank.buffer(), l2_bytes=0), with_indices(rank, per_source, hidden)
    combination = Combination(inputs)
    for sms in (1, 4):
        handle = dispatch(buffer, inputs, config=Config(sms))
        combination.check(buffer.combine(**combination.arguments, handle=handle, config=Config(sms)))


@pytest.mark.parametrize("l2_bytes", [0, 1 << 17], ids=["one_slot", "a_few_slots"])
@on_ranks(3)
def test_many_warps_contend_for_few_slots(rank, l2_bytes):
    buffer = with_limits(rank.buffer(), l2_bytes=l2_bytes)
    for seed, routing in enumerate(ROUTINGS):
        round_trip(
            rank,
            buffer,
            Case(tokens=(40, 7, 21) if l2_bytes else (9, 2, 5), hidden=4096, routing=routing, seed=seed),
            Config(1 + 3 * rank.index),
        )


@pytest.mark.platforms("nvshmem", "strict")
@pytest.mark.parametrize("hidden", [4096, 20000], ids=["whole", "in_chunks"])
@on_ranks(4)
def test_runs_reuse_a_few_link_slots(rank, hidden):
    """The links have 4 or 5 slots for spans of 2 to 8 chunks, which begin in the middle of rows that have three."""
    for seed, routing in enumerate(ROUTINGS):
        buffer = with_limits(rank.buffer(), l2_bytes=(400 << 10) << seed % 2)
        case = Case(tokens=(150, 7, 70), hidden=hidden, topk=2, routing=routing, seed=seed)
        round_trip(rank, buffer, case, Config(1 + 3 * (rank.index % 4)), biases=seed % 2)


@on_ranks(4)
def test_back_to_back_calls_with_one_token(rank):
    """Nothing but the handshake keeps a call out of the ring while a slower rank is still in the previous one."""
    buffer, routes = rank.buffer(), Inputs(rank, Case(tokens=1, routing="everywhere"))
    handle = dispatch(buffer, routes)
    batches = [
        Inputs(rank, Case(tokens=1, hidden=8 << seed % 11, routing="everywhere", seed=seed)) for seed in range(24)
    ]
    work = [(inputs, inputs.x, Combination(inputs)) for inputs in batches]

    dispatched, combined = [], []
    for iteration, (_, x, _) in enumerate(work):
        torch.cuda._sleep(200_000 * ((iteration + rank.index) % 3))
        dispatched.append(buffer.dispatch(x, handle)[0])
    for iteration, (_, _, combination) in enumerate(work):
        torch.cuda._sleep(200_000 * ((iteration + rank.index) % 3))
        combined.append(buffer.combine(**combination.arguments, handle=handle))
    for (inputs, _, combination), x, result in zip(work, dispatched, combined, strict=True):
        inputs.check_rows(x)
        combination.check(result)


@on_ranks(3)
def test_the_shared_memory_of_sm86(rank):
    buffer = with_limits(rank.buffer(), shared_bytes=SM86_SHARED_BYTES)
    round_trip(rank, buffer, Case(tokens=150, hidden=7168), biases=2)
    round_trip(rank, buffer, Case(tokens=20, hidden=65536, topk=32, dtype=torch.float8_e4m3fn, scale_columns=2048))


@on_ranks(8)
def test_a_full_size_layer(rank):
    buffer = rank.buffer(32 << 20)
    for seed, sms in enumerate((16, 4)):
        round_trip(rank, buffer, Case(tokens=1024, hidden=7168, topk=8, local_experts=32, seed=seed), Config(sms))
