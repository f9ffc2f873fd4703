"""Peers that are late, absent or gone."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from deep_ep import PeerTimeoutError
from tests.cases import Case, Combination, Inputs, dispatch, round_trip
from tests.pool import Pool, on_ranks

LIMIT = 1.0
SLACK = 2.0


@on_ranks(2)
def test_a_late_peer_does_not_freeze_other_threads(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    round_trip(rank, buffer)
    ticks, done = [], threading.Event()

    def tick():
        while not done.wait(0.01):
            ticks.append(None)

    threading.Thread(target=tick).start()
    if rank.index == 1:
        time.sleep(2)
    dispatch(buffer, inputs)
    done.set()
    assert len(ticks) > 60


@pytest.mark.parametrize("operation", ["dispatch", "combine"])
@on_ranks(4)
def test_absent_peers_are_named(rank, operation):
    inputs = Inputs(rank, Case())
    arguments, combination = inputs.dispatch_arguments(), Combination(inputs)
    round_trip(rank, rank.buffer())  # Warm up, so that no rank is slow for other reasons.
    buffer = rank.buffer(timeout=LIMIT)
    handle = buffer.dispatch(**arguments)[4]
    rank.barrier()

    if rank.index not in (1, 3):
        start = time.monotonic()
        with pytest.raises(PeerTimeoutError, match=rf"{operation} .*gave up on ranks 1, 3 .*1 s") as caught:
            buffer.dispatch(**arguments) if operation == "dispatch" else buffer.combine(
                **combination.arguments, handle=handle
            )
            buffer.check()
        assert caught.value.ranks == (1, 3)
        with pytest.raises(PeerTimeoutError):
            buffer.dispatch(**arguments)
        buffer.destroy()
        assert LIMIT / 2 < time.monotonic() - start < LIMIT + SLACK
    rank.barrier()
    round_trip(rank, rank.buffer())


def construct_alone(rank):
    if rank.index == 0:
        with pytest.raises(PeerTimeoutError, match=r"Buffer\(\) gave up on rank 1"):
            rank.buffer(timeout=LIMIT)
    rank.barrier()


@pytest.mark.needs_gloo
def test_a_peer_that_never_constructs_is_named(platform):
    with Pool(2) as pool:
        pool.run(construct_alone, 2, platform)


def exit_after_one_call(rank):
    inputs = Inputs(rank, Case())
    round_trip(rank, rank.buffer())
    buffer = rank.buffer(timeout=LIMIT)
    dispatch(buffer, inputs)
    if rank.index == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(PeerTimeoutError, match="rank 1") as caught:
        dispatch(buffer, inputs)
    del buffer
    assert caught.value.ranks == (1,) and time.monotonic() - start < LIMIT + SLACK
    assert torch.ones(3, device=rank.device).sum() == 3


def test_a_peer_that_exits_is_named(platform):
    with Pool(3) as pool:
        pool.run(exit_after_one_call, 3, platform, may_exit=[1])


@pytest.mark.platforms("collective", "native", "nvshmem_2x2")
def test_ranks_end_cleanly_when_one_raises(platform, tmp_path):
    program = """
import sys, time, torch, torch.distributed as dist, deep_ep
store, rank, backend, device = sys.argv[1], int(sys.argv[2]), *sys.argv[3:]
dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
indices = torch.zeros(4, 1, dtype=torch.int64, device=device)
x = torch.ones(4, 8, device=device)
deep_ep.Buffer(dist.group.WORLD, backend=backend)  # The first construction takes longest.
buffer = deep_ep.Buffer(dist.group.WORLD, 1 << 20, backend=backend, timeout=2)
per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(indices, 2)
if rank == 1:
    time.sleep(2.4)  # This rank then exits while rank 0 is shutting down.
    raise KeyError("the caller's own")
buffer.dispatch(x, None, per_rank, None, in_rank, per_expert)
"""
    command = [sys.executable, "-c", program, tmp_path / "store"]
    options = {
        "stderr": subprocess.PIPE,
        "text": True,
        "env": os.environ | {"DEEP_EP_RANKS_PER_NODE": "1" * bool(platform.nodes)},
    }
    ranks = [subprocess.Popen([*command, str(r), platform.backend, platform.device], **options) for r in range(2)]
    try:
        stderrs = [process.communicate(timeout=90)[1] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [1, 1], stderrs
    assert "PeerTimeoutError" in stderrs[0] and "KeyError" in stderrs[1]


def test_a_program_ends_cleanly_right_after_a_collective():
    """Gloo's thread holds the last reference to the tensor, and is kept from the GIL until the program has ended."""
    program = """
import sys, time, torch, torch.distributed as dist, deep_ep
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
buffer = deep_ep.Buffer(dist.group.WORLD, backend="collective")
sys.setswitchinterval(100)
dist.all_gather([torch.empty(1 << 22)], torch.ones(1 << 22), async_op=True)
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
"""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, timeout=90)
    assert result.returncode == 0, result.stderr


def test_a_program_ends_cleanly_after_long_waits(tmp_path):
    """Status messages are still posted at exit. They must not disturb an exit handler that uses the group."""
    program = """
import atexit, sys, time, torch.distributed as dist
atexit.register(lambda: (dist.barrier(), print("met")))  # It runs after the handlers of deep_ep.
import deep_ep
rank = int(sys.argv[2])
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
buffer = deep_ep.ElasticBuffer(dist.group.WORLD, backend="collective")
for late in (0, 1):
    time.sleep(0.6 * (rank == late))
    buffer.barrier()
"""
    command = [sys.executable, "-c", program, tmp_path / "store"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [subprocess.Popen([*command, str(r)], stdout=subprocess.PIPE, text=True, env=environment) for r in range(2)]
    try:
        outputs = [process.communicate(timeout=90)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0] and all("met" in output for output in outputs)
