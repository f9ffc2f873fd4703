"""ElasticBuffer gives exactly what the oracle gives, in both layouts."""

import collections
import itertools
import time
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import ElasticBuffer, EventHandle, MismatchError
from deep_ep._common.nodes import position
from deep_ep._runtime import endpoint
from tests.api.test_streams import arriving_late
from tests.cases import ROUTINGS, Case
from tests.elastic_cases import Batch, make_buffer, reduce_in_place
from tests.oracle import assert_identical
from tests.pool import MIB, on_ranks
from tests.strides import column_major

FP8 = torch.float8_e4m3fn
both_layouts = pytest.mark.parametrize("expand", [False, True], ids=["compact", "expanded"])


@both_layouts
@pytest.mark.parametrize("ranks", [1, 3, 8])
@on_ranks()
def test_every_routing(rank, expand):
    buffer = make_buffer(rank)
    for seed, routing in enumerate(ROUTINGS):
        case = Case(tokens=(70, 0, 33), topk=8, routing=routing, seed=seed)
        options = {"expert_alignment": (1, 16, 3)[seed % 3], "do_cpu_sync": seed % 2 == 0, "do_zero_padding": seed < 4}
        Batch(rank, case, spare=seed, do_expand=expand, **options).run(buffer, biases=seed % 3)


@on_ranks(3)
def test_without_multiple_reduction_no_sum_of_a_rank_is_rounded(rank):
    buffer = make_buffer(rank, allow_multiple_reduction=False)
    for seed, routing in enumerate(ROUTINGS):
        case = Case((70, 0, 33), (136, 9000)[seed % 2], topk=8, routing=routing, seed=seed)
        Batch(rank, case, do_expand=True).run(buffer, biases=seed % 3)
    batch = Batch(rank, Case(topk=8), do_expand=True)
    ranks_are_nodes = rank.node_of == list(range(rank.size))  # A node's sum is always rounded.
    same = torch.equal(batch.combination(rounds_ranks=True)[1], batch.combination(rounds_ranks=False)[1])
    assert same == ranks_are_nodes


