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
from deep_ep._plan.balancing import BalancingCalls
from deep_ep.nn.sharding import local_part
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
@pytest.mark.parametrize("kind", ["list", "stacked", "stacked with max_rows"])
@on_ranks(4, exactly=True)
def test_an_expert_crosses_each_link_twice_and_its_gradient_once(rank, tmp_path, kind):
    step(layer := make_layer(rank, kind, whole_weights(rank.device)), *all_on_expert_0(rank))
    calls, operations = traced_step(rank, layer, all_on_expert_0(rank), tmp_path)
    assert list(map(str, operations)) == [
        *["expert counts"] * (2 if layer.max_rows else 1),
        *("balanced dispatch", "expanded combine", "cached expanded dispatch", "expanded combine"),
        *("lb prefetch dispatch", "lb prefetch dispatch", "lb reduce combine", "lb reduce combine"),
    ]

    def sent(operation, unit="row_bytes"):
        chosen = (call for call in calls if call["operation"] == operation)
        return sum(call["peers"]["rows"].astype(int) * (int(call[unit]) if unit else 1) for call in chosen).tolist()

    header_words = 0 if layer.max_rows else 10  # The status, the number of bad ids, and padding.
    assert calls[0]["peers"]["rows"].tolist() == [1] * 4 and calls[0]["row_bytes"] == 8 * (EXPERTS + header_words)
    # Each rank's 40 tokens stay at home, where the expert or a copy of it is.
    assert sent(Operation.BALANCED_DISPATCH, None) == [40 * (peer == rank.index) for peer in range(4)]
    assert sent(Operation.LB_PREFETCH_DISPATCH) == [0, *[2 * EXPERT_BYTES * (rank.index == 0)] * 3]
    assert sent(Operation.LB_REDUCE_COMBINE) == [EXPERT_BYTES * (rank.index != 0), 0, 0, 0]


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
    assert Operation.LB_PREFETCH_DISPATCH in operations and Operation.LB_REDUCE_COMBINE not in operations


@drops_copies
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [*KINDS, "gated with max_rows"])
@on_ranks(2)
def test_copies_live_only_while_their_layer_runs(rank, kind, dtype):
    layer, memory = make_layer(rank, kind, whole_weights(rank.device)).to(dtype), []
    copy_weights, own = BalancingCalls.copy_weights, {local_part(each).data_ptr() for each in layer.parameters()}
    made = 2 if kind in ("stacked", "gated") else 4  # These are sent from where they lie, so only the slots are new.

    def watched(calls, slots, experts, mapping):
        memory.extend(weakref.ref(each.untyped_storage()) for each in (*slots, *experts) if each.data_ptr() not in own)
        return copy_weights(calls, slots, experts, mapping)

    x, *routing = all_on_expert_0(rank)
    gc.disable()  # A cycle would keep the copies until a collection, which may come after all layers.
    try:
        with mock.patch.object(BalancingCalls, "copy_weights", watched):
            loss = layer(x.to(dtype), *routing).sum()
            assert [each() for each in memory] == [None] * made
            loss.backward()
            assert [each() for each in memory] == [None] * 2 * made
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
def test_all_layers_share_the_memory_for_transfers_and_the_buffer_frees_it(rank):
    buffer = balanced.new_buffer(rank)
    for seed in range(3):
        step(make_layer(rank, "list", whole_weights(rank.device, seed), buffer), *all_on_expert_0(rank))
    _, transfers = buffer._endpoints()
    assert transfers.options.num_nvl_bytes == 2 * EXPERT_BYTES * rank.on_kernels
    buffer.destroy()
    with pytest.raises(deep_ep.DeepEPError, match="destroyed"):
        transfers.check()
