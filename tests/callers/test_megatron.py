"""megatron-core's own autograd functions, forward and backward, on all three interfaces that it calls."""

import importlib.metadata
import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch

from deep_ep import ElasticBuffer
from tests import oracle
from tests.cases import Case, Combination
from tests.elastic_cases import Batch
from tests.hybrid_cases import HybridBatch
from tests.oracle import assert_identical
from tests.pool import on_ranks

try:
    SOURCE = importlib.metadata.distribution("megatron-core").locate_file("megatron/core/transformer/moe/fused_a2a.py")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs megatron-core, which `nox -s tests` installs", allow_module_level=True)


def load_fused_a2a():
    """Loads megatron-core's fused_a2a module alone, because the package around it needs Python 3.12 and triton."""
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("fused_a2a", SOURCE))
    utils = mock.MagicMock(internal_api=lambda function: function)
    with mock.patch.dict(sys.modules, {"megatron.core.parallel_state": mock.MagicMock(), "megatron.core.utils": utils}):
        module.__spec__.loader.exec_module(module)
    assert module.HAVE_DEEP_EP and module.HAVE_DEEP_EP_V2 and module.HAVE_HYBRIDEP_DENSE_ROUTING
    return module


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("interface", ["Buffer", "ElasticBuffer"])
@on_ranks(3)
def test_forward_and_backward(rank, interface, asynchronous):
    megatron, me = load_fused_a2a(), rank.index
    batch, streams = Batch(rank, Case(routing="sparse")), (asynchronous, asynchronous)
    x, indices, weights = (
        batch.x.clone().requires_grad_(),
        batch.indices[me],
        batch.weights[me].clone().requires_grad_(),
    )
    forward, backward = Combination(batch, weights=False), Combination(Batch(rank, batch.case), torch.bfloat16)
    outputs, upstream = forward.arguments["x"].clone().requires_grad_(), Batch(rank, Case(seed=1))

    with mock.patch.dict(os.environ, DEEP_EP_BACKEND=rank.backend):
        if interface == "Buffer":
            rows, local, probs, counts, handle = megatron.fused_dispatch(
                x, indices, weights, batch.experts, rank.group, *streams
            )
            y, _ = megatron.fused_combine(outputs, rank.group, handle, *streams)
        else:
            sizes = {"num_max_tokens_per_rank": 37, "hidden": 136, "num_topk": 4}
            size = ElasticBuffer.get_buffer_size_hint(rank.group, **sizes)
            buffer = megatron._elastic_buffer = ElasticBuffer(rank.group, num_bytes=size, **sizes, deterministic=True)
            assert megatron.get_elastic_buffer(rank.group, **sizes) is buffer  # Megatron reuses its buffer.
            rows, local, probs, counts, handle = megatron.deepepv2_dispatch(
                buffer, x, indices, weights, batch.experts, 37, 1, 0, *streams
            )
            y, _ = megatron.deepepv2_combine(buffer, outputs, handle, 0, *streams)
        y.backward(upstream.x)
        torch.autograd.backward((rows, probs), (backward.arguments["x"], backward.arguments["topk_weights"]))

    received = batch.received(batch.weights)
    assert_identical(rows.detach(), batch.received(batch.rows))
    assert_identical(local, batch.local_indices)
    assert_identical(probs.detach(), received.where(local >= 0, 0) if interface == "Buffer" else received)
    assert counts.tolist() == batch.expansion[2].tolist()
    assert_identical(y.detach(), forward.expected)
    assert_identical(outputs.grad, batch.received(upstream.rows))
    assert_identical(x.grad, backward.expected)
    if interface == "Buffer":
        assert_identical(weights.grad, backward.expected_weights)
    else:
        parts = batch.expert_outputs(4, torch.float32, 5)[1]
        owned = [part * (indices[batch.memberships[me][:, r]] // 4 == r) for r, part in enumerate(parts)]
        assert torch.equal(weights.grad, oracle.combined(owned, batch.memberships[me]))


@pytest.mark.parametrize("capacity", [None, 64])
@pytest.mark.parametrize("form", ["map", "indices"])
@on_ranks(3)
def test_hybrid_ep(rank, form, capacity):
    megatron, batch, upstream = (
        load_fused_a2a(),
        HybridBatch(rank, multiple=8, capacity=capacity),
        HybridBatch(rank, seed=1),
    )
    x, probs, outputs = (each.clone().requires_grad_() for each in (batch.x, batch.probs, batch.results))
    by_indices = {"topk_idx": batch.indices, "num_of_experts": batch.experts} if form == "indices" else {}

    with mock.patch.dict(os.environ, DEEP_EP_BACKEND=rank.backend):
        rows, row_probs, _, counts, handle = megatron.hybrid_ep_dispatch(
            x,
            None if by_indices else batch.map,
            probs,
            rank.group,
            batch.local,
            num_permuted_tokens=capacity,
            pad_multiple=8,
            fused=True,
            **by_indices,
        )
        y = megatron.hybrid_ep_combine(outputs, handle, capacity or counts.sum(), 8)
        y.backward(upstream.x)
        torch.autograd.backward((rows, row_probs), (batch.results, batch.result_probs))
    megatron.reset_fused_a2a_buffers()

    batch.check_dispatch(rows.detach(), row_probs.detach(), None, counts, handle)
    batch.check_rows(outputs.grad, upstream.xs)
    batch.check_combine(y.detach(), probs.grad)
    batch.check_combine(x.grad, probs.grad)
