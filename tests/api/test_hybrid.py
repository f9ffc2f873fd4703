"""`HybridEPBuffer` agrees with the oracle in every element."""

import inspect

import pytest
import torch

import deep_ep
import hybrid_ep_cpp
from deep_ep import ExpertIdError, HybridEPBuffer, MismatchError
from deep_ep._common.signature import Operation
from deep_ep.hybrid_ep_buffer import indices_to_map
from tests.hybrid_cases import HybridBatch
from tests.nn.balanced import traced_calls
from tests.oracle import assert_identical
from tests.pool import PEER_TIMEOUT, on_kernels, on_ranks
from tests.tracing.reports import findings

CASES = {
    "plain": {},
    "padded": {"multiple": 16},
    "one expert on a rank": {"local": 1},
    "every expert": {"local": 40, "density": 1, "tokens": (3, 1)},
    "32 and 33 experts": {"local": 36, "density": 0.9, "tokens": (9, 4), "hidden": 8200},
    "no expert": {"density": 0, "multiple": 8},
    "no tokens": {"tokens": (0,)},
    "few pairs": {"density": 0.01, "multiple": 4},
    "room to spare": {"capacity": 400, "multiple": 8},
    "no tokens, with room": {"tokens": (0,), "capacity": 8},
    "overflow": {"capacity": 31},
    "overflow with padding": {"capacity": 48, "multiple": 16},
    "no room": {"capacity": 0},
}


def new_buffer(rank, local=4):
    """Its sizes are too small for every batch."""
    return HybridEPBuffer(rank.group, 8, 1, local, backend=rank.backend, timeout=PEER_TIMEOUT)


def round_trip(buffer, batch, **routing):
    routing = routing or {"routing_map": batch.map, "probs": batch.probs}
    batch.check_dispatch(*(results := buffer.dispatch_with_permute(hidden=batch.x, **routing, **batch.options())))
    batch.check_combine(
        *buffer.combine_with_unpermute(hidden=batch.results, probs=batch.result_probs, handle=results[4])
    )
    return results[4]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("ranks", [1, 3])
@on_ranks()
def test_both_forms_of_routing_and_a_handle(rank, case):
    buffer, batch = new_buffer(rank), HybridBatch(rank, **CASES[case])
    handle, indices = round_trip(buffer, batch), batch.indices
    round_trip(buffer, batch, topk_idx=indices, probs=batch.probs, num_of_experts=batch.experts)
    by_columns = {"topk_idx": indices.int(), "topk_weights": batch.probs.gather(1, indices.long().clamp(min=0))}
    round_trip(buffer, batch, **by_columns)

    for probs in ({"probs": batch.probs}, by_columns):
        batch.check_dispatch(*(results := buffer.dispatch_with_permute(hidden=batch.x, **probs, handle=handle)))
        results[3].zero_()
    other = HybridBatch(rank, **CASES[case] | {"hidden": 40}, seed=1)
    rows, probs, _, counts, same = buffer.dispatch_with_permute(
        hidden=other.x, routing_map=other.map, handle=handle, num_permuted_tokens=torch.tensor(batch.length)
    )
    batch.check_rows(rows, other.xs)
    assert probs is None and same is handle and counts.sum() == len(batch.rows[rank.index])
    assert buffer.combine_with_unpermute(hidden=batch.results, handle=handle)[1] is None


@on_ranks(3)
def test_only_the_ranks_that_overflow_set_their_flag(rank):
    exact = [len(rows) for rows in HybridBatch(rank).rows]
    batch = HybridBatch(rank, capacity=[rows - (each == 1) for each, rows in enumerate(exact)])
    assert round_trip(new_buffer(rank), batch)[-1].item() == (rank.index == 1)


@pytest.mark.parametrize("more", [-5, 9])
@on_ranks(2)
def test_a_handle_returns_as_many_rows_as_are_asked_for(rank, more):
    buffer, batch = new_buffer(rank), HybridBatch(rank, multiple=4)
    first, _, _, _, handle = buffer.dispatch_with_permute(hidden=batch.x, routing_map=batch.map, pad_multiple=4)
    rows, probs, *_ = buffer.dispatch_with_permute(
        hidden=batch.x, probs=batch.probs, handle=handle, num_permuted_tokens=len(first) + more
    )
    assert len(rows) == len(probs) == len(first) + more
    assert_identical(rows[: len(first)], first[: len(rows)])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
