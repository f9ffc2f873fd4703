"""A layer with spare slots gives the outputs and gradients of one process, beside each of torch's tools."""

import functools

import pytest
import torch
from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

import deep_ep
from tests.nn import balanced, models
from tests.nn.balanced import (
    KINDS,
    assert_close,
    batch,
    expected_step,
    expecting_copies,
    make_layer,
    step,
    whole_weights,
)
from tests.pool import PLATFORMS, Pool, on_ranks

pytestmark = pytest.mark.platforms("collective_cpu", "native")
each_kind = pytest.mark.parametrize("kind", [*KINDS, *(f"{each} with max_rows" for each in KINDS)])


def check(rank, layer, weights, batch_of=None, call=None, tolerance=5e-5):
    """Compares a step with one process, and then with a second step."""
    batch_of = batch_of or functools.partial(batch, rank)
    with expecting_copies():
        first, second = (step(layer, *batch_of(rank.index), call) for _ in range(2))
    assert_close(first, expected_step(rank, weights, batch_of), tolerance)
    assert_close(second, first, tolerance=0)


@each_kind
@pytest.mark.parametrize(("ranks", "spare_slots"), [(2, 1), (2, 3), (4, 2), (8, 2)])
@on_ranks()
def test_other_experts_are_hot_in_each_batch(rank, kind, spare_slots):
    layer = make_layer(rank, kind, weights := whole_weights(rank.device), spare_slots=spare_slots)
    for hot in [(0, 1), (7,), (2, 3, 6)]:
        check(rank, layer, weights, functools.partial(batch, rank, hot=hot))
    with torch.inference_mode(), expecting_copies():
        assert_close(layer(*(inputs := batch(rank, rank.index))), balanced.in_one_process(weights, *inputs))


@each_kind
@pytest.mark.parametrize("tokens", [(0, 0, 40, 0), (2, 0, 0, 0), (30, 1, 0, 9)])
@on_ranks(4)
def test_idle_ranks(rank, kind, tokens):
    def batch_of(source):
        x, indices, scores = batch(rank, source, tokens=tokens[source])
        return x, indices.new_tensor([4, -1]).repeat(len(x), 1), scores

    check(rank, make_layer(rank, kind, weights := whole_weights(rank.device)), weights, batch_of)


def _saving_products(*arguments):
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint.checkpoint(*arguments, use_reentrant=False, context_fn=contexts)


