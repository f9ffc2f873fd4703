"""What spare slots cost in calls, bytes and memory, and that they leave no mark on a layer's state."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep._common import torch_private
from deep_ep._common.signature import Operation
from deep_ep._plan.balancing import WeightTransfer
from deep_ep.nn import ExpertParallel
from tests.nn import balanced
from tests.nn.balanced import EXPERTS, HIDDEN, KINDS, WIDTH, batch, make_layer, step, traced_calls, whole_weights
from tests.pool import on_ranks

pytestmark = pytest.mark.platforms("collective_cpu", "native")
EXPERT_BYTES = 3 * HIDDEN * WIDTH * 4
drops_copies = pytest.mark.skipif(
    torch_private.saved_tensors_have_hooks(), reason="this torch makes layers keep copies"
)


def all_on_expert_0(rank, tokens=40):
    x, indices, scores = batch(rank, rank.index, tokens=tokens)
    return x, indices.new_tensor([0, -1]).repeat(tokens, 1), scores


def traced_step(rank, layer, inputs, folder):
    with deep_ep.trace(folder := folder / str(rank.index)):
        step(layer, *inputs)
    return traced_calls(folder)


@drops_copies
@on_ranks(4, exactly=True)
def test_an_expert_crosses_each_link_twice_and_its_gradient_once(rank, tmp_path):
    layer = make_layer(rank, "stacked", whole_weights(rank.device))
    calls, operations = traced_step(rank, layer, all_on_expert_0(rank), tmp_path)
    assert list(map(str, operations)) == [
        *("expert counts", "balanced dispatch", "weight dispatch", "expanded combine"),
        *("cached expanded dispatch", "cached weight dispatch", "weight gradient combine", "expanded combine"),
    ]
    rows = dict(zip(operations, calls["peers"]["rows"].tolist(), strict=True))
    widths = dict(zip(operations, calls["row_bytes"].tolist(), strict=True))
    assert rows[Operation.EXPERT_COUNTS] == [1] * 4 and widths[Operation.EXPERT_COUNTS] == 512
    # Each rank's 40 tokens stay at home, where the expert or a copy of it is.
    assert rows[Operation.BALANCED_DISPATCH] == [40 * (peer == rank.index) for peer in range(4)]
    for operation in (Operation.WEIGHT_DISPATCH, Operation.CACHED_WEIGHT_DISPATCH):
        assert (rows[operation], widths[operation]) == ([0, *[rank.index == 0] * 3], EXPERT_BYTES)
    operation = Operation.WEIGHT_GRADIENT_COMBINE
    assert (rows[operation], widths[operation]) == ([rank.index != 0, 0, 0, 0], EXPERT_BYTES)


@pytest.mark.parametrize("reason", ["the load is even", "too few rows would move"])
@on_ranks(2)
def test_without_copies_only_the_counts_are_added(rank, tmp_path, reason):
    x, indices, scores = all_on_expert_0(rank)
    is_even, weights = reason == "the load is even", whole_weights(rank.device)
    indices[:, 0] = torch.arange(len(x)) % EXPERTS * is_even
    layers = [make_layer(rank, "list", weights, spare_slots=each, min_rows=1 if is_even else None) for each in (2, 0)]
    (_, ours), (_, plain) = (
        traced_step(rank, layer, (x, indices, scores), tmp_path / str(layer.spare_slots)) for layer in layers
    )
    assert ours == [Operation.EXPERT_COUNTS, *plain] and len(plain) == 4
    balanced.assert_close(*map(balanced.expert_gradients, layers), tolerance=0)


@on_ranks(2)
def test_frozen_experts_return_no_gradients(rank, tmp_path):
    layer = make_layer(rank, "list", whole_weights(rank.device)).requires_grad_(False)
    operations = traced_step(rank, layer, all_on_expert_0(rank), tmp_path)[1]
    assert Operation.WEIGHT_DISPATCH in operations and Operation.WEIGHT_GRADIENT_COMBINE not in operations


@drops_copies
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_copies_live_only_while_their_layer_runs(rank, kind, dtype):
    layer, memory, send = make_layer(rank, kind, whole_weights(rank.device)).to(dtype), [], WeightTransfer.send

    def watched_send(*arguments):
        copies = send(*arguments)
        memory.extend(weakref.ref(each.untyped_storage()) for each in copies)
        return copies

    x, *routing = all_on_expert_0(rank)
    gc.disable()  # A cycle would keep the copies until a collection, which may come after all layers.
    try:
        with mock.patch.object(WeightTransfer, "send", watched_send):
            loss = layer(x.to(dtype), *routing).sum()
            assert [each() for each in memory] == [None] * 2
            loss.backward()
            assert [each() for each in memory] == [None] * 4
    finally:
        gc.enable()


@on_ranks(4, exactly=True)
def test_each_rank_runs_as_many_rows_as_in_an_even_batch(rank):
    def rows_seen(layer):
        seen = []
        layer.experts.unwrapped.register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0])))
        layer(*all_on_expert_0(rank))
        return sum(seen)

    layers = [make_layer(rank, "stacked", whole_weights(rank.device), spare_slots=each) for each in (0, 1)]
    assert list(map(rows_seen, layers)) == [160 * (rank.index == 0), 40]


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_the_state_is_that_of_a_layer_without_slots(rank, kind):
    plain, layer = (make_layer(rank, kind, whole_weights(rank.device), spare_slots=each) for each in (0, 2))
    expected = step(layer, *all_on_expert_0(rank))
    assert [name for name, _ in layer.named_parameters()] == [name for name, _ in plain.named_parameters()]
    balanced.assert_close(layer.state_dict(), plain.state_dict(), tolerance=0)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert (twin.spare_slots, twin.min_rows) == (2, 1)
    balanced.assert_close(step(copy.deepcopy(layer), *all_on_expert_0(rank)), expected, tolerance=0)


@on_ranks(2)
def test_large_experts_travel_in_many_rows_with_little_padding(rank, tmp_path):
    torch.manual_seed(0)
    experts = [torch.nn.Linear(256, 1000, device=rank.device) for _ in range(2)]
    layer = ExpertParallel([experts[rank.index]], 2, rank.group, backend=rank.backend, spare_slots=1, min_rows=1)
    x, indices = torch.randn(2, 8, 256, device=rank.device), torch.zeros(8, 1, dtype=torch.long, device=rank.device)
    with deep_ep.trace(folder := tmp_path / str(rank.index)):
        (y := layer(x[rank.index], indices, torch.ones(8, 1, device=rank.device))).square().sum().backward()
    expected = experts[0](x)
    balanced.assert_close(y, expected[rank.index])
    if rank.index == 0:
        wanted = torch.autograd.grad(expected.square().sum(), list(experts[0].parameters()))
        balanced.assert_close([each.grad for each in experts[0].parameters()], list(wanted))
        calls, operations = traced_calls(folder)
        call, size = calls[operations.index(Operation.WEIGHT_DISPATCH)], 257 * 1000 * 4
        assert size <= call["peers"]["rows"][1] * call["row_bytes"] < 1.01 * size
