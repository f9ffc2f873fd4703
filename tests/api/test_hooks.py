"""Low-latency calls that return before they are done."""

import itertools
import random

import pytest
import torch

from deep_ep import DeepEPError
from tests.low_latency_cases import Step, make_buffer
from tests.pool import on_ranks


def send(buffer, step):
    return buffer.low_latency_dispatch(**step.dispatch_arguments(), return_recv_hook=True)


@on_ranks(3)
def test_ranks_can_call_one_at_a_time(rank):
    """No send waits for a peer's send, no hook for a peer's hook, and nothing runs on the GPU between the two."""

    def one_at_a_time(call):
        for caller in range(rank.size):
            if caller == rank.index:
                result = call()
                buffer.check()
            rank.barrier()
        return result

    buffer = make_buffer(rank)
    for seed in range(3):
        step = Step(rank, seed=seed)
        dispatched = one_at_a_time(lambda step=step: send(buffer, step))
        one_at_a_time(dispatched[4])
        step.check_dispatched(dispatched)
        arguments = step.combine_arguments() | {"handle": dispatched[2], "return_recv_hook": True}
        x, event, hook = one_at_a_time(lambda arguments=arguments: buffer.low_latency_combine(**arguments))
        one_at_a_time(hook)
        assert event.event is None
        step.check_combined(x)


@on_ranks(3)
def test_two_open_calls_with_hooks_in_either_order(rank):
    buffer, order = make_buffer(rank), random.Random(rank.index)
    for seed in range(0, 8, 2):
        steps = [Step(rank, seed=seed), Step(rank, seed=seed + 1, form="plain")]
        dispatched = [send(buffer, step) for step in steps]
        for result in order.sample(dispatched, 2):
            result[4]()
        combined = [
            buffer.low_latency_combine(**step.combine_arguments(), handle=result[2], return_recv_hook=True)
            for step, result in zip(steps, dispatched, strict=True)
        ]
        for result in order.sample(combined, 2):
            result[2]()
        for step, first, second in zip(steps, dispatched, combined, strict=True):
            step.check_dispatched(first)
            step.check_combined(second[0])


@on_ranks(2)
def test_a_third_call_completes_the_oldest(rank):
    buffer, steps = make_buffer(rank), [Step(rank, seed=seed) for seed in range(7)]
    results = [send(buffer, steps[0]), send(buffer, steps[1])]
    results[1][4]()
    results += [send(buffer, step) for step in steps[2:]]
    for step, result in zip(steps[:-2], results, strict=False):
        step.check_dispatched(result)
    for step, result in zip(steps, results, strict=True):
        result[4]()  # The early calls' phases have been reused by now, so their hooks must do nothing.
        step.check_dispatched(result)


@on_ranks(2)
def test_a_dispatch_is_done_with_its_inputs_once_it_has_sent(rank):
    buffer, step = make_buffer(rank), Step(rank)
    reused = {"x": step.x.clone(), "topk_idx": step.own_indices.clone()}
    result = buffer.low_latency_dispatch(**step.dispatch_arguments() | reused, return_recv_hook=True)
    for tensor in reused.values():
        tensor.fill_(999)
    result[4]()
    buffer.check()
    step.check_dispatched(result)


@on_ranks(2)
def test_a_combine_completes_its_own_dispatch(rank):
    buffer, step = make_buffer(rank), Step(rank)
    step.combine(buffer, send(buffer, step)[2])


@on_ranks(2)
def test_async_finish(rank):
    buffer = make_buffer(rank)
    for seed in range(3):
        step = Step(rank, seed=seed)
        dispatched = buffer.low_latency_dispatch(**step.dispatch_arguments(), async_finish=True)
        combined = buffer.low_latency_combine(**step.combine_arguments(), handle=dispatched[2], async_finish=True)
        assert dispatched[4] is None and combined[2] is None
        dispatched[3].current_stream_wait()
        step.check_dispatched(dispatched)
        combined[1].current_stream_wait()
        step.check_combined(combined[0])


@on_ranks(2)
def test_calls_on_different_streams_stay_in_order(rank):
    on_gpu = rank.device.type == "cuda"
    streams = itertools.cycle([torch.cuda.Stream() if on_gpu else None for _ in range(3)])
    buffer, steps = make_buffer(rank), [Step(rank, seed=seed) for seed in range(6)]
    arguments, results = [step.dispatch_arguments() for step in steps], []
    if on_gpu:
        torch.cuda.synchronize()
    for iteration, each in enumerate(arguments):
        with torch.cuda.stream(next(streams)):
            if on_gpu and iteration % 3 == rank.index:
                torch.cuda._sleep(20_000_000)
            results.append(buffer.low_latency_dispatch(**each, return_recv_hook=True))
    for result in results:
        result[4]()
    buffer.check()
    for step, result in zip(steps, results, strict=True):
        step.check_dispatched(result)


@on_ranks(1)
def test_a_hook_keeps_its_buffer_unless_that_is_destroyed(rank):
    step = Step(rank)
    result = send(make_buffer(rank), step)
    result[4]()
    step.check_dispatched(result)

    buffer = make_buffer(rank)
    hook = send(buffer, step)[4]
    buffer.destroy()
    with pytest.raises(DeepEPError, match="destroyed"):
        hook()
