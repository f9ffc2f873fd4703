"""In the traces of real runs, the report finds the problem that the test introduced, and no other."""

import os
import signal
import time

import numpy as np
import pytest

import deep_ep
from tests.cases import Case
from tests.faults.test_every_interface import INTERFACES
from tests.low_latency_cases import Step, make_buffer
from tests.pool import Pool, needs_overlap, on_ranks
from tests.tracing.reports import findings, report
from tests.tracing.test_records import eventually, own_calls

pytestmark = pytest.mark.platforms("collective_cpu", "native", "nvshmem_2x2")
WORK, DELAY = 0.02, 0.08  # These are long because ranks that share a GPU, or two cores, are slow.


@pytest.mark.parametrize("plant", ["nothing", "straggler", "period", "hot_expert"])
@pytest.mark.parametrize("interface", ["normal", "low_latency"])
@on_ranks(3, exactly=True)
def test_what_is_planted_is_found(rank, interface, plant, tmp_path):
    user = INTERFACES[interface](rank)
    if plant == "hot_expert":
        user.prepare(Case(tokens=40, hidden=128, topk=1, routing="expert_zero"))
    user.run()
    with deep_ep.trace(tmp_path):
        for call in range(25):
            rank.barrier()
            late = {"straggler": 1, "period": None if call % 3 else call // 3 % 3}.get(plant)
            time.sleep(WORK + DELAY * (rank.index == late))
            user.combine(user.dispatch())
            user.buffer.check()
    rank.barrier()
    if rank.index != 0:
        return

    run = findings(tmp_path)
    dispatch, combine = run["operations"].values()
    stragglers, period, hot = dispatch["stragglers"], dispatch["period"], dispatch["experts"]["hot"]
    assert dispatch["calls"] == combine["calls"] == 25 and run["hang"] is None
    assert bool(hot) == (plant == "hot_expert") and bool(period) == (plant == "period"), report(tmp_path)[1]
    if plant == "nothing":
        assert run["conclusion"].startswith("There is no straggler, period or hot expert"), report(tmp_path)[1]
    elif plant == "straggler":
        assert [each["rank"] for each in stragglers] == [1] == [dispatch["waited_for"]]
        assert stragglers[0]["late_by_us"] == pytest.approx(DELAY * 1e6, rel=0.3)
        assert "for rank 1, which spends" in run["conclusion"]
    elif plant == "period":
        assert period["calls"] == 3 and not stragglers and "repeats every 3 calls" in run["conclusion"]
    else:
        assert (hot["expert"], hot["rank"], hot["times_the_mean"]) == (0, 0, 12) and "xpert 0 " in run["conclusion"]


@pytest.mark.parametrize("interface", ["normal", "low_latency", "elastic"])
@on_ranks(3, exactly=True)
def test_a_hang_is_explained_while_it_lasts(rank, interface, tmp_path):
    INTERFACES[interface](rank).run()
    with deep_ep.trace(tmp_path):
        user = INTERFACES[interface](rank)
        user.run()
        if rank.index == 1:
            eventually(lambda: "hangs on ranks 0, 2" in report(tmp_path)[1])
            run, text = findings(tmp_path), report(tmp_path)[1]
        user.run()
    if rank.index == 1:
        assert [call["state"] for call in run["hang"]["last_calls"]] == ["waiting", "completed", "waiting"]
        assert "hangs on ranks 0, 2, because rank 1 never made that call" in run["conclusion"]
        assert "each rank's last call" in text and run["hang"]["last_calls"][1]["operation"].endswith("combine")
    rank.barrier()
    assert findings(tmp_path)["hang"] is None


@pytest.mark.parametrize("interface", ["normal", "low_latency"])
@on_ranks(3, exactly=True)
def test_different_calls_are_shown(rank, interface, tmp_path):
    user = INTERFACES[interface](rank)
    with pytest.raises(deep_ep.MismatchError), deep_ep.trace(tmp_path):
        handle = user.dispatch()
        user.combine(handle) if rank.index == 2 else user.dispatch()
        user.buffer.check()
    rank.barrier()
    assert (
        findings(tmp_path)["conclusion"]
        .replace("low_latency_", "")
        .startswith("Ranks made different calls: rank 2 called combine in place of dispatch #")
    )


def be_killed(rank, folder):
    INTERFACES["normal"](rank).run()
    os.environ["DEEP_EP_TRACE"] = str(folder)
    user = INTERFACES["normal"](rank, timeout=2)
    user.run()
    time.sleep(0.5)
    if rank.index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(deep_ep.PeerTimeoutError):
        user.run()
    user.buffer.destroy()


@pytest.mark.platforms("collective_cpu", "native")
def test_a_rank_that_was_killed(platform, tmp_path):
    with Pool(3) as pool:
        pool.run(be_killed, 3, platform, may_exit=[1], folder=tmp_path)
    _, text, warnings = report(tmp_path)
    assert "failed on ranks 0, 2, because rank 1 never made that call. The file of rank 1 was not closed" in text
    assert "rank1-" in warnings and "was not closed" in warnings


@pytest.mark.platforms("native", "nvshmem_2x2")
@needs_overlap(4)
@on_ranks(4)
def test_uneven_batches_alone_make_no_cycle(rank, tmp_path):
    step = Step(rank, Case(tokens=(256, 16, 16, 16), hidden=7168, topk=8, local_experts=8), capacity=256)
    buffer = make_buffer(rank, 256, 7168, 8, allow_nvlink_for_low_latency_mode=False)
    sent, back = step.dispatch_arguments(), step.combine_arguments()
    with deep_ep.trace(tmp_path):
        for _ in range(3000):
            x = buffer.low_latency_combine(**back, handle=buffer.low_latency_dispatch(**sent)[2])[0]
    step.check_combined(x)
    calls = own_calls(rank, tmp_path)
    for latencies in (calls["end_ns"] - calls["start_ns"]).sum(1).reshape(3000, 2).T:
        medians = np.concatenate([np.median(latencies.reshape(-1, modulus), 0) for modulus in (2, 3, 4)])
        print(f"rank {rank.index}: medians of {medians.min() / 1e3:.1f} to {medians.max() / 1e3:.1f} us")
        assert medians.max() < 1.1 * medians.min()