@pytest.mark.platforms("collective_cpu", "native")
@pytest.mark.parametrize("multiple", [True, False], ids=["summed", "every_row"])
@on_ranks(3)
def test_the_rows_that_cross_between_ranks_in_a_combine(rank, multiple):
    """The kernels' rows are counted in the ring, which is long enough to keep them all."""
    buffer = make_buffer(rank, allow_multiple_reduction=multiple)
    batch = Batch(rank, Case(50, 128, topk=8), do_expand=True)
    handle, x = batch.dispatch(buffer)[3], torch.ones_like(batch.combination()[0]["x"])
    backend = buffer._endpoint.backend
    if rank.on_kernels:
        ring = backend.memory(False).zero_()
        torch.cuda.synchronize()
        buffer.combine(x, handle)
        arrived = int(ring.view(-1, 256).any(1).sum())
    else:
        channel = backend.normal._channel
        with mock.patch.object(channel, "exchange", wraps=channel.exchange) as exchange:
            buffer.combine(x, handle)
        arrived = sum(len(rows) for call in exchange.call_args_list for (rows,) in call.args[1].values())

    elsewhere = [batch.indices[rank.index] // 4 == peer for peer in range(3) if peer != rank.index]
    sums, rows = sum(int(each.any(1).sum()) for each in elsewhere), sum(int(each.sum()) for each in elsewhere)
    assert sums < rows and arrived == (sums if multiple else rows)


@on_ranks(2)
def test_ranks_must_agree_on_multiple_reduction(rank):
    buffer, batch = make_buffer(rank, allow_multiple_reduction=rank.index == 0), Batch(rank, do_expand=True)
    handle = batch.dispatch(buffer)[3]
    with pytest.raises(MismatchError, match=f"allow_multiple_reduction is {rank.index == 0} on rank {rank.index}"):
        buffer.combine(batch.combination()[0]["x"], handle)
        buffer.check()
    rank.barrier()


@both_layouts
@on_ranks(3)
def test_shapes_may_change_from_call_to_call(rank, expand):
    buffer = make_buffer(rank)
    for case, dtype in [
        (Case(0), torch.bfloat16),
        (Case(1, 8, topk=1, local_experts=1), torch.float16),
        (Case((9, 4), 20000, topk=5, dtype=torch.float32), torch.float32),
        (Case(12, 7168, topk=32, local_experts=300, index_dtype=torch.int32), torch.bfloat16),
        (Case((5000, 3), 8, topk=3), torch.bfloat16),
    ]:
        for waits in (True, False):
            Batch(rank, case, do_expand=expand, do_cpu_sync=waits).run(buffer, 1 + 5 * rank.index, dtype=dtype)


@both_layouts
@pytest.mark.parametrize("by_column", [False, True], ids=["row_major", "column_major"])
@on_ranks(3)
def test_fp8_with_either_layout_of_scales(rank, expand, by_column):
    buffer, options = make_buffer(rank), {"do_expand": expand, "use_tma_aligned_col_major_sf": by_column}
    for hidden, columns, dtype, alignment in [(7168, 56, torch.float32, 128), (32768, 64, torch.int32, 1)]:
        batch = Batch(
            rank,
            Case(19, hidden, dtype=FP8, scale_columns=columns, scale_dtype=dtype),
            **options,
            expert_alignment=alignment,
            do_zero_padding=True,
        )
        batch.scales[rank.index] = column_major(batch.scales[rank.index])
        batch.run(buffer)


@both_layouts
@on_ranks(2)
def test_many_tokens_stream_through_a_small_buffer(rank, expand):
    Batch(rank, Case(600, 4096, topk=8, local_experts=8), do_expand=expand).run(make_buffer(rank, MIB // 4))


@both_layouts
@on_ranks(2)
def test_weights_are_optional_and_statistics_accumulate(rank, expand):
    buffer, batch = make_buffer(rank, num_max_tokens_per_rank=37), Batch(rank, do_expand=expand, expert_alignment=8)
    totals = torch.full((4,), 7, dtype=torch.int32, device=rank.device)
    changes = {"topk_weights": None, "num_max_tokens_per_rank": None, "cumulative_local_expert_recv_stats": totals}
    for _ in range(2):
        result = buffer.dispatch(**batch.dispatch_arguments() | changes)
        batch.check_dispatched(result)
    arguments, expected = batch.combination()
    x, weights, _ = buffer.combine(**arguments, handle=result[3])
    assert result[2] is None and weights is None
    assert_identical(x, expected)
    assert_identical(totals, 7 + 2 * batch.expansion[2])


@both_layouts
@on_ranks(3)
def test_a_cached_dispatch_takes_its_layout_from_the_argument(rank, expand):
    buffer, batch = make_buffer(rank), Batch(rank, do_expand=expand, expert_alignment=4)
    indices = batch.indices[rank.index].clone()
    handle = buffer.dispatch(**batch.dispatch_arguments() | {"topk_idx": indices})[3]
    indices.fill_(0)  # The handle has a copy.
    x, _, weights, _, _ = buffer.dispatch(batch.x, None, batch.weights[rank.index], handle=handle, do_expand=not expand)
    batch.check_payload(x, weights, {"do_expand": not expand})
    assert batch.dispatch(buffer, do_handle_copy=False)[3].topk_idx is batch.indices[rank.index]


@pytest.mark.parametrize("waits", [True, False])
@on_ranks(4)
def test_combine_follows_the_metadata_as_the_caller_left_it(rank, waits):
    buffer, batch = make_buffer(rank), Batch(rank, Case(topk=8, routing="sparse"), do_expand=True, do_cpu_sync=waits)
    handle = batch.dispatch(buffer)[3]
    arguments, expected = batch.combination()
    named = handle.recv_src_metadata[:, 2:]
    named.copy_(torch.where(named >= 0, len(arguments["x"]) - 1 - named, -1))
    assert_identical(buffer.combine(arguments["x"].flip(0), handle)[0], expected)

    x, expected = reduce_in_place(batch, handle)
    assert_identical(buffer.combine(x, handle)[0], expected)
    handle.recv_src_metadata = torch.full_like(handle.recv_src_metadata, -1)
    assert not buffer.combine(x[:0], handle)[0].any()
    buffer.check()


@both_layouts
@on_ranks(2)
def test_every_combination_of_stream_arguments(rank, expand):
    buffer, events = make_buffer(rank), (None, "previous_event", "previous_event_before_epilogue")
    for seed, (captured, asynchronous) in enumerate(itertools.product(events, [False, True])):

        def call(method, x, captured=captured, asynchronous=asynchronous, **arguments):
            late = arriving_late(x)
            options = {captured: ElasticBuffer.capture(), "allocate_on_comm_stream": True} if captured else {}
            result = method(late, **arguments, **options, async_with_compute_stream=asynchronous)
            assert isinstance(result[-1].event, EventHandle) == asynchronous
            with result[-1]:
                return result

        batch = Batch(rank, Case(seed=seed), do_expand=expand)
        result = call(buffer.dispatch, **batch.dispatch_arguments())
        batch.check_dispatched(result)
        arguments, expected = batch.combination()
        x, weights, _ = call(buffer.combine, **arguments, handle=result[3], topk_weights=result[2])
        assert_identical(x, expected)
        batch.check_weights_returned(weights)


@on_ranks(2)
def test_events_run_their_hooks_and_let_go(rank):
    buffer, batch, calls = make_buffer(rank), Batch(rank), []
    for release in (False, True):
        event = buffer.dispatch(**batch.dispatch_arguments(), async_with_compute_stream=True)[-1]
        event.register_hook_after_wait(lambda: calls.append(None))
        with event(release_handle=release):
            assert len(calls) == release
        assert len(calls) == 1 + release and (event.event is None) == release


@on_ranks(3)
def test_barrier_and_domain_sizes(rank):
    buffer = make_buffer(rank)
    buffer.barrier(with_cpu_sync=True)
    start = time.monotonic()
    time.sleep(0.5 * (rank.index == 1))
    buffer.barrier(with_cpu_sync=True)
    assert time.monotonic() - start > 0.3
    node_of = rank.node_of or [0] * rank.size
    assert (
        buffer.get_physical_domain_size() == buffer.get_logical_domain_size() == (len(set(node_of)), node_of.count(0))
    )
    Batch(rank).run(buffer)


@on_ranks(4)
def test_deepeps_names_for_the_shape_of_the_group(rank):
    node_of = rank.node_of or [0] * rank.size
    nodes, per_node = len(set(node_of)), node_of.count(0)
    group = rank.group
    endpoint._nodes_by_group.clear()  # As if the group had not had a buffer yet.
    assert deep_ep.get_physical_domain_size(group) == deep_ep.get_logical_domain_size(group) == (nodes, per_node)
    assert deep_ep.get_logical_domain_size(group, allow_hybrid_mode=False) == (1, rank.size)

    for hybrid, (outer, inner) in [(True, (nodes, per_node)), (False, (1, rank.size))]:
        buffer = make_buffer(rank, allow_hybrid_mode=hybrid)
        assert (buffer.rank_idx, buffer.num_ranks) == (rank.index, rank.size)
        assert (buffer.num_rdma_ranks, buffer.num_nvlink_ranks) == (nodes, per_node)
        assert (
            (buffer.num_scaleout_ranks, buffer.num_scaleup_ranks) == buffer.get_logical_domain_size() == (outer, inner)
        )
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == (rank.index // inner, rank.index % inner)
        assert buffer.num_allocated_qps >= buffer.get_theoretical_num_qps(16) > 0
    if rank.index == 0:  # Once the group has a buffer, one rank may ask alone.
        assert deep_ep.get_physical_domain_size(rank.group) == (nodes, per_node)


def test_positions_on_uneven_and_interleaved_nodes():
    assert [position((0, 0, 1), rank) for rank in range(3)] == [(0, 0), (0, 1), (1, 0)]
    assert [position((0, 1, 0, 1), rank) for rank in range(4)] == [(0, 0), (1, 0), (0, 1), (1, 1)]


@on_ranks(3)
def test_dst_buffer_slot_idx_numbers_the_tokens_for_each_rank(rank):
    batch = Batch(rank, Case((20, 0, 9), topk=6, routing="sparse"))
    handle = batch.dispatch(make_buffer(rank))[3]
    sent, expected = collections.Counter(), []
    for experts in batch.indices[rank.index].tolist():
        owners = [expert // batch.local for expert in experts]
        expected += [sent[o] if o >= 0 and owners.index(o) == column else -1 for column, o in enumerate(owners)]
        sent.update(set(owners))
    assert_identical(handle.dst_buffer_slot_idx, torch.tensor(expected, dtype=torch.int32).view(-1, 6))
    assert handle.token_metadata_at_forward is None and handle.channel_linked_list is None


@both_layouts
@on_ranks(3)
def test_the_metadata_may_be_replaced_by_a_slice(rank, expand):
    buffer, batch = make_buffer(rank), Batch(rank, Case(routing="sparse"), 5, do_expand=expand, do_cpu_sync=False)
    _, _, weights, handle, _ = batch.dispatch(buffer)
    whole, (arguments, expected) = handle.recv_src_metadata, batch.combination()
    received = len(batch.local_indices)
    for metadata in (whole[:received], whole[:received].clone()):
        handle.recv_src_metadata = metadata
        assert handle.recv_src_metadata is metadata
        x, returned, _ = buffer.combine(**arguments, handle=handle, topk_weights=weights)
        assert_identical(x, expected)
        batch.check_weights_returned(returned)
    if expand:
        handle.recv_src_metadata = whole[:0]
        assert not buffer.combine(**arguments, handle=handle)[0].any()
    with pytest.raises(ValueError, match=f"has {2 * len(whole)} rows; it must have at most {len(whole)}"):
        handle.recv_src_metadata = whole.repeat(2, 1)
