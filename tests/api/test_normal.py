"""Dispatch and combine give exactly what the oracle gives."""

from dataclasses import replace

import pytest
import torch

from deep_ep import Config
from tests.cases import ROUTINGS, Case, Combination, Inputs, combine, dispatch, round_trip
from tests.oracle import assert_identical
from tests.pool import MIB, on_ranks
from tests.strides import column_major, misaligned, slice_of_wider

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8, (1, 3, 6), (5,), (4, 5, 6, 7)], ids=str)
@on_ranks()
def test_every_routing(rank):
    buffer = rank.buffer()
    assert (buffer.rank, buffer.group_size, buffer.group, buffer.backend) == (
        rank.index,
        rank.size,
        rank.group,
        rank.backend,
    )
    for seed, routing in enumerate(ROUTINGS):
        round_trip(rank, buffer, Case(tokens=(70, 33, 1), topk=8, routing=routing, seed=seed), biases=seed % 3)


@pytest.mark.parametrize("tokens", [(0, 20, 5), (20, 0, 0), 0], ids=str)
@on_ranks(3)
def test_ranks_without_tokens(rank, tokens):
    round_trip(rank, rank.buffer(), Case(tokens=tokens), biases=1)


@on_ranks(3)
def test_a_batch_may_be_far_larger_or_smaller_than_the_last(rank):
    """The kernels guess a route's size from the previous one. Here the guess is too small on all, some and no ranks."""
    buffer = rank.buffer()
    for seed, (tokens, routing) in enumerate(
        [(0, "uniform"), (3, "uniform"), (5000, "one_rank"), (5000, "uniform"), (4000, "uniform"), (2, "sparse")]
    ):
        round_trip(rank, buffer, Case(tokens=tokens, hidden=8, routing=routing, seed=seed))


