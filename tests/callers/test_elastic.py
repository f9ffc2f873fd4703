"""The calls that each framework makes on `ElasticBuffer`, in its order and with its arguments."""

import torch

import deep_ep
from deep_ep import Buffer, ElasticBuffer
from tests.callers.test_buffer import FP8, choosing, in_two_threads, interleaved, low_latency_layer, low_latency_size
from tests.cases import Case
from tests.elastic_cases import Batch, reduce_in_place
from tests.low_latency_cases import CAPACITY, HIDDEN, Step
from tests.oracle import assert_identical
from tests.pool import MIB, on_ranks

SIZES = {"num_max_tokens_per_rank": 64, "hidden": HIDDEN, "num_topk": 4}


def is_modest(sms):
    return 0 < sms <= 32 and sms % 2 == 0


def test_probes_find_what_we_have_and_nothing_else():
    assert isinstance(deep_ep.EPHandle, type) and hasattr(deep_ep, "ElasticBuffer")
    assert not [name for name in ("EngramBuffer", "PPBuffer", "BucketBuffer") if hasattr(deep_ep, name)]
    assert not [name for name in dir(ElasticBuffer) if name.startswith(("engram", "pp_", "all_gather", "agrs"))]


@on_ranks(2)
def test_vllm(rank):
    with choosing(rank):
        buffer = ElasticBuffer(
            group=rank.group, **SIZES, use_fp8_dispatch=True, allow_hybrid_mode=False, num_allocated_qps=9,
            prefer_overlap_with_compute=False, allow_multiple_reduction=False, explicitly_destroy=True,
        )  # fmt: skip
    assert (
        is_modest(buffer.get_theoretical_num_sms(num_experts=4 * rank.size, num_topk=4))
        and buffer.num_max_tokens_per_rank == 64
    )

    def layer(case, bucket):
        batch = Batch(rank, case, num_max_tokens_per_rank=bucket, do_expand=False, do_cpu_sync=False)
        result = buffer.dispatch(**batch.dispatch_arguments(), async_with_compute_stream=False)
        yield
        assert result[-1].event is None
        batch.check_dispatched(result)
        result[1].add_(4 * rank.index)  # vLLM makes the indices global, in place.
        arguments, expected = batch.combination()
        x, _, event = buffer.combine(
            x=arguments["x"],
            handle=result[3],
            topk_weights=None,
            async_with_compute_stream=True,
            allocate_on_comm_stream=True,
        )
        yield
        event.current_stream_wait()
        assert_identical(x, expected)

    in_two_threads(rank, layer(FP8, 64), layer(Case((1, 0), HIDDEN), 1))
    buffer.destroy()


@on_ranks(2)
def test_sglang(rank):
    with choosing(rank):
        buffer = ElasticBuffer(
            rank.group,
            **SIZES,
            use_fp8_dispatch=True,
            allow_hybrid_mode=True,
            sl_idx=0,
            prefer_overlap_with_compute=False,
        )
    assert buffer.num_bytes > 0
    for expand, waits in [(True, True), (False, True), (True, False)]:  # Prefill either way, then decoding.
        options = {"do_expand": expand, "do_cpu_sync": waits, "use_tma_aligned_col_major_sf": True}
        batch = Batch(rank, FP8, num_max_tokens_per_rank=64, expert_alignment=128, **options)
        _, _, weights, handle, event = batch.dispatch(buffer, num_sms=0)
        assert event.event is None and weights.dim() == 2 - expand
        arguments, expected = batch.combination()
        assert_identical(buffer.combine(arguments["x"], handle=handle, topk_weights=weights)[0], expected)


@on_ranks(2)
def test_torchtitan(rank):
    size = ElasticBuffer.get_buffer_size_hint(rank.group, **SIZES, use_fp8_dispatch=False)
    with choosing(rank):
        buffer = ElasticBuffer(
            rank.group, num_bytes=size, **SIZES, use_fp8_dispatch=False, deterministic=True, explicitly_destroy=True
        )
    assert (buffer.group, buffer.num_bytes, buffer.deterministic) == (rank.group, size, True)
    sms = buffer.get_theoretical_num_sms(4 * rank.size, 4)
    # The options for training, and then those for CUDA graphs.
    for options in ({}, {"do_expand": True, "do_cpu_sync": False}):
        batch = Batch(rank, Case(routing="sparse"), num_max_tokens_per_rank=64, **options)
        _, _, weights, handle, _ = batch.dispatch(buffer, num_sms=sms)
        arguments, expected = batch.combination()
        x, returned, event = buffer.combine(
            arguments["x"], handle=handle, topk_weights=weights, async_with_compute_stream=True
        )
        event.current_stream_wait()
        assert_identical(x, expected)
        batch.check_weights_returned(returned)
        assert handle.num_sms == sms
        batch.check_payload(
            buffer.dispatch(batch.x, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)[0], None, {}
        )
    buffer.destroy()


@on_ranks(2)
def test_lightllm(rank):
    with choosing(rank):
        buffer = ElasticBuffer(rank.group, **SIZES, use_fp8_dispatch=True, allow_multiple_reduction=True)
        decoding = Buffer(
            rank.group, 0, max(low_latency_size(rank), 8 * MIB), low_latency_mode=True, num_qps_per_rank=4
        )
    sms = buffer.get_theoretical_num_sms(4 * rank.size, 4)

    def prefill(batch):
        streams = {"num_sms": sms, "async_with_compute_stream": True, "allocate_on_comm_stream": True}
        arguments = batch.dispatch_arguments()
        result = buffer.dispatch(**arguments, do_handle_copy=False, previous_event=ElasticBuffer.capture(), **streams)
        yield
        result[-1].current_stream_wait()
        batch.check_dispatched(result)
        # LightLLM uses the region as scratch memory for its GEMMs.
        decoding.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True).random_()
        reduced, expected = reduce_in_place(batch, result[3])
        x, _, event = buffer.combine(
            reduced, result[3], topk_weights=None, previous_event=ElasticBuffer.capture(), **streams
        )
        yield
        event.current_stream_wait()
        assert_identical(x, expected)

    options = {"expert_alignment": 128, "do_cpu_sync": True, "do_expand": True, "use_tma_aligned_col_major_sf": True}
    for seed in (0, 2):
        interleaved(*(prefill(Batch(rank, FP8, spare, **options)) for spare in (0, 27)))
        decoding.clean_low_latency_buffer(CAPACITY, HIDDEN, 4 * decoding.group_size)
        interleaved(*(low_latency_layer(decoding, Step(rank, seed=seed + i)) for i in range(2)))
