"""A rank that freezes is the only one to be masked or named, although it holds up the others at different calls.

DEEP_EP_TEST_FROZEN_RUNS sets how many runs each scenario gets. A run takes a little more than one time-out.
"""

import contextlib
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from deep_ep import PeerTimeoutError
from deep_ep._common.limits import MAX_TIMEOUTS
from tests import low_latency_cases
from tests.faults.test_every_interface import Elastic, LowLatency, Normal
from tests.low_latency_cases import Step, clean, make_buffer, mask_of
from tests.pool import PEER_TIMEOUT, on_ranks

RUNS = int(os.environ.get("DEEP_EP_TEST_FROZEN_RUNS", 2))
LIMIT = 2.0
MOST_PAUSE = 0.02
CALLS = 12

pytestmark = pytest.mark.platforms("collective", "native", "nvshmem_2x2")


class AllLowLatencyCalls(LowLatency):
    """Some calls have hooks, and some follow a clean. `choices` is seeded alike on all ranks."""

    choices = None

    def dispatch(self):
        if self.choices.random() < 0.25:
            clean(self.buffer)
        result = self.buffer.low_latency_dispatch(**self.arguments, return_recv_hook=self.choices.random() < 0.5)
        if (hook := result[4]) is not None:
            pause()
            hook()
        return result[2]


class Masking(AllLowLatencyCalls):
    def make_buffer(self, timeout):
        return low_latency_cases.make_buffer(self.rank, timeout=timeout, enable_shrink=True)


class Constructing(Normal):
    def dispatch(self):
        self.rank.buffer(timeout=LIMIT)

    def combine(self, handle):
        self.dispatch()


SCENARIOS = {
    "masks": Masking,
    "low_latency": AllLowLatencyCalls,
    "normal": Normal,
    "elastic": Elastic,
    "construction": Constructing,
}


def pause():
    time.sleep(random.SystemRandom().uniform(0, MOST_PAUSE))


@contextlib.contextmanager
def freezer(rank, frozen):
    """Gives one healthy rank a function that stops the `frozen` rank, and the others None.

    That rank goes on once all healthy ones have left the body.
    """
    processes, in_charge = [None] * rank.size, (frozen + 1) % rank.size
    dist.all_gather_object(processes, os.getpid(), rank.gloo_group)
    if rank.index != in_charge:
        yield None
        if rank.index != frozen:
            rank.gloo_group.send([torch.zeros(1)], in_charge, 0).wait()
    else:
        try:
            yield lambda: os.kill(processes[frozen], signal.SIGSTOP)
            for peer in set(range(rank.size)) - {frozen, in_charge}:
                rank.gloo_group.recv([torch.zeros(1)], peer, 0).wait()
        finally:
            os.kill(processes[frozen], signal.SIGCONT)
    rank.barrier()


def freeze_at_random(rank, scenario, seed):
    """Returns the frozen rank, and the ranks that this one has masked or named."""
    choices = random.Random(seed)
    frozen, first_call, delay = choices.randrange(rank.size), choices.randrange(4), choices.uniform(0, 2 * MOST_PAUSE)
    if seed == 0:
        Normal(rank).run() if scenario in ("normal", "construction") else Elastic(rank).run()  # Warm up.
        LowLatency(rank).run()
    user = SCENARIOS[scenario](rank, LIMIT)
    user.choices, handle = choices, None

    with freezer(rank, frozen) as freeze:
        timer, start = threading.Timer(delay, freeze or (lambda: None)), time.monotonic()
        try:
            for call in range(CALLS):
                if call == first_call:
                    timer.start()
                elif call == CALLS - 4:
                    timer.join()  # The other ranks cannot finish before the freeze, however slow the timer is.
                pause()
                if rank.index == frozen and time.monotonic() - start > LIMIT:
                    break  # It has been woken, and need not wait out a time-out of its own.
                handle = user.combine(handle) if call % 2 else user.dispatch()
            user.buffer.check()
            blamed = mask_of(rank, user.buffer) if scenario == "masks" else set()
        except PeerTimeoutError as error:
            blamed = set(error.ranks)
        finally:
            timer.cancel()
    with contextlib.suppress(PeerTimeoutError) if rank.index == frozen else contextlib.nullcontext():
        user.buffer.destroy()
    return frozen, blamed


