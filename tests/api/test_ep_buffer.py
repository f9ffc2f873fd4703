"""`EPBuffer`: deferred calls, planned tensors, and the transfers for redundant experts."""

import contextlib
import functools
import io
import time
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import deep_ep
from deep_ep import BufferAllocator, EPBuffer, EventOverlap
from deep_ep._backends.native.window import Window
from deep_ep._common.signature import Operation
from tests.cases import Case
from tests.elastic_cases import Batch
from tests.nn.balanced import traced_calls
from tests.oracle import assert_identical
from tests.pool import PEER_TIMEOUT, needs_overlap, on_kernels, on_ranks

DEFERRED = {"async_with_compute_stream": True, "defer_epilogue": True}
LOCAL, SLOTS = 3, 2


def new_buffer(rank, kind=EPBuffer, **options):
    return kind(rank.group, num_max_tokens_per_rank=64, backend=rank.backend, timeout=PEER_TIMEOUT, **options)


def inputs_of(rank, seed=0):
    batch = Batch(rank, Case(seed=seed))
    return batch, (batch.x, batch.indices[rank.index], batch.weights[rank.index], None, batch.experts)


@pytest.mark.parametrize("host_waits", [True, False])
@pytest.mark.parametrize("expand", [False, True])
@on_ranks(3)
def test_a_deferred_dispatch_returns_its_results_at_the_first_wait(rank, expand, host_waits):
    buffer, (batch, inputs) = new_buffer(rank), inputs_of(rank)
    rows, indices, weights, handle, _ = new_buffer(rank, deep_ep.ElasticBuffer).dispatch(*inputs, do_expand=expand)
    event = buffer.dispatch(*inputs, do_expand=expand, do_cpu_sync=host_waits, **DEFERRED)
    assert isinstance(event, EventOverlap)
    *actual, ours = event.wait()
    assert event.wait() is None and event.current_stream_wait() is None
    for result, expected in zip(actual, (rows, indices, weights), strict=True):
        assert result is expected is None or torch.equal(result[: len(rows)], expected)
    assert ours.topk_idx is inputs[1]
    assert ours.num_recv_tokens_per_expert_list == handle.num_recv_tokens_per_expert_list * host_waits

    again, *_, same = buffer.dispatch(batch.x, handle=ours, do_expand=expand, **DEFERRED).current_stream_wait()
    assert same is ours and torch.equal(again[: len(rows)], rows)
    if not expand:
        assert_identical(rows, batch.received(batch.rows))


@pytest.mark.parametrize("next_call", ["dispatch", "deferred dispatch", "barrier", "check", "destroy", "prefetch"])
@on_ranks(2)
def test_the_rows_move_before_the_next_call_on_ranks_that_have_not_waited(rank, next_call):
    buffer, (batch, inputs), (other, other_inputs) = new_buffer(rank), inputs_of(rank), inputs_of(rank, seed=1)
    event = buffer.dispatch(*inputs, **DEFERRED)
    early = event.wait() if rank.index == 0 else None
    if next_call.endswith("dispatch"):
        second = (
            buffer.dispatch(*other_inputs, **DEFERRED).wait() if " " in next_call else buffer.dispatch(*other_inputs)
        )
        assert_identical(second[0], other.received(other.rows))
    elif next_call == "prefetch":
        buffer.lb_prefetch_weights(
            batch.x.new_ones(1, 16), batch.x.new_ones(1, 16), mapping_of(rank)[0][:, :1] * 0
        ).wait()
    else:
        getattr(buffer, next_call)()
    assert_identical((early or event.wait())[0], batch.received(batch.rows))


@pytest.mark.parametrize("biases", [0, 1, 2])
@on_ranks(3)
def test_a_deferred_combine_reads_its_bias_at_the_wait(rank, biases):
    buffer, (batch, inputs) = new_buffer(rank), inputs_of(rank)
    rows, _, weights, handle, _ = buffer.dispatch(*inputs)
    sums, expected_weights, _ = buffer.combine(rows, handle, weights)
    terms = [torch.full_like(batch.x, torch.nan) for _ in range(biases)]
    event, expected = buffer.combine(rows, handle, weights, tuple(terms), **DEFERRED), sums.float()
    for value, term in enumerate(terms, 1):
        expected += term.fill_(value)
    actual, actual_weights = event.wait()
    assert_identical(actual, expected.to(sums.dtype))
    assert_identical(actual_weights, expected_weights)


