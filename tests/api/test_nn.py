"""`deep_ep.nn` gives the outputs and gradients of the same layer in one process."""

import copy
import gc

import pytest
import torch

import deep_ep
from deep_ep.nn import Dispatcher, ExpertParallel, dequantize_fp8, quantize_fp8, registry
from tests import oracle
from tests.cases import Case
from tests.elastic_cases import Batch, make_buffer
from tests.low_latency_cases import FORMATS
from tests.pool import on_ranks

HIDDEN, LOCAL = 24, 2


class Model:
    """Every rank makes the whole layer, and everybody's batch."""

    def __init__(self, rank, routing, tokens=(9, 0, 5), seed=0):
        torch.manual_seed(0)
        self.rank, self.batch = rank, Batch(rank, Case(tokens, HIDDEN, 3, LOCAL, routing, torch.float32, seed=seed))
        layers = [torch.nn.Sequential(torch.nn.Linear(HIDDEN, 16), torch.nn.Tanh()) for _ in range(self.batch.experts)]
        self.experts = torch.nn.ModuleList(layers).to(rank.device)
        self.ours = self.experts[rank.index * LOCAL :][:LOCAL]

    def layer(self):
        return ExpertParallel(copy.deepcopy(self.ours), self.batch.experts, self.rank.group, backend=self.rank.backend)

    def inputs(self, source):
        batch = self.batch
        return (
            batch.rows[source].tanh().requires_grad_(),
            batch.indices[source],
            batch.weights[source].tanh().requires_grad_(),
        )

    def loss(self, y, source):
        return (y * self.batch.random(len(y), 16, torch.float32, 9, source).tanh()).sum()

    def check(self, function, parameters):
        self.experts.zero_grad()
        for source in range(self.rank.size):
            x, indices, weights = self.inputs(source)
            y = sum(
                ((indices == e) * weights).sum(1, keepdim=True) * expert(x) for e, expert in enumerate(self.experts)
            )
            self.loss(y, source).backward()
            if source == self.rank.index:
                expected = [y, x.grad, weights.grad]
        expected += [each.grad for each in self.ours.parameters()]

        x, indices, weights = self.inputs(self.rank.index)
        self.loss(y := function(x, indices, weights), self.rank.index).backward()
        torch.testing.assert_close(
            [y, x.grad, weights.grad, *(each.grad for each in parameters)], expected, rtol=1e-5, atol=1e-5
        )


@pytest.mark.parametrize("routing", ["uniform", "sparse", "one_rank", "nowhere"])
@on_ranks(3)
def test_outputs_and_gradients(rank, routing):
    model = Model(rank, routing)
    layer = copy.deepcopy(model.layer())
    model.check(layer, layer.parameters())
    gc.collect()
    assert not registry.dispatches.values


@on_ranks(3)
def test_a_rank_whose_experts_leave_no_trace_still_takes_part_in_backward(rank):
    batch = Batch(rank, Case(5, HIDDEN, 1, 1, "one_rank", torch.float32))
    dispatcher, scale = (
        Dispatcher(rank.size, rank.group, backend=rank.backend),
        torch.ones((), device=rank.device, requires_grad=True),
    )
    for needs_gradient in (False, True):
        x, scale.grad = batch.x.clone().requires_grad_(needs_gradient), None
        rows, _, counts, handle = dispatcher.dispatch(x, batch.indices[rank.index], batch.weights[rank.index])
        assert counts.tolist() == [5 * rank.size * (rank.index == rank.size - 1)]
        dispatcher.combine(3 * scale * rows if len(rows) else torch.empty_like(rows), handle).sum().backward()
        assert not needs_gradient or (x.grad == 3).all()
        if len(rows):
            torch.testing.assert_close(scale.grad, 3 * torch.cat(batch.rows).sum(), rtol=1e-4, atol=1e-2)


@pytest.mark.platforms("collective_cpu", "native")
@on_ranks(2)
def test_compiled_without_a_graph_break(rank):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    layer = Model(rank, "uniform").layer()
    compiled = torch.compile(layer, backend="aot_eager")
    batches = [("uniform", 9), ("one_rank", 9), ("sparse", (7, 12)), ("uniform", (0, 4))]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        for seed, (routing, tokens) in enumerate(batches):
            layer.zero_grad()
            Model(rank, routing, tokens, seed).check(compiled, layer.parameters())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="fullgraph does not imply the settings of the test above")
@pytest.mark.platforms("collective_cpu", "native")
@on_ranks(1)
def test_compiled_whole_by_inductor(rank):
    torch._dynamo.reset()
    model = Model(rank, "sparse")
    layer = model.layer()
    with torch._inductor.config.patch(compile_threads=1):  # A rank of the pool cannot have children.
        model.check(torch.compile(layer, fullgraph=True), layer.parameters())


