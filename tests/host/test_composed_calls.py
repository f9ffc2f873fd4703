"""The calls of `EPBuffer` and `HybridEPBuffer`: their launches, their streams, and when the host waits."""

from unittest import mock

import pytest
import torch

import deep_ep
from tests.host.mock_gpu import EXPERTS, HIDDEN, LOCAL_EXPERTS, RANKS, TOKENS, on_mock_gpus

DEFERRED = {"num_experts": EXPERTS, "async_with_compute_stream": True, "defer_epilogue": True}


def ep_buffer(gpu):
    return deep_ep.EPBuffer(gpu.rank.group, num_max_tokens_per_rank=TOKENS, backend="cuda")


def makes_the_host_wait(launches):
    return any(each["request_id"] for each in launches if each.kernel == "route")


@pytest.mark.parametrize("first", ["wait", "barrier", "destroy"])
@on_mock_gpus
def test_a_deferred_dispatch_launches_its_route_at_once_and_its_rows_later(gpu, first):
    buffer, batch, gpu.on_count = ep_buffer(gpu), gpu.batch(), lambda launch: None  # A wait would never end.
    producer = gpu.work(*batch)
    event = buffer.dispatch(*batch, **DEFERRED)
    del batch
    (route,) = gpu.take("route")
    overlapping = gpu.work()
    gpu.report_counts(route)
    if first != "wait":
        getattr(buffer, first)()
        assert "dispatch" in [each.kernel for each in gpu.launches[:2]]
    rows, *_ = event.wait()
    (moved,) = (each for each in gpu.take() if each.kernel == "dispatch")
    assert len(rows) == gpu.rows and {producer, route} <= set(moved.after) and overlapping not in moved.after
    assert moved in gpu.work(rows).after
    with torch.cuda.stream(torch.cuda.Stream()):
        assert event.wait() is None and moved in gpu.work().after


@on_mock_gpus
def test_the_transfers_overlap_with_the_caller_on_a_stream_of_their_own(gpu):
    buffer, mapping = ep_buffer(gpu), torch.zeros(RANKS, 2, dtype=torch.int32, device="cuda")
    kernels = ["meet", "push", "meet", "unstage"], ["stage", "meet", "add", "meet", "poison_sums"]
    for transfer, expected in zip((buffer.lb_prefetch_weights, buffer.lb_reduce_grads), kernels, strict=True):
        slots, own = (torch.zeros(each, 8192, device="cuda") for each in (2, LOCAL_EXPERTS))
        producer = gpu.work(slots, own)
        event = transfer(slots, own, mapping)
        del own
        overlapping, launches = gpu.work(), gpu.take()
        assert [each.kernel for each in launches] == expected and launches[0].stream is not buffer.get_comm_stream()
        assert all(producer in each.after and each not in overlapping.after for each in launches)
        event.wait()
        assert launches[-1] in gpu.work(slots).after


@on_mock_gpus
def test_staging_memory_that_a_graph_uses_outlives_its_replacement(gpu):
    buffer, mapping = ep_buffer(gpu), torch.zeros(RANKS, 2, dtype=torch.int32, device="cuda")

    def prefetch(size):
        slots, own = (torch.zeros(each, size, device="cuda") for each in (2, LOCAL_EXPERTS))
        buffer.lb_prefetch_weights(slots, own, mapping).wait()
        return buffer._endpoints()[-1]

    small, captured = prefetch(64), prefetch(128)
    with mock.patch.object(gpu.stream, "is_capturing", True):
        prefetch(128)
    assert prefetch(256) is not captured
    captured.check()
    with pytest.raises(deep_ep.DeepEPError, match="destroyed"):
        small.check()
    buffer.destroy()
    with pytest.raises(deep_ep.DeepEPError, match="destroyed"):
        captured.check()


@pytest.mark.parametrize("capacity", [None, 16])
@on_mock_gpus
def test_hybrid_calls_stay_on_the_stream_and_wait_only_if_blocking(gpu, capacity):
    buffer = deep_ep.HybridEPBuffer(
        gpu.rank.group, HIDDEN, TOKENS, LOCAL_EXPERTS, num_sms_dispatch_api=6, backend="cuda"
    )
    x, indices, weights = gpu.batch()
    rows, probs, _, _, handle = buffer.dispatch_with_permute(
        hidden=x, topk_idx=indices, topk_weights=weights, non_blocking=bool(capacity), num_permuted_tokens=capacity
    )
    launches = gpu.take()
    assert rows.shape == (capacity or sum(gpu.per_expert), HIDDEN) and makes_the_host_wait(launches) == (not capacity)
    kernels = [each.kernel for each in launches]
    assert (
        kernels[:5]
        == [*["route", "dispatch"] * bool(capacity), "memset", "map", "route", "route", "mapped dispatch"][:5]
    )
    mapped, sent = launches[kernels.index("map")], launches[-1]
    assert (sent.kernel, sent["&in.indices"], sent["in.indices.row_bytes"]) == (
        "mapped dispatch",
        mapped["&ordinals"],
        4 * EXPERTS,
    )
    handle.route.metadata.fill_(-1)  # No kernel has written it.

    y, back = buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)
    launches += gpu.take("summed combine bf16", "combine fp32")
    assert (y.shape, back.shape) == (x.shape, (TOKENS, EXPERTS)) and {each.stream for each in launches} == {gpu.stream}
