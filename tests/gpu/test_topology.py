"""Groups and GPU set-ups other than the pool's."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deep_ep import DeepEPError
from tests.cases import round_trip
from tests.low_latency_cases import Step, make_buffer
from tests.pool import Platform, Pool, Rank, on_ranks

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


@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_group(platform, ranks):
    if ranks > torch.cuda.device_count():
        pytest.skip("NCCL needs a GPU for each rank")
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


@on_ranks(2)
def test_without_peer_access_the_collective_backend_takes_over(rank):
    def refuse(*arguments):
        if rank.index == 1:
            raise RuntimeError("peer access is not supported")

    with mock.patch("deep_ep._backends.native.window.Window.open", refuse):
        with pytest.raises(DeepEPError, match=r"rank 1: peer access.*backend=\"collective\""):
            rank.buffer(backend="cuda")
        with pytest.warns(UserWarning, match="collective backend.*rank 1"):
            buffer = rank.buffer(backend="auto")
    assert buffer.backend == "collective"
    round_trip(rank, buffer)


@pytest.mark.platforms("native", "nvshmem_2x2")
@on_ranks(2)
def test_a_window_that_does_not_fit_fails_on_all_ranks(rank):
    with pytest.raises(DeepEPError, match=r"failed on rank 0: could not allocate a window of \d+ bytes"):
        rank.buffer(1 << 40)
    round_trip(rank, rank.buffer())
