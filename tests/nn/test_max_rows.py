"""With `max_rows`, shapes are static and the host does not wait. No batch is dropped silently."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from deep_ep import ExpertIdError, MaxRowsError, MismatchError
from deep_ep.nn import Dispatcher, ExpertParallel, GatedExperts
from tests.nn import models
from tests.nn.balanced import new_buffer
from tests.nn.models import EXPERTS, HIDDEN, TOPK
from tests.pool import on_ranks, on_up_to_four_ranks

pytestmark = on_up_to_four_ranks
TOKENS, WIDTH = 6, 16
ROOMY = 2 * TOKENS * TOPK
on_kernels_only = pytest.mark.platforms("native", "nvshmem_2x2")


def gated_weights(rank):
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(each, generator=generator, device="cpu") / 3).bfloat16().to(rank.device) for each in shapes]


def gated_layer(rank, dtype=torch.bfloat16, group=None, **options):
    ours = list(models.numbers_on(rank.group))
    experts = GatedExperts(len(ours), HIDDEN, WIDTH, device=rank.device, dtype=dtype)
    for parameter, whole in zip(experts.parameters(), gated_weights(rank), strict=True):
        parameter.detach().copy_(whole[ours])
    return ExpertParallel(experts, EXPERTS, group or rank.group, backend=None if group else rank.backend, **options)


def batch(rank, source, dtype=torch.bfloat16, tokens=TOKENS):
    x, indices, weights = models.routed_batch(rank, source, tokens)
    return x.to(dtype).requires_grad_(), indices, weights.requires_grad_()


def step(layer, x, indices, weights):
    y = layer(x, indices, weights)
    return [y.detach(), *torch.autograd.grad(y.float().square().sum() / 2, [x, weights, *layer.parameters()])]


def expected_step(rank, batches):
    """The same for this rank, from all ranks' batches in one process and in fp32."""
    gate_up, down = (each.float().requires_grad_() for each in gated_weights(rank))
    inputs = [(x.detach().float().requires_grad_(), ids, w.detach().clone().requires_grad_()) for x, ids, w in batches]

    def expert(number, x):
        gate, up = (x @ gate_up[number].T).chunk(2, 1)
        return (gate.sigmoid() * gate * up) @ down[number].T

    results = [
        sum(((ids == e) * w).sum(1, keepdim=True) * expert(e, x) for e in range(EXPERTS)) for x, ids, w in inputs
    ]
    (torch.cat(results).square().sum() / 2).backward()
    ours, (x, _, weights) = list(models.numbers_on(rank.group)), inputs[rank.index]
    return [results[rank.index].detach(), x.grad, weights.grad, gate_up.grad[ours], down.grad[ours]]


def assert_step(rank, actual, batches):
    tolerance = 1e-5 if actual[0].dtype == torch.float32 else 0.03
    for ours, expected in zip(actual, expected_step(rank, batches), strict=True):
        scale = float(expected.abs().max()) if expected.numel() else 0
        torch.testing.assert_close(ours.float(), expected, rtol=0, atol=tolerance * scale)


def to_rank_0(rank, source):
    """Every token names expert 0 and no other."""
    x, indices, weights = batch(rank, source)
    return x, torch.tensor([0, -1], device=rank.device).expand_as(indices), weights


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@on_ranks(2)
def test_outputs_and_gradients(rank, dtype):
    layer = gated_layer(rank, dtype, max_rows=rank.size * ROOMY + rank.index)
    for seed, sizes in enumerate([(6, 6, 6, 6), (0, 9, 0, 1), (0, 0, 0, 0)]):
        batches = [batch(rank, 10 * seed + source, dtype, sizes[source]) for source in range(rank.size)]
        assert_step(rank, step(layer, *batches[rank.index]), batches)
    layer.check()


