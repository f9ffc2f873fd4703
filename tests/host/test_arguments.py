"""The kernels get the caller's tensors, in the fields, strides and types that they expect."""

import itertools

import pytest
import torch

import deep_ep
from deep_ep._common.signature import Operation
from deep_ep._plan.layer import Batch
from tests.host.mock_gpu import EXPERTS, HIDDEN, LOCAL_EXPERTS, RANKS, TOKENS, TOPK, on_mock_gpus

LAYOUT = "memset", "memset", "layout"


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def matrix(launch, name):
    return tuple(launch[f"{name}.{field}"] for field in ("row_bytes", "row_stride", "word_stride"))


def dispatch(buffer, x, indices, weights, **options):
    per_rank, _, per_expert, membership, _ = buffer.get_dispatch_layout(indices, EXPERTS)
    layout = {"num_tokens_per_rank": per_rank, "is_token_in_rank": membership, "num_tokens_per_expert": per_expert}
    return buffer.dispatch(x, topk_idx=indices, topk_weights=weights, **layout, **options)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@on_mock_gpus
def test_layout(gpu, dtype):
    indices = zeros(TOKENS, TOPK, dtype=dtype)
    per_rank, _, per_expert, membership, _ = gpu.buffer().get_dispatch_layout(indices, EXPERTS)
    *clears, layout = gpu.take(*LAYOUT)
    assert [(each["&memory"], each["bytes"]) for each in clears] == [
        (each.data_ptr(), each.nbytes) for each in (per_rank, per_expert)
    ]
    layout.points_to(ids=indices, per_rank=per_rank, per_expert=per_expert, membership=membership)
    sizes = [layout[name] for name in ("tokens", "topk", "local_experts", "id_bytes")]
    assert sizes == [TOKENS, TOPK, LOCAL_EXPERTS, dtype.itemsize]


@on_mock_gpus
def test_a_normal_dispatch_of_a_slice_and_its_combine(gpu):
    buffer, (_, indices, weights) = gpu.buffer(), gpu.batch()
    x = zeros(TOKENS, 3 * HIDDEN)[:, HIDDEN : 2 * HIDDEN]
    rows, row_indices, row_weights, counts, handle, _ = dispatch(buffer, x, indices, weights, config=deep_ep.Config(6))
    sent = gpu.take()[-1]
    assert (sent.kernel, sent["blocks"], sent["out_rows"]) == ("dispatch", 6, gpu.rows)
    assert (rows.shape, counts) == ((gpu.rows, HIDDEN), gpu.per_expert)
    sent.points_to(in__rows=x, in__indices=indices, in__weights=weights, in__scales=None)
    sent.points_to(out__rows=rows, out__indices=row_indices, out__weights=row_weights)
    assert (matrix(sent, "in.rows"), matrix(sent, "out.rows")) == ((512, 3 * 512, 4), (512, 512, 4))

    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"), (torch.float32, "fp32")):
        y, bias = zeros(gpu.rows, 64, dtype=dtype), zeros(TOKENS, 64, dtype=dtype)
        out, out_weights, _ = buffer.combine(y, handle, row_weights, bias)
        (summed,) = gpu.take(f"combine {name}")
        summed.points_to(in__rows=y, in__weights=row_weights, out__rows=out, out__weights=out_weights, bias0=bias)
        assert all(summed[part] == sent[part] for part in ("&outbound", "&inbound", "tokens"))
        assert summed["shared_bytes"] <= 99 << 10


@on_mock_gpus
def test_a_route_is_resumed_only_if_its_rows_exceed_twice_the_last(gpu):
    buffer = gpu.buffer()
    for gpu.rows, rooms in ((5, [0, 5]), (10, [10]), (3, [20]), (7, [6, 7])):
        dispatch(buffer, *gpu.batch())
        *_, sent = launches = gpu.take(*LAYOUT, *["route"] * len(rooms), "dispatch")
        routes = [each for each in launches if each.kernel == "route"]
        assert [(each["most_rows"], each["resumes"]) for each in routes] == list(zip(rooms, (0, 1), strict=False))
        assert (sent["&inbound"], sent["out_rows"]) == (routes[-1]["&inbound"], gpu.rows)


