"""After a construction has failed on some ranks, all ranks can meet and construct again."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

from deep_ep import MismatchError, PeerTimeoutError
from deep_ep._backends.point_to_point import PointToPoint
from deep_ep._bootstrap import group as bootstrap
from deep_ep._bootstrap import topology
from tests.cases import round_trip
from tests.faults.test_every_interface import fails_in_time, interrupt
from tests.pool import PEER_TIMEOUT, on_ranks

pytestmark = [pytest.mark.platforms("collective_cpu", "native"), pytest.mark.needs_gloo]
SHORT = 0.2


def construct(rank, timeout, attempt):
    buffer = rank.buffer(1 << 20 + attempt % 3, timeout=timeout)  # The size of an earlier attempt would not match.
    if timeout == PEER_TIMEOUT:
        round_trip(rank, buffer)


def gather(rank, timeout, attempt):
    values = topology.gather(PointToPoint(rank.group, timeout), "testing", [attempt, rank.index])
    assert values == [[attempt, each] for each in range(rank.size)]


def survey(rank, timeout, attempt):
    assert topology.survey_nodes(PointToPoint(rank.group, timeout)) == [0] * rank.size


@pytest.mark.parametrize("attempt", [construct, gather, survey])
@on_ranks(3)
def test_after_attempts_by_some_ranks(rank, attempt):
    numbers = itertools.count()
    for failures in ([{0}], [{1}, {1}, {1, 2}, {0}], [{0, 2}, {1}]):
        for present in failures:
            number = next(numbers)
            if rank.index in present:
                with pytest.raises(PeerTimeoutError) as caught:
                    attempt(rank, SHORT, number)
                assert set(caught.value.ranks) >= set(range(rank.size)) - present
            rank.barrier()
        attempt(rank, PEER_TIMEOUT, next(numbers))
    if rank.index == 2:
        interrupt(lambda: attempt(rank, PEER_TIMEOUT, next(numbers)))
    else:
        next(numbers)
    rank.barrier()
    attempt(rank, PEER_TIMEOUT, next(numbers))


@on_ranks(3)
def test_ctrl_c_in_a_step_is_told_to_the_peers(rank):
    if rank.index == 1:
        with mock.patch("deep_ep._runtime.endpoint.Endpoint.trace_to", side_effect=KeyboardInterrupt):
            fails_in_time(KeyboardInterrupt, None, rank.buffer, limit=3)
    else:
        assert fails_in_time(PeerTimeoutError, "rank 1 broke off", rank.buffer, limit=3).ranks == (1,)
    rank.barrier()
    round_trip(rank, rank.buffer())


@on_ranks(3)
def test_after_ctrl_c_at_random_moments(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    choices = random.Random(0)
    for _ in range(int(os.environ.get("DEEP_EP_TEST_CTRL_C_RUNS", 8))):
        start = time.monotonic()
        rank.buffer()
        duration, interrupted = time.monotonic() - start, choices.sample(range(rank.size), choices.randint(1, 3))
        timer = threading.Timer(random.uniform(0, duration), os.kill, (os.getpid(), signal.SIGINT))
        with contextlib.suppress(KeyboardInterrupt):
            if rank.index in interrupted:
                timer.start()
            with contextlib.suppress(PeerTimeoutError):
                rank.buffer(timeout=SHORT)
            if rank.index in interrupted:
                timer.join()
                time.sleep(SHORT)  # The signal arrives here at the latest.
        rank.barrier()
    round_trip(rank, rank.buffer())


@on_ranks(3)
def test_a_gather_is_one_exchange_and_uses_no_buffer_number(rank):
    p2p, before = PointToPoint(rank.group, PEER_TIMEOUT), bootstrap._last_number
    send, sent = dist.ProcessGroup.send, []

    def count(group, tensors, peer, tag):
        sent.append((peer, tensors[0].nbytes))
        return send(group, tensors, peer, tag)

    gather(rank, PEER_TIMEOUT, 0)
    with mock.patch.object(dist.ProcessGroup, "send", count):
        gather(rank, PEER_TIMEOUT, 1)
        survey(rank, PEER_TIMEOUT, 2)
    # A rank that a busy machine keeps waiting also sends heartbeats, which are far smaller.
    assert sorted(peer for peer, size in sent if size > 1000) == sorted(2 * p2p.peers)
    assert bootstrap._last_number == before


@on_ranks(2)
def test_a_version_that_sends_other_fields(rank):
    exchange = PointToPoint.gather

    def as_another_version(p2p, step, tag, fields):
        return exchange(p2p, step, tag, {"agreed": {**fields["agreed"], "the deep_ep version": "9.0"}, "new": 1})

    with mock.patch.object(PointToPoint, "gather", as_another_version if rank.index else exchange):
        for attempt in (construct, gather, survey):
            with pytest.raises(MismatchError, match=r"deep_ep version: .* and 9\.0 on rank 1"):
                attempt(rank, PEER_TIMEOUT, 0)
    construct(rank, PEER_TIMEOUT, 0)
