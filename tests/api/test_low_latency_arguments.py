"""A bad argument raises before anything is sent. Only rank 0 makes the mistakes, and it stays in step."""

import functools
import types

import torch

from deep_ep import Buffer
from tests.cases import Case, Inputs, dispatch
from tests.low_latency_cases import Step, clean, make_buffer
from tests.pool import MIB, on_ranks
from tests.refusals import refuses


@on_ranks(2, exactly=True)
def test_dispatch(rank):
    buffer, step = make_buffer(rank), Step(rank)
    x, zeros = step.x, functools.partial(torch.zeros, device=rank.device)
    needed = Buffer.get_low_latency_rdma_size_hint(41, 512, 2, 8)
    mistakes = [
        ({"num_max_dispatch_tokens_per_rank": 36}, ValueError, "37 tokens...num_max_dispatch_tokens_per_rank is 36"),
        ({"num_max_dispatch_tokens_per_rank": 41}, ValueError, f"is {buffer.num_rdma_bytes}...{needed} bytes...hint"),
        ({"num_max_dispatch_tokens_per_rank": 65537}, ValueError, "is 65537...1 to 65536"),
        ({"num_experts": 9}, ValueError, "num_experts is 9...multiple"),
        ({"x": x.float()}, TypeError, "x has dtype torch.float32...torch.bfloat16 or torch.float16"),
        ({"x": x[:, :136]}, ValueError, "hidden size 136...use_fp8=True...multiple of 128"),
        ({"x": x[:, :4], "use_fp8": False}, ValueError, "hidden size 4...multiple of 16 bytes"),
        ({"x": x[:, :256], "round_scale": True, "use_ue8m0": True}, ValueError, "256...use_ue8m0...multiple of 512"),
        ({"use_ue8m0": True}, ValueError, "use_ue8m0...needs round_scale"),
        ({"topk_idx": step.own_indices[1:]}, ValueError, "topk_idx has shape [36, 4]...[37, top-k]"),
        ({"async_finish": True, "return_recv_hook": True}, ValueError, "async_finish and return_recv_hook"),
        ({"cumulative_local_expert_recv_stats": zeros(8).int()}, ValueError, "recv_stats has shape [8]...[4]"),
        ({"dispatch_wait_recv_cost_stats": zeros(2).int()}, TypeError, "cost_stats has dtype torch.int32...int64"),
        ({"dispatch_wait_recv_cost_stats": zeros(4).long()[::2]}, ValueError, "cost_stats has strides (2,)"),
    ]
    if rank.index == 0:
        refuses(buffer.low_latency_dispatch, step.dispatch_arguments(), mistakes)
    rank.barrier()
    if rank.on_kernels:
        assert not buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True).any()
    rank.barrier()
    step.run(buffer)


@on_ranks(2, exactly=True)
def test_combine(rank):
    buffer, step = make_buffer(rank, num_nvl_bytes=MIB), Step(rank)
    good = step.combine_arguments() | {"handle": step.dispatch(buffer)}
    mistakes = [
        ({"handle": dispatch(buffer, Inputs(rank, Case()))}, TypeError, "handle...low_latency_dispatch did not return"),
        ({"x": good["x"][:, 1:]}, ValueError, "x has shape [4, 79, 512]...[4, 80, hidden]"),
        ({"x": good["x"].repeat(1, 1, 2)}, ValueError, "num_rdma_bytes...needs at least...(40, 1024, 2, 8)"),
        ({"x": good["x"][..., :4]}, ValueError, "hidden size 4...multiple of 16 bytes"),
        ({"x": good["x"].to(torch.float8_e4m3fn)}, TypeError, "x has dtype torch.float8_e4m3fn"),
        ({"topk_idx": step.own_indices[:, :3]}, ValueError, "topk_idx has shape [37, 3]...[37, 4]"),
        ({"topk_weights": step.own_weights.half()}, TypeError, "topk_weights has dtype torch.float16"),
        ({"out": step.x[1:]}, ValueError, "out has shape [36, 512]...[37, 512]"),
        ({"out": step.x.repeat(1, 2)[:, :512]}, ValueError, "out has strides (1024, 1)...contiguous"),
        ({"zero_copy": True}, ValueError, "zero_copy...get_next_low_latency_combine_buffer"),
    ]
    if rank.index == 0:
        refuses(buffer.low_latency_combine, good, mistakes)
    step.combine(buffer, good["handle"])


