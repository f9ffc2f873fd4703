"""A process has one NVSHMEM world, which we may have to share."""

import contextlib
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deep_ep import NvshmemUnavailableError
from tests.cases import Case, round_trip
from tests.low_latency_cases import Step, make_buffer
from tests.pool import MIB, Platform, Pool, Rank, on_ranks

pytestmark = pytest.mark.platforms("nvshmem_2x2")
PAIR = Platform("nvshmem", "cuda", 2, 1)


def pair_of(rank):
    """Makes a group of ranks 0 and 2, as two nodes. All ranks must call this."""
    group = dist.new_group([0, 2])
    os.environ["DEEP_EP_RANKS_PER_NODE"] = "1"
    return Rank(group, PAIR) if rank.index in (0, 2) else None


@on_ranks(4)
def test_a_buffer_over_other_ranks_is_refused(rank):
    buffer = rank.buffer()
    if pair := pair_of(rank):
        with pytest.raises(NvshmemUnavailableError, match="over the job's ranks 0-3, not the job's ranks 0, 2"):
            pair.buffer()
        del os.environ["DEEP_EP_RANKS_PER_NODE"]
        pair.node_of = None
        round_trip(pair, pair.buffer(backend="auto"))  # One node needs no world.
    round_trip(rank, buffer)


@on_ranks(4)
def test_a_buffer_is_rebuilt_while_the_old_one_lives(rank):
    """Ranks drop the old buffer at different times, as their garbage collectors would."""
    buffer, kept = rank.buffer(), []
    for iteration in range(1, 7):
        if iteration % rank.size == rank.index:
            kept = [buffer]
        buffer = make_buffer(rank, 40 * iteration, num_nvl_bytes=iteration * MIB)
        round_trip(rank, buffer, Case(seed=iteration))
        Step(rank, seed=iteration).run(buffer)
    assert kept


def start_as_someone_else(rank):
    """Starts NVSHMEM as another library would, with the ranks numbered backwards."""
    import nvshmem.core
    from cuda.core import Device

    os.environ.update(NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo", NVSHMEM_REMOTE_TRANSPORT="none", NVSHMEM_DISABLE_NCCL="1")
    pe, device = rank.size - 1 - rank.index, Device(rank.device.index)
    device.set_current()
    identity = nvshmem.core.get_unique_id(empty=pe != 0)
    dist.broadcast(torch.from_numpy(identity._data.view("uint8")), rank.size - 1)
    nvshmem.core.init(device, identity, pe, rank.size, initializer_method="uid")
    return nvshmem.core


def share_a_world(rank):
    theirs = start_as_someone_else(rank)
    tensor = theirs.tensor((1000,), torch.float32).fill_(rank.index)
    if pair := pair_of(rank):
        with pytest.raises(NvshmemUnavailableError, match=r"started NVSHMEM over 4 ranks.*ranks 0, 2"):
            pair.buffer()

    os.environ["DEEP_EP_RANKS_PER_NODE"] = "2"
    buffer = make_buffer(rank, num_nvl_bytes=MIB)
    round_trip(rank, buffer)
    buffer.destroy()
    buffer = make_buffer(rank, num_nvl_bytes=MIB)
    assert theirs.init_status() >= 2 and (tensor == rank.index).all()
    theirs.free_tensor(tensor)
    theirs.finalize()  # This leaves NVSHMEM running for deep-ep's buffer.
    round_trip(rank, buffer)
    Step(rank).run(buffer)


def test_a_world_that_someone_else_started_is_joined_if_it_fits(platform):
    with Pool(4) as pool:
        pool.run(share_a_world, 4, platform)


def without_a_transport(rank):
    with (
        mock.patch.dict(os.environ, NVSHMEM_DISABLE_P2P="1", NVSHMEM_REMOTE_TRANSPORT="none"),
        pytest.raises(NvshmemUnavailableError, match="no way to use a NIC"),
    ):
        rank.buffer()
    before = dict(os.environ)
    round_trip(rank, rank.buffer())
    assert os.environ == before


def with_a_full_gpu_on_one_rank(rank):
    full = mock.patch.object(torch.cuda, "mem_get_info", lambda gpu: (MIB, 0))
    with (
        full if rank.index == 1 else contextlib.nullcontext(),
        pytest.raises(NvshmemUnavailableError, match=f"on rank 1 there is too little GPU memory.*has {MIB} free"),
    ):
        rank.buffer()


def on_one_node(rank):
    buffer = make_buffer(rank, num_nvl_bytes=MIB, allow_nvlink_for_low_latency_mode=False)
    round_trip(rank, buffer)
    Step(rank).run(buffer)
    assert not [name for name in sys.modules if name.startswith("nvshmem") or name.endswith("._nvshmem")]
    with open("/proc/self/maps") as maps:
        assert "/_nvshmem" not in maps.read()


def test_nvshmem_is_left_alone_until_it_is_needed_and_can_work(platform):
    with Pool(2) as pool:
        pool.run(on_one_node, 2, Platform("auto", "cuda"))
        pool.run(with_a_full_gpu_on_one_rank, 2, platform)
        pool.run(without_a_transport, 2, platform)