def check_runs(pool, platform, scenario):
    wrong = []
    for seed in range(RUNS):
        results = pool.run(freeze_at_random, 4, platform, scenario=scenario, seed=seed)
        frozen = results[0][0]
        blamed = {rank: ranks for rank, (_, ranks) in enumerate(results) if rank != frozen}
        if any(ranks != {frozen} for ranks in blamed.values()):
            wrong.append(f"rank {frozen} froze, and the others blamed {blamed}")
    assert not wrong, "\n".join([f"{len(wrong)} of {RUNS} runs went wrong:", *wrong])


@pytest.mark.parametrize("scenario", ["masks", "low_latency", "normal", "elastic"])
def test_frozen_at_a_random_moment(pool, platform, scenario):
    check_runs(pool, platform, scenario)


@pytest.mark.needs_gloo
@pytest.mark.platforms("collective_cpu", "native")  # NVSHMEM's allocator waits for all ranks without a limit.
def test_frozen_during_construction(pool, platform):
    check_runs(pool, platform, "construction")


@pytest.mark.parametrize("masks", [True, False], ids=["masks", "naming"])
@on_ranks(4)
def test_a_rank_that_is_a_call_ahead_waits_for_one_that_is_held_up(rank, masks):
    """Rank 2 is absent from the second call. Rank 1 begins to wait for it later than the others wait for rank 1."""
    Step(rank).run(make_buffer(rank))
    buffer, arguments = make_buffer(rank, enable_shrink=masks, timeout=LIMIT), Step(rank).dispatch_arguments()
    rank.barrier()
    buffer.low_latency_dispatch(**arguments)

    def go_on():
        hook = buffer.low_latency_dispatch(**arguments, return_recv_hook=True)[4]
        if rank.index == 1:
            time.sleep(LIMIT / 4)
            hook()
        buffer.low_latency_dispatch(**arguments)
        buffer.check()

    if rank.index != 2 and masks:
        go_on()
        assert mask_of(rank, buffer) == {2}
    elif rank.index != 2:
        with pytest.raises(PeerTimeoutError) as caught:
            go_on()
        assert caught.value.ranks == (2,)
    rank.barrier()


@pytest.mark.platforms("collective_cpu")
@pytest.mark.parametrize("held_up", [False, True], ids=["sleeping", "held_up"])
@on_ranks(3)
def test_heartbeats_come_only_from_a_waiting_rank_and_do_not_count_for_ever(rank, held_up):
    """Rank 0 waits for rank 1, which sleeps, or waits for rank 2 on a buffer with a long time-out."""
    limit, arguments = 1.0, Step(rank).dispatch_arguments()
    patient, hasty = make_buffer(rank, timeout=PEER_TIMEOUT), make_buffer(rank, timeout=limit)
    if rank.index != 1:
        hook = hasty.low_latency_dispatch(**arguments, return_recv_hook=True)[4]
    rank.barrier()
    if rank.index == 0:
        patient.low_latency_dispatch(**arguments, return_recv_hook=True)
        start = time.monotonic()
        with pytest.raises(PeerTimeoutError, match="gave up on rank 1 "):
            hook()
        timeouts = (time.monotonic() - start) / limit
        assert MAX_TIMEOUTS <= timeouts < MAX_TIMEOUTS + 2 if held_up else 1 <= timeouts < MAX_TIMEOUTS
        for peer in (2,) if held_up else (1, 2):
            rank.group.send([torch.zeros(1)], peer, 0).wait()
    else:
        if rank.index == 2 or not held_up:
            rank.group.recv([torch.zeros(1)], 0, 0).wait()
        patient.low_latency_dispatch(**arguments)
    rank.barrier()


@on_ranks(4, exactly=True)
def test_cleans_that_follow_each_other_name_only_the_absent_rank(rank):
    """The first rank to give up on one clean arrives at the next while its peers are still waiting in the first."""
    LowLatency(rank).run()
    buffer = LowLatency(rank, LIMIT).buffer
    if rank.index != 3:
        time.sleep(0.3 * rank.index)
        for _ in range(2):
            with pytest.raises(PeerTimeoutError) as caught:
                clean(buffer)
                buffer.check()
            assert caught.value.ranks == (3,)
    rank.barrier()
    clean(buffer)
    Step(rank).run(buffer)