@pytest.mark.parametrize("max_rows", [None, 99])
@on_ranks(2)
def test_a_rank_without_tokens_may_take_a_sum_as_its_loss(rank, max_rows):
    """The gradient of that sum is empty, and all its strides are 0."""
    layer, gradients = gated_layer(rank, torch.float32, max_rows=max_rows), []
    for loss_of in (torch.sum, lambda y: (y * torch.ones_like(y)).sum()):
        y = layer(*batch(rank, rank.index, torch.float32, TOKENS * (rank.index == 0)))
        gradients.append(torch.autograd.grad(loss_of(y), list(layer.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@on_ranks(2)
def test_the_rows_in_use_are_those_without_a_bound(rank):
    bounded, plain = (Dispatcher(EXPERTS, rank.group, backend=rank.backend, max_rows=each) for each in (99, None))
    for dispatcher in (bounded, copy.deepcopy(bounded), pickle.loads(pickle.dumps(bounded))):
        ours, expected = (each.dispatch(*batch(rank, rank.index)) for each in (dispatcher, plain))
        used = len(expected.rows)
        assert ours.rows.shape == (99, HIDDEN) and ours.counts.device == ours.rows.device
        assert torch.equal(ours.rows[:used], expected.rows) and torch.equal(ours.weights[:used], expected.weights)
        assert torch.equal(ours.counts.cpu(), expected.counts)


@on_ranks(2)
def test_a_list_of_experts(rank):
    models.assert_works(rank, models.make_layer(rank, max_rows=rank.size * ROOMY))


@pytest.mark.parametrize("raised_by", ["check", "the next call"])
@on_ranks(2)
def test_one_row_too_many_spoils_the_step_on_all_ranks(rank, raised_by):
    needed, batches = rank.size * TOKENS, [to_rank_0(rank, source) for source in range(rank.size)]
    layer = gated_layer(rank, max_rows=needed - 1)
    assert all(each.isnan().all() for each in step(layer, *batches[rank.index])[:3])
    with pytest.raises(MaxRowsError, match=f"{needed} rows for rank 0") as raised:
        layer.check() if raised_by == "check" else layer(*batches[rank.index])
    layer.check()
    layer.max_rows = pickle.loads(pickle.dumps(raised.value)).rows
    assert_step(rank, step(layer, *batches[rank.index]), batches)
    layer.check()


@pytest.mark.parametrize("recomputes", [False, True])
@on_ranks(2)
def test_one_check_names_the_first_layer_that_overflowed(rank, recomputes):
    """The second layer overflows too, and the backward pass must still run to its end."""
    needed, (x, indices, weights) = rank.size * TOKENS, to_rank_0(rank, rank.index)
    buffer = new_buffer(rank)  # On one that a graph has captured, the third layer would raise for the second.
    layers = [gated_layer(rank, group=buffer, max_rows=each) for each in (needed, needed - 1, 1)]

    def run():
        y = x
        for layer in layers:
            y = (
                checkpoint(layer, y, indices, weights, use_reentrant=False)
                if recomputes
                else layer(y, indices, weights)
            )
        y.sum().backward()
        return y

    for too_small in layers[1:]:
        assert run().isnan().all()
        with pytest.raises(MaxRowsError) as raised:
            layers[0].check()
        assert (raised.value.dispatcher, raised.value.rows) == (too_small.dispatcher, needed)
        raised.value.dispatcher.max_rows = needed
    assert run().isfinite().all()
    layers[2].check()


@pytest.mark.parametrize("ids", [[0, EXPERTS], [1, 1], [-2, 0]])
@on_ranks(2)
def test_a_bad_expert_id_raises_on_all_ranks(rank, ids):
    layer, (x, indices, weights) = gated_layer(rank, max_rows=99), batch(rank, rank.index)
    if rank.index == 1:
        indices[2] = torch.tensor(ids)
    assert layer(x, indices, weights).isnan().all()
    with pytest.raises(ExpertIdError, match="on rank 1 had"):
        layer.check()
    batches = [batch(rank, source) for source in range(rank.size)]
    assert_step(rank, step(layer, *batches[rank.index]), batches)


@on_ranks(2)
def test_bad_options(rank):
    for value in (0, -1, 1.5, True):
        with pytest.raises((TypeError, ValueError), match="max_rows"):
            gated_layer(rank, max_rows=value)
    layer = gated_layer(rank, max_rows=99 if rank.index else None)
    with pytest.raises(MismatchError, match="max_rows"):
        layer(*batch(rank, rank.index))
        layer.check()


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="needs torch's grouped GEMM")
@on_ranks(2)
def test_it_compiles_to_one_graph_with_static_shapes(rank):
    torch.compiler.reset()
    graphs, layer = [], gated_layer(rank, max_rows=rank.size * ROOMY)

    def keep(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, backend=keep, fullgraph=True, dynamic=False)
    for seed in range(2):
        batches = [batch(rank, 10 * seed + source) for source in range(rank.size)]
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_step(rank, step(compiled, *batches[rank.index]), batches)
    values = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in graphs[-1].graph.nodes])
    sizes = [size for each in values if isinstance(each, torch.Tensor) for size in each.shape]
    assert layer.max_rows in sizes and all(type(size) is int for size in sizes)


@on_kernels_only
@on_ranks(2)
def test_a_step_does_not_make_the_host_wait(rank):
    layer, ours = gated_layer(rank, max_rows=99), batch(rank, rank.index)
    step(layer, *ours)
    layer.check()
    torch.cuda._sleep(2_000_000_000)
    (asleep := torch.cuda.Event()).record()
    step(layer, *ours)
    assert not asleep.query()
    layer.check()


@on_kernels_only
@on_ranks(2)
def test_a_graph_replays_other_routings_and_keeps_a_fault(rank):
    layer, inputs = gated_layer(rank, max_rows=rank.size * TOKENS - 1), batch(rank, rank.index)
    inputs[1].fill_(-1)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step(layer, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        results = step(layer, *inputs)

    def replay(batches):
        for static, new in zip(inputs, batches[rank.index], strict=True):
            static.detach().copy_(new.detach())
        graph.replay()
        return batches

    def fitting(seed):  # Half of the tokens name one expert, and the others none.
        batches = [batch(rank, seed + source) for source in range(rank.size)]
        for _, indices, _ in batches:
            indices[:, 1] = indices[::2, 0] = -1
        return batches

    assert_step(rank, results, replay(fitting(10)))
    layer.check()
    replay([to_rank_0(rank, source) for source in range(rank.size)])
    assert results[0].isnan().all()
    assert_step(rank, results, replay(fitting(20)))
    with pytest.raises(MaxRowsError):
        layer(*inputs)
    assert_step(rank, results, replay(fitting(30)))
    layer.check()
