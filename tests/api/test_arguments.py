"""A bad argument raises before anything is sent, says what is wrong, and leaves the buffer working."""

import re

import pytest
import torch

import deep_ep
from deep_ep import Config
from tests.cases import Case, Combination, Inputs, dispatch, round_trip
from tests.pool import on_ranks
from tests.refusals import refuses

# In these tests only rank 0 makes the mistakes. Had it sent anything, the round trip afterwards would be out of step.


@on_ranks(2, exactly=True)
def test_layout(rank):
    buffer, indices = rank.buffer(), Inputs(rank, Case()).indices[0]
    mistakes = [
        ({"topk_idx": indices.tolist()}, TypeError, "topk_idx is a list...tensor"),
        ({"topk_idx": indices.float()}, TypeError, "topk_idx has dtype torch.float32...torch.int64 or torch.int32"),
        ({"topk_idx": indices[0]}, ValueError, "topk_idx has shape [4]...[tokens, top-k]"),
        ({"topk_idx": indices.repeat(1, 9)}, ValueError, "topk_idx has 36 columns...1 to 32"),
        ({"topk_idx": indices.to("meta")}, ValueError, "topk_idx is on meta"),
        ({"topk_idx": indices[:1].expand(2**30, 4)}, ValueError, "1073741824 tokens...1000000000"),
        ({"num_experts": 7}, ValueError, "num_experts is 7...multiple...2"),
        ({"num_experts": 2050}, ValueError, "num_experts is 2050...1 to 2048"),
        ({"num_experts": 8.0}, TypeError, "num_experts is 8.0...integer"),
        ({"previous_event": 3}, TypeError, "previous_event...int"),
    ]
    if rank.index == 0:
        refuses(buffer.get_dispatch_layout, {"topk_idx": indices, "num_experts": 8}, mistakes)
    round_trip(rank, buffer)


@on_ranks(2, exactly=True)
def test_dispatch(rank):
    buffer, good = rank.buffer(), Inputs(rank, Case()).dispatch_arguments()
    x, weights = good["x"], good["topk_weights"]
    fp8 = x.view(torch.float8_e4m3fn)
    mistakes = [
        ({"x": None}, TypeError, "x is None...tensor"),
        ({"x": x[None]}, ValueError, "x has shape [1, 37, 136]...[tokens, hidden]"),
        ({"x": x[:, :12]}, ValueError, "x has hidden size 12...24 bytes...multiple of 16"),
        ({"x": x[:, :0]}, ValueError, "x has hidden size 0...1 to 65536"),
        ({"x": x[:, :1].expand(37, 65544)}, ValueError, "x has hidden size 65544...1 to 65536"),
        ({"x": x.float().to_sparse()}, TypeError, "x has layout torch.sparse_coo"),
        ({"x": (fp8,)}, ValueError, "x has 1 items...pair"),
        ({"x": (x, weights)}, TypeError, "x[0] has dtype torch.bfloat16...one-byte"),
        ({"x": (fp8, weights.half())}, TypeError, "scales...torch.float16...torch.float32 or torch.int32"),
        ({"x": (fp8, weights[1:])}, ValueError, "scales...[36, 4]...[37, groups]"),
        ({"topk_weights": None}, ValueError, "topk_weights is None...both"),
        ({"topk_idx": None}, ValueError, "topk_idx is None...both"),
        ({"topk_idx": good["topk_idx"][1:]}, ValueError, "topk_idx has shape [36, 4]...[37, top-k]"),
        ({"topk_weights": weights.double()}, TypeError, "topk_weights has dtype torch.float64...torch.float32"),
        ({"topk_weights": weights[:, :3]}, ValueError, "topk_weights has shape [37, 3]...[37, 4]"),
        ({"topk_weights": weights.to("meta")}, ValueError, f"topk_weights is on meta...{rank.device}"),
        ({"num_tokens_per_rank": None}, TypeError, "num_tokens_per_rank is None...[2]"),
        ({"num_tokens_per_expert": good["num_tokens_per_expert"][:7]}, ValueError, "num_tokens_per_expert is 7"),
        ({"is_token_in_rank": good["is_token_in_rank"].int()}, TypeError, "is_token_in_rank...int32...torch.bool"),
        ({"is_token_in_rank": good["is_token_in_rank"].t()}, ValueError, "is_token_in_rank...[2, 37]...[37, 2]"),
        ({"expert_alignment": 0}, ValueError, "expert_alignment is 0...at least 1"),
        ({"num_worst_tokens": -1}, ValueError, "num_worst_tokens is -1"),
        ({"num_worst_tokens": 74, "topk_idx": None, "topk_weights": None}, ValueError, "74...needs topk_idx"),
        ({"config": 20}, TypeError, "config...Config"),
    ]
    if rank.on_kernels:
        on_cpu = {name: tensor.cpu() for name, tensor in good.items()}
        mistakes.append((on_cpu, ValueError, 'x is on cpu...backend="collective"'))
    for _ in range(2):  # The second time, the buffer has seen the good arguments.
        if rank.index == 0:
            refuses(buffer.dispatch, good, mistakes)
        round_trip(rank, buffer)


