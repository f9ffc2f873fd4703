"""ElasticBuffer in cases that only the kernels have: CUDA graphs, and rings of one slot."""

import pytest
import torch

from tests.cases import ROUTINGS, Case
from tests.elastic_cases import Batch, make_buffer
from tests.gpu.test_rings import SM86_SHARED_BYTES, with_limits
from tests.oracle import assert_identical
from tests.pool import on_kernels, on_ranks

pytestmark = on_kernels


class CapturedLayer:
    def __init__(self, rank, buffer, tokens, expand):
        self.batch = lambda seed: Batch(
            rank,
            Case(tokens, 1024, routing="sparse", seed=seed),
            do_expand=expand,
            do_cpu_sync=False,
            expert_alignment=8,
        )
        batch = self.batch(0)
        self.arguments, self.x = batch.dispatch_arguments(), batch.combination()[0]["x"]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            _, _, weights, handle, _ = self.dispatched = buffer.dispatch(**self.arguments)
            self.combined = buffer.combine(self.x, handle, weights, async_with_compute_stream=True)
            self.combined[-1].current_stream_wait()

    def replay_and_check(self, seed):
        batch = self.batch(seed)
        fresh, (arguments, expected) = batch.dispatch_arguments(), batch.combination()
        for name in ("x", "topk_idx", "topk_weights"):
            self.arguments[name].copy_(fresh[name])
        self.x.copy_(arguments["x"])
        self.graph.replay()
        batch.check_dispatched(self.dispatched)
        assert_identical(self.combined[0], expected)
        batch.check_weights_returned(self.combined[1])


@on_ranks(3)
def test_graphs_of_both_layouts_replay_in_any_order(rank):
    buffer = make_buffer(rank)
    Batch(rank, do_expand=True).run(buffer)
    layers = [CapturedLayer(rank, buffer, 64, True), CapturedLayer(rank, buffer, 1, False)]
    for seed, which in enumerate([0, 0, 1, 0, 1, 1], start=1):
        layers[which].replay_and_check(seed)
    arguments = Batch(rank).dispatch_arguments()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="do_cpu_sync is not False"):
        arguments["x"].mul_(1)
        buffer.dispatch(**arguments)
    buffer.check()


@pytest.mark.parametrize("limits", [{"l2_bytes": 0}, {"shared_bytes": SM86_SHARED_BYTES}], ids=["one_slot", "sm86"])
@on_ranks(3)
def test_expanded_rows_on_a_small_gpu(rank, limits):
    buffer = with_limits(make_buffer(rank), **limits)
    for seed, routing in enumerate(ROUTINGS):
        Batch(rank, Case((9, 2, 5), 9000, topk=6, routing=routing, seed=seed), do_expand=True).run(
            buffer, 1 + 3 * rank.index
        )


@pytest.mark.platforms("native", "nvshmem")
@on_ranks(8)
def test_a_full_size_layer(rank):
    Batch(rank, Case(512, 7168, topk=8, local_experts=32), do_expand=True, expert_alignment=128).run(
        make_buffer(rank, None)
    )
    torch.cuda.empty_cache()
