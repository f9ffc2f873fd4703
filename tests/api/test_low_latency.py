"""Low-latency dispatch and combine give exactly what the oracle gives."""

import time

import pytest
import torch

from tests.cases import ROUTINGS, Case, round_trip
from tests.low_latency_cases import FORMATS, Step, make_buffer
from tests.oracle import assert_identical
from tests.pool import MIB, on_ranks
from tests.strides import column_major, misaligned


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8, (1, 3, 6)], ids=str)
@on_ranks()
def test_every_routing(rank):
    buffer = make_buffer(rank, local_experts=2)
    for seed, routing in enumerate([*ROUTINGS, "expert_zero"]):
        case = Case((40, 0, 17), 512, topk=5, local_experts=2, routing=routing, seed=seed)
        Step(rank, case, form=list(FORMATS)[seed % 4]).run(buffer)


@on_ranks(2)
def test_no_tokens_anywhere(rank):
    Step(rank, Case(tokens=0, hidden=512)).run(make_buffer(rank))


@pytest.mark.parametrize(
    ("hidden", "topk", "form"),
    [
        (3584, 16, "fp8"),
        (2880, 8, "plain"),
        (8, 1, "plain"),
        (128, 32, "power_of_two"),
        (7168, 8, "ue8m0"),
        (65536, 9, "fp8"),
    ],
)
@on_ranks(3)
def test_shapes(rank, hidden, topk, form):
    case = Case((7, 5), hidden, topk, local_experts=11, index_dtype=torch.int32)
    Step(rank, case, 7, form).run(make_buffer(rank, 7, hidden, 11))


@on_ranks(2, exactly=True)
def test_1024_experts_on_each_rank(rank):
    case = Case(tokens=(300, 2), hidden=8, topk=32, local_experts=1024)
    Step(rank, case, 300, "plain").run(make_buffer(rank, 300, 8, 1024))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@on_ranks(1, exactly=True)
def test_fp8_rounding_of_every_value(rank, dtype):
    """All finite values under several scales: exact ones, which make ties, and awkward ones."""
    values = torch.arange(-(2**15), 2**15, device=rank.device).short().view(dtype)
    values = values[values.abs() <= 448]
    groups = torch.cat([values, values.new_zeros(-len(values) % (4 * 127))]).view(-1, 127)
    tops = [groups.new_full((len(groups), 1), top) for top in (448, 0, 1e-3, 3, 57344)]
    x = torch.cat([torch.cat([groups, top], 1) for top in tops]).view(-1, 512)

    buffer = make_buffer(rank, len(x), local_experts=1)
    for form in ("fp8", "power_of_two", "ue8m0"):
        step = Step(rank, Case(len(x), 512, topk=1, local_experts=1, dtype=dtype), len(x), form)
        step.rows = [x]
        step.dispatch(buffer)


@on_ranks(1, exactly=True)
def test_nan_and_infinity_stay_in_their_group(rank):
    step = Step(rank)
    step.x[0, 3], step.x[1, 200], step.x[2, 511] = torch.nan, torch.inf, -torch.inf
    step.dispatch(make_buffer(rank))


@pytest.mark.parametrize("routing", ["expert_zero", "uniform"])
@on_ranks(3)
def test_no_batch_size_signals_early(rank, routing):
    """A flag that went out before its rows would show as the previous round's data."""
    hidden = 2048 if rank.on_kernels else 128
    buffer = make_buffer(rank, 4096, hidden, 2)
    for seed, tokens in enumerate([1023, 1024, 1025, 1400, 2048, 2049, 4096] * 2):
        step = Step(rank, Case(tokens, hidden, 2, 2, routing, seed=seed), tokens, "fp8" if seed % 2 else "plain")
        arguments, combine_arguments = step.dispatch_arguments(), step.combine_arguments()
        # All but one rank are already waiting in their receive when that one sends.
        last = seed % rank.size == rank.index
        if last:
            rank.barrier()
        dispatched = buffer.low_latency_dispatch(**arguments, return_recv_hook=True)
        if rank.on_kernels:
            dispatched[4]()
        if not last:
            rank.barrier()
        dispatched[4]()
        combined = buffer.low_latency_combine(**combine_arguments, handle=dispatched[2])
        step.check_dispatched(dispatched)
        step.check_combined(combined[0])


@on_ranks(2)
def test_a_thousand_rounds_of_zeros_and_ones(rank):
    tokens, hidden = 1024, 32
    step = Step(rank, Case(tokens, hidden, topk=2, local_experts=2), tokens, "plain")
    buffer = make_buffer(rank, tokens, hidden, 2)
    ones, wrong = torch.ones_like(step.own_weights), 0
    for _ in range(1000):
        x = torch.randint(2, (tokens, hidden), device=rank.device, dtype=torch.bfloat16)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(**step.dispatch_arguments() | {"x": x})
        wrong += (buffer.low_latency_combine(rows, step.own_indices, ones, handle)[0] != 2 * x).sum()
    buffer.check()
    assert wrong == 0


