"""Calls that do not wait on the host: CUDA graphs, and failures that come to light later."""

import gc
import threading
import time
import weakref

import pytest
import torch

from deep_ep import DeepEPError, PeerTimeoutError
from tests.cases import Case, Combination, Inputs, dispatch, round_trip
from tests.pool import on_kernels, on_ranks

pytestmark = on_kernels


class CapturedLayer:
    def __init__(self, rank, buffer, tokens, asynchronous):
        self.rank, self.tokens, self.capacity = rank, tokens, tokens * rank.size
        inputs, combination = self.batch(0)
        self.static = self.tensors(inputs, combination)
        x, indices, weights, expert_x, expert_weights = self.static
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(indices, inputs.experts)
            self.dispatched = buffer.dispatch(
                x,
                None,
                per_rank,
                None,
                in_rank,
                per_expert,
                indices,
                weights,
                1,
                self.capacity,
                async_finish=asynchronous,
            )
            self.combined = buffer.combine(expert_x, self.dispatched[4], expert_weights, async_finish=asynchronous)
            with self.combined[-1]:
                pass

    def batch(self, seed):
        inputs = Inputs(self.rank, Case(self.tokens, hidden=1024, routing="sparse", seed=seed))
        return inputs, Combination(inputs, capacity=self.capacity)

    def tensors(self, inputs, combination):
        me, experts = self.rank.index, combination.arguments
        return inputs.x, inputs.indices[me], inputs.weights[me], experts["x"], experts["topk_weights"]

    def replay_and_check(self, seed):
        inputs, combination = self.batch(seed)
        for static, fresh in zip(self.static, self.tensors(inputs, combination), strict=True):
            static.copy_(fresh)
        self.graph.replay()
        inputs.check_dispatched(self.dispatched, capacity=self.capacity)
        combination.check(self.combined)


@on_ranks(3)
def test_graphs_replay_on_new_input_in_any_order(rank):
    buffer = rank.buffer()
    layers = [CapturedLayer(rank, buffer, 64, False), CapturedLayer(rank, buffer, 9, True)]
    for seed, which in enumerate([0, 0, 1, None, 1, 0, None, 1], start=1):
        round_trip(rank, buffer) if which is None else layers[which].replay_and_check(seed)
    buffer.check()


@on_ranks(1, exactly=True)
def test_calls_that_wait_on_the_host_refuse_capture(rank):
    arguments = Inputs(rank, Case()).dispatch_arguments()
    native, collective = rank.buffer(), rank.buffer(backend="collective")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        arguments["x"].mul_(1)
        with pytest.raises(ValueError, match="num_worst_tokens is 0; in a CUDA graph"):
            native.dispatch(**arguments)
        with pytest.raises(DeepEPError, match=r"collective backend.*CUDA graph"):
            collective.dispatch(**arguments, num_worst_tokens=37)
    round_trip(rank, native)
    round_trip(rank, collective)


@on_ranks(2)
def test_num_worst_tokens_returns_before_the_peer_calls(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    capacity = 37 * rank.size
    dispatch(buffer, inputs, num_worst_tokens=capacity)
    if rank.index == 1:
        rank.barrier()
    result = buffer.dispatch(**inputs.dispatch_arguments(), num_worst_tokens=capacity)
    if rank.index != 1:
        rank.barrier()
    inputs.check_dispatched(result, capacity=capacity)


@on_ranks(2, exactly=True)
def test_failed_calls_are_poisoned_and_share_one_timeout(rank):
    inputs = Inputs(rank, Case())
    arguments, combination = inputs.dispatch_arguments(), Combination(inputs, capacity=74)
    round_trip(rank, rank.buffer())
    buffer = rank.buffer(timeout=1)
    if rank.index == 0:
        start = time.monotonic()
        x, indices, weights, _, handle, _ = buffer.dispatch(**arguments, num_worst_tokens=74)
        combined = [buffer.combine(**combination.arguments, handle=handle) for _ in range(5)]
        with pytest.raises(PeerTimeoutError, match="dispatch gave up on rank 1"):
            buffer.check()
        assert time.monotonic() - start < 2.5
        assert (indices == -1).all() and (handle[0] == 0).all() and (handle[3] == -1).all()
        assert all(tensor.isnan().all() for tensor in (x, weights, *(t for result in combined for t in result[:2])))
    rank.barrier()
    if rank.index == 1:  # This rank is too late. It must get an error, and not take stale slots for data.
        with pytest.raises(PeerTimeoutError, match="rank 0 gave up on rank 1"):
            dispatch(buffer, inputs)


@on_ranks(2)
def test_dropping_a_buffer_neither_waits_nor_poisons_its_last_call(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    handle = dispatch(buffer, inputs)
    if rank.index == 1:
        rank.barrier()
    x = buffer.dispatch(inputs.x, handle)[0]
    del buffer
    if rank.index != 1:
        rank.barrier()
    inputs.check_rows(x)


def drop_in_another_thread(holder):
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()


@pytest.mark.platforms("native", "nvshmem_2x2")
@pytest.mark.parametrize("drop", [list.clear, drop_in_another_thread], ids=["here", "in_another_thread"])
@pytest.mark.parametrize("last_user", ["used_buffer", "unused_buffer", "view"])
@on_ranks(2)
def test_a_window_that_is_dropped_during_a_capture_is_freed_after_it(rank, last_user, drop):
    """The garbage collector can drop a window during a capture, in whichever thread happens to start a collection."""
    gc.collect()
    other, holder = rank.buffer(), [rank.buffer()]
    window = weakref.ref(holder[0]._endpoint.backend.window.native)
    if last_user != "unused_buffer":
        round_trip(rank, holder[0])
    if last_user == "view":
        holder.append(holder[0].get_local_buffer_tensor(torch.uint8))
        holder.pop(0).destroy()

    count, graph = torch.zeros(1, device=rank.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count += 1
        drop(holder)
        count += 2
    graph.replay()
    assert count.item() == 3 and window() is not None
    other.destroy()
    assert window() is None
