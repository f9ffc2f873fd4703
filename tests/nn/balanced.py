"""Layers with spare slots, batches with hot experts, and the same experts in one process."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

import deep_ep
from deep_ep._common.signature import Operation
from deep_ep.nn import ExpertParallel, GatedExperts, balancing
from deep_ep.tracing.format import read_contents, read_header
from tests.nn.models import full

EXPERTS, HIDDEN, WIDTH, TOPK, TOKENS = 8, 8, 16, 2, 24
KINDS = ("list", "stacked", "gated")


def whole_weights(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    return [(torch.randn(shape, generator=generator) / 3).to(device).requires_grad_() for shape in shapes]


def in_one_process(weights, x, indices, scores):
    """Runs every expert on every token, and weights the results."""
    gate, up = torch.einsum("th,eoh->teo", x, weights[0]).chunk(2, -1)
    results = torch.einsum("tew,ehw->teh", functional.silu(gate) * up, weights[1])
    chosen = indices[..., None] == torch.arange(EXPERTS, device=x.device)
    return torch.einsum("tke,tk,teh->th", chosen.to(x.dtype), scores, results)


def _feed_forward(rows, gate_up, down):
    gate, up = functional.linear(rows, gate_up).chunk(2, -1)
    return functional.linear(functional.silu(gate) * up, down)


class Expert(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        self.gate_up, self.down = nn.Parameter(gate_up.detach().clone()), nn.Parameter(down.detach().clone())

    def forward(self, rows):
        return _feed_forward(rows, self.gate_up, self.down)


def run_stacked(rows, counts, gate_up, down):
    """Unused rows are returned as they are."""
    *parts, unused = rows.split([*(sizes := counts.tolist()), len(rows) - sum(sizes)])
    return torch.cat([*(_feed_forward(*each) for each in zip(parts, gate_up, down, strict=True)), unused])


class Stacked(Expert):
    def forward(self, rows, counts):
        return run_stacked(rows, counts, self.gate_up, self.down)


def own_part(tensor, group):
    return tensor.chunk(group.size())[group.rank()]


def new_buffer(rank, **options):
    """For a test that ends in a failure, which would stay with the buffer that all layers of a group share."""
    return deep_ep.ElasticBuffer(rank.group, num_max_tokens_per_rank=TOKENS, backend=rank.backend, **options)


def make_layer(rank, kind, weights, group=None, wrap=lambda module: module, **options):
    """Unless the options say otherwise, it moves even a single row."""
    group, (kind, is_bounded, _) = group or rank.group, kind.partition(" with max_rows")
    options = {"max_rows": rank.size * TOKENS * TOPK if is_bounded else None} | options
    own = [own_part(each, group.get_group() if isinstance(group, DeviceMesh) else rank.group) for each in weights]
    if kind == "list":
        experts = [wrap(Expert(*each)) for each in zip(*own, strict=True)]
    elif kind == "stacked":
        experts = wrap(Stacked(*own))
    else:
        mesh = group if isinstance(group, DeviceMesh) else DeviceMesh.from_group(group, rank.device.type)
        experts = GatedExperts(EXPERTS, HIDDEN, WIDTH, mesh)
        for parameter, values in zip(experts.parameters(), own, strict=True):
            parameter.to_local().detach().copy_(values.detach())
        experts = wrap(experts)
    return ExpertParallel(experts, EXPERTS, group, backend=rank.backend, **{"spare_slots": 2, "min_rows": 1} | options)


def batch(rank, source, hot=(0, 1), tokens=TOKENS):
    """Most tokens choose the hot experts. One choice in ten is no expert."""
    generator = torch.Generator().manual_seed(source)
    x, logits = torch.randn(tokens, HIDDEN, generator=generator), torch.randn(tokens, EXPERTS, generator=generator)
    logits[:, list(hot)] += 3
    scores, indices = logits.topk(TOPK)
    indices = indices.where(torch.rand(indices.shape, generator=generator) > 0.1, -1)
    x, indices, scores = (each.to(rank.device) for each in (x, indices, scores.softmax(-1)))
    return x.requires_grad_(), indices, scores.requires_grad_()


def expert_gradients(layer, gather=False):
    """In the form of `whole_weights`. A DTensor gives its local part, unless it is to be gathered."""
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in layer.parameters()]
    gradients = [full(each) if gather else getattr(each, "to_local", lambda each=each: each)() for each in gradients]
    return [torch.cat([each.view(-1, *each.shape[-2:]) for each in gradients[place::2]]) for place in (0, 1)]


def step(layer, x, indices, scores, call=None):
    """Returns the output and all gradients."""
    layer.zero_grad()
    (y := (call or layer)(x, indices, scores)).float().sin().sum().backward()
    return [y, x.grad, scores.grad, *expert_gradients(layer)]


def expected_step(rank, weights, batch_of, call=in_one_process):
    """What `step` should return on this rank. `batch_of` gives each rank's batch."""
    batches = [batch_of(source) for source in range(rank.size)]
    outputs, (x, _, scores) = [call(weights, *each) for each in batches], batches[rank.index]
    for_x, for_scores, *for_weights = torch.autograd.grad(torch.cat(outputs).sin().sum(), [x, scores, *weights])
    return [outputs[rank.index], for_x, for_scores, *(own_part(each, rank.group) for each in for_weights)]


def assert_close(actual, expected, tolerance=5e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


@contextlib.contextmanager
def expecting_copies():
    """Without this, a test would also pass if nothing were balanced."""
    plans, plan_balance = [], balancing.plan_balance

    def watched(*arguments, **keywords):
        plans.append(plan_balance(*arguments, **keywords))
        return plans[-1]

    with mock.patch.object(balancing, "plan_balance", watched):
        yield
    assert any(each.rows.any() for each in plans)


def traced_calls(folder):
    """The records of the buffer that was used and then those of its transfers, and their operations."""
    paths = sorted(folder.iterdir(), key=lambda path: read_header(path).buffer)
    calls = np.concatenate([own for path in paths if len(own := read_contents(path).calls)])
    return calls, [Operation(each) for each in calls["operation"].tolist()]
