"""Each fault of a peer, in each mode and interface."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

from deep_ep import DeepEPError, ExpertIdError, MismatchError, PeerTimeoutError, nn
from deep_ep._backends.native.window import Window
from deep_ep._common import settings
from tests import elastic_cases, low_latency_cases
from tests.cases import Case, Combination, Inputs
from tests.oracle import assert_identical
from tests.pool import PEER_TIMEOUT, Platform, Pool, Rank, on_ranks
from tests.refusals import both

LIMIT, SLACK = 1.0, 2.0

pytestmark = pytest.mark.platforms("collective", "native", "nvshmem_2x2")


class Normal:
    """Drives a Buffer in normal mode. Subclasses drive the other modes and interfaces in the same way.

    `dispatch` returns what `combine` needs. Neither waits for the GPU unless the library does.
    """

    def __init__(self, rank, timeout=PEER_TIMEOUT):
        self.rank = rank
        rank.barrier()
        self.buffer = self.make_buffer(timeout)
        self.prepare(Case(hidden=128))
        rank.barrier()

    def make_buffer(self, timeout):
        return self.rank.buffer(timeout=timeout)

    def prepare(self, case):
        self.inputs = Inputs(self.rank, case)
        self.arguments, self.back = self.inputs.dispatch_arguments(), Combination(self.inputs)

    def dispatch(self):
        return self.buffer.dispatch(**self.arguments)[4]

    def combine(self, handle):
        return self.buffer.combine(**self.back.arguments, handle=handle)

    def check(self, result):
        self.back.check(result)

    def run(self):
        result = self.combine(self.dispatch())
        self.buffer.check()
        self.check(result)


class LowLatency(Normal):
    def make_buffer(self, timeout):
        return low_latency_cases.make_buffer(self.rank, timeout=timeout)

    def prepare(self, case):
        self.inputs = low_latency_cases.Step(self.rank, case)
        self.arguments, self.back = self.inputs.dispatch_arguments(), self.inputs.combine_arguments()

    def dispatch(self):
        return self.buffer.low_latency_dispatch(**self.arguments)[2]

    def combine(self, handle):
        return self.buffer.low_latency_combine(**self.back, handle=handle)[0]

    def check(self, result):
        self.inputs.check_combined(result)


class Elastic(Normal):
    def make_buffer(self, timeout):
        return elastic_cases.make_buffer(self.rank, timeout=timeout)

    def prepare(self, case):
        self.inputs = elastic_cases.Batch(self.rank, case, do_expand=True, do_cpu_sync=False)
        self.arguments, (self.back, self.expected) = self.inputs.dispatch_arguments(), self.inputs.combination()

    def dispatch(self):
        return self.buffer.dispatch(**self.arguments)[3]

    def combine(self, handle):
        return self.buffer.combine(**self.back, handle=handle)[0]

    def check(self, result):
        assert_identical(result, self.expected)


class Layer(Elastic):
    def prepare(self, case):
        self.inputs = elastic_cases.Batch(self.rank, case, do_expand=True)
        self.arguments, (self.back, self.expected) = self.inputs.dispatch_arguments(), self.inputs.combination()
        self.dispatcher = nn.Dispatcher(self.inputs.experts, self.buffer)

    def dispatch(self):
        return self.dispatcher.dispatch(*(self.arguments[name] for name in ("x", "topk_idx", "topk_weights"))).handle

    def combine(self, handle):
        return self.dispatcher.combine(self.back["x"], handle).detach()


INTERFACES = {"normal": Normal, "low_latency": LowLatency, "elastic": Elastic, "nn": Layer}
every_interface = pytest.mark.parametrize("interface", INTERFACES)


def warmed_up(rank, interface, timeout=LIMIT):
    INTERFACES[interface](rank).run()  # Warm up, so that no rank is slow for other reasons.
    return INTERFACES[interface](rank, timeout)


def fails_in_time(error, pattern, call, limit=LIMIT):
    start = time.monotonic()
    with pytest.raises(error, match=pattern) as caught:
        call()
    assert time.monotonic() - start < limit + SLACK
    return caught.value


@every_interface
@on_ranks(3)
def test_late_and_then_absent(rank, interface):
    user = warmed_up(rank, interface)
    time.sleep(LIMIT / 3 * (rank.index == 1))
    user.run()
    rank.barrier()
    if rank.index != 1:
        assert fails_in_time(PeerTimeoutError, "dispatch.* rank 1 .*1 s", user.run).ranks == (1,)
    INTERFACES[interface](rank).run()


@every_interface
@on_ranks(3)
def test_another_call_or_size(rank, interface):
    user = warmed_up(rank, interface)
    handle = user.dispatch()

    def differ():
        user.combine(handle) if rank.index == 1 else user.dispatch()
        user.buffer.check()

    assert "dispatch" in str(fails_in_time(MismatchError, "rank 1 called .*combine", differ))
    user = INTERFACES[interface](rank, LIMIT)
    user.prepare(Case(hidden=256 if rank.index == 1 else 128))
    assert "256 on rank 1" in str(fails_in_time(MismatchError, f"hidden is ({both(128, 256)})", user.run))
    INTERFACES[interface](rank).run()


@every_interface
@on_ranks(2)
def test_a_bad_expert_id(rank, interface):
    user = warmed_up(rank, interface, PEER_TIMEOUT)
    if rank.index == 0:
        user.arguments["topk_idx"][5, 1] = -7
        fails_in_time(ExpertIdError, "id -7 for token 5", lambda: (user.dispatch(), user.buffer.check()))
    elif interface == "nn":  # The step must end on all ranks, since rank 0 will not take part in the rest of it.
        fails_in_time(ExpertIdError, "on rank 0", user.dispatch)
    else:
        user.dispatch()
    user.prepare(Case(hidden=128))
    user.run()


@pytest.mark.platforms("native", "nvshmem_2x2")
@pytest.mark.parametrize("interface", ["normal", "low_latency", "elastic"])
@on_ranks(2)
def test_destroy_raises_a_failure_that_nothing_has_raised(rank, interface):
    user = warmed_up(rank, interface)
    handle = user.dispatch()
    user.buffer.check()
    if rank.index == 0:
        user.combine(handle)  # It returns at once, and times out on the GPU.
        fails_in_time(PeerTimeoutError, "combine", user.buffer.destroy)
        fails_in_time(DeepEPError, "destroyed", user.buffer.check)
    user.buffer.destroy()
    rank.barrier()


@on_ranks(2)
def test_destroy_raises_a_bad_expert_id_that_nothing_has_raised(rank):
    user = warmed_up(rank, "low_latency", PEER_TIMEOUT)
    user.arguments["topk_idx"][5, 1] = -7
    fails_in_time(ExpertIdError, "id -7 for token 5", lambda: (user.dispatch(), user.buffer.destroy()))
    user.buffer.destroy()


def interrupt(call):
    gc.collect()  # Python ignores a KeyboardInterrupt that is raised in a callback of the garbage collector.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    fails_in_time(KeyboardInterrupt, None, call, limit=0)


@every_interface
@on_ranks(2)
def test_ctrl_c(rank, interface):
    user = warmed_up(rank, interface, PEER_TIMEOUT)
    if rank.index == 0:
        interrupt(user.run)
        fails_in_time(DeepEPError, "broken? off", user.buffer.check, limit=0)
        user.buffer.destroy()
    INTERFACES[interface](rank).run()


@every_interface
@on_ranks(2)
def test_destroy_after_ctrl_c_raises_nothing_more(rank, interface):
    user = warmed_up(rank, interface, PEER_TIMEOUT)
    if rank.index == 0:
        interrupt(user.run)
        user.buffer.destroy()
        fails_in_time(DeepEPError, "destroyed", user.buffer.check)
    rank.barrier()


@on_ranks(2)
def test_ctrl_c_in_a_clean(rank):
    user = warmed_up(rank, "low_latency", PEER_TIMEOUT)
    if rank.index == 0:
        interrupt(lambda: (low_latency_cases.clean(user.buffer), user.buffer.check()))
        fails_in_time(DeepEPError, "broken? off", user.buffer.check, limit=0)
    rank.barrier()
    low_latency_cases.clean(user.buffer)
    user.run()


def lose_the_last_rank(rank, interface):
    """The last rank is killed while its call waits for rank 0, which makes its own call afterwards."""
    survivors, last = dist.new_group([0, 1]), rank.size - 1
    user = warmed_up(rank, interface, timeout=2)
    if rank.index == last:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
    time.sleep(0.7 * (rank.index == 0))
    assert fails_in_time(PeerTimeoutError, f"rank {last}", user.run, limit=2).ranks == (last,)
    user.buffer.destroy()

    # The survivors are on one node, and so need no second NVSHMEM world.
    os.environ["DEEP_EP_RANKS_PER_NODE"] = ""
    INTERFACES[interface](Rank(survivors, Platform(rank.backend.replace("nvshmem", "cuda"), rank.device.type))).run()


@pytest.mark.platforms("collective_cpu", "native", "nvshmem_2x2")
@pytest.mark.parametrize("interface", ["normal", "low_latency", "elastic"])
def test_killed_in_mid_call(platform, interface):
    with Pool(3) as pool:
        pool.run(lose_the_last_rank, 3, platform, may_exit=[2], interface=interface)


@pytest.mark.platforms("native", "nvshmem_2x2")
@pytest.mark.parametrize("interface", ["normal", "low_latency", "elastic"])
@on_ranks(3)
def test_one_rank_runs_out_of_memory_at_construction(rank, interface):
    make = Window.__init__

    def ask_for_too_much(window, *arguments):
        make(window, *arguments)
        window.bytes += (rank.index == 1) << 40

    cause = "could not allocate a window" if settings.peer_access() else r"the windows need \d+ bytes of host memory"
    with mock.patch.object(Window, "__init__", ask_for_too_much):
        fails_in_time(DeepEPError, f"on rank 1[:,] {cause}", lambda: INTERFACES[interface](rank), 5)
    INTERFACES[interface](rank).run()


@pytest.mark.platforms("collective_cpu", "native", "nvshmem_2x2")
def test_programs_end_cleanly_without_destroy_and_on_ctrl_c(platform, tmp_path):
    """Rank 1 leaves a call unanswered. Rank 0 is interrupted outside the library, while its kernel waits."""
    program = """
