"""The steps that spare slots add to a layer: their launches, their streams, and that the host does not wait.

The mock GPU ends where an operator of torch begins, so the tests take these steps themselves.
"""

import contextlib
from unittest import mock

import pytest
import torch

from deep_ep import plan_balance
from deep_ep._common import torch_private
from deep_ep._common.signature import Operation
from deep_ep._plan.counts import count_ids
from deep_ep._plan.layer import Batch
from deep_ep.nn.copies import Copies
from deep_ep.nn.copyable import StackedExperts
from deep_ep.nn.slots import JoinedSlots, UsedSlots
from tests.host.mock_gpu import EXPERTS, HIDDEN, LOCAL_EXPERTS, RANKS, on_mock_gpus

SLOTS = 2
FETCH, RETURN = (
    ("meet", "push", "push", "meet", "unstage", "unstage"),
    ("stage", "meet", "add", "meet", "poison_sums") * 2,
)


@pytest.mark.parametrize("on_device", [False, True])
@on_mock_gpus
def test_weights_travel_beside_the_dispatch_and_the_experts(gpu, on_device):
    calls, (x, indices, weights) = gpu.elastic_buffer()._layer_calls(layer=1, num_sms=0), gpu.batch()
    tensors = {"weight": torch.zeros(LOCAL_EXPERTS, 64, HIDDEN), "scale": torch.zeros(LOCAL_EXPERTS)}
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor.to(x.device).requires_grad_())
    experts = StackedExperts(module, LOCAL_EXPERTS)
    calls._redundancy.reserve(1 << 20)
    assert not calls.endpoint.has_nvlink  # Neither process sees the other's mock GPU.

    with mock.patch.object(torch_private, "without_function_modes", contextlib.nullcontext):
        counts, reads = torch.tensor([[0, 0, 9, 0, 0, 0, 0, 0]] * RANKS), gpu.mode.reads
        if on_device:
            counts = calls.share(count_ids(indices, EXPERTS)[0], EXPERTS).copy_(counts)  # No kernel has filled them.
            assert not gpu.take("route", "dispatch")[0]["request_id"]
        plan = plan_balance(counts, SLOTS, min_rows=1)
        slots = JoinedSlots(calls, experts, plan) if on_device else UsedSlots(calls, experts, plan, x.device)
        copies, optimizer = Copies(slots, experts, (0, 1), fetches_again=True), gpu.work(*experts.tensors)

        copies.start_fetch()
        fetch = gpu.take(*FETCH)
        batch = Batch(x, plan.reroute(indices, gpu.rank.index), weights, RANKS * (LOCAL_EXPERTS + SLOTS))
        calls.bounded_dispatch(batch, Operation.BALANCED_DISPATCH, 99)
        assert optimizer in fetch[0].after and not set(fetch) & gpu.take()[-1].after
        fetched = copies.take()
        assert fetch[-1] in gpu.work(*fetched).after
        assert len(fetched[0]) == (LOCAL_EXPERTS + SLOTS if on_device else gpu.rank.index)

        copies.begin_backward()
        assert not set(gpu.take(*FETCH)) & gpu.work().after
        gradients = [each for each in copies.end_backward(list(map(torch.ones_like, fetched))) if each is not None]
        assert gpu.take(*RETURN)[-1] in gpu.work(*gradients).after
        assert len(gradients) == 2 * (on_device or gpu.rank.index == 0) and gpu.mode.reads == reads

    assert plan.experts.tolist() == [[-1, -1], [2, -1]] and gpu.mode.reads == reads + on_device
