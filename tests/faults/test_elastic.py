"""ElasticBuffer names what is wrong, writes nothing out of bounds, and where it can goes on working."""

import os
import time
from unittest import mock

import pytest
import torch

from deep_ep import ElasticBuffer, ExpertIdError, MismatchError, PeerTimeoutError
from tests.cases import Case
from tests.elastic_cases import Batch, make_buffer
from tests.pool import on_ranks
from tests.refusals import both, refuses


@on_ranks(2, exactly=True)
def test_bad_arguments(rank):
    buffer, small, batch = make_buffer(rank), make_buffer(rank, 2000), Batch(rank, do_expand=True)
    _, _, weights, handle, _ = batch.dispatch(buffer)
    compact = Batch(rank).dispatch(buffer)[3]
    good, x = batch.dispatch_arguments(), batch.combination()[0]["x"]
    either = [
        ({"handle": (1, 2)}, TypeError, "handle is a tuple...EPHandle"),
        ({"num_sms": -1}, ValueError, "num_sms is -1"),
        ({"previous_event_before_epilogue": 3}, TypeError, "previous_event_before_epilogue...int"),
    ]
    first = [
        ({"topk_idx": None}, TypeError, "topk_idx is None"),
        ({"num_experts": None}, TypeError, "num_experts is None"),
        ({"num_max_tokens_per_rank": 36}, ValueError, "37 tokens...num_max_tokens_per_rank is 36...maximum over"),
        ({"num_max_tokens_per_rank": None}, ValueError, "num_max_tokens_per_rank is 0"),
        ({"num_max_tokens_per_rank": 10**9}, ValueError, "8000000000 expanded rows"),
        ({"expert_alignment": 0}, ValueError, "expert_alignment is 0"),
        ({"topk_weights": good["topk_weights"][:, :3]}, ValueError, "topk_weights has shape [37, 3]...[37, 4]"),
        ({"cumulative_local_expert_recv_stats": weights}, TypeError, "recv_stats has dtype torch.float32"),
    ]
    cached = [
        ({"x": batch.x[1:]}, ValueError, "36 tokens...37"),
        ({"topk_idx": good["topk_idx"]}, ValueError, "must be None"),
    ]
    combined = [
        ({"topk_weights": weights[1:]}, ValueError, f"topk_weights has shape...[{len(x)}]"),
        ({"handle": compact}, ValueError, f"x has {len(x)} rows; it must have {compact.num_recv_tokens}"),
        ({"x": x[:, :4]}, ValueError, "hidden size 4"),
    ]
    made = [
        ({"group": None}, TypeError, "group is None"),
        ({"num_bytes": -1}, ValueError, "num_bytes is -1"),
        ({"num_topk": 33}, ValueError, "num_topk is 33"),
        ({"num_gpu_timeout_secs": 0}, ValueError, "num_gpu_timeout_secs is 0"),
    ]
    if rank.index == 0:
        refuses(buffer.dispatch, good, first)
        refuses(buffer.dispatch, {"x": batch.x, "handle": handle}, either + cached)
        refuses(buffer.combine, {"x": x, "handle": handle}, either + combined)
        refuses(small.dispatch, good, [({}, ValueError, "num_bytes is 2000...at least 3072...get_buffer_size_hint")])
        refuses(ElasticBuffer, {"group": rank.group}, made)
    batch.run(buffer)
    batch.run(make_buffer(rank, 3072))


def raises_on_rank_0(rank, buffer, error, pattern, call):
    if rank.index != 0:
        return call()
    with pytest.raises(error, match=pattern):
        call()
        buffer.check()