@on_mock_gpus
def test_an_expanded_fp8_dispatch_with_column_major_scales(gpu):
    buffer, (_, indices, weights) = gpu.elastic_buffer(), gpu.batch()
    x, scales = zeros(TOKENS, HIDDEN, dtype=torch.float8_e4m3fn), zeros(TOKENS, 2, dtype=torch.float32)
    totals = zeros(LOCAL_EXPERTS, dtype=torch.int32)
    options = {"expert_alignment": 4, "do_expand": True, "use_tma_aligned_col_major_sf": True, "num_sms": 4}
    (rows, row_scales), _, row_weights, handle, _ = buffer.dispatch(
        (x, scales), indices, weights, totals, EXPERTS, **options
    )
    route, _, sent = gpu.take("route", "route", "expanded dispatch")
    assert handle.num_recv_tokens_per_expert_list == [4, 0, 4, 4] and len(rows) == sent["out_rows"] == 12
    route.points_to(ids=indices, copy_of_ids=handle.topk_idx, total_counts=totals, membership=None)
    route.points_to(prefix=handle.psum_num_recv_tokens_per_expert, counts=handle.num_unaligned_recv_tokens_per_expert)
    sent.points_to(in__rows=x, in__scales=scales, out__rows=rows, out__scales=row_scales, out__weights=row_weights)
    assert sent["&in.indices"] == route["&choices"] and route["numbers_choices"]
    assert (matrix(sent, "out.scales"), sent["alignment"], sent["blocks"]) == ((8, 4, 4 * 12), 4, 4)

    out, _, _ = buffer.combine(y := zeros(12, HIDDEN), handle)
    (summed,) = gpu.take("summed combine bf16")
    summed.points_to(in__rows=y, out__rows=out, metadata=handle.recv_src_metadata)


@on_mock_gpus
def test_without_a_wait_the_outputs_have_room_for_the_worst_case(gpu):
    rows, *_ = gpu.elastic_buffer().dispatch(*gpu.batch(), num_experts=EXPERTS, do_cpu_sync=False)
    route, sent = gpu.take("route", "dispatch")
    assert route["request_id"] == 0 and len(rows) == route["most_rows"] == sent["out_rows"] == RANKS * TOKENS


@on_mock_gpus
def test_choices_get_a_launch_of_their_own_for_many_experts_or_a_compact_route(gpu):
    buffer, (x, indices, _) = gpu.elastic_buffer(), gpu.batch()
    buffer.dispatch(x, indices, num_experts=RANKS * 512, do_cpu_sync=False, do_expand=True)
    ordinal, route, _ = gpu.take("ordinal", "route", "expanded dispatch")
    assert not route["numbers_choices"] and all(ordinal[each] == route[each] for each in ("&choices", "&per_expert"))

    handle = buffer.dispatch(x, indices, num_experts=EXPERTS, do_cpu_sync=False)[3]
    assert gpu.take("route", "dispatch")[1]["follows_route"]
    for _ in range(2):
        buffer.dispatch(x, handle=handle, do_expand=True)
    ordinal, *sent = gpu.take("ordinal", "expanded dispatch", "expanded dispatch")
    ordinal.points_to(ids=handle.topk_idx, per_expert=None)
    assert all(each["&in.indices"] == ordinal["&choices"] and not each["follows_route"] for each in sent)


@on_mock_gpus
def test_the_arrays_of_a_route_do_not_overlap_and_keep_no_rows_alive(gpu):
    rows, _, _, handle, _ = gpu.elastic_buffer().dispatch(*gpu.batch(), num_experts=EXPERTS, do_expand=True)
    route = handle._route
    names = "counts", "prefix", "source_prefix", "metadata", "local"
    arrays = [route.rank_prefix, route.source_tokens, handle.topk_idx, *(getattr(route, each) for each in names)]
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in arrays)
    assert all(start % 16 == 0 and end <= following for (start, end), (following, _) in itertools.pairwise(spans))
    assert max(each.untyped_storage().nbytes() for each in arrays) < rows.nbytes // 4