@pytest.mark.parametrize("hidden", [8, 1032, 7168, 8192, 8200, 65536])
@on_ranks(3)
def test_hidden_sizes(rank, hidden):
    round_trip(rank, rank.buffer(), Case(tokens=21, hidden=hidden, routing="sparse"), biases=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@on_ranks(4)
def test_other_float_types(rank, dtype):
    buffer = rank.buffer()
    for hidden in (264, 65536):
        round_trip(rank, buffer, Case(tokens=9, hidden=hidden, topk=8, dtype=dtype), dtype=dtype, biases=2)


@on_ranks(2)
def test_dispatch_moves_any_type(rank):
    buffer = rank.buffer()
    for dtype in (torch.uint8, torch.int64, torch.float64, torch.float8_e5m2):
        dispatch(buffer, Inputs(rank, Case(hidden=48, dtype=dtype)))


@pytest.mark.parametrize(
    ("hidden", "columns", "dtype"),
    [(7168, 56, torch.float32), (7168, 14, torch.int32), (128, 1, torch.float32), (65536, 2048, torch.int32)],
    ids=str,
)
@on_ranks(3)
def test_fp8_with_scales(rank, hidden, columns, dtype):
    case = Case(tokens=19, hidden=hidden, topk=3, dtype=FP8, scale_columns=columns, scale_dtype=dtype)
    round_trip(rank, rank.buffer(), case)


@pytest.mark.parametrize(("topk", "local_experts"), [(1, 1), (32, 1024), (5, 3)])
@on_ranks(8)
def test_extremes_of_topk_and_experts(rank, topk, local_experts):
    buffer = rank.buffer()
    for dtype in (torch.int64, torch.int32):
        round_trip(rank, buffer, Case(topk=topk, local_experts=local_experts, index_dtype=dtype))


@on_ranks(2)
def test_3000_tokens_stream_through_8_mib(rank):
    round_trip(rank, rank.buffer(8 * MIB), Case(tokens=3000, hidden=4096))


@on_ranks(3)
def test_many_short_rows(rank):
    round_trip(rank, rank.buffer(MIB), Case(tokens=(30000, 4096, 8193), hidden=8, routing="sparse"))


@on_ranks(3)
def test_expert_alignment_changes_only_the_counts(rank):
    dispatch(rank.buffer(), Inputs(rank, Case(tokens=200)), expert_alignment=128)


@pytest.mark.parametrize("routing", ["sparse", "everywhere", "nowhere"])
@on_ranks(3)
def test_num_worst_tokens(rank, routing):
    buffer, inputs, capacity = (
        rank.buffer(),
        Inputs(rank, Case(tokens=40, routing=routing)),
        40 * rank.size + rank.index,
    )
    handle = dispatch(buffer, inputs, num_worst_tokens=capacity)
    inputs.check_rows(buffer.dispatch(inputs.x, handle)[0], capacity)
    combine(buffer, inputs, handle, capacity=capacity)


@on_ranks(3)
def test_rows_follow_the_membership_and_not_the_indices(rank):
    inputs = Inputs(rank, Case())
    inputs.layouts = [
        (per_rank, per_expert, membership)
        for (per_rank, _, membership), (_, per_expert, _) in zip(
            Inputs(rank, Case(seed=1)).layouts, inputs.layouts, strict=True
        )
    ]
    dispatch(rank.buffer(), inputs)


@on_ranks(2)
def test_dispatch_without_topk(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    x, indices, weights, counts, handle, _ = buffer.dispatch(
        **inputs.dispatch_arguments() | {"topk_idx": None, "topk_weights": None}
    )
    inputs.check_rows(x)
    assert indices is None and weights is None and len(counts) == 4
    combine(buffer, inputs, handle, weights=False)


@on_ranks(4)
def test_handles_serve_other_rows_in_any_order_with_any_sms(rank):
    buffer = rank.buffer()
    cases = [Case(tokens=(50, 9), seed=seed) for seed in range(3)]
    handles = [dispatch(buffer, Inputs(rank, case)) for case in cases]
    for iteration, which in enumerate([2, 0, 1, 0]):
        config = Config(num_sms=(0, 1, 7, 1000)[(iteration + rank.index) % 4])
        other = Inputs(rank, replace(cases[which], hidden=512, dtype=FP8, scale_columns=4))
        other.check_rows(buffer.dispatch(other.x, tuple(handles[which]), config=config)[0])
        combine(buffer, other, handles[which], config, hidden=2048)


@on_ranks(2)
def test_a_handle_outlives_changes_to_its_inputs(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    handle = dispatch(buffer, inputs)
    inputs.memberships[rank.index].logical_not_()
    combine(buffer, Inputs(rank, Case()), handle)


@pytest.mark.parametrize("rearrange", [column_major, slice_of_wider, misaligned])
@on_ranks(2)
def test_any_strides(rank, rearrange):
    def rearranged(value):
        if isinstance(value, tuple):
            return tuple(map(rearranged, value))
        return rearrange(value) if value.dim() == 2 else value.repeat_interleave(2)[::2]

    buffer, inputs = rank.buffer(), Inputs(rank, Case(hidden=384, dtype=FP8, scale_columns=3))
    assert_identical(buffer.get_dispatch_layout(rearrange(inputs.indices[0]), inputs.experts)[3], inputs.memberships[0])
    result = buffer.dispatch(**{name: rearranged(value) for name, value in inputs.dispatch_arguments().items()})
    inputs.check_dispatched(result)
    combination = Combination(inputs, biases=2)
    combination.check(buffer.combine(**{k: rearranged(v) for k, v in combination.arguments.items()}, handle=result[4]))


@on_ranks(2)
def test_autograd_state_does_not_matter(rank):
    buffer = rank.buffer()
    with torch.inference_mode():
        round_trip(rank, buffer)
    inputs = Inputs(rank, Case())
    inputs.x.requires_grad_()
    inputs.weights[rank.index].requires_grad_()
    x, _, weights, _, handle, _ = buffer.dispatch(**inputs.dispatch_arguments())
    assert not x.requires_grad and not weights.requires_grad
    combination = Combination(inputs, biases=1)
    result = buffer.combine(
        **{name: value.requires_grad_() for name, value in combination.arguments.items()}, handle=handle
    )
    assert not result[0].requires_grad
    combination.check(result)


@on_ranks(2)
def test_internode_methods_serve_one_node(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    result = buffer.internode_dispatch(**inputs.dispatch_arguments())
    inputs.check_dispatched(result)
    combination = Combination(inputs)
    combination.check(buffer.internode_combine(**combination.arguments, handle=result[4]))