@on_ranks(2)
def test_grouped_experts_leading_dimensions_and_bf16(rank):
    batch = Batch(rank, Case(6, HIDDEN, 2, LOCAL))

    def experts(rows, counts):
        return rows * (1 + rank.index * LOCAL + torch.arange(LOCAL).repeat_interleave(counts))[:, None].to(rows)

    layer = ExpertParallel(experts, batch.experts, rank.group, backend=rank.backend)
    indices, weights = batch.indices[rank.index], batch.weights[rank.index].bfloat16()
    with torch.inference_mode():
        y = layer(batch.x.view(2, 3, -1), indices.view(2, 3, 2), weights.view(2, 3, 2))
    terms = (batch.x[:, None] * (1 + indices[..., None]).bfloat16()) * weights[..., None].float()
    expected = oracle.combined_columns(terms, indices // LOCAL, rank.size, (), rank.node_of, dtype=torch.bfloat16)
    oracle.assert_identical(y, expected.view(2, 3, -1))


@pytest.mark.parametrize("multiple", [True, False], ids=["summed", "every_row"])
@on_ranks(3)
def test_a_combine_applies_weights(rank, multiple):
    buffer = make_buffer(rank, allow_multiple_reduction=multiple)
    for case, dtype in [
        (Case((40, 0, 9), 7168, 8, 5), torch.bfloat16),
        (Case(12, 8, 32, 40, routing="one_rank"), torch.float16),
        (Case(9, 9004, 4, 2, "sparse", torch.float32), torch.float32),
    ]:
        batch = Batch(rank, case, do_expand=True)
        dispatcher, indices = Dispatcher(batch.experts, buffer), batch.indices[rank.index]
        _, weights, _, handle = dispatcher.dispatch(batch.x, indices, batch.weights[rank.index])
        y, weights = batch.combination(dtype)[0]["x"].requires_grad_(), weights.detach().requires_grad_()
        out = dispatcher.combine(y, handle, weights)
        terms = batch.terms(dtype)[rank.index] * batch.weights[rank.index][..., None]
        owners = indices.div(case.local_experts, rounding_mode="floor")
        expected = oracle.combined_columns(
            terms if multiple else terms.to(dtype), owners, rank.size, (), rank.node_of, multiple, dtype
        )
        oracle.assert_identical(out.detach(), expected)

        gradients = [batch.random(batch.tokens_of(source), case.hidden, dtype, 9, source) for source in batch.sources]
        of_y, of_weights = torch.autograd.grad(out, (y, weights), gradients[rank.index])
        rows, arrived = batch.expansion[0], torch.empty_like(of_y)
        arrived[rows[rows >= 0]] = batch.received(gradients)[(rows >= 0).nonzero()[:, 0]]
        assert torch.equal(of_y, (arrived * weights[:, None]).to(dtype))
        products = arrived.double() * y
        assert ((of_weights - products.sum(1)).abs() <= 1e-6 * products.abs().sum(1)).all()


@on_ranks(2)
def test_mistakes(rank):
    batch, options = Batch(rank, Case(6, HIDDEN, 2, LOCAL)), {"group": rank.group, "backend": rank.backend}
    with pytest.raises(ValueError, match=f"experts has 3 modules; it must have this rank's 2 of {batch.experts}"):
        ExpertParallel([torch.nn.Identity()] * 3, batch.experts, **options)
    layer = ExpertParallel(lambda rows, counts: torch.cat([rows, rows[:1]]), batch.experts, **options)
    rows, _, _, handle = layer.dispatcher.dispatch(batch.x, batch.indices[rank.index], batch.weights[rank.index])
    with pytest.raises(ValueError, match=f"the experts returned {len(rows) + 1} rows"):
        layer.dispatcher.combine(rows.new_zeros(len(rows) + 1, HIDDEN), handle)
    rank.barrier()


@pytest.mark.parametrize("form", ["fp8", "power_of_two", "ue8m0"])
def test_the_fp8_cast_and_its_inverse(form):
    x = torch.randn(7, 1024, generator=torch.Generator().manual_seed(1)).bfloat16()
    values, scales = deep_ep.nn.quantize_fp8(x, **FORMATS[form])
    for actual, expected in zip((values, scales), oracle.quantized(x, **FORMATS[form]), strict=True):
        oracle.assert_identical(actual, expected)
    factors = oracle.quantized(x, round_scale=form != "fp8")[1].repeat_interleave(128, 1)
    restored = dequantize_fp8(values[None], scales.t().contiguous().t()[None], torch.float32)
    oracle.assert_identical(restored[0], values.float() * factors)
    with pytest.raises(ValueError, match="hidden size 1000; it must be a multiple of"):
        quantize_fp8(x[:, :1000], **FORMATS[form])
    with pytest.raises(ValueError, match=r"values has shape \[7, 512\]"):
        dequantize_fp8(values[:, :512], scales)