@on_ranks(3)
def test_fp8_rows_and_their_scales(rank, dtype):
    batch = HybridBatch(rank, multiple=8, hidden=128)
    values, scales = [each.view(dtype) for each in batch.xs], [each[:, :2].contiguous() for each in batch.all_probs]
    rows, _, row_scales, *_ = new_buffer(rank).dispatch_with_permute(
        hidden=values[rank.index],
        scaling_factor=scales[rank.index],
        routing_map=batch.map,
        pad_multiple=8,
        use_fp8=True,
    )
    batch.check_rows(rows, values)
    batch.check_rows(row_scales, scales)


@on_ranks(2, exactly=True)
def test_any_strides_and_sums_in_fp32(rank):
    buffer, device = new_buffer(rank, local=300), rank.device
    everywhere = torch.ones(1, 1, dtype=torch.bool, device=device).expand(3, 600)
    x, probs = torch.ones(8, 3, device=device).bfloat16().T, torch.ones(1, device=device).expand(3, 600)
    rows, row_probs, _, _, handle = buffer.dispatch_with_permute(hidden=x, routing_map=everywhere, probs=probs)
    y, back = buffer.combine_with_unpermute(
        hidden=rows[:1].expand_as(rows), probs=row_probs[:1].expand(1800), handle=handle
    )
    assert (y == 600).all() and torch.equal(back, probs)  # A sum in bf16 would stop growing at 256.


@on_ranks(4, exactly=True)
def test_the_most_experts(rank):
    round_trip(new_buffer(rank), HybridBatch(rank, tokens=(3, 2), local=1024, density=0.004, hidden=8192))


@on_ranks(2)
def test_more_tokens_than_the_warps_load_at_once(rank):
    round_trip(new_buffer(rank), HybridBatch(rank, tokens=(1100, 40), local=3, density=0.2, hidden=8))


