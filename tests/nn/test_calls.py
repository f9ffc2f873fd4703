"""Every rank makes every call of a layer, whatever it alone knows, and a call that does not fit is an error."""

import contextlib
import copy
import gc
import pickle

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import offload_wrapper
from torch.utils import checkpoint

import deep_ep
from deep_ep import ExpertIdError, MismatchError
from deep_ep._common.torch_private import COMPILES_SIDE_EFFECTS
from tests.nn import models
from tests.nn.models import EXPERTS, HIDDEN, assert_works, make_layer, routed_batch
from tests.pool import on_ranks

pytestmark = pytest.mark.platforms("collective_cpu", "native")
one_of_each_device = pytest.mark.platforms("collective_cpu", "native_nccl")
needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.11", reason="ranks may recompute different calls")
needs_side_effects = pytest.mark.skipif(
    not COMPILES_SIDE_EFFECTS, reason="this torch's compiler may drop a rank's calls"
)


@contextlib.contextmanager
def compiling():
    torch._dynamo.reset()
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True),
        torch._inductor.config.patch(compile_threads=1),  # A rank of the pool cannot have children.
    ):
        yield


def plain(block, *inputs):
    return block(*inputs)


def recomputed(block, *inputs):
    return checkpoint.checkpoint(block, *inputs, use_reentrant=False)


def saving_products():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


def selectively_recomputed(block, *inputs):
    return checkpoint.checkpoint(block, *inputs, use_reentrant=False, context_fn=saving_products)


def check_a_step_with_an_idle_rank(rank, run, compiler=None, tokens=0, around=contextlib.nullcontext):
    """Nothing on rank 1 needs a gradient: neither its inputs, nor its experts, nor what follows the layer."""
    busy = rank.index == 0
    layer, whole = make_layer(rank).requires_grad_(busy), models.AllExperts().to(rank.device)
    scale = torch.ones((), device=rank.device, requires_grad=busy)

    def inputs_of(source):
        x, indices, weights = routed_batch(rank, source, tokens if source else 13)
        return x.requires_grad_(not source), indices, weights.requires_grad_(not source)

    def step(*inputs):
        return run(lambda x, *routing: x + scale * layer(x, *routing), *inputs)

    ours, everyones = inputs_of(rank.index), [inputs_of(source) for source in range(rank.size)]
    with around():
        y = (torch.compile(step, fullgraph=True, backend=compiler) if compiler else step)(*ours)
    y.square().sum().backward()
    expected = [each[0] + whole(*each) for each in everyones]
    sum(each.square().sum() for each in expected).backward()
    torch.testing.assert_close(y, expected[rank.index], rtol=1e-4, atol=1e-4)
    if busy:
        torch.testing.assert_close(
            [ours[0].grad, ours[2].grad, models.expert_weights(layer, models.gradient)],
            [everyones[0][0].grad, everyones[0][2].grad, whole.weight.grad[:2]],
            rtol=1e-4,
            atol=1e-4,
        )
    assert_works(rank, layer)


@pytest.mark.parametrize("run", [plain, recomputed, selectively_recomputed])
@pytest.mark.parametrize("tokens", [0, 5])
@on_ranks(2)
def test_backward_when_one_rank_needs_no_gradient(rank, run, tokens):
    check_a_step_with_an_idle_rank(rank, run, tokens=tokens)


@pytest.mark.skipif(COMPILES_SIDE_EFFECTS, reason="the tests that need side effects cover this")
@one_of_each_device
@on_ranks(2)
def test_inductor_without_side_effects(rank):
    network, whole = models.make_network(rank), models.whole_network(rank)
    with compiling():
        models.mean_loss(torch.compile(network, fullgraph=True), rank, [rank.index]).backward()
    (models.mean_loss(whole, rank, [0, 1]) * 2).backward()
    expected = whole.moe.weight.grad[list(models.numbers_on(rank.group))]
    torch.testing.assert_close(models.expert_weights(network.moe, models.gradient), expected, rtol=1e-4, atol=1e-4)


@needs_side_effects
@one_of_each_device
@pytest.mark.parametrize(
    ("run", "compiler"),
    [
        (plain, "inductor"),
        (recomputed, "inductor"),
        pytest.param(selectively_recomputed, "aot_eager", marks=needs_recent_torch),
    ],
)
@on_ranks(2)
def test_compiled_backward_when_one_rank_needs_no_gradient(rank, run, compiler):
    with compiling():
        check_a_step_with_an_idle_rank(rank, run, compiler)


@needs_side_effects
@one_of_each_device
@on_ranks(2)
def test_inductor_keeps_calls_whose_results_are_empty_or_unused(rank):
    first, second = (
        deep_ep.nn.ExpertParallel(lambda rows, _: rows, EXPERTS, rank.group, backend=rank.backend) for _ in "12"
    )
    inputs = routed_batch(rank, rank.index, 13 * (rank.index == 0))

    def function(x, indices, weights):
        unused_on_rank_1 = first(x, indices, weights)
        y = x + second(x, indices, weights)
        return y if rank.index else y + unused_on_rank_1

    with compiling(), torch.no_grad():
        torch.testing.assert_close(torch.compile(function, fullgraph=True)(*inputs), 3 * inputs[0])
    torch.testing.assert_close(first(*inputs), inputs[0])


