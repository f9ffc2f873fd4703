"""Inputs over 1 GB, and long runs."""

import pytest
import torch

from tests import elastic_cases
from tests.cases import Case, Combination, Inputs, dispatch
from tests.oracle import assert_identical
from tests.pool import on_kernels, on_ranks

pytestmark = on_kernels


@pytest.mark.platforms("native", "nvshmem")  # The strict network copies with one thread.
@on_ranks(2, exactly=True)
def test_more_than_2_to_the_31_elements_through_a_3_gib_buffer(rank):
    if torch.cuda.get_device_properties(rank.device).total_memory < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    tokens, hidden, step = 131_200, 8192, 8200

    def rows(source, start):
        generator = torch.Generator(rank.device).manual_seed(source * tokens + start)
        return torch.randn(step, hidden, generator=generator, device=rank.device, dtype=torch.bfloat16)

    buffer = rank.buffer(3 << 30)
    x = torch.cat([rows(rank.index, start) for start in range(0, tokens, step)])
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(
        torch.ones(tokens, 1, device=rank.device).long(), 2
    )
    received, _, _, _, handle, _ = buffer.dispatch(x, None, per_rank, None, in_rank, per_expert)
    assert received.numel() == (0, 2 * tokens * hidden)[rank.index] and 2 * tokens * hidden > 2**31
    for start in range(0, len(received), step):
        assert torch.equal(received[start : start + step], rows(*divmod(start, tokens)))
    assert torch.equal(buffer.combine(received.neg_(), handle)[0], x.neg_())
    del x, received
    torch.cuda.empty_cache()


@on_ranks(2)
def test_asynchronous_rounds_keep_memory_flat(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case(tokens=256, hidden=4096))
    arguments, combination = inputs.dispatch_arguments(), Combination(inputs)
    reserved = []
    for _ in range(200):
        dispatched = buffer.dispatch(**arguments | {"x": inputs.x.clone()}, async_finish=True)
        dispatched[-1].current_stream_wait()
        combined = buffer.combine(**combination.arguments, handle=dispatched[4], async_finish=True)
        combined[-1].current_stream_wait()
        reserved.append(torch.cuda.memory_reserved())
    inputs.check_dispatched(dispatched)
    combination.check(combined)
    assert reserved[-1] - reserved[20] <= 20 << 20  # One segment of the allocator; a round is 8 MiB.


@pytest.mark.platforms("native", "nvshmem_2x2")
@pytest.mark.parametrize("captured", [False, True], ids=["async_finish", "previous_event"])
@pytest.mark.parametrize("interface", ["Buffer", "ElasticBuffer"])
@on_ranks(2)
def test_dropped_results_are_reused_while_the_gpu_is_busy(rank, interface, captured):
    case = Case(tokens=1024, hidden=8192, routing="everywhere")
    if interface == "Buffer":
        buffer, inputs, asynchronous = rank.buffer(), Inputs(rank, case), {"async_finish": True}
        handle = dispatch(buffer, inputs)
    else:
        buffer, inputs = elastic_cases.make_buffer(rank), elastic_cases.Batch(rank, case)
        handle, asynchronous = inputs.dispatch(buffer)[3], {"async_with_compute_stream": True}

    def call(method, x):
        result = method(x, handle=handle, previous_event=buffer.capture() if captured else None, **asynchronous)
        result[-1].current_stream_wait()
        return result[0]

    rows = call(buffer.dispatch, inputs.x)
    result_bytes, expected = rows.nbytes, call(buffer.combine, rows)
    del rows
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda._sleep(1_000_000_000)
    for _ in range(20):
        combined = call(buffer.combine, call(buffer.dispatch, inputs.x))
    assert captured or not torch.cuda.current_stream().query(), "the host has waited for the GPU"
    # Where the link is slow, three rounds' results are in flight at once. Keeping all would take 30 times result_bytes.
    grown = (torch.cuda.memory_reserved() - before) / result_bytes
    assert grown < (7 if captured else 5), grown
    assert_identical(combined, expected)


@pytest.mark.platforms("native", "nvshmem_2x2")
@on_ranks(2)
def test_tensors_of_a_call_that_nobody_waits_for_are_not_reused_early(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case(tokens=512, hidden=4096))
    handle = dispatch(buffer, inputs)
    for keeps_the_output in (True, False):
        with torch.cuda.stream(buffer.get_comm_stream()):
            torch.cuda._sleep(200_000_000)
        rows = buffer.dispatch(inputs.x.clone(), handle, async_finish=True)[0]
        shapes, rows = (inputs.x.shape, rows.shape), rows if keeps_the_output else None
        others = [inputs.x.new_ones(shape) for shape in shapes * 4]  # They would take any memory that was free.
        torch.cuda.synchronize()
        assert all((other == 1).all() for other in others)
        if keeps_the_output:
            inputs.check_rows(rows)