def _offloading(layer, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return layer(*inputs)


AROUND_THE_LAYER = {
    "recomputed": functools.partial(checkpoint.checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=True),
    "selective": _saving_products,
    "offloaded": _offloading,
    "compiled": lambda layer, *inputs: torch.compile(layer, backend="aot_eager")(*inputs),
}


@each_kind
@pytest.mark.parametrize("how", AROUND_THE_LAYER)
@on_ranks(4)
def test_tools_around_the_layer(rank, kind, how):
    layer = make_layer(rank, kind, weights := whole_weights(rank.device))
    check(rank, layer, weights, call=functools.partial(AROUND_THE_LAYER[how], layer))


compiles_strict_zip = pytest.mark.skipif(torch.__version__ < "2.6", reason="this compiler fails on zip(strict=True)")
AROUND_THE_EXPERTS = {
    "recomputed": checkpoint_wrapper,
    "compiled": functools.partial(torch.compile, backend="aot_eager"),
}


@each_kind
@pytest.mark.parametrize("how", ["recomputed", pytest.param("compiled", marks=compiles_strict_zip)])
@on_ranks(2)
def test_tools_around_the_experts(rank, kind, how):
    torch._dynamo.reset()
    weights = whole_weights(rank.device)
    check(rank, make_layer(rank, kind, weights, wrap=AROUND_THE_EXPERTS[how]), weights)


@each_kind
@on_ranks(4)
def test_two_layers_and_three_micro_batches_in_flight(rank, kind):
    weights = [whole_weights(rank.device, seed) for seed in range(2)]
    layers = [make_layer(rank, kind, each) for each in weights]

    def losses(functions, source):
        for micro_batch in range(3):
            x = batch(rank, 3 * source + micro_batch)[0]
            for depth, function in enumerate(functions):
                x = x + function(x, *batch(rank, source, hot=(3 * micro_batch + depth,))[1:]).tanh()
            yield x.sin().mean()

    with expecting_copies():
        first, second, third = losses(layers, rank.index)
    for loss in (second, first, third):
        loss.backward()
    whole = [functools.partial(balanced.in_one_process, each) for each in weights]
    sum(loss for source in range(rank.size) for loss in losses(whole, source)).backward()
    for layer, own in zip(layers, weights, strict=True):
        assert_close(balanced.expert_gradients(layer), [balanced.own_part(each.grad, rank.group) for each in own])


@each_kind
@on_ranks(2)
def test_a_second_backward_pass_needs_retain_graph(rank, kind):
    layer = make_layer(rank, kind, weights := whole_weights(rank.device))
    with expecting_copies():
        loss = layer(*batch(rank, rank.index)).sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    expected = expected_step(rank, weights, functools.partial(batch, rank))[3:]
    assert_close(balanced.expert_gradients(layer), [2 * each for each in expected])
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("frozen", ["all", "one weight of each", "the hot rank's", "the other ranks'"])
@pytest.mark.parametrize("kind", ["list", "stacked", "stacked with max_rows"])
@on_ranks(4)
def test_frozen_weights(rank, kind, frozen):
    layer = make_layer(rank, kind, weights := whole_weights(rank.device))
    trained = {
        "all": (False, False),
        "one weight of each": (False, True),
        "the hot rank's": (rank.index != 0,) * 2,
        "the other ranks'": (rank.index == 0,) * 2,
    }[frozen]
    for index, parameter in enumerate(layer.parameters()):
        parameter.requires_grad_(trained[index % 2])
    with expecting_copies():
        actual = step(layer, *batch(rank, rank.index))
    *expected, gate_up, down = expected_step(rank, weights, functools.partial(batch, rank))
    assert_close(actual, [*expected, gate_up * trained[0], down * trained[1]])


@each_kind
@on_ranks(2)
def test_only_the_weights_need_gradients(rank, kind):
    layer = make_layer(rank, kind, weights := whole_weights(rank.device))
    with expecting_copies():
        actual = step(layer, *(each.detach() for each in batch(rank, rank.index)))
    assert_close(actual[3:], expected_step(rank, weights, functools.partial(batch, rank))[3:])


@each_kind
@pytest.mark.parametrize("how", ["autocast", "cast"])
@on_ranks(2)
def test_bf16(rank, kind, how):
    layer = make_layer(rank, kind, weights := whole_weights(rank.device))
    layer.to(dtype := torch.float32 if how == "autocast" else torch.bfloat16)

    def call(x, *routing):
        with torch.autocast(rank.device.type, torch.bfloat16, enabled=how == "autocast"):
            return layer(x.to(dtype), *routing)

    with expecting_copies():
        actual = step(layer, *batch(rank, rank.index), call)
    for ours, exact in zip(actual, expected_step(rank, weights, functools.partial(batch, rank)), strict=True):
        assert (ours - exact).abs().max() <= 0.03 * exact.abs().max()


class WithTwoNames(torch.nn.Module):
    def __init__(self, expert):
        super().__init__()
        self.expert, self.chain = expert, torch.nn.Sequential(expert)

    def forward(self, rows):
        return (self.expert(rows) + self.chain(rows)) / 2


@on_ranks(2)
def test_an_expert_that_has_a_part_under_two_names_keeps_its_weights(rank):
    layer = make_layer(rank, "list", weights := whole_weights(rank.device), wrap=WithTwoNames)
    before = list(map(id, layer.parameters()))
    check(rank, layer, weights)
    assert list(map(id, layer.parameters())) == before


class Scaled(balanced.Expert):
    """Has tensors of three types, with odd sizes. Only the one that is not trained differs between experts."""

    def __init__(self, expert, number):
        super().__init__(expert.gate_up, expert.down)
        self.register_buffer("signs", torch.tensor([number % 2, 1, 1], dtype=torch.int8, device=self.down.device))
        self.register_buffer("table", torch.full((9001,), number + 1.0, dtype=torch.half, device=self.down.device))

    def forward(self, rows):
        return super().forward(rows) * (self.signs[0] * 2 - 1) * self.table[-1].float()


@on_ranks(4)
def test_buffers_travel_with_the_weights(rank):
    weights, numbers = whole_weights(rank.device), iter(range(2 * rank.index, balanced.EXPERTS))
    layer = make_layer(rank, "list", weights, wrap=lambda expert: Scaled(expert, next(numbers)))
    scales = torch.tensor([-1.0, 2, -3, 4, -5, 6, -7, 8], device=rank.device)[:, None, None]

    def whole(weights, *inputs):
        return balanced.in_one_process([weights[0], weights[1] * scales], *inputs)

    with expecting_copies():
        actual = step(layer, *batch(rank, rank.index))
    assert_close(actual, expected_step(rank, weights, functools.partial(batch, rank), whole), tolerance=5e-4)


class WithOddTensors(balanced.Stacked):
    """Its tensors are transposed, of an odd size, or not aligned. A transfer takes none of these as it is."""

    def __init__(self, experts, factors):
        super().__init__(experts.gate_up.mT.contiguous().mT, experts.down)
        self.down.data = torch.cat([self.down.new_zeros(1), self.down.flatten()])[1:].view_as(self.down)
        self.factors = torch.nn.Parameter(factors.detach().clone())

    def forward(self, rows, counts):
        factors = self.factors.repeat_interleave(counts.to(rows.device))
        return super().forward(rows, counts) * functional.pad(factors, (0, len(rows) - len(factors)))[:, None]


@pytest.mark.parametrize("kind", ["stacked", "stacked with max_rows"])
@on_ranks(2)
def test_stacked_tensors_of_any_size_and_layout(rank, kind):
    weights, factors = whole_weights(rank.device), torch.linspace(-1, 1, 8, device=rank.device).requires_grad_()
    layer = make_layer(
        rank, kind, weights, wrap=lambda each: WithOddTensors(each, balanced.own_part(factors, rank.group))
    )
    with expecting_copies():
        actual = torch.autograd.grad(layer(*batch(rank, rank.index)).sin().sum(), list(layer.parameters()))
    scaled = [weights[0], weights[1] * factors[:, None, None]]
    loss = sum(balanced.in_one_process(scaled, *batch(rank, source)).sin().sum() for source in range(rank.size))
    assert_close(
        actual, [balanced.own_part(each, rank.group) for each in torch.autograd.grad(loss, [*weights, factors])]
    )


@on_ranks(2)
def test_experts_without_tensors(rank):
    experts, (x, indices, scores) = [torch.nn.Tanh() for _ in range(4)], batch(rank, rank.index)
    layer = deep_ep.nn.ExpertParallel(experts, 8, rank.group, backend=rank.backend, spare_slots=1, min_rows=1)
    with expecting_copies():
        results = layer(x, indices, scores), x.tanh() * (scores * (indices >= 0)).sum(1, keepdim=True)
    assert_close(*([y, *torch.autograd.grad(y.sin().sum(), [x, scores])] for y in results))


class Block(torch.nn.Module):
    def __init__(self, moe):
        super().__init__()
        self.moe, self.head = moe, models.linear(101)

    def forward(self, *inputs):
        return self.head(self.moe(*inputs))


def check_block(rank, block, wrapped, weights, experts_group, tolerance=5e-5):
    head = models.linear(101).to(rank.device)
    for hot in [(0, 1), (6,)]:
        with expecting_copies():
            wrapped(*batch(rank, rank.index, hot)).float().sin().mean().backward()
        outputs = [balanced.in_one_process(weights, *batch(rank, source, hot)) for source in range(rank.size)]
        head(torch.cat(outputs)).sin().mean().backward()
    actual = balanced.expert_gradients(block.moe, gather=True)
    is_whole = len(actual[0]) == balanced.EXPERTS
    expected = [each.grad if is_whole else balanced.own_part(each.grad, experts_group) for each in weights]
    assert_close([*actual, models.full(block.head.weight.grad)], [*expected, head.weight.grad], tolerance)


@pytest.mark.parametrize("kind", ["list", "stacked", "stacked with max_rows"])
@on_ranks(2)
def test_ddp(rank, kind):
    weights = whole_weights(rank.device)
    block = Block(make_layer(rank, kind, weights, average_gradients=True)).to(rank.device)
    deep_ep.nn.exclude_experts_from_ddp(block)
    check_block(rank, block, DistributedDataParallel(block, process_group=rank.group), weights, rank.group)


def train_with_fsdp(rank, kind):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "experts"))
    for dtype, recompute in [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]:
        weights, group = whole_weights("cpu"), mesh.get_group("experts")
        layer = make_layer(rank, kind, weights, mesh["experts"], average_gradients=True)
        block, policy = Block(layer), MixedPrecisionPolicy(dtype, torch.float32)
        fully_shard(layer, mesh=mesh["copies"], mp_policy=policy)
        block.moe = checkpoint_wrapper(layer) if recompute else layer
        fully_shard(block, mp_policy=policy)
        check_block(rank, block, block, weights, group, 5e-5 if dtype == torch.float32 else 0.005)


@models.needs_fsdp_on_the_cpu
def test_fsdp2():
    with Pool(4) as pool:  # A mesh of two dimensions needs the whole job.
        for kind in (*KINDS, "gated with max_rows"):
            pool.run(train_with_fsdp, 4, PLATFORMS["collective_cpu"], kind=kind)
