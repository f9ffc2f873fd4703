"""Groups and GPU set-ups other than the pool's."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deep_ep import DeepEPError
from deep_ep._bootstrap.group import Bootstrap
from tests.cases import round_trip
from tests.low_latency_cases import Step, make_buffer
from tests.pool import MIB, Platform, Pool, Rank, on_ranks

pytestmark = pytest.mark.platforms("native")


def on_nccl(rank):
    group = dist.new_group(backend="nccl")
    for backend in ("auto", "collective"):
        member = Rank(group, Platform(backend, "cuda"))
        buffer = member.buffer()
        assert buffer.backend == backend.replace("auto", "cuda")
        round_trip(member, buffer)
        Step(member).run(make_buffer(member))
    with pytest.raises(ValueError, match=r"enable_shrink.*gloo"):
        make_buffer(member, enable_shrink=True)


@pytest.mark.needs_gloo  # It makes its own NCCL group.
@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_group(platform, ranks):
    with Pool(ranks) as pool:
        pool.run(on_nccl, ranks, platform)


def as_device_zero(rank):
    assert torch.cuda.device_count() == 1
    round_trip(rank, rank.buffer())


@pytest.mark.platforms("native", "nvshmem_2x2")
def test_each_rank_sees_only_its_own_gpu_by_uuid(platform):
    def environment_of(rank):
        return {
            "CUDA_VISIBLE_DEVICES": f"GPU-{torch.cuda.get_device_properties(rank % torch.cuda.device_count()).uuid}"
        }

    with Pool(2, environment_of) as pool:
        pool.run(as_device_zero, 2, platform)


@pytest.mark.parametrize(("step", "cause"), [("map_peers", "containers"), ("write_probes", "IOMMU")])
@on_ranks(2)
def test_without_peer_access_the_windows_go_to_host_memory(rank, step, cause):
    """Rank 1 either cannot map its peer, or its writes are dropped."""
    run_on_all = Bootstrap.run_on_all

    def refuse():
        raise RuntimeError("peer access is not supported")

    def with_fault(bootstrap, function):
        is_hit = rank.index == 1 and function.__name__ == step
        return run_on_all(bootstrap, {"map_peers": refuse, "write_probes": lambda: None}[step] if is_hit else function)

    with (
        mock.patch.dict(os.environ, DEEP_EP_PEER_ACCESS="1"),
        mock.patch.object(Bootstrap, "run_on_all", with_fault),
        pytest.warns(UserWarning, match=f"through host memory.*rank 1.*{cause}"),
    ):
        buffer = make_buffer(rank, num_nvl_bytes=MIB)
    assert buffer.backend == "cuda" and buffer.uses_host_memory
    round_trip(rank, buffer)
    Step(rank).run(buffer)


@pytest.mark.platforms("native", "nvshmem_2x2")
@on_ranks(2)
def test_a_window_that_does_not_fit_fails_on_all_ranks(rank):
    with pytest.raises(DeepEPError, match=r"on rank 0(: could not allocate a window of|, the windows need) \d+ bytes"):
        rank.buffer(1 << 40)
    round_trip(rank, rank.buffer())


def sms_of_a_rank(rank):
    buffer = rank.buffer()
    round_trip(rank, buffer)
    return buffer._endpoint.backend.window.limits.sms, torch.cuda.get_device_properties(
        rank.device
    ).multi_processor_count


@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" not in os.environ, reason="needs benchmarks/with_mps.sh")
@pytest.mark.needs_gloo
@pytest.mark.parametrize("percentage", [20, 60])
def test_sms_that_mps_has_divided_are_not_divided_again(platform, percentage):
    """Four ranks with a fifth of the GPU each keep what they have. With 60% each they would overlap."""
    whole_gpu = torch.cuda.get_device_properties(0).multi_processor_count
    environment = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(percentage), "CUDA_VISIBLE_DEVICES": "0"}
    with Pool(4, lambda rank: environment) as pool:
        for sms, visible in pool.run(sms_of_a_rank, 4, platform):
            assert visible < whole_gpu and sms == (visible if percentage == 20 else whole_gpu // 4)
