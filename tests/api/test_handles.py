"""A handle serves any buffer of its group, as frameworks need when they replace their buffer by a larger one."""

import pytest
import torch.distributed as dist

import deep_ep
from deep_ep import MismatchError
from deep_ep._common.signature import Operation
from deep_ep.tracing.format import read_contents
from tests import elastic_cases
from tests.cases import Case, Inputs, combine, dispatch
from tests.low_latency_cases import Step, make_buffer
from tests.oracle import assert_identical
from tests.pool import MIB, Pool, on_ranks


@on_ranks(3)
def test_a_normal_handle_outlives_its_buffer(rank, tmp_path):
    inputs, old = Inputs(rank, Case(routing="sparse")), rank.buffer(MIB)
    handle = dispatch(old, inputs)
    old.destroy()
    with deep_ep.trace(folder := tmp_path / str(rank.index)):
        new = rank.buffer(2 * MIB)
        for _ in range(2):
            combine(new, inputs, handle)
            inputs.check_rows(new.dispatch(inputs.x, handle)[0])
    # Ranks of the pool may hold other buffers, whose files have no calls.
    recorded = [kind for path in folder.iterdir() for kind in read_contents(path).calls["operation"]]
    assert recorded == [Operation.COMBINE, Operation.CACHED_DISPATCH] * 2


@pytest.mark.parametrize("expand", [False, True])
@on_ranks(3)
def test_an_elastic_handle_outlives_its_buffer(rank, expand):
    batch = elastic_cases.Batch(rank, do_expand=expand)
    handle, new = batch.dispatch(elastic_cases.make_buffer(rank))[3], elastic_cases.make_buffer(rank, MIB)
    arguments, expected = batch.combination()
    assert_identical(new.combine(**arguments, handle=handle)[0], expected)
    batch.check_payload(new.dispatch(batch.x, handle=handle, do_expand=expand)[0], None, batch.options)


@on_ranks(3)
def test_a_low_latency_handle_outlives_its_buffer(rank):
    step, new = Step(rank), make_buffer(rank, 64)
    Step(rank, seed=1).run(new)
    step.combine(new, step.dispatch(make_buffer(rank)))


@pytest.mark.parametrize("low_latency", [False, True])
@on_ranks(2)
def test_handles_of_different_buffers_are_told_apart(rank, low_latency):
    """Both are from their buffer's first call, and so have the same call number."""
    buffers = [make_buffer(rank, num_nvl_bytes=MIB) for _ in range(2)]
    step = Step(rank) if low_latency else Inputs(rank, Case())
    handle = [step.dispatch(buffer) if low_latency else dispatch(buffer, step) for buffer in buffers][rank.index > 0]
    with pytest.raises(MismatchError, match="come from different dispatches"):
        step.combine(buffers[0], handle) if low_latency else combine(buffers[0], step, handle)


def use_foreign_handles(rank):
    inputs = Inputs(rank, Case())
    handle = dispatch(rank.buffer(), inputs)
    alone = dist.new_subgroups(1)[0]
    with pytest.raises(ValueError, match="handle comes from a buffer of another group"):
        deep_ep.Buffer(alone, MIB, backend=rank.backend).dispatch(inputs.x, handle)
    if rank.on_kernels:
        with pytest.raises(ValueError, match=r"from a buffer on the cuda backend.*like this, on collective"):
            rank.buffer(backend="collective").dispatch(inputs.x, handle)


@pytest.mark.platforms("collective_cpu", "native")
def test_a_handle_of_another_group_or_backend_is_refused(platform):
    with Pool(2) as pool:  # All of a pool's ranks must take part in making a group.
        pool.run(use_foreign_handles, 2, platform)