@on_ranks(4)
def test_the_same_input_gives_the_same_bits(rank):
    buffer, step = make_buffer(rank), Step(rank)
    for _ in range(3):
        step.run(buffer)  # The oracle fixes the order of the rows, and every bit.


@on_ranks(3)
def test_sizes_may_change_from_call_to_call(rank):
    buffer = make_buffer(rank, 64, 1024, 8)
    steps = [
        Step(rank, Case(capacity, hidden, topk, local), capacity)
        for capacity, hidden, topk, local in [(64, 1024, 32, 8), (1, 128, 1, 1), (33, 512, 7, 3), (2, 1024, 2, 8)]
    ]
    handles = [step.dispatch(buffer) for step in steps]
    for step, handle in reversed(list(zip(steps, handles, strict=True))):
        step.combine(buffer, list(handle))


@on_ranks(2)
def test_out_zero_copy_and_logfmt(rank):
    buffer, step = make_buffer(rank), Step(rank)
    handle, out = step.dispatch(buffer), torch.empty_like(step.x)
    assert step.combine(buffer, handle, out=out) is out
    step.combine(buffer, handle, use_logfmt=True)

    arguments = step.combine_arguments()
    buffer.get_next_low_latency_combine_buffer(handle).copy_(arguments["x"])
    arguments["x"].zero_()
    step.check_combined(buffer.low_latency_combine(**arguments, handle=handle, zero_copy=True)[0])


@on_ranks(2)
def test_combine_skips_columns_that_have_become_minus_one(rank):
    buffer, step = make_buffer(rank), Step(rank)
    handle = step.dispatch(buffer)
    step.own_indices, step.own_weights = step.own_indices.clone(), step.own_weights.clone()
    step.own_indices[::2, 1], step.own_weights[::2, 1] = -1, torch.nan
    step.combine(buffer, handle)


@pytest.mark.parametrize("rearrange", [column_major, misaligned])
@on_ranks(2)
def test_any_strides(rank, rearrange):
    buffer, step = make_buffer(rank), Step(rank)
    step.rows[rank.index] = rearrange(step.x).requires_grad_()
    step.own_indices, step.own_weights = rearrange(step.own_indices), rearrange(step.own_weights)
    handle = step.dispatch(buffer)
    arguments = step.combine_arguments()
    arguments["x"] = arguments["x"].transpose(0, 1).contiguous().transpose(0, 1)
    x = buffer.low_latency_combine(**arguments, handle=handle)[0]
    assert not x.requires_grad
    step.check_combined(x)


@on_ranks(3)
def test_the_two_modes_alternate_on_one_buffer(rank):
    buffer = make_buffer(rank, num_nvl_bytes=MIB)
    for seed in range(3):
        step = Step(rank, seed=seed)
        handle = step.dispatch(buffer)
        round_trip(rank, buffer, Case(seed=seed))
        step.combine(buffer, handle)


@on_ranks(3)
def test_statistics_accumulate(rank):
    buffer, step = make_buffer(rank), Step(rank)
    step.run(buffer)
    totals = torch.full((4,), 7, dtype=torch.int32, device=rank.device)
    waits = torch.full((2, rank.size), 7, dtype=torch.int64, device=rank.device)
    arguments = step.combine_arguments()

    def with_rank_2_late(call, **options):
        buffer.check()
        rank.barrier()
        time.sleep(0.3 * (rank.index == 2))
        return call(**options)

    for _ in range(2):
        options = {"cumulative_local_expert_recv_stats": totals, "dispatch_wait_recv_cost_stats": waits[0]}
        _, counts, handle, _, _ = with_rank_2_late(buffer.low_latency_dispatch, **step.dispatch_arguments(), **options)
    with_rank_2_late(buffer.low_latency_combine, **arguments, handle=handle, combine_wait_recv_cost_stats=waits[1])
    assert_identical(totals, 7 + 2 * counts)
    assert (waits >= 7).all()
    if rank.index < 2:  # 0.3 s is some 3e8, in nanoseconds or in cycles.
        assert (waits[:, 2] > 1e8).all() and (waits[:, 2] > 2 * waits[:, :2].amax(1)).all(), waits


@pytest.mark.parametrize(("sent", "returned"), [(2560, 7168), (1024, 136)])
@on_ranks(3)
def test_the_combine_may_have_another_hidden_size_than_its_dispatch(rank, sent, returned):
    buffer = make_buffer(rank, 8, max(sent, returned))
    first, second = (Step(rank, Case((8, 3), hidden), 8) for hidden in (sent, returned))  # They have the same routing.
    handle = first.dispatch(buffer)
    second.combine(buffer, handle)
    first.combine(buffer, handle)
