"""Spare slots with `max_rows`, where the host does not wait. test_balanced_results.py has their results."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn import functional

from deep_ep import ExpertIdError, MaxRowsError, MismatchError
from deep_ep._plan.balancing import BalancingCalls
from tests.nn import balanced
from tests.nn.balanced import TOKENS, assert_close, batch, expected_step, make_layer, step, whole_weights
from tests.pool import on_ranks

pytestmark = pytest.mark.platforms("collective_cpu", "native")
each_kind = pytest.mark.parametrize("kind", ["list", "gated"])


def on_one_expert(rank, source, expert=0):
    x, indices, scores = batch(rank, source)
    return x, indices.new_tensor([expert, -1]).repeat(TOKENS, 1), scores


def assert_works(rank, layer, weights, expert=0):
    batch_of = functools.partial(on_one_expert, rank, expert=expert)
    assert_close(step(layer, *batch_of(rank.index)), expected_step(rank, weights, batch_of))
    layer.check()


@each_kind
@on_ranks(4)
def test_the_bound_is_for_the_balanced_rows(rank, kind):
    layer = make_layer(rank, kind, weights := whole_weights(rank.device), max_rows=TOKENS)
    for expert in (0, 5):
        assert_works(rank, layer, weights, expert)

    layer.max_rows = TOKENS - 1
    assert all(each.isnan().all() for each in step(layer, *on_one_expert(rank, rank.index))[:3])
    with pytest.raises(MaxRowsError, match=f"{TOKENS} rows") as raised:
        layer(*on_one_expert(rank, rank.index))
    layer.max_rows = raised.value.rows
    assert_works(rank, layer, weights)


@each_kind
@pytest.mark.parametrize("ids", [(0, balanced.EXPERTS), (0, 11), (0, -2), (0, 0), (3, 3)])
@on_ranks(2)
def test_a_bad_expert_id_raises_on_all_ranks(rank, kind, ids):
    layer = make_layer(rank, kind, weights := whole_weights(rank.device), max_rows=99)
    x, indices, scores = on_one_expert(rank, rank.index)
    if rank.index == 1:
        indices[2] = indices.new_tensor(ids)
    assert layer(x, indices, scores).isnan().all()
    with pytest.raises(ExpertIdError, match="on rank 1 had"):
        layer.check()
    assert_works(rank, layer, weights)


@on_ranks(2)
def test_the_host_waits_once_for_each_mode(rank):
    layer, inputs = make_layer(rank, "gated with max_rows", whole_weights(rank.device)), batch(rank, rank.index)
    spy = mock.patch.object(BalancingCalls, "share_on_host", autospec=True, side_effect=BalancingCalls.share_on_host)
    with spy as share_on_host:
        for is_training, waits in [(True, 1), (True, 1), (False, 2), (True, 2), (False, 2)]:
            layer.train(is_training)(*inputs)
            assert share_on_host.call_count == waits


@on_ranks(2)
def test_a_bound_that_is_too_small_for_any_copy_starts_no_transfer(rank):
    buffer, weights = balanced.new_buffer(rank), whole_weights(rank.device)
    assert_works(rank, make_layer(rank, "stacked with max_rows", weights, buffer, min_rows=None), weights)
    assert len(buffer._endpoints()) == 1


class WithFixedLoop(balanced.Stacked):
    def forward(self, rows, counts):
        own = self.gate_up[:4], self.down[:4]
        return functional.dropout(balanced.run_stacked(rows, counts[:4], *own), 0.5)


class WithDropout(balanced.Stacked):
    def forward(self, rows, counts):
        return functional.dropout(super().forward(rows, counts), 0.5)


@on_ranks(2)
def test_a_module_that_never_reaches_the_slots_is_refused_on_all_ranks(rank):
    def call(kind):
        weights, wrap = whole_weights(rank.device), lambda each: kind(each.gate_up, each.down)
        return make_layer(rank, "stacked with max_rows", weights, wrap=wrap)(*batch(rank, rank.index))

    with pytest.raises(ValueError, match="must take their number from `counts`"):
        call(WithFixedLoop)
    assert call(WithDropout).isfinite().all()


@on_ranks(2)
def test_slots_on_only_one_rank(rank):
    buffer, weights = balanced.new_buffer(rank), whole_weights(rank.device)
    layer = make_layer(rank, "list with max_rows", weights, buffer, spare_slots=rank.index)
    with pytest.raises(MismatchError, match="differ in the layer's spare_slots"):
        layer(*batch(rank, rank.index))
        layer.check()


@on_ranks(2)
def test_a_bound_on_only_one_rank(rank):
    layer = make_layer(rank, "gated", weights := whole_weights(rank.device), max_rows=99 if rank.index else None)
    with pytest.raises(MismatchError, match="max_rows is set on only one of ranks 0 and 1"):
        layer(*batch(rank, rank.index))
    layer.max_rows = 99
    assert_works(rank, layer, weights)


@pytest.mark.parametrize("is_known", [False, True])
@on_ranks(2)
def test_an_option_that_only_one_rank_changes(rank, is_known):
    buffer = balanced.new_buffer(rank, timeout=10)
    layer = make_layer(rank, "stacked with max_rows", whole_weights(rank.device), buffer)
    for layer.min_rows in (2, 1)[not is_known :]:
        layer(*batch(rank, rank.index))
    layer.min_rows += rank.index
    with pytest.raises(MismatchError, match="all ranks must change those in the same call"):
        layer(*batch(rank, rank.index))
        layer.check()
    assert all(each.has_failed() for each in buffer._endpoints()) or rank.on_kernels  # There it may show only later.


@on_ranks(4)
def test_a_graph_replays_with_other_hot_experts(rank):
    """Without the kernels there is no graph, and the same steps run eagerly."""
    layer = make_layer(rank, "gated", weights := whole_weights(rank.device), max_rows=3 * TOKENS).bfloat16()

    def run(x, indices, scores):
        y = layer(x.bfloat16(), indices, scores)
        gradients = torch.autograd.grad((y * x.detach()).sum(), [x, scores, *layer.parameters()])
        return [getattr(each, "to_local", each.detach)() for each in (y, *gradients)]

    def in_one_process(hot):
        batches = [batch(rank, source, hot) for source in range(rank.size)]
        outputs, (x, _, scores) = [balanced.in_one_process(weights, *each) for each in batches], batches[rank.index]
        loss = sum((y * each[0].detach()).sum() for y, each in zip(outputs, batches, strict=True))
        for_x, for_scores, *for_weights = torch.autograd.grad(loss, [x, scores, *weights])
        return [outputs[rank.index], for_x, for_scores, *(balanced.own_part(each, rank.group) for each in for_weights)]

    inputs = batch(rank, rank.index)
    if rank.on_kernels:
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            run(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            results = run(*inputs)

    for hot in [(0, 1), (6, 7), (4,)]:
        for static, new in zip(inputs, batch(rank, rank.index, hot), strict=True):
            static.detach().copy_(new.detach())
        if rank.on_kernels:
            graph.replay()
        else:
            results = run(*inputs)
        for ours, exact in zip(results, in_one_process(hot), strict=True):
            assert (ours - exact).abs().max() <= 0.04 * exact.abs().max()
        with balanced.expecting_copies():
            assert_close(results, run(*batch(rank, rank.index, hot)), tolerance=0)
        layer.check()
