"""The launches and allocations of a repeated dispatch and combine. Each costs host time, which decoding feels."""

import pytest

from tests.host.mock_gpu import EXPERTS, on_mock_gpus
from tests.host.test_arguments import dispatch


def low_latency(buffer, x, indices, weights):
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, indices, 8, EXPERTS, use_fp8=False)
    buffer.low_latency_combine(rows, indices, weights, handle)


def normal(buffer, *batch):
    rows, _, _, _, handle, _ = dispatch(buffer, *batch)
    buffer.combine(rows, handle)


def elastic(buffer, *batch, **options):
    rows, _, _, handle, _ = buffer.dispatch(*batch, num_experts=EXPERTS, do_cpu_sync=False, **options)
    buffer.combine(rows, handle)


def expanded(buffer, *batch):
    elastic(buffer, *batch, do_expand=True)


@pytest.mark.parametrize(
    ("step", "launches", "allocations"), [(low_latency, 2, 6), (normal, 6, 8), (elastic, 3, 10), (expanded, 3, 9)]
)
@on_mock_gpus
def test_a_round_trip(gpu, step, launches, allocations):
    buffer, batch = gpu.buffer() if step in (low_latency, normal) else gpu.elastic_buffer(), gpu.batch()
    step(buffer, *batch)
    gpu.take()
    before = gpu.mode.made
    step(buffer, *batch)
    assert (cost := (len(gpu.take()), gpu.mode.made - before)) == (launches, allocations), cost
