"""What a buffer remembers from earlier calls changes neither the results nor the errors of later ones."""

from unittest import mock

import pytest
import torch

from deep_ep._common import checks
from tests.api import test_hybrid
from tests.cases import Case
from tests.elastic_cases import Batch, make_buffer
from tests.hybrid_cases import HybridBatch
from tests.oracle import assert_identical
from tests.pool import on_ranks

both_layouts = pytest.mark.parametrize("expand", [False, True], ids=["compact", "expanded"])


def error_of(call, arguments):
    with pytest.raises((TypeError, ValueError)) as raised:
        call(**arguments)
    return raised.type, str(raised.value)


@both_layouts
@on_ranks(2)
def test_a_bad_dispatch_gets_the_same_error_after_a_good_one(rank, expand):
    buffer, batch = make_buffer(rank), Batch(rank, do_expand=expand, expert_alignment=1)
    totals = torch.zeros(2 * batch.local, dtype=torch.int32, device=rank.device)
    good = batch.dispatch_arguments() | {"cumulative_local_expert_recv_stats": totals[: batch.local]}
    changes = [
        {"x": good["x"][:, :3]},
        {"x": good["x"].to("meta")},
        {"x": good["x"].to_sparse()},
        {"x": (good["x"],)},
        {"topk_idx": good["topk_idx"].short()},
        {"topk_idx": None},
        {"topk_weights": good["topk_weights"].double()},
        {"num_experts": float(good["num_experts"])},
        {"expert_alignment": True},
        {"num_max_tokens_per_rank": 1},
        {"cumulative_local_expert_recv_stats": totals[::2]},
        {"previous_event_before_epilogue": "now"},
    ]
    at_first = [error_of(buffer.dispatch, good | change) for change in changes]
    batch.check_dispatched(buffer.dispatch(**good))
    assert [error_of(buffer.dispatch, good | change) for change in changes] == at_first

    experts = torch.tensor(good["num_experts"])  # The same object can hold another number in the next call.
    batch.check_dispatched(buffer.dispatch(**good | {"num_experts": experts}))
    experts += 1
    assert "multiple of the number of ranks" in error_of(buffer.dispatch, good | {"num_experts": experts})[1]


@both_layouts
@on_ranks(2)
def test_a_bad_combine_gets_the_same_error_after_a_good_one(rank, expand):
    buffer, batch = make_buffer(rank), Batch(rank, do_expand=expand)
    _, _, weights, handle, _ = batch.dispatch(buffer)
    shorter = Batch(rank, Case(tokens=5), do_expand=expand).dispatch(buffer)[3]
    arguments, expected = batch.combination()
    good = arguments | {"handle": handle, "topk_weights": weights, "bias": torch.zeros_like(expected)}
    changes = [
        {"x": good["x"].int()},
        {"x": None},
        {"topk_weights": weights[1:]},
        {"bias": (good["bias"],) * 3},
        {"bias": good["bias"].float()},
        {"handle": shorter},
    ]
    at_first = [error_of(buffer.combine, good | change) for change in changes]
    assert_identical(buffer.combine(**good)[0], expected)
    assert [error_of(buffer.combine, good | change) for change in changes] == at_first


@pytest.mark.parametrize("capacity", [None, 400])
@on_ranks(2)
def test_a_hybrid_buffer_checks_its_tensors_once_and_gives_the_same_errors_later(rank, capacity):
    buffer, batch = test_hybrid.new_buffer(rank), HybridBatch(rank, tokens=(9,), capacity=capacity)
    good = {"hidden": batch.x, "routing_map": batch.map, "probs": batch.probs, **batch.options()}
    changes = [
        {"hidden": batch.x[:, :3]},
        {"scaling_factor": batch.probs},
        {"routing_map": batch.map.int()},
        {"routing_map": None},
        {"probs": batch.probs[1:]},
        {"probs": None, "topk_weights": batch.probs},
        {"pad_multiple": True},
        {"num_of_experts": 5},
        {"num_of_experts_per_rank": float(batch.local)},
        {"non_blocking": True, "num_permuted_tokens": None},
    ]
    at_first = [error_of(buffer.dispatch_with_permute, good | change) for change in changes]

    def every_call():
        handle = test_hybrid.round_trip(buffer, batch)
        batch.check_dispatch(*buffer.dispatch_with_permute(hidden=batch.x, probs=batch.probs, handle=handle))
        return handle

    every_call()
    with mock.patch.object(checks, "tensor", wraps=checks.tensor) as check:
        handle = every_call()
    assert not check.called
    assert [error_of(buffer.dispatch_with_permute, good | change) for change in changes] == at_first

    other = test_hybrid.round_trip(buffer, HybridBatch(rank, tokens=(2,), capacity=capacity and 32))
    for call, arguments, message in [
        (buffer.dispatch_with_permute, good | {"handle": other}, "hidden has 9 tokens; it must have 2"),
        (
            buffer.combine_with_unpermute,
            {"hidden": batch.results, "probs": batch.result_probs, "handle": other},
            "hidden has shape",
        ),
        (
            buffer.combine_with_unpermute,
            {"hidden": batch.results, "probs": batch.result_probs[1:], "handle": handle},
            "probs has shape",
        ),
    ]:
        assert message in error_of(call, arguments)[1]


@both_layouts
@on_ranks(2)
def test_a_route_may_outgrow_the_last_on_some_ranks_only(rank, expand):
    """The larger batches also take several rounds of bitmaps, during which the peers wait for a rank that resumes."""
    buffer = make_buffer(rank)
    for seed, tokens in enumerate([(3, 2), (40, 9), (9000, 1), (2, 5000), (4096, 4097)]):
        case = Case(tokens, hidden=8, routing=("sparse", "uniform")[seed % 2], seed=seed)
        Batch(rank, case, do_expand=expand, do_cpu_sync=rank.index == 0 or seed == 3).run(buffer)


@both_layouts
@pytest.mark.parametrize("local_experts", [200, 300])
@on_ranks(2)
def test_hundreds_of_experts(rank, expand, local_experts):
    Batch(rank, Case(tokens=90, topk=8, local_experts=local_experts), do_expand=expand).run(make_buffer(rank))


@on_ranks(2)
def test_compiled_code_can_read_a_handle(rank):
    batch = Batch(rank, do_expand=True)
    handle = make_buffer(rank).dispatch(**batch.dispatch_arguments())[3]
    twice = torch.compile(lambda each: 2 * each.num_unaligned_recv_tokens_per_expert, backend="eager", fullgraph=True)
    assert_identical(twice(handle).cpu(), 2 * batch.expansion[2])
