"""Events, streams and threads."""

import concurrent.futures
import itertools
from unittest import mock

import pytest
import torch

from deep_ep import Buffer, DeepEPError, EventOverlap
from deep_ep._backends.normal import OutputOptions
from deep_ep._common import torch_private
from deep_ep._common.streams import Streams, order
from tests.cases import Case, Combination, Inputs, combine, dispatch, round_trip
from tests.oracle import assert_identical
from tests.pool import on_ranks


def arriving_late(tensor):
    """A copy that the current stream finishes only after a while: a call that does not wait for it reads zeros."""
    late = torch.zeros_like(tensor)
    if tensor.is_cuda:
        torch.cuda._sleep(10_000_000)
    return late.copy_(tensor)


@on_ranks(2)
def test_every_combination_of_stream_arguments(rank):
    buffer = rank.buffer()
    for seed, (captured, asynchronous, on_comm) in enumerate(itertools.product([False, True], repeat=3)):

        def call(method, late, captured=captured, asynchronous=asynchronous, on_comm=on_comm, **arguments):
            arguments[late] = arriving_late(arguments[late])
            previous = Buffer.capture() if captured else EventOverlap()
            result = method(
                **arguments, previous_event=previous, async_finish=asynchronous, allocate_on_comm_stream=on_comm
            )
            event = result[-1]
            assert isinstance(event, EventOverlap) and (event.event is not None) == asynchronous
            with event:
                return result

        inputs = Inputs(rank, Case(seed=seed))
        combination = Combination(inputs)
        layout = call(buffer.get_dispatch_layout, "topk_idx", topk_idx=inputs.indices[0], num_experts=inputs.experts)
        assert_identical(layout[3], inputs.memberships[0])
        result = call(buffer.dispatch, "x", **inputs.dispatch_arguments())
        inputs.check_dispatched(result)
        inputs.check_rows(call(buffer.dispatch, "x", x=inputs.x, handle=result[4])[0])
        combination.check(call(buffer.combine, "x", **combination.arguments, handle=result[4]))


def round_trip_with_late_fills(rank, overlap):
    """In deterministic mode `torch.empty` fills its result. Here each large fill is late, on the allocating stream."""
    buffer, inputs = rank.buffer(), Inputs(rank, Case(tokens=300))
    arguments, combination = inputs.dispatch_arguments(), Combination(inputs)

    def empty_with_a_late_fill(size, stride, dtype):  # Our usual way of allocating fills nothing, and so shows nothing.
        torch.cuda._sleep(100_000_000 * (dtype == torch.bfloat16))
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    def call(method, **arguments):
        previous = Buffer.capture() if overlap == "previous_event" else None
        result = method(**arguments, previous_event=previous, async_finish=overlap != "none")
        with result[-1]:
            return result

    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.object(torch_private, "empty_on_current_gpu", empty_with_a_late_fill):
            dispatched = call(buffer.dispatch, **arguments)
            combined = call(buffer.combine, **combination.arguments, handle=dispatched[4])
    finally:
        torch.use_deterministic_algorithms(False)
    inputs.check_dispatched(dispatched)
    combination.check(combined)


@pytest.mark.parametrize("overlap", ["none", "async_finish", "previous_event"])
@on_ranks(2)
def test_deterministic_mode_does_not_overwrite_the_results(rank, overlap):
    round_trip_with_late_fills(rank, overlap)


@pytest.mark.platforms("native")
@pytest.mark.parametrize("overlap", ["async_finish", "previous_event"])
@on_ranks(1)
def test_that_test_finds_outputs_that_the_kernels_do_not_wait_for(rank, overlap):
    new_outputs, callers = OutputOptions.new_outputs, torch.cuda.current_stream()

    def allocate_on_the_callers_stream(*arguments):
        with torch.cuda.stream(callers):
            return new_outputs(*arguments)

    def order_too_early(comm, caller, done):
        order(caller, comm)
        return Streams(comm, None, done)

    with (
        mock.patch.object(OutputOptions, "new_outputs", allocate_on_the_callers_stream),
        mock.patch("deep_ep._runtime.scheduler.Streams", order_too_early),
        pytest.raises(AssertionError, match="is nan"),
    ):
        round_trip_with_late_fills(rank, overlap)


@on_ranks(2)
def test_calls_from_other_threads(rank):
    def in_thread(function, *arguments):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments).result()

    buffer, batches = rank.buffer(), [Inputs(rank, Case(seed=seed)) for seed in range(2)]
    handles = [in_thread(dispatch, buffer, inputs) for inputs in batches]
    for inputs, handle in zip(batches, handles, strict=True):
        in_thread(combine, buffer, inputs, handle)


@on_ranks(2)
def test_the_communication_stream_may_be_current(rank):
    buffer = rank.buffer()
    stream = buffer.get_comm_stream()
    assert (stream is not None) == torch.cuda.is_available()
    with torch.cuda.stream(stream):
        round_trip(rank, buffer)


@pytest.mark.platforms("collective_gpu", "native", "nvshmem_2x2")
@pytest.mark.parametrize("second", ["another_stream", "previous_event"])
@on_ranks(2)
def test_a_call_follows_one_that_is_held_up_on_its_own_stream(rank, second):
    """On rank 0 the second call could overtake the first, and would then pair up with the peers' first."""
    buffer, batches = rank.buffer(), [Inputs(rank, Case(seed=seed)) for seed in range(2)]
    handles, rows = [dispatch(buffer, each) for each in batches], [each.x for each in batches]
    torch.cuda.synchronize()
    early = Buffer.capture()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000 * (rank.index == 0))
        results = [buffer.dispatch(rows[0], handles[0])]
    results.append(buffer.dispatch(rows[1], handles[1], previous_event=early if second == "previous_event" else None))
    torch.cuda.synchronize()
    for inputs, result in zip(batches, results, strict=True):
        inputs.check_rows(result[0])


def test_waiting_needs_an_event():
    with pytest.raises(DeepEPError, match="async_finish=True"):
        EventOverlap().current_stream_wait()
