"""On the collective backend, the peers of a rank that fails or dies in a call hear so long before their time-out."""

import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deep_ep import DeepEPError, PeerTimeoutError
from tests.faults.test_every_interface import INTERFACES, fails_in_time, interrupt
from tests.low_latency_cases import Step, clean, make_buffer, mask_of
from tests.pool import MIB, Pool, on_ranks

pytestmark = pytest.mark.platforms("collective")
LONG_WAIT = 0.6  # Long enough for a rank to read its peers' notices.
AT_ONCE = 3  # In seconds, on a busy machine. The time-out is 30.


def raising(name, error):
    return mock.patch(f"deep_ep._backends.{name}", side_effect=error)


def hears(pattern, call, culprit=1):
    assert fails_in_time(PeerTimeoutError, pattern, call, AT_ONCE).ranks == (culprit,)


@pytest.mark.parametrize("interface", ["normal", "low_latency", "elastic"])
@on_ranks(3)
def test_ctrl_c_while_waiting(rank, interface):
    user = INTERFACES[interface](rank)
    if rank.index == 1:
        interrupt(user.run)
    rank.barrier()
    if rank.index != 1:
        hears("rank 1 broke off its call", user.run)
    rank.barrier()


@pytest.mark.parametrize(
    ("interface", "place"),
    [
        ("normal", "collective.normal.Arena"),
        ("elastic", "collective.expanded.place"),
        ("low_latency", "collective.low_latency._Dispatch.pack"),
        ("low_latency", "collective.low_latency._Dispatch.unpack"),
    ],
)
@on_ranks(3)
def test_any_exception(rank, interface, place):
    user = INTERFACES[interface](rank)
    if rank.index == 1:
        with raising(place, KeyError), pytest.raises(KeyError):
            user.run()
        with pytest.raises(DeepEPError, match="broken off by KeyError"):
            user.run()
    else:
        hears("rank 1 broke off its call", user.run)
    rank.barrier()


@on_ranks(2)
def test_a_helper_thread_that_runs_out_of_memory(rank):
    user = INTERFACES["low_latency"](rank)
    if rank.index == 1:
        with raising("point_to_point._unpack", MemoryError), pytest.raises(MemoryError):
            user.run()
    else:
        hears("rank 1 ran out of memory", user.run)
    rank.barrier()


@on_ranks(3)
def test_with_masks_a_rank_that_breaks_off_is_masked_at_once(rank):
    buffer, step, start = make_buffer(rank, enable_shrink=True), Step(rank), time.monotonic()
    if rank.index == 1:
        with raising("collective.low_latency._Dispatch.pack", KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            step.run(buffer)
    else:
        step.run(buffer, without=[1])
        assert mask_of(rank, buffer) == {1} and time.monotonic() - start < 3 * AT_ONCE
    rank.barrier()


@on_ranks(2)
def test_old_notices_neither_fail_later_calls_nor_delay_new_ones(rank):
    buffer, step = make_buffer(rank), Step(rank)

    def fail():
        with raising("collective.low_latency._Dispatch.pack", KeyError), pytest.raises(KeyError):
            step.run(buffer)

    for _ in range(100):  # Rank 0 is not kept waiting, and so reads none of these notices.
        if rank.index == 1:
            fail()
        rank.barrier()
        clean(buffer)
    fail() if rank.index == 1 else hears("rank 1 broke off", lambda: step.run(buffer))
    rank.barrier()
    for call in (clean, step.run):
        time.sleep(LONG_WAIT * rank.index)
        call(buffer)


@on_ranks(3)
def test_a_rank_that_waits_only_for_a_healthy_one_names_the_one_at_fault(rank):
    buffer, step = make_buffer(rank), Step(rank)
    # Ranks 0 and 2 skip each other. The public masks need `enable_shrink`, with which no rank would fail.
    transport = buffer._endpoint.backend.low_latency.transport
    transport.masked = {2 - rank.index} - {1}
    if rank.index == 2:
        with raising("collective.low_latency._Dispatch.pack", KeyError), pytest.raises(KeyError):
            step.run(buffer)
    else:
        hears("rank 2 broke off", lambda: step.run(buffer, without=transport.masked), culprit=2)
    rank.barrier()


def die_in_a_large_transfer(rank, mode, direction):
    """Rank 1 is killed just after it has begun to send or receive 32 MiB, which is more than a socket holds."""
    tokens, hidden = 4096, 4096
    x = torch.ones(tokens, hidden, dtype=torch.bfloat16, device=rank.device)
    receiver = 0 if direction == "send" else 1
    indices = torch.full((tokens, 1), receiver if rank.index != receiver else -1, device=rank.device)
    buffer = make_buffer(rank, tokens, hidden, 1, 64 * MIB, enable_shrink=mode == "masks")
    start_transfer = getattr(dist.ProcessGroup, direction)

    def start_and_die(group, tensors, *arguments):
        is_large = tensors[0].nbytes > 8 * MIB
        time.sleep(0.5 * is_large)  # The peer is then ready.
        work = start_transfer(group, tensors, *arguments)
        if is_large:
            time.sleep(0.001 * (direction == "recv"))
            os.kill(os.getpid(), signal.SIGKILL)
        return work

    def call():
        if mode != "normal":
            return buffer.low_latency_dispatch(x, indices, tokens, 2, use_fp8=False)
        per_rank, _, per_expert, membership, _ = buffer.get_dispatch_layout(indices, 2)
        return buffer.dispatch(x, None, per_rank, None, membership, per_expert)

    if rank.index == 1:
        with mock.patch.object(dist.ProcessGroup, direction, start_and_die):
            call()
        pytest.fail("this rank should have been killed")
    start = time.monotonic()
    if mode == "masks":
        call()
        assert mask_of(rank, buffer) == {1}
    else:
        with pytest.raises(PeerTimeoutError, match="lost the connection to rank 1"):
            call()
    assert time.monotonic() - start < 3 * AT_ONCE


@pytest.mark.platforms("collective_cpu")
@pytest.mark.parametrize(
    ("mode", "direction"), [("normal", "send"), ("normal", "recv"), ("low_latency", "send"), ("masks", "send")]
)
def test_a_rank_that_is_killed_during_a_large_transfer(platform, mode, direction):
    with Pool(2) as pool:
        pool.run(die_in_a_large_transfer, 2, platform, may_exit=[1], mode=mode, direction=direction)
