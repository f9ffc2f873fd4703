"""Calls work under torch's modes, and on tensors that were made under another mode."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests import elastic_cases
from tests.cases import Case
from tests.faults.test_every_interface import INTERFACES
from tests.low_latency_cases import CAPACITY, HIDDEN, Step, clean, make_buffer
from tests.pool import PEER_TIMEOUT, on_ranks

pytestmark = pytest.mark.platforms("collective", "native", "nvshmem_2x2")


@pytest.mark.parametrize("made_in_inference_mode", [True, False])
@on_ranks(2)
def test_tensors_that_calls_write_to(rank, made_in_inference_mode):
    step, batch = Step(rank), elastic_cases.Batch(rank, Case())
    with torch.inference_mode(made_in_inference_mode):
        buffer, elastic = make_buffer(rank, enable_shrink=True), elastic_cases.make_buffer(rank)
        totals, elastic_totals = (torch.zeros(4, dtype=torch.int32, device=rank.device) for _ in range(2))
        cost = torch.zeros(rank.size, dtype=torch.int64, device=rank.device)
        status = torch.ones(rank.size, dtype=torch.int32, device=rank.device)
        out = torch.empty_like(step.x)
        elastic_handle = elastic.dispatch(**batch.dispatch_arguments())[3]

    with torch.inference_mode(not made_in_inference_mode):
        handle = step.dispatch(buffer, cumulative_local_expert_recv_stats=totals, dispatch_wait_recv_cost_stats=cost)
        assert step.combine(buffer, handle, out=out, combine_wait_recv_cost_stats=cost) is out
        buffer.low_latency_query_mask_buffer(status)
        clean(buffer)
        received = elastic.dispatch(**batch.dispatch_arguments(), cumulative_local_expert_recv_stats=elastic_totals)[0]
        assert torch.equal(elastic.dispatch(batch.x, handle=elastic_handle)[0], received)
    assert totals.tolist() == [sum(int(each.sum()) for each in step.chosen(expert, ())) for expert in step.local]
    assert elastic_totals.tolist() == batch.expansion[2].tolist()
    assert not status.any()


def saving(*operators):
    """Selective checkpointing that saves the results of these operators, or of all."""

    def policy(context, operator, *arguments, **keywords):
        saves = not operators or operator in operators
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return functools.partial(create_selective_checkpoint_contexts, policy)


def lazy_user(rank, interface):
    """Returns one of `INTERFACES` that has its inputs, and no buffer yet."""
    user = object.__new__(INTERFACES[interface])
    user.rank, user.buffer = rank, None
    user.prepare(Case(hidden=128))
    return user


@pytest.mark.parametrize("saved", ["copies", "everything"])
@pytest.mark.parametrize("interface", ["normal", "low_latency", "elastic"])
@on_ranks(2)
def test_first_use_inside_a_selectively_checkpointed_layer(rank, interface, saved):
    user, results = lazy_user(rank, interface), []
    rank.barrier = lambda: None  # The test's own barrier would be replayed.

    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            user.buffer = user.buffer or user.make_buffer(PEER_TIMEOUT)
            results.append(user.combine(user.dispatch()))
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient

    x = torch.linspace(0, 1, 8, device=rank.device, requires_grad=True)
    contexts = saving(torch.ops.aten._to_copy.default) if saved == "copies" else saving()
    y = checkpoint(lambda x: Exchange.apply(x).double().sin(), x, use_reentrant=False, context_fn=contexts)
    y.sum().backward()
    user.buffer.check()
    torch.testing.assert_close(x.grad, x.detach().cos())
    assert len(results) == 2
    for result in results:
        user.check(result)


@pytest.mark.parametrize("interface", ["normal", "low_latency", "elastic"])
@on_ranks(2)
def test_a_default_device(rank, interface):
    user = lazy_user(rank, interface)
    rank.barrier = lambda: None
    with torch.device("meta"):
        user.buffer = user.make_buffer(PEER_TIMEOUT)
        result = user.combine(user.dispatch())
        if interface == "low_latency":
            clean(user.buffer)
        user.buffer.check()
    user.check(result)


@pytest.mark.parametrize("use_fp8", [False, True])
@on_ranks(2)
def test_strides_that_mean_nothing(rank, use_fp8):
    """A tensor counts as contiguous whatever the stride of a dimension of size 0 or 1."""
    buffer, options = make_buffer(rank), {"dtype": torch.bfloat16, "device": rank.device}
    one_row = torch.ones(HIDDEN, **options).as_strided((1, HIDDEN), (3, 1))
    x = one_row if rank.index else torch.zeros(0, 1, **options).expand(-1, HIDDEN)
    indices = torch.zeros(len(x), 1, dtype=torch.int64, device=rank.device)
    _, counts, handle, _, _ = buffer.low_latency_dispatch(x, indices, CAPACITY, rank.size, use_fp8=use_fp8)
    assert counts.tolist() == [(rank.size - 1) * (rank.index == 0)]
    y = torch.full((1, rank.size * CAPACITY, HIDDEN), 2, **options)
    y = y.as_strided(y.shape, (1, HIDDEN, 1))
    combined = buffer.low_latency_combine(y, indices, torch.ones_like(indices).float(), handle, out=x)[0]
    assert combined.shape == x.shape and (combined == 2).all()