@pytest.mark.parametrize("waits", [True, False])
@on_ranks(2)
def test_one_expert_twice_in_an_expanded_token(rank, waits):
    """Every token of rank 0 names one expert eight times, far more than the worst case has room for."""
    buffer, batch = make_buffer(rank), Batch(rank, Case(topk=8, local_experts=1), do_expand=True, do_cpu_sync=waits)
    batch.indices[0].fill_(1)
    arguments = batch.dispatch_arguments()
    freed, neighbours = [[batch.x.new_zeros(batch.size(True), 136) for _ in range(8)] for _ in range(2)]
    del freed
    result = raises_on_rank_0(
        rank, buffer, ExpertIdError, r"names expert 1 twice for token \d+", lambda: buffer.dispatch(**arguments)
    )
    buffer.check()
    assert not any(each.any() for each in neighbours)
    assert result is None or (result[3].recv_src_metadata[:, 2:] < len(result[0])).all()
    Batch(rank, do_expand=True).run(buffer)


@pytest.mark.parametrize("expand", [False, True])
@on_ranks(2)
def test_a_bad_expert_id_raises_on_its_own_rank(rank, expand):
    buffer, batch = make_buffer(rank), Batch(rank, do_expand=expand)
    batch.indices[0][5, 1] = batch.experts
    arguments = batch.dispatch_arguments()
    if result := raises_on_rank_0(
        rank, buffer, ExpertIdError, f"id {batch.experts} for token 5", lambda: buffer.dispatch(**arguments)
    ):
        batch.check_dispatched(result)
    Batch(rank).run(buffer)


@pytest.mark.parametrize(
    ("named", "pattern"),
    [
        ([10**9, -1], r"metadata\[3\] names row 1000000000; x has rows 0 to"),
        ([0, 0], "names 2 rows.*only 1 experts here"),
    ],
    ids=["no_such_row", "too_many_rows"],
)
@on_ranks(2)
def test_metadata_that_makes_no_sense(rank, named, pattern):
    buffer, batch = make_buffer(rank), Batch(rank, Case(topk=2, local_experts=1), do_expand=True)
    handle, x = batch.dispatch(buffer)[3], batch.combination()[0]["x"]
    if rank.index == 0:
        handle.recv_src_metadata[3, 2:] = torch.tensor(named)
    raises_on_rank_0(rank, buffer, ValueError, pattern, lambda: buffer.combine(x, handle))
    batch.run(buffer)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"num_max_tokens_per_rank": 38}, rf"pass the maximum over all ranks\) is ({both(37, 38)})"),
        ({"do_expand": True}, "rank 1 called expanded dispatch"),
        ({"topk_weights": None}, f"topk_weights tensors is ({both(0, 1)})"),
    ],
    ids=["capacity", "layout", "weights"],
)
@on_ranks(2)
def test_ranks_that_disagree(rank, change, pattern):
    buffer, arguments = make_buffer(rank), Batch(rank).dispatch_arguments()
    with pytest.raises(MismatchError, match=pattern):
        buffer.dispatch(**arguments | (change if rank.index == 1 else {}))


@on_ranks(2, exactly=True)
def test_the_timeout_and_what_a_failed_call_leaves(rank):
    with mock.patch.dict(os.environ, DEEP_EP_TIMEOUT="77"):
        assert make_buffer(rank, timeout=None).timeout == 77
        assert make_buffer(rank, timeout=None, num_gpu_timeout_secs=100, num_cpu_timeout_secs=200).timeout == 100
    buffer, batch = (
        make_buffer(rank, timeout=None, num_gpu_timeout_secs=1),
        Batch(rank, do_expand=True, do_cpu_sync=False),
    )
    if rank.index == 0:
        start, result = time.monotonic(), None
        with pytest.raises(PeerTimeoutError, match="expanded dispatch gave up on rank 1 after 1 s"):
            result = buffer.dispatch(**batch.dispatch_arguments())
            buffer.check()
        assert time.monotonic() - start < 3 and (result is not None) == rank.on_kernels
        if result:
            x, _, weights, handle, _ = result
            assert x.isnan().all() and weights.isnan().all() and (handle.recv_src_metadata == -1).all()
            assert (
                not handle.psum_num_recv_tokens_per_expert.any()
                and not handle.psum_num_recv_tokens_per_scaleup_rank.any()
            )
    rank.barrier()
