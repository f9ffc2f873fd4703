"""What buffers and calls allocate, and when it is given back."""

import concurrent.futures
import contextlib
import gc
import json
import tempfile
import warnings
import weakref

import pytest
import torch

from deep_ep import DeepEPError, PeerTimeoutError
from tests.cases import Case, Combination, Inputs, combine, dispatch, round_trip
from tests.pool import MIB, on_ranks


def peak_bytes(device, call):
    """Returns the most memory that `call` holds at once, and its result."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_stats()["requested_bytes.all.current"], call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before, result
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        result = call()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = [event["args"] for event in json.load(trace)["traceEvents"] if event["name"] == "[memory]"]
    return max(event["Total Allocated"] for event in events) - events[0]["Total Allocated"] + events[0]["Bytes"], result


@on_ranks(3)
def test_a_call_allocates_its_outputs_and_its_route(rank):
    buffer, case = rank.buffer(8 * MIB), Case(tokens=4000, hidden=2048)
    round_trip(rank, buffer)
    inputs = Inputs(rank, case)
    arguments, combination = inputs.dispatch_arguments(), Combination(inputs, biases=1)
    allowance = 64 * case.tokens * rank.size  # One row is 4096 bytes.

    peak, result = peak_bytes(rank.device, lambda: buffer.dispatch(**arguments))
    assert 0 <= peak - sum(tensor.nbytes for tensor in result[:3]) <= allowance
    inputs.check_dispatched(result)
    peak, result = peak_bytes(rank.device, lambda: buffer.combine(**combination.arguments, handle=result[4]))
    assert 0 <= peak - sum(tensor.nbytes for tensor in result[:2]) <= allowance
    combination.check(result)


@on_ranks(2)
def test_two_buffers_are_independent(rank):
    buffers, batches = [rank.buffer(), rank.buffer(MIB)], [Inputs(rank, Case(seed=seed)) for seed in range(2)]
    handles = [dispatch(buffer, inputs) for buffer, inputs in zip(buffers, batches, strict=True)]
    combine(buffers[0], batches[0], handles[0])
    buffers[0].destroy()
    combine(buffers[1], batches[1], handles[1])


@on_ranks(2)
def test_fifty_buffers_come_and_go(rank):
    def free_bytes():
        rank.barrier()
        free = torch.cuda.mem_get_info()[0] if rank.device.type == "cuda" else 0
        rank.barrier()
        return free

    inputs = Inputs(rank, Case())
    dispatch(rank.buffer(), inputs)
    gc.collect()
    before, backends = free_bytes(), []
    for iteration in range(50):
        buffer = rank.buffer(64 * MIB, explicitly_destroy=iteration % 2 == 0)
        backends.append(weakref.ref(buffer._endpoint.backend))
        dispatch(buffer, inputs)
        if buffer.explicitly_destroy:
            buffer.destroy()
    del buffer
    assert not any(backend() for backend in backends)
    assert before - free_bytes() < 512 * MIB  # A leak would be 6400 MiB. torch keeps a little for each new stream.


@on_ranks(2)
def test_destroy_is_repeatable_and_final(rank):
    buffer = rank.buffer(explicitly_destroy=True)
    buffer.destroy()
    buffer.destroy()
    with pytest.raises(DeepEPError, match="destroyed"):
        round_trip(rank, buffer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        del buffer
    with pytest.warns(UserWarning, match="without destroy"):
        rank.buffer(explicitly_destroy=True)


@on_ranks(2)
def test_a_buffer_that_another_thread_drops_is_freed_with_the_next(rank):
    other, holder = rank.buffer(), [rank.buffer()]
    backend = weakref.ref(holder[0]._endpoint.backend)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        threads.submit(holder.clear).result()
    assert backend() is not None
    del other
    assert backend() is None


@on_ranks(2)
def test_destroy_after_a_timeout_needs_no_garbage_collection(rank):
    round_trip(rank, rank.buffer())
    buffer = rank.buffer(timeout=1)
    if rank.index == 0:
        backend = weakref.ref(buffer._endpoint.backend)
        with contextlib.suppress(PeerTimeoutError):
            dispatch(buffer, Inputs(rank, Case()))
            pytest.fail("no peer has made that call")
        buffer.destroy()
        assert backend() is None
    rank.barrier()


@on_ranks(2)
def test_the_local_buffer_is_real_and_free_between_calls(rank):
    buffer = rank.buffer(MIB, 4096)
    whole = buffer.get_local_buffer_tensor(torch.uint8).fill_(7)
    region = buffer.get_local_buffer_tensor(torch.int32, use_rdma_buffer=True).fill_(5)
    part = buffer.get_local_buffer_tensor(torch.int16, torch.Size([2, 3]), offset=10).fill_(0x0101)
    assert (whole.shape, region.shape, part.shape) == ((MIB,), (1024,), (2, 3))
    assert whole[8:24].tolist() == [7] * 2 + [1] * 12 + [7] * 2

    for seed in range(2):
        whole.random_()
        round_trip(rank, buffer, Case(seed=seed))
    buffer.destroy()
    assert (region == 5).all()  # A view keeps its memory.