@on_ranks(1)
def test_the_rest_of_the_interface(rank):
    buffer, (batch, inputs) = new_buffer(rank, lb_allocation_plan_or_num_bytes=1 << 20), inputs_of(rank)
    assert isinstance(buffer, deep_ep.BufferBase) and buffer.num_lb_bytes == 1 << 20
    with pytest.raises(ValueError, match="needs async_with_compute_stream=True"):
        buffer.dispatch(*inputs, defer_epilogue=True)
    with pytest.raises(ValueError, match="topk_idx has shape"):
        buffer.dispatch(batch.x[1:], *inputs[1:], **DEFERRED)
    rows, _, _, handle, event = buffer.dispatch(*inputs, num_sms=5, async_with_compute_stream=True)
    event.register_hook_after_wait(lambda: "the hook's result")
    assert (event.wait(), event.wait(), handle.num_sms) == ("the hook's result", None, 6)
    inputs[1].clamp_(min=0)
    with pytest.raises(ValueError, match="topk_idx has been changed in place"):
        buffer.combine(rows, handle)
    event = buffer.dispatch(*inputs, **DEFERRED)
    inputs[1].clamp_(min=0)
    with pytest.raises(ValueError, match="topk_idx has been changed in place"):
        event.wait()
    with contextlib.redirect_stdout(io.StringIO()) as out:
        buffer.print_memory_usage()
    assert out.getvalue() == f"EPBuffer on rank {rank.index}: 32.0 MiB for rows, 1.0 MiB for redundant experts\n"


@on_ranks(1)
def test_planned_tensors_become_real_and_do_not_overlap(rank):
    plan = BufferAllocator()
    shapes = {(2, 3): torch.uint8, (2, 5, 7): torch.bfloat16, (0,): torch.float32, (1 << 19,): torch.float32}
    tensors = [plan.allocate(*each) for each in shapes.items()]
    assert all(each.is_meta for each in tensors) and not plan.materialized and plan.num_bytes == 4 << 20
    assert new_buffer(rank, lb_allocation_plan_or_num_bytes=plan).num_lb_bytes == 4 << 20 and plan.materialized
    for value, (tensor, (shape, dtype)) in enumerate(zip(tensors, shapes.items(), strict=True), 1):
        assert (tensor.shape, tensor.dtype) == (shape, dtype) and not tensor.is_meta and not tensor.any()
        assert tensor.storage_offset() * tensor.itemsize % deep_ep.get_num_rdma_alignment() == 0
        tensor.fill_(value)
    assert all((tensor == value).all() for value, tensor in enumerate(tensors, 1))
    for mistake in (
        lambda: plan.allocate(1, torch.uint8),
        lambda: new_buffer(rank, lb_allocation_plan_or_num_bytes=plan),
    ):
        with pytest.raises(ValueError, match="already been given to a buffer"):
            mistake()


@on_ranks(1)
def test_a_view_of_a_planned_tensor(rank):
    view = (plan := BufferAllocator()).allocate((2, 8), torch.float32)[0]
    with pytest.raises(ValueError, match=r"shape \[2, 8\] is in use"):
        new_buffer(rank, lb_allocation_plan_or_num_bytes=plan)
    assert view.is_meta


def mapping_of(rank, seed=0):
    """A random mapping for this rank's node, and the ranks of that node. Slots may be unused, or repeat an expert."""
    nodes = rank.node_of or [0] * rank.size
    members = [each for each, node in enumerate(nodes) if node == nodes[rank.index]]
    generator = torch.Generator().manual_seed(10 * seed + members[0])
    mapping = torch.randint(-2, len(members) * LOCAL, (len(members), SLOTS), generator=generator).clamp(min=-1)
    mapping[0] = mapping[0, 0]
    return mapping.int().to(rank.device), members


def values_of(rank, source, shape, dtype):
    generator = torch.Generator().manual_seed(source + shape[0])
    return torch.randn(shape, generator=generator).mul(50).to(rank.device, dtype)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@on_ranks()