@on_ranks(2, exactly=True)
def test_calls_that_the_buffer_was_not_made_for(rank):
    normal, plain, shrinking = rank.buffer(), make_buffer(rank), make_buffer(rank, enable_shrink=True)
    step, status = Step(rank), torch.zeros(2, dtype=torch.int32, device=rank.device)
    no_mode, no_masks = [({}, ValueError, "low_latency_mode=True")], [({}, ValueError, "enable_shrink=True")]
    if rank.index == 0:
        refuses(normal.low_latency_dispatch, step.dispatch_arguments(), no_mode)
        refuses(clean, {"buffer": normal}, no_mode)
        refuses(plain.low_latency_update_mask_buffer, {"rank_to_mask": 1, "mask": True}, no_masks)
        refuses(plain.low_latency_query_mask_buffer, {"mask_status": status}, no_masks)
        refuses(plain.low_latency_clean_mask_buffer, {}, no_masks)
        refuses(shrinking.low_latency_update_mask_buffer, {}, [({"rank_to_mask": 2}, ValueError, "is 2...0 to 1")])
        refuses(shrinking.low_latency_query_mask_buffer, {}, [({"mask_status": status.long()}, TypeError, "int32")])
        sizes = {"num_max_dispatch_tokens_per_rank": 128, "hidden": 512, "num_experts": 8}
        refuses(plain.clean_low_latency_buffer, sizes, [({}, ValueError, "num_rdma_bytes...needs at least")])
    step.run(plain)
    step.run(shrinking)


@on_ranks(2, exactly=True)
def test_checks_do_not_depend_on_earlier_calls(rank):
    buffer, step = make_buffer(rank, num_nvl_bytes=MIB), Step(rank, Case(tokens=1, hidden=512), capacity=1)
    inputs = Inputs(rank, Case())
    normal, first, second = inputs.dispatch_arguments(), step.dispatch_arguments(), step.combine_arguments()

    def lookalike(tensor):
        return types.SimpleNamespace(shape=tensor.shape, dtype=tensor.dtype, device=tensor.device, layout=tensor.layout)

    for _ in range(2):  # The second time, the good arguments have plans.
        mistakes = [
            ({"num_max_dispatch_tokens_per_rank": 1.0}, TypeError, "tokens_per_rank is 1.0...integer"),
            ({"num_max_dispatch_tokens_per_rank": True}, TypeError, "tokens_per_rank is True...integer"),
            ({"num_experts": 8.0}, TypeError, "num_experts is 8.0...integer"),
            ({"x": step.x.to_sparse()}, TypeError, "x has layout torch.sparse_coo"),
            ({"topk_idx": lookalike(step.own_indices)}, TypeError, "topk_idx is a SimpleNamespace"),
        ]
        refuses(buffer.low_latency_dispatch, first, mistakes)
        second["handle"] = step.dispatch(buffer)
        sparse = [({"topk_weights": step.own_weights.to_sparse()}, TypeError, "topk_weights has layout")]
        refuses(buffer.low_latency_combine, second, sparse)
        step.combine(buffer, second["handle"])
        refuses(buffer.dispatch, normal, [({"x": lookalike(inputs.x)}, TypeError, "x is a SimpleNamespace")])
        dispatch(buffer, inputs)

    capacity = torch.tensor(1)  # As a key it stays the same, whatever its value.
    step.check_dispatched(buffer.low_latency_dispatch(**first | {"num_max_dispatch_tokens_per_rank": capacity}))
    too_many = [({"num_max_dispatch_tokens_per_rank": capacity.fill_(41)}, ValueError, "needs at least")]
    refuses(buffer.low_latency_dispatch, first, too_many)


@on_ranks(2)
def test_keywords_of_sglangs_fork_are_accepted_when_off(rank):
    buffer, step, scale = make_buffer(rank), Step(rank), torch.ones((), device=rank.device)
    refuses(
        buffer.low_latency_dispatch, step.dispatch_arguments(), [({"use_nvfp4": True}, ValueError, "not supported")]
    )
    handle = step.dispatch(buffer, use_nvfp4=False, x_global_scale=scale)
    good = step.combine_arguments() | {"handle": handle}
    refuses(buffer.low_latency_combine, good, [({"overlap": True}, ValueError, "overlap is True...not supported")])
    step.combine(buffer, handle, overlap=False, src_signals=None, src_signal_expect_value=100)
    by_block = {"packed_recv_count": scale, "comp_signal": scale, "block_m": 64, "threshold": 7, "num_sms": 3}
    step.combine(buffer, handle, overlap=False, **by_block)