@pytest.mark.parametrize("use_fp8", [False, True])
@pytest.mark.parametrize("hooks", [False, True])
@on_mock_gpus
def test_a_low_latency_round_trip(gpu, use_fp8, hooks):
    buffer, (x, indices, weights) = gpu.buffer(), gpu.batch()
    totals, waits = zeros(LOCAL_EXPERTS, dtype=torch.int32), zeros(RANKS, dtype=torch.int64)

    def launches(hook, whole, *halves):
        if hook:
            hook()
        return gpu.take(*halves) if hooks else gpu.take(whole)

    options, cast = {"use_fp8": use_fp8, "return_recv_hook": hooks}, " bf16 to FP8" * use_fp8
    received, counts, handle, _, hook = buffer.low_latency_dispatch(x, indices, 8, EXPERTS, totals, waits, **options)
    rows, scales = received if use_fp8 else (received, None)
    for each in (
        dispatches := launches(hook, "low-latency dispatch" + cast, "dispatch send" + cast, "dispatch receive")
    ):
        each.points_to(x=x, ids=indices, out=rows, scales=scales, counts=counts, total_counts=totals, wait_cycles=waits)
        each.points_to(source_tokens=handle[0], ranges=handle[1])

    y = zeros(LOCAL_EXPERTS, RANKS * 8, HIDDEN)
    out, _, hook = buffer.low_latency_combine(y, indices, weights, handle, return_recv_hook=hooks)
    for each in launches(hook, "low-latency combine bf16", "combine send", "combine receive bf16"):
        each.points_to(x=y, ids=indices, weights=weights, out=out, wait_cycles=None)
        assert each["&returns"] == dispatches[0]["&returns"] and each["tokens"] == TOKENS


@on_mock_gpus
def test_a_low_latency_call_leaves_an_sm_for_other_buffers(gpu):
    buffer, indices = gpu.buffer(), zeros(128, 8, dtype=torch.int64)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(zeros(128, HIDDEN), indices, 128, EXPERTS, use_fp8=False)
    buffer.low_latency_combine(rows, indices, indices.float(), handle)
    sms, calls = (
        buffer._endpoint.backend.window.limits.sms,
        gpu.take("low-latency dispatch", "low-latency combine bf16"),
    )
    assert all(sms // 2 < each["shares"] <= each["blocks"] < sms for each in calls)


@on_mock_gpus
def test_masks(gpu):
    buffer, status = gpu.buffer(enable_shrink=True), zeros(RANKS, dtype=torch.int32)
    buffer.low_latency_update_mask_buffer(1, True)
    buffer.low_latency_query_mask_buffer(status)
    buffer.low_latency_clean_mask_buffer()
    launches = gpu.take("mask", "mask", "mask")
    assert [(each["mask.0"], each["mask.1"]) for each in launches] == [(0, 1), (0, 0), (-1, -1)]
    launches[1].points_to(mask_status=status)


@on_mock_gpus
def test_the_calls_of_a_traced_layer_name_it(gpu, tmp_path):
    buffer, (x, indices, weights) = gpu.elastic_buffer(), gpu.batch()
    buffer._layer_calls(70, 0).dispatch(Batch(x, indices, weights, EXPERTS))
    assert not gpu.take()[-1]["traced"]
    with deep_ep.trace(tmp_path):
        fp8 = deep_ep.nn.quantize_fp8(x)
        (values, _, _, scales), route = buffer._layer_calls(30, 0).dispatch(Batch(fp8, indices, weights, EXPERTS))
        handle = deep_ep.EPHandle(buffer._endpoint.id, route, EXPERTS, 0)
        buffer.combine(rows := deep_ep.nn.dequantize_fp8(values, scales), handle)
        buffer.dispatch(x, handle=handle, do_expand=True)
    assert rows.shape == (sum(gpu.per_expert), HIDDEN)
    calls = [(each.signature.operation, each.signature.layer, each["traced"]) for each in gpu.take()[-4:]]
    operations = [*[Operation.EXPANDED_DISPATCH] * 2, Operation.EXPANDED_COMBINE, Operation.CACHED_EXPANDED_DISPATCH]
    assert calls == [(operation, 2, True) for operation in operations]