@on_kernels
@on_ranks(2)
def test_a_graph_whose_replays_route_differently(rank):
    buffer, options = new_buffer(rank), {"tokens": (23,), "capacity": 48, "multiple": 8}
    static = HybridBatch(rank, **options)
    round_trip(buffer, static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = buffer.dispatch_with_permute(
            hidden=static.x, routing_map=static.map, probs=static.probs, **static.options()
        )
        sums = buffer.combine_with_unpermute(hidden=static.results, probs=static.result_probs, handle=results[4])
    for seed, density in enumerate([0.1, 0.9, 0]):
        batch = HybridBatch(rank, **options, seed=seed, density=density)
        for name in ("x", "map", "probs", "results", "result_probs"):
            getattr(static, name).copy_(getattr(batch, name))
        graph.replay()
        batch.check_dispatch(*results)
        batch.check_combine(*sums)


@pytest.mark.platforms("collective_cpu", "native")
@pytest.mark.parametrize("capacity", [None, 24])
@on_ranks(3)
def test_a_token_crosses_to_a_rank_once_and_only_if_it_gets_a_row(rank, tmp_path, capacity):
    buffer, batch = new_buffer(rank), HybridBatch(rank, capacity=capacity)
    with deep_ep.trace(tmp_path / str(rank.index)):
        round_trip(buffer, batch)
    calls, operations = traced_calls(tmp_path / str(rank.index))
    sent = [len({token for _, source, token in rows if source == rank.index}) for rows in batch.rows]
    received = [len({token for _, source, token in batch.rows[rank.index] if source == each}) for each in range(3)]
    assert list(zip(operations, calls["row_bytes"].tolist(), calls["peers"]["rows"].tolist(), strict=True)) == [
        *[(Operation.EXPERT_COUNTS, 8 * 16, [1] * 3)] * (capacity is not None),
        (Operation.EXPANDED_DISPATCH, 2 * 24, sent),
        (Operation.EXPANDED_COMBINE, 2 * 24, received),
        (Operation.PROBS_COMBINE, 4 * 12, received),
    ]
    rank.barrier()
    assert findings(tmp_path)["hang"] is None


@on_ranks(2)
def test_what_frameworks_read(rank):
    buffer, batch = new_buffer(rank, local=2), HybridBatch(rank, tokens=(9,))
    sizes = buffer.configurer.buffer_config
    assert (sizes.hidden_dim, sizes.max_num_of_tokens_per_rank, sizes.num_of_experts_per_rank) == (8, 1, 2)
    round_trip(buffer, batch)
    assert (sizes.hidden_dim, sizes.max_num_of_tokens_per_rank, sizes.num_of_experts_per_rank) == (24, 9, 4)
    nodes = rank.node_of or [0] * rank.size
    on_node = [each for each, node in enumerate(nodes) if node == nodes[rank.index]]
    assert (buffer.group, buffer.rank, buffer.group_size) == (rank.group, rank.index, rank.size)
    assert (buffer.node_rank, buffer.num_of_nodes) == (nodes[rank.index], len(set(nodes)))
    assert (buffer.local_rank, buffer.num_of_hybrid_ep_ranks_per_nvlink_domain) == (
        on_node.index(rank.index),
        len(on_node),
    )
    counts = buffer.dispatch_with_permute(
        hidden=batch.x, routing_map=batch.map[:, : 2 * rank.size], use_host_meta=False, num_permuted_tokens=0
    )[3]
    assert counts.tolist() == [0, 0]


def test_megatrons_probes():
    assert hasattr(hybrid_ep_cpp.HybridEpConfigInstance(), "topk")
    assert "fuse_permute_dispatch" in inspect.signature(HybridEPBuffer.dispatch_with_permute).parameters
    assert "enable_custom_allgather" in inspect.signature(HybridEPBuffer.__init__).parameters


def test_indices_to_map_skips_what_is_no_expert():
    indices, weights = (
        torch.tensor([[2, -1], [7, 0], [-5, 3]], dtype=torch.int16),
        torch.tensor([[1.0, 2], [3, 0], [5, 6]]),
    )
    routed, probs = indices_to_map(indices, weights, 3, 3)
    assert routed.tolist() == [[False, False, True], [True, False, False], [False] * 3]
    assert probs.tolist() == [[0, 0, 1], [0] * 3, [0] * 3] and probs.dtype == torch.float32
    assert indices_to_map(indices, None, 3, 3)[1] is None


@on_ranks(2)
def test_mistakes_send_nothing(rank):
    buffer, batch = new_buffer(rank), HybridBatch(rank, tokens=(9,))
    handle, good = round_trip(buffer, batch), {"hidden": batch.x, "routing_map": batch.map}
    for message, changes in {
        "routing_map, topk_idx and handle are all None": {"routing_map": None},
        r"routing_map has shape \[9, \d+\]": {"routing_map": batch.map[:, 1:]},
        "routing_map has dtype torch.float32": {"routing_map": batch.probs},
        "probs has dtype torch.bfloat16": {"probs": batch.probs.bfloat16()},
        "topk_idx has dtype torch.uint8": {"routing_map": None, "topk_idx": batch.indices.byte()},
        "topk_weights needs topk_idx": {"topk_weights": batch.probs},
        "num_of_experts is 5; it must be": {"num_of_experts": 5},
        "num_permuted_tokens is None; a non-blocking call": {"non_blocking": True},
        "is 12; .* multiple of pad_multiple, 8": {"non_blocking": True, "num_permuted_tokens": 12, "pad_multiple": 8},
        "hidden has hidden size 3": {"hidden": batch.x[:, :3]},
        "hidden has dtype torch.bfloat16; with scales": {"scaling_factor": batch.probs},
        "hidden has 8 tokens; it must have 9": {"hidden": batch.x[1:], "handle": handle},
        "handle is a tuple": {"handle": ()},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            buffer.dispatch_with_permute(**good | changes)
    with pytest.raises(ValueError, match="hidden has shape"):
        buffer.combine_with_unpermute(hidden=batch.results[1:], handle=handle)
    with pytest.raises(TypeError, match="handle is None"):
        buffer.combine_with_unpermute(hidden=batch.results)
    with pytest.raises(NotImplementedError, match="has only dispatch_with_permute"):
        buffer.dispatch(batch.x)
    round_trip(buffer, batch)


@on_ranks(2)
def test_a_bad_expert_id_raises_on_its_rank_and_strands_no_other(rank):
    buffer, batch = new_buffer(rank), HybridBatch(rank, tokens=(9,))
    indices = batch.indices
    indices[4, 0] = 99 if rank.index == 1 else -1
    with pytest.raises(ExpertIdError, match="id 99 for token 4") if rank.index == 1 else torch.no_grad():
        buffer.dispatch_with_permute(hidden=batch.x, topk_idx=indices)
        buffer.check()
    round_trip(buffer, batch)


@on_ranks(2)
def test_probs_on_only_some_ranks(rank):
    batch = HybridBatch(rank)
    with pytest.raises(MismatchError, match="probs"):
        new_buffer(rank).dispatch_with_permute(
            hidden=batch.x, routing_map=batch.map, probs=batch.probs if rank.index else None
        )
