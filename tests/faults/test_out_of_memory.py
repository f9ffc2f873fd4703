"""A rank that runs out of memory in a call, and lives on. Its peers hear at once, and why."""

import contextlib
from unittest import mock

import pytest
import torch

from deep_ep import DeepEPError, PeerTimeoutError
from tests import low_latency_cases
from tests.faults.test_every_interface import INTERFACES, fails_in_time, warmed_up
from tests.pool import PEER_TIMEOUT, on_ranks

pytestmark = pytest.mark.platforms("collective", "native", "nvshmem_2x2")


def ask_for_too_much(device):
    return lambda *_: torch.empty(1 << 60, dtype=torch.uint8, device=device)


@contextlib.contextmanager
def outputs_do_not_fit(rank):
    with contextlib.ExitStack() as stack:
        for name in (
            "_backends.native.low_latency.allocate",
            "_backends.collective.low_latency.allocate",
            "_backends.normal.OutputOptions.new_outputs",
            "_plan.low_latency.allocate",
        ):
            stack.enter_context(mock.patch(f"deep_ep.{name}", ask_for_too_much(rank.device)))
        yield


def peers_hear_at_once(rank, user, call, shortage):
    rank.barrier()
    if rank.index == 1:
        with shortage:
            fails_in_time(RuntimeError, "memory", call)
        fails_in_time(DeepEPError, "broken off|ran out of memory", user.buffer.check)
    else:
        error = fails_in_time(PeerTimeoutError, "rank 1 ran out of memory", lambda: (call(), user.buffer.check()))
        assert error.ranks == (1,)
    rank.barrier()


@pytest.mark.parametrize("step", ["dispatch", "combine"])
@pytest.mark.parametrize("interface", INTERFACES)
@on_ranks(3)
def test_outputs_that_do_not_fit(rank, interface, step):
    user = warmed_up(rank, interface, PEER_TIMEOUT)
    handle = user.dispatch()
    user.buffer.check()
    peers_hear_at_once(
        rank, user, user.dispatch if step == "dispatch" else lambda: user.combine(handle), outputs_do_not_fit(rank)
    )
    if interface == "low_latency":
        low_latency_cases.clean(user.buffer)
        user.run()
    INTERFACES[interface](rank).run()


@on_ranks(3)
def test_a_copy_of_the_input_that_does_not_fit(rank):
    user = warmed_up(rank, "normal", PEER_TIMEOUT)
    user.arguments["x"] = user.arguments["x"].T.contiguous().T
    shortage = mock.patch("deep_ep._plan.arguments.aligned_rows", ask_for_too_much(rank.device))
    peers_hear_at_once(rank, user, user.dispatch, shortage)


@pytest.mark.platforms("collective")
@on_ranks(3)
def test_a_workspace_that_does_not_fit(rank):
    """The collective backend allocates it on first use."""
    user = warmed_up(rank, "normal", PEER_TIMEOUT)
    shortage = mock.patch("deep_ep._backends.collective.workspace.Workspace.memory", ask_for_too_much(rank.device))
    peers_hear_at_once(rank, user, user.dispatch, shortage)


@on_ranks(2)
def test_with_masks_the_peers_do_not_fail_and_the_call_can_be_repeated(rank):
    buffer, step = low_latency_cases.make_buffer(rank, enable_shrink=True), low_latency_cases.Step(rank)
    if rank.index == 1:
        with outputs_do_not_fit(rank), pytest.raises(RuntimeError, match="memory"):
            step.dispatch(buffer)
    step.run(buffer)
