"""Every kernel once, with rings that wrap. It is small enough for `nox -s sanitize`."""

import contextlib

import pytest
import torch

import deep_ep.nn
from tests import elastic_cases
from tests.api.test_hybrid import new_buffer as new_hybrid_buffer
from tests.api.test_hybrid import round_trip as hybrid_round_trip
from tests.cases import Case, round_trip
from tests.hybrid_cases import HybridBatch
from tests.low_latency_cases import Step, clean, make_buffer, mask_of
from tests.pool import on_ranks


@pytest.mark.platforms("native", "nvshmem_2x2")
@pytest.mark.parametrize("traced", [False, True], ids=["plain", "traced"])
@on_ranks(2, exactly=True)
def test_every_kernel(rank, tmp_path, traced):
    buffer, elastic = make_buffer(rank, num_nvl_bytes=32768, enable_shrink=True), elastic_cases.make_buffer(rank, 32768)
    with deep_ep.trace(tmp_path) if traced else contextlib.nullcontext():
        round_trip(
            rank,
            buffer,
            Case(hidden=1008, routing="sparse", dtype=torch.uint8, scale_columns=3),
            deep_ep.Config(2),
            biases=1,
        )
        batch = elastic_cases.Batch(rank, Case(hidden=1000), do_expand=True, expert_alignment=8, do_zero_padding=True)
        batch.run(elastic, num_sms=2, dtype=torch.float32)
        batch.run(elastic_cases.make_buffer(rank, 32768, allow_multiple_reduction=False), num_sms=2)
        layer = deep_ep.nn.ExpertParallel(lambda rows, counts: rows, batch.experts, elastic)
        layer(batch.x, batch.indices[rank.index], batch.weights[rank.index]).sum().backward()
        hybrid_round_trip(new_hybrid_buffer(rank), HybridBatch(rank, tokens=(3, 5), local=36, density=0.9, multiple=2))
        transfers, slots, own = (
            deep_ep.EPBuffer(rank.group, backend=rank.backend),
            *(torch.ones(2, 72, device="cuda") for _ in range(2)),
        )
        mapping = torch.tensor([[1, -1]] * (1 if rank.node_of else 2), device="cuda")
        for transfer in (transfers.lb_prefetch_weights, transfers.lb_reduce_grads):
            transfer(slots, own, mapping).wait()
        assert own[:, 0].tolist() == [1, 2 if rank.node_of else 1 if rank.index else 3]
        for form in ("plain", "fp8"):
            Step(rank, form=form).run(buffer)
            Step(rank, form=form).run_with_hooks(buffer)
    clean(buffer)
    assert mask_of(rank, buffer) == set()


@pytest.mark.platforms("native", "nvshmem_2x2")
@pytest.mark.parametrize("traced", [False, True], ids=["plain", "traced"])
@on_ranks(2)
def test_every_type_of_every_kernel(rank, tmp_path, traced):
    """The kernels that add or cast are compiled once for each element type."""
    buffer, elastic = make_buffer(rank, num_nvl_bytes=32768), elastic_cases.make_buffer(rank, 32768)
    every_row = elastic_cases.make_buffer(rank, 32768, allow_multiple_reduction=False)
    with deep_ep.trace(tmp_path) if traced else contextlib.nullcontext():
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            round_trip(rank, buffer, dtype=dtype)
            for each in (elastic, every_row):
                elastic_cases.Batch(rank, do_expand=True).run(each, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float16):
            (step := Step(rank, Case(hidden=512, dtype=dtype), form="fp8")).run(buffer)
            step.run_with_hooks(buffer)