def test_prefetch_fills_the_used_slots_and_leaves_the_others(rank):
    buffer = new_buffer(rank)
    kinds = [((4, 8), torch.bfloat16), ((32 * 1031,), torch.int8), ((3, 8192), torch.float32)]
    for seed in range(4):
        mapping, members = mapping_of(rank, seed)
        sources = [[values_of(rank, each, (LOCAL, *shape), dtype) for each in members] for shape, dtype in kinds]
        slots = [values_of(rank, rank.index, (SLOTS, *shape), dtype) for shape, dtype in kinds]
        expected, me = [each.clone() for each in slots], members.index(rank.index)
        for slot, expert in enumerate(mapping[me].tolist()):
            for target, per_rank in zip(expected, sources, strict=True) if expert >= 0 else ():
                target[slot] = per_rank[expert // LOCAL][expert % LOCAL]
        buffer.lb_prefetch_weights(slots[0].view(SLOTS, -1).view(torch.uint8), sources[0][me], mapping).wait()
        buffer.lb_prefetch_weights(slots[1:], [each[me] for each in sources[1:]], mapping).wait()
        for actual, wanted in zip(slots, expected, strict=True):
            assert_identical(actual, wanted)


@pytest.mark.parametrize(
    ("of_slots", "of_experts"),
    [
        (torch.float32, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.float32),
    ],
)
@pytest.mark.parametrize("ranks", [1, 4])
@on_ranks()
def test_gradients_are_added_in_fp32_by_rank_and_slot(rank, of_slots, of_experts):
    size = 8 * 1031
    planned = (plan := BufferAllocator()).allocate((SLOTS, size), of_slots)
    buffer = new_buffer(rank, lb_allocation_plan_or_num_bytes=plan)
    for seed in range(4):
        mapping, members = mapping_of(rank, seed)
        slots = [values_of(rank, each, (SLOTS, size), of_slots) for each in members]
        own, me = values_of(rank, rank.index, (LOCAL, size), of_experts), members.index(rank.index)
        expected = own.float().clone()
        for held, gradients in zip(mapping, slots, strict=True):
            gradients[held < 0] = torch.nan
            for expert, gradient in zip(held.tolist(), gradients, strict=True):
                if expert // LOCAL == me:
                    expected[expert % LOCAL] += gradient
        given = planned.copy_(slots[me]) if seed % 2 else slots[me].clone()
        buffer.lb_reduce_grads(given, own, mapping if seed < 2 else mapping.long()).wait()
        assert_identical(own, expected.to(of_experts))
        assert_identical(given, slots[me])


def expected_slots(rank, mapping, members, before, shape):
    held = mapping[members.index(rank.index)].tolist()
    sources = [values_of(rank, each, (LOCAL, *shape), before.dtype) for each in members]
    return torch.stack([before[slot] if e < 0 else sources[e // LOCAL][e % LOCAL] for slot, e in enumerate(held)])


@on_ranks(3)
def test_planned_slots_are_filled_beside_a_dispatch(rank):
    """Ranks make the two calls in opposite orders, which works only because they share no stream and no flags."""
    plan, shape = BufferAllocator(), (70_000,)
    neighbour, slots = (plan.allocate((SLOTS, *shape), torch.float32) for _ in range(2))
    buffer, batch = new_buffer(rank, lb_allocation_plan_or_num_bytes=plan), Batch(rank, do_cpu_sync=False)
    own, arguments = values_of(rank, rank.index, (LOCAL, *shape), torch.float32), batch.dispatch_arguments()
    for seed in range(3):
        mapping, members = mapping_of(rank, seed)
        expected = expected_slots(rank, mapping, members, slots, shape)
        calls = [
            functools.partial(buffer.lb_prefetch_weights, slots, own, mapping),
            functools.partial(buffer.dispatch, **arguments, async_with_compute_stream=True),
        ]
        order = -1 if rank.on_kernels and rank.index % 2 else 1
        event, dispatched = [call() for call in calls[::order]][::order]
        event.wait(), dispatched[4].wait()
        buffer.check()
        assert_identical(slots, expected)
        batch.check_dispatched(dispatched)
    assert not neighbour.any()


@on_kernels
@on_ranks(2)
def test_a_graph_follows_the_mapping_of_each_replay(rank):
    buffer, shape = new_buffer(rank), (64,)
    slots, own = torch.zeros(SLOTS, *shape, device="cuda"), values_of(rank, rank.index, (LOCAL, *shape), torch.float32)
    static = mapping_of(rank)[0]
    with pytest.raises(ValueError, match="make the call once before"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        slots.zero_()
        buffer.lb_prefetch_weights(slots, own, static)
    buffer.lb_prefetch_weights(slots, own, static).wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        buffer.lb_prefetch_weights(slots, own, static).wait()
    for seed in range(1, 4):
        mapping, members = mapping_of(rank, seed)
        expected = expected_slots(rank, static.copy_(mapping), members, slots, shape)
        graph.replay()
        assert_identical(slots, expected)


@pytest.mark.platforms("collective_cpu", "native")
@pytest.mark.parametrize("transfer", ["lb_prefetch_weights", "lb_reduce_grads"])
@on_ranks(2)
def test_a_transfer_names_an_absent_rank(rank, transfer):
    buffer = EPBuffer(rank.group, lb_allocation_plan_or_num_bytes=1 << 20, backend=rank.backend, timeout=1)
    slots, own = (torch.ones(each, 64, device=rank.device) for each in (1, LOCAL))
    if rank.index == 0:
        with pytest.raises(deep_ep.PeerTimeoutError, match="rank 1"):
            getattr(buffer, transfer)(slots, own, torch.tensor([[LOCAL], [0]], device=rank.device)).wait()
            buffer.check()
        assert not rank.on_kernels or (slots if transfer == "lb_prefetch_weights" else own[0]).isnan().all()
    rank.barrier()


@pytest.mark.needs_peer_access
@pytest.mark.platforms("native")
@needs_overlap(2)
@on_ranks(2)
def test_a_rank_that_adds_gradients_after_its_peer_has_given_up_fails_too(rank):
    """Rank 1 adds rank 0's slot on one SM, which takes longer than rank 0 waits. Rank 0 may then reuse the slot."""
    slots = (plan := BufferAllocator()).allocate((1, 1 << 28), torch.float32)
    seconds = PEER_TIMEOUT if rank.index else 0.01  # It is only for the kernels, since construction takes longer.
    make = Window.__init__
    with mock.patch.object(Window, "__init__", lambda *arguments: make(*arguments[:-1], seconds)):
        buffer = new_buffer(rank, lb_allocation_plan_or_num_bytes=plan)
    own, mapping = torch.ones_like(slots), torch.tensor([[1], [-1]], dtype=torch.int32, device=rank.device)
    rank.barrier()
    time.sleep(0.5 * (rank.index == 0))
    buffer.lb_reduce_grads(slots, own, mapping, num_sms=1).wait()
    with pytest.raises(deep_ep.PeerTimeoutError, match="gave up on rank 1"):
        buffer.check()
    assert own.isnan().all() if rank.index == 1 else (own == 1).all()
    rank.barrier()


@pytest.mark.needs_gloo
@pytest.mark.platforms("collective_cpu", "native")
@on_ranks(2)
def test_the_first_transfer_names_an_absent_rank_too(rank):
    buffer = EPBuffer(rank.group, backend=rank.backend, timeout=1)
    slots, own = (torch.ones(each, 64, device=rank.device) for each in (1, LOCAL))
    arguments = slots, own, torch.tensor([[LOCAL], [0]], device=rank.device)
    if rank.index == 0:
        with pytest.raises(deep_ep.PeerTimeoutError, match="making room for redundant experts gave up on rank 1"):
            buffer.lb_prefetch_weights(*arguments)
    rank.barrier()
    buffer.lb_prefetch_weights(*arguments).wait()
    buffer.check()


@on_ranks(2)
def test_the_error_of_a_deferred_dispatch_carries_what_its_wait_returns(rank):
    buffer, x = new_buffer(rank), torch.full((1, 16), rank.index + 1.0, device=rank.device)
    indices = torch.tensor([[rank.index * LOCAL, 999]], device=rank.device)
    options = {"num_experts": rank.size * LOCAL, "async_with_compute_stream": True, "defer_epilogue": True}
    with pytest.raises(deep_ep.ExpertIdError) as raised:
        buffer.dispatch(x, indices, **options).wait()
    rows, _, _, handle = raised.value.result
    assert_identical(buffer.combine(rows, handle)[0], x)


@pytest.mark.platforms("collective_cpu", "native")
@on_ranks(3)
def test_an_expert_crosses_once_for_each_slot_and_a_plan_fits(rank, tmp_path):
    counts = torch.zeros(3, 3 * LOCAL, dtype=torch.int64, device=rank.device)
    counts[:, 4] = 5000
    mapping = deep_ep.plan_balance(counts, SLOTS).redundancy_mapping(rank.index)
    assert mapping.tolist() == [[4, -1], [-1, -1], [4, -1]]
    mapping[0, 1] = 4
    buffer = new_buffer(rank, lb_allocation_plan_or_num_bytes=1 << 20)
    slots, own = (torch.ones(each, 8192, device=rank.device) for each in (SLOTS, LOCAL))
    with deep_ep.trace(folder := tmp_path / str(rank.index)):
        buffer.lb_prefetch_weights(slots, own, mapping).wait()
        buffer.lb_reduce_grads(slots, own, mapping).wait()
    calls, operations = traced_calls(folder)
    assert operations == [Operation.LB_PREFETCH_DISPATCH, Operation.LB_REDUCE_COMBINE]
    out, back = ([2, 0, 1], [0, 0, 0]) if rank.index == 1 else ([0, 0, 0], [0, 2 - rank.index // 2, 0])
    sent = (calls["peers"]["rows"] * calls["row_bytes"][:, None]).tolist()
    assert sent == [[each * size for each in peers] for peers, size in ((out, 32768), (back, 32768))]
    assert own[:, 0].tolist() == [1, 4 if rank.index == 1 else 1, 1]


@pytest.mark.platforms("collective_cpu")
@on_ranks(2)
def test_mistakes_in_transfers(rank):
    buffer, (mapping, _), slots, own = new_buffer(rank), mapping_of(rank), torch.ones(SLOTS, 8), torch.ones(LOCAL, 8)
    from torch.distributed.tensor import DTensor, Shard

    spread = DTensor.from_local(own, DeviceMesh.from_group(rank.group, "cpu"), [Shard(0)])
    prefetch, reduce = buffer.lb_prefetch_weights, buffer.lb_reduce_grads
    for message, mistake in {
        "has 2 tensors and expert_weights has 1": functools.partial(prefetch, [slots] * 2, own, mapping),
        "has 16 bytes for a slot, and expert_weights has 32": functools.partial(prefetch, slots.half(), own, mapping),
        "a positive multiple of 32": functools.partial(prefetch, slots.half(), own.half(), mapping),
        "expert_weights has strides": functools.partial(prefetch, slots, torch.ones(8, LOCAL).T, mapping),
        r"redundancy_mapping has shape \[1, 2\]; it must be \[2, slots\]": functools.partial(
            prefetch, slots, own, mapping[1:]
        ),
        r"for the slots has shape \[3, 8\]; it must be \[2, 8\]": functools.partial(prefetch, own, own, mapping),
        "an entry of redundancy_mapping is 6; it must be -1 to 5": functools.partial(
            reduce, slots, own, mapping * 0 + 6
        ),
        "expert_grads has dtype torch.float64": functools.partial(reduce, slots, own.double(), mapping),
        "wrap an allocator's tensors only after": functools.partial(prefetch, slots.to("meta"), own, mapping),
        "expert_weights is a DTensor": functools.partial(prefetch, slots, spread, mapping),
        "expert_grads must start at a multiple of 16": functools.partial(
            reduce, slots, torch.ones(LOCAL * 8 + 1)[1:].view(LOCAL, 8), mapping
        ),
        "redundant_expert_grads is None": functools.partial(reduce, None, own, mapping),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
    for transfer in (prefetch, reduce):
        transfer(slots[:0], own, mapping[:, :0]).wait()
    assert (own == 1).all()
    with pytest.raises(deep_ep.MismatchError, match="the checksum of redundancy_mapping"):
        prefetch(slots, own, mapping * 0 + rank.index)