@one_of_each_device
@on_ranks(2)
def test_one_compiled_graph_serves_all_layers_and_tells_them_apart(rank):
    buffer = deep_ep.ElasticBuffer(rank.group, backend=rank.backend)
    layers = [make_layer(rank), make_layer(rank, group=buffer), make_layer(rank, group=buffer)]
    graphs = []
    with compiling():
        run = torch.compile(plain, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        for layer in layers:
            assert_works(rank, lambda *inputs, layer=layer: run(layer, *inputs))
        with pytest.raises(MismatchError, match="layer"):
            run(layers[1 + rank.index], *routed_batch(rank, 0))
    assert len(graphs) == 1


@pytest.mark.parametrize("compiler", [None, pytest.param("aot_eager", marks=needs_side_effects)])
@on_ranks(2)
def test_save_on_cpu(rank, compiler):
    def offloaded():
        return torch.autograd.graph.save_on_cpu(pin_memory=True)

    with compiling() if compiler else contextlib.nullcontext():
        check_a_step_with_an_idle_rank(rank, plain, compiler, 5, offloaded)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@on_ranks(1)
def test_an_offloaded_handle_lasts_as_long_as_its_graph(rank, compiler):
    network, whole = models.make_network(rank), models.whole_network(rank)
    with compiling() if compiler else contextlib.nullcontext():
        offloaded = offload_wrapper(torch.compile(network, fullgraph=True, backend=compiler) if compiler else network)
        loss = models.mean_loss(offloaded, rank, [0])
        (loss / 2).backward(retain_graph=compiler is None)  # A compiled backward pass may overwrite what it saved.
        if compiler:
            loss = models.mean_loss(offloaded, rank, [0])
        gc.collect()
        assert len(handles := deep_ep.nn.registry.dispatches.values) == 1
        (loss / 2).backward()
        assert not handles
        models.mean_loss(offloaded, rank, [0])  # No backward pass follows.
        assert not handles
    models.mean_loss(whole, rank, [0]).backward()
    models.assert_alike(network, whole, rank.group, models.gradient)


@pytest.mark.parametrize("bad_id", [EXPERTS, -2, "repeated"])
@on_ranks(2)
def test_a_bad_expert_id_ends_the_step_on_all_ranks(rank, bad_id):
    layer, (x, indices, weights) = make_layer(rank), routed_batch(rank, rank.index)
    if rank.index == 1:
        indices[3, 1] = indices[3, 0] if bad_id == "repeated" else bad_id
    with pytest.raises(ExpertIdError, match="token 3" if rank.index == 1 else "on rank 1"):
        layer(x, indices, weights)
    assert_works(rank, layer)


OTHER_LAYERS = {
    "new": lambda rank, layer: (layer, make_layer(rank)),
    "copy": lambda rank, layer: (layer, copy.deepcopy(layer)),
    "two copies": lambda rank, layer: (copy.deepcopy(layer), copy.deepcopy(layer)),
    "unpickled": lambda rank, layer: (layer, pickle.loads(pickle.dumps(layer))),
}


@pytest.mark.parametrize("other", OTHER_LAYERS)
@on_ranks(2)
def test_ranks_that_call_different_layers(rank, other):
    if (unrelated := make_layer(rank)) and rank.index == 0:
        copy.deepcopy(unrelated)  # What one rank does to another layer must not change these layers' numbers.
    layers = OTHER_LAYERS[other](rank, make_layer(rank))
    for layer in layers:
        assert_works(rank, layer)
    with pytest.raises(MismatchError, match="layer"):
        layers[rank.index](*routed_batch(rank, rank.index))
    assert_works(rank, make_layer(rank))


@on_ranks(1)
def test_leading_dimensions_must_order_the_tokens_alike(rank):
    layer, inputs = make_layer(rank), routed_batch(rank, 0, 16)

    def call(*shapes):
        return layer(*(each.view(*shape, -1) for each, shape in zip(inputs, shapes, strict=True)))

    for shapes in [((2, 8), (8, 2), (8, 2)), ((2, 8), (2, 8), (4, 4)), ((16,), (2, 8), (8, 2))]:
        with pytest.raises(ValueError, match=r"has shape \[2, 8, \d\] and topk_\w+ \[(8, 2|4, 4), 2\]"):
            call(*shapes)
    for shapes in [((2, 8), (16,), (16,)), ((2, 8), (2, 2, 4), (1, 16))]:
        assert torch.equal(call(*shapes), layer(*inputs).view(2, 8, HIDDEN))


@on_ranks(1)
def test_experts_whose_result_would_be_broadcast(rank):
    for experts, message in [(lambda rows, _: rows[:1], "1 rows"), (lambda rows, _: rows.sum(1), "1 dimensions")]:
        layer = deep_ep.nn.ExpertParallel(experts, EXPERTS, rank.group, backend=rank.backend)
        with pytest.raises(ValueError, match=f"the experts returned {message}"):
            layer(*routed_batch(rank, 0, 8))
