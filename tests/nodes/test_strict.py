"""The strict network catches what it is there to catch, and counts what crosses between nodes."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import network_model as model
from deep_ep import DeepEPError
from deep_ep._backends.native import loader
from deep_ep._backends.native.window import drain_network
from tests import oracle
from tests.cases import Case, Inputs, combine, dispatch, round_trip
from tests.low_latency_cases import Step, clean, make_buffer
from tests.pool import MIB, on_ranks

pytestmark = pytest.mark.platforms("strict")


def goes_wrong_somewhere(rank, check):
    try:
        check()
        wrong = torch.tensor(0)
    except (AssertionError, DeepEPError):
        wrong = torch.tensor(1)
    dist.all_reduce(wrong, group=rank.group)
    return bool(wrong)


def send_then_receive(rank, buffer, call):
    """All ranks send before any receives, so that nothing is delivered early."""
    result = call()
    buffer.check()
    rank.barrier()
    result[-1]()
    return result


@on_ranks(4)
def test_a_source_outside_the_heap_is_refused(rank):
    rank.buffer()
    rank.network.put_from(torch.zeros(4, device=rank.device))
    meter = rank.network.read_meter()
    assert (meter.refused, meter.puts) == (1, 0)


@pytest.mark.parametrize("fault", ["none", "no_fence"])
@on_ranks(4)
def test_a_clean_without_its_fence_is_caught(rank, fault):
    """The barrier's signal overtakes a send that nobody has received, which then lands in the zeroed region.

    That is a race: a rank that has to wait in the barrier takes the send in time after all. So there are three tries.
    """

    def clean_behind_a_send(buffer):
        if rank.index == 0:
            buffer.low_latency_dispatch(**Step(rank, seed=1).dispatch_arguments(), return_recv_hook=True)
            buffer.check()
        rank.barrier()
        time.sleep(0.2 * (rank.index != 0))
        clean(buffer)
        buffer.check()
        time.sleep(0.5 * (rank.index == 0))
        return goes_wrong_somewhere(rank, lambda: Step(rank, seed=2).dispatch(buffer))

    buffers = [make_buffer(rank, timeout=5) for _ in range(3)]
    with rank.network.fault(fault):
        assert any(map(clean_behind_a_send, buffers)) == (fault != "none")


@pytest.mark.parametrize("fault", ["none", "signal_apart"])
@on_ranks(4)
def test_a_signal_without_a_fence_after_its_data_is_caught(rank, fault):
    buffer, inputs = rank.buffer(timeout=5), Inputs(rank, Case(tokens=200, hidden=4096))
    handle = dispatch(buffer, inputs)
    with rank.network.fault(fault):
        assert goes_wrong_somewhere(rank, lambda: combine(buffer, inputs, handle)) == (fault != "none")


@pytest.mark.parametrize("fault", ["none", "no_quiet"])
@on_ranks(4)
def test_a_source_that_is_reused_early_is_caught(rank, fault):
    """One rank returns four times as many rows as its staging area holds."""
    buffer = make_buffer(rank, 4, local_experts=32)
    step = Step(rank, Case(4, 512, topk=32, local_experts=32, routing="one_rank"), 4)
    arguments = step.combine_arguments() | {"handle": step.dispatch(buffer), "return_recv_hook": True}
    with rank.network.fault(fault):
        x, _, _ = send_then_receive(rank, buffer, lambda: buffer.low_latency_combine(**arguments))
        assert goes_wrong_somewhere(rank, lambda: step.check_combined(x)) == (fault != "none")


@pytest.mark.parametrize("acquires", [True, False])
@on_ranks(4)
def test_a_gpu_that_sees_puts_late_acquires_them(rank, acquires):
    with mock.patch.object(loader.nvshmem(), "orders_nic_writes", lambda _: not acquires):
        buffer = make_buffer(rank, num_nvl_bytes=MIB, timeout=5)

    def every_call():
        Step(rank, seed=1).run(buffer)  # Without acquiring, this fails already.
        clean(buffer)
        Step(rank, seed=2).run(buffer)
        round_trip(rank, buffer, Case(tokens=(700, 40), hidden=4096))

    with rank.network.fault("late_bytes"):
        assert goes_wrong_somewhere(rank, every_call) != acquires
        drain_network(loader.nvshmem(), rank.device.index, 5)
        rank.barrier()


def measure(rank, call):
    rank.network.read_meter()
    result = call()
    meter = rank.network.read_meter()
    assert meter.refused == 0
    return result, model.Traffic(meter.puts, meter.signals, meter.bytes)


def runs_and_packets(crosses, span=64):
    """`crosses` says which of a source's tokens go to a node. Rows of a few KB have the longest spans."""
    return len((crosses.nonzero() // span).unique()), int(crosses.sum())


@on_ranks(4)
def test_a_token_crosses_to_a_node_once_and_one_sum_comes_back(rank):
    case = Case(tokens=(290, 60, 375), hidden=1024, topk=8, routing="sparse")
    buffer, inputs, me = rank.buffer(), Inputs(rank, case), rank.index
    for indices in inputs.indices:
        indices[64:128] = -1  # A span without a run.
    on_nodes = [oracle.node_membership(membership, rank.node_of) for membership in inputs.memberships]
    home, partner = rank.node_of[me], me ^ 2  # Each is the other's gateway.
    (our_runs, ours), (their_runs, theirs) = map(
        runs_and_packets, (on_nodes[me][:, 1 - home], on_nodes[partner][:, home])
    )
    assert 0 < ours < inputs.memberships[me][:, partner & 2 :][:, :2].sum()  # Fewer than one for each rank.

    handle, traffic = measure(rank, lambda: dispatch(buffer, inputs))
    assert traffic == model.normal(2, our_runs, their_runs, ours, 2048 + 128).plus(model.routing(4, 2, 1, 4, 375))
    _, traffic = measure(rank, lambda: buffer.dispatch(inputs.x, handle))
    assert traffic == model.normal(2, our_runs, their_runs, ours, 2048)
    # A slot's first run needs no credit, and each of these runs has a slot of its own.
    _, traffic = measure(rank, lambda: combine(buffer, inputs, handle, weights=False))
    assert traffic == model.normal(2, their_runs, 0, theirs, 2048)


@pytest.mark.parametrize("nvlink", [True, False])
@on_ranks(4)
def test_a_low_latency_token_crosses_to_a_rank_once(rank, nvlink):
    buffer, step = make_buffer(rank, allow_nvlink_for_low_latency_mode=nvlink), Step(rank, Case(40, 512, topk=8))
    remote = [r for r in range(4) if r != rank.index and not (nvlink and rank.node_of[r] == rank.node_of[rank.index])]
    sizes = model.fp8_put_bytes(4, 40, 512, 4, 8)
    assert sizes["message"] == 512 + 128

    handle, traffic = measure(rank, lambda: step.dispatch(buffer))
    messages = int(step.memberships[rank.index][:, remote].sum())
    assert traffic == model.low_latency(len(remote), messages, sizes["message"], sizes["routing"])
    rows = sum(int((step.indices[source] // 4 == rank.index).sum()) for source in remote)
    assert measure(rank, lambda: step.combine(buffer, handle))[1] == model.low_latency(len(remote), rows, 1024)