@on_ranks(2)
def test_calls_with_a_handle(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    handle = dispatch(buffer, inputs)
    good = Combination(inputs, biases=1).arguments | {"handle": handle}
    x, bias = good["x"], good["bias"]
    either = [
        ({"handle": (1, 2)}, TypeError, "handle is a tuple that dispatch did not return"),
    ]
    dispatch_mistakes = [
        ({"x": inputs.x[1:]}, ValueError, "x has 36 tokens...37"),
        ({"topk_idx": inputs.indices[0], "topk_weights": inputs.weights[0]}, ValueError, "with a handle...None"),
    ]
    combine_mistakes = [
        ({"handle": None}, TypeError, "handle is a NoneType"),
        ({"x": x.double()}, TypeError, "x has dtype torch.float64...torch.bfloat16 or torch.float16 or torch.float32"),
        ({"x": x[1:]}, ValueError, f"x has {len(x) - 1} rows...{len(x)}"),
        ({"x": x[:, :4]}, ValueError, "x has hidden size 4"),
        ({"topk_weights": good["topk_weights"][1:]}, ValueError, f"topk_weights has shape...[{len(x)}, top-k]"),
        ({"bias": bias.float()}, TypeError, "bias has dtype torch.float32...torch.bfloat16"),
        ({"bias": (bias, bias[1:])}, ValueError, "bias has shape [36, 136]...[37, 136]"),
        ({"bias": (bias,) * 3}, ValueError, "bias has 3 items"),
    ]
    if rank.index == 0:
        refuses(buffer.dispatch, {"x": inputs.x, "handle": handle}, either + dispatch_mistakes)
        refuses(buffer.combine, good, either + combine_mistakes)
    round_trip(rank, buffer)


@pytest.mark.parametrize("hidden", [2048, 20000])
@on_ranks(3)
def test_a_small_buffer_says_how_much_it_needs(rank, hidden):
    small, case = rank.buffer(4096), Case(tokens=5, hidden=hidden, topk=32)
    with pytest.raises(ValueError, match=r"num_nvl_bytes is 4096.*needs at least \d+ bytes") as caught:
        dispatch(small, Inputs(rank, case))
    needed = int(re.search(r"at least (\d+)", str(caught.value))[1])
    round_trip(rank, small, Case(tokens=5, hidden=8))
    round_trip(rank, rank.buffer(needed), case)
    with pytest.raises(ValueError, match=f"at least {needed} bytes"):
        dispatch(rank.buffer(needed - 1), Inputs(rank, case))


@on_ranks(2)
def test_constructor(rank):
    mistakes = [
        ({"group": None}, TypeError, "group is None...ProcessGroup"),
        ({"group": None, "comm": object()}, TypeError, "comm=...init_process_group"),
        ({"num_nvl_bytes": 1e9}, TypeError, "num_nvl_bytes is 1000000000.0...integer"),
        ({"num_rdma_bytes": -1}, ValueError, "num_rdma_bytes is -1"),
        ({"backend": "mpi"}, ValueError, "backend is 'mpi'...cuda, nvshmem, collective"),
        ({"timeout": 0}, ValueError, "timeout is 0...seconds"),
    ]
    if rank.index == 0:
        refuses(deep_ep.Buffer, {"group": rank.group}, mistakes)
    round_trip(rank, rank.buffer())


@on_ranks(1)
def test_local_buffer_tensor(rank):
    mistakes = [
        ({"dtype": "float32"}, TypeError, "dtype is 'float32'"),
        ({"size": 8}, TypeError, "size is 8...shape"),
        ({"offset": 2}, ValueError, "offset is 2...multiple of 4"),
        ({"offset": 4100}, ValueError, "offset is 4100...0 to 4096"),
        ({"size": (32, 32), "offset": 4}, ValueError, "size is [32, 32]...4100 bytes...4096"),
    ]
    refuses(rank.buffer(4096).get_local_buffer_tensor, {"dtype": torch.float32}, mistakes)


def test_config():
    mistakes = [({"num_sms": -2}, ValueError, "num_sms is -2"), ({"num_sms": "20"}, TypeError, "num_sms is '20'")]
    refuses(Config, {}, mistakes)
