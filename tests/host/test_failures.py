"""What kernels write to the host status becomes the right exception, at the right call."""

from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import DeepEPError, ExpertIdError, MismatchError, PeerTimeoutError
from deep_ep._backends.normal import OutputOptions
from deep_ep._common.signature import Signature
from deep_ep._plan.layer import Batch
from tests.host.mock_gpu import EXPERTS, on_mock_gpus


@pytest.mark.parametrize(
    ("cause", "is_ours", "error", "message"),
    [
        ("TIMEOUT", True, PeerTimeoutError, "compact dispatch.*rank {peer}"),
        ("TIMEOUT", False, PeerTimeoutError, "compact dispatch stopped because rank {peer} gave up on rank {peer}"),
        ("MISMATCH", True, MismatchError, "hidden is 256 on rank {rank} and 512 on rank {peer}"),
        ("OUT_OF_MEMORY", False, DeepEPError, "rank {peer}.*memory"),
    ],
)
@on_mock_gpus
def test_a_failure_ends_the_wait_for_counts_and_refuses_later_calls(gpu, cause, is_ours, error, message):
    buffer, rank, peer = gpu.elastic_buffer(), gpu.rank.index, 1 - gpu.rank.index
    gpu.on_count = lambda launch: gpu.report_failure(
        launch, cause, rank if is_ours else peer, peer, launch.signature._replace(hidden=512)
    )
    for is_first in (True, False):
        with pytest.raises(error, match=message.format(rank=rank, peer=peer)):
            buffer.dispatch(*gpu.batch(), num_experts=EXPERTS)
        kernels = [each.kernel for each in gpu.take()]
        assert "dispatch" not in kernels and ("route" in kernels) == is_first


@on_mock_gpus
def test_a_signal_without_its_call_header_gets_a_clear_error(gpu):
    buffer, peer = gpu.elastic_buffer(), 1 - gpu.rank.index
    gpu.on_count = lambda launch: gpu.report_failure(launch, "MISMATCH", gpu.rank.index, peer, Signature(0))
    with pytest.raises(MismatchError, match=f"signal of rank {peer} without a valid call header"):
        buffer.dispatch(*gpu.batch(), num_experts=EXPERTS)


@pytest.mark.parametrize("node_of", [[0, 0], [0, 1]])
@on_mock_gpus
def test_an_overflow_names_the_gateway_only_on_several_nodes(gpu, node_of):
    buffer, rank = gpu.elastic_buffer(), gpu.rank.index
    buffer.dispatch(*gpu.batch(), num_experts=EXPERTS, do_cpu_sync=False)
    gpu.report_failure(gpu.take()[0], "OVERFLOW", rank, rank)
    buffer._endpoint.backend.normal._window.node_of = node_of
    with pytest.raises(DeepEPError, match=f"rows to rank {rank}, whose num_worst_tokens") as raised:
        buffer.check()
    assert ("Give all ranks of a node the same" in str(raised.value)) == (node_of == [0, 1])


@on_mock_gpus
def test_a_low_latency_failure_lasts_until_the_buffer_is_cleaned(gpu):
    buffer, arguments = gpu.buffer(), (*gpu.batch()[:2], 8, EXPERTS)
    buffer.low_latency_dispatch(*arguments)
    gpu.report_failure(gpu.take()[-1], "TIMEOUT", gpu.rank.index, 1 - gpu.rank.index)
    with pytest.raises(PeerTimeoutError, match="low_latency_dispatch") as raised:
        buffer.low_latency_dispatch(*arguments)
    assert list(raised.value.ranks) == [1 - gpu.rank.index] and not gpu.take()
    buffer.clean_low_latency_buffer(8, 256, EXPERTS)
    buffer.low_latency_dispatch(*arguments, use_fp8=False)
    gpu.take("clean", "low-latency dispatch")


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [(0, ExpertIdError, r"\b9\b"), (1, ExpertIdError, "more than once|twice"), (2, ValueError, "recv_src_metadata")],
)
@on_mock_gpus
def test_bad_input_is_raised_once(gpu, kind, error, message):
    buffer = gpu.elastic_buffer()
    buffer.dispatch(*gpu.batch(), num_experts=EXPERTS, do_cpu_sync=False)
    gpu.report_bad_input(gpu.take()[-1], kind, row=2, limit=EXPERTS, value=9)
    with pytest.raises(error, match=message):
        buffer.check()
    buffer.check()


@on_mock_gpus
def test_a_layer_raises_for_the_bad_input_of_a_peer(gpu):
    gpu.bad_input_rank = 1
    with pytest.raises(ExpertIdError, match="rank 1"):
        gpu.elastic_buffer()._layer_calls(1, 0).dispatch(Batch(*gpu.batch(), EXPERTS))
    assert gpu.take()[-1].kernel == "expanded dispatch"  # The peers wait for it.


@on_mock_gpus
def test_a_rank_that_runs_out_of_memory_tells_its_peers(gpu):
    buffer = gpu.elastic_buffer()
    no_memory = mock.patch.object(OutputOptions, "new_outputs", side_effect=torch.OutOfMemoryError)
    with no_memory, pytest.raises(torch.OutOfMemoryError):
        buffer.dispatch(*gpu.batch(), num_experts=EXPERTS)
    last = gpu.take()[-1]
    assert (last.kernel, last["cause"]) == ("break off", int(gpu.module.Cause.OUT_OF_MEMORY))


@on_mock_gpus
def test_destroy_raises_a_failure_that_no_call_has(gpu):
    buffer = gpu.elastic_buffer(explicitly_destroy=True)
    buffer.dispatch(*gpu.batch(), num_experts=EXPERTS, do_cpu_sync=False)
    gpu.report_failure(gpu.take()[-1], "TIMEOUT", gpu.rank.index, 1 - gpu.rank.index)
    with pytest.raises(deep_ep.PeerTimeoutError):
        buffer.destroy()
