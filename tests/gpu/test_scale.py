"""Inputs over 1 GB, and long runs."""

import pytest
import torch

from tests.cases import Case, Combination, Inputs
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