import os, signal, sys, threading, time, torch, torch.distributed as dist, deep_ep
store, rank, backend, device = sys.argv[1], int(sys.argv[2]), *sys.argv[3:]
dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
x, indices = torch.ones(4, 128, dtype=torch.bfloat16, device=device), torch.zeros(4, 1, device=device).long()
buffer = deep_ep.Buffer(dist.group.WORLD, 0, 1 << 20, True, backend=backend, timeout=300)
elastic = deep_ep.ElasticBuffer(dist.group.WORLD, backend=backend, timeout=300)
elastic.dispatch(x, indices, None, None, 2, 4)
buffer.low_latency_dispatch(x, indices, 4, 2)
if rank == 0:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    buffer.low_latency_dispatch(x, indices, 4, 2)
time.sleep(2)
"""
    command = [sys.executable, "-c", program, tmp_path / "store"]
    environment = os.environ | {"DEEP_EP_RANKS_PER_NODE": "1" * bool(platform.nodes), "GLOO_SOCKET_IFNAME": "lo"}
    options = {"stderr": subprocess.PIPE, "text": True, "env": environment}
    ranks = [subprocess.Popen([*command, str(r), platform.backend, platform.device], **options) for r in range(2)]
    try:
        stderrs = [process.communicate(timeout=60)[1] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [-signal.SIGINT, 0], stderrs
