"""Stand-ins for a process group work, and nothing of this package outlives a group."""

import gc
import os
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from deep_ep import PeerTimeoutError
from tests.faults.test_every_interface import INTERFACES
from tests.pool import Pool, Rank, on_ranks


class StandIn(dist.ProcessGroup):
    """Like the wrappers with which RL trainers can destroy a group and make it again, it forwards to a real group."""

    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.group = group

    def __getattr__(self, name):
        return getattr(self.group, name)


class HidingStandIn(dist.ProcessGroup):
    """It keeps its real group out of sight, so its own methods must be called."""

    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.send, self.recv, self.name = group.send, group.recv, group.name


@pytest.mark.platforms("collective", "native", "nvshmem_2x2")
@pytest.mark.parametrize("interface", INTERFACES)
@on_ranks(3)
def test_a_stand_in(rank, interface):
    rank.group = StandIn(rank.group)
    INTERFACES[interface](rank).run()


@pytest.mark.platforms("collective_cpu")
@pytest.mark.parametrize("stand_in", [StandIn, HidingStandIn])
@on_ranks(2)
def test_dropping_a_stand_in_leaves_its_group_working(rank, stand_in):
    real = rank.group
    rank.group = stand_in(real)
    user = INTERFACES["low_latency"](rank)
    time.sleep(0.5 * rank.index)  # Rank 0 leaves status messages posted.
    user.run()
    if rank.index == 0:
        user.buffer.low_latency_dispatch(**user.arguments, return_recv_hook=True)  # It is never answered.
    rank.group = real
    del user
    gc.collect()
    rank.barrier()
    user = INTERFACES["normal"](rank)
    time.sleep(0.5 * (1 - rank.index))
    user.run()


def threads_and_files():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def use_a_new_group(platform, ending):
    """Returns a weak reference to the group, which has been destroyed."""
    rank = Rank(dist.new_group(), platform)
    for interface in ("normal", "low_latency"):
        user = INTERFACES[interface](rank)
        time.sleep(0.3 * rank.index * (ending == "long_waits"))
        user.run()
    if ending == "time_outs" and rank.index == 0:
        user.buffer.low_latency_dispatch(**user.arguments, return_recv_hook=True)
        with pytest.raises(PeerTimeoutError):
            rank.buffer(timeout=0.1)
    rank.barrier()
    dist.barrier()
    dist.destroy_process_group(rank.group)
    return weakref.ref(rank.group)


def loop_over_groups(rank, chosen):
    before, threads = threads_and_files(), threading.active_count()
    for ending in 2 * ["plain", "long_waits", "time_outs"]:
        group = use_a_new_group(chosen, ending)
        deadline = time.monotonic() + 5
        while (now := threads_and_files()) != before and time.monotonic() < deadline:
            time.sleep(0.01)  # A thread is listed for a moment after it has been joined.
        assert (group(), now, threading.active_count()) == (None, before, threads), ending
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == rank.size


@pytest.mark.platforms("collective_cpu")
def test_nothing_outlives_a_group(platform):
    with Pool(2) as pool:
        pool.run(loop_over_groups, 2, platform, chosen=platform)
