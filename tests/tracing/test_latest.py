"""When a job has been in trouble more than once, the report begins with the latest trouble."""

import numpy as np
import pytest

import deep_ep
from deep_ep._common.signature import Operation
from deep_ep.tracing import format, ring
from tests.faults.test_every_interface import INTERFACES
from tests.pool import on_ranks
from tests.tracing.reports import findings, report


@pytest.mark.platforms("collective_cpu", "native")
@pytest.mark.parametrize("interface", ["normal", "low_latency"])
@on_ranks(3, exactly=True)
def test_a_rank_misses_a_call_and_another_misses_one_on_the_next_buffer(rank, interface, tmp_path):
    INTERFACES[interface](rank).run()
    with deep_ep.trace(tmp_path):
        for absent in (1, 2):
            rank.barrier()
            user = INTERFACES[interface](rank, timeout=2)
            user.run()
            if rank.index != absent:
                with pytest.raises(deep_ep.PeerTimeoutError):
                    user.run()
        rank.barrier()
    rank.barrier()
    run = findings(tmp_path)
    assert run["conclusion"].endswith("failed on ranks 0, 1, because rank 2 never made that call."), run
    assert [(each["absent"], each["recovered"]) for each in run["earlier_hangs"]] == [([1], True)]


def write_story(folder, *calls, label="", day=1, without=()):
    """Writes the traces of three ranks, whose clocks differ. Each call is (buffer, call number, fates).

    `fates` has a letter for each rank: the call was (c)ompleted, (f)ailed, is still (w)aiting, or is (a)bsent.
    `without` lists the files to leave out, as (buffer, rank).
    """
    for buffer, rank in {(buffer, rank) for buffer, *_ in calls for rank in range(3)} - set(without):
        own = [(at, number, fates[rank]) for at, (b, number, fates) in enumerate(calls) if b == buffer]
        own = [call for call in own if call[2] != "a"]
        records = np.zeros(len(own), ring.record_type(3))
        for record, (at, number, fate) in zip(records, own, strict=True):
            start = 10**12 * (3 - rank) + 10**6 * at
            record["operation"], record["sequence"] = Operation.LOW_LATENCY_DISPATCH, number
            record["start_ns"][1], record["end_ns"][1], record["failed"] = (
                start,
                (start + 1000) * (fate != "w"),
                fate == "f",
            )
        is_waiting = any(fate == "w" for *_, fate in own)
        end = format.marker(3, format.STALLED, 5) if is_waiting else format.marker(3, format.CLOSED)
        header = format.Header("group", buffer, 0, 3, "cuda", rank, rank, "host", label, f"2026-01-0{day}T00:00:00")
        (folder / f"{label}{buffer}-{rank}.trace").write_bytes(header.encode() + records.tobytes() + end.tobytes())


STORIES = {
    "a new buffer": [(1, 1, "ccc"), (1, 2, "faf"), (2, 1, "ccc"), (2, 2, "wwa")],
    "no call succeeds": [(1, 1, "faf"), (2, 1, "wwa")],
    "the older buffer fails later": [(1, 1, "ccc"), (2, 1, "faf"), (1, 2, "ccc"), (1, 3, "wwa")],
    "a reset": [(1, 1, "ccc"), (1, 2, "faf"), (1, 1, "ccc"), (1, 2, "wwa")],
    "the buffer goes on": [(1, 1, "ccc"), (1, 2, "faf"), (1, 3, "ccc"), (1, 4, "wwa")],
    "each fails two calls": [(1, 1, "faf"), (1, 2, "faf"), (2, 1, "ffa"), (2, 2, "wwa")],
}


@pytest.mark.parametrize("story", STORIES)
def test_the_latest_trouble_is_the_conclusion(tmp_path, story):
    write_story(tmp_path, *STORIES[story])
    run = findings(tmp_path)
    assert run["conclusion"].endswith("on ranks 0, 1, because rank 2 never made that call.")
    assert run["hang"]["absent"] == [2] and [each["absent"] for each in run["earlier_hangs"]] == [[1]]
    status, text, _ = report(tmp_path, "--html", tmp_path / "page.html")
    assert status == 0 and "rank 1 never made that call" in text.partition("earlier trouble")[2]


def test_a_failure_that_the_job_got_over_is_not_the_conclusion(tmp_path):
    write_story(tmp_path, (1, 1, "ccc"), (1, 2, "faf"), *[(2, number, "ccc") for number in range(1, 20)])
    run = findings(tmp_path)
    assert run["conclusion"].startswith("There is no straggler") and "went on after an earlier" in run["conclusion"]
    assert run["hang"]["recovered"]


def test_a_rank_is_not_blamed_for_a_file_that_is_missing(tmp_path):
    write_story(tmp_path, (1, 1, "ccc"), (2, 1, "ccc"), (2, 2, "wwa"), without=[(2, 1)])
    assert findings(tmp_path)["hang"]["absent"] == [2] and "missing from rank 1" in report(tmp_path)[2]


@pytest.mark.parametrize(("calls", "closed", "absent"), [(3, True, [2]), (1500, False, [2]), (3, False, [1, 2])])
def test_a_rank_that_the_others_went_on_without_is_not_blamed(tmp_path, calls, closed, absent):
    """Rank 1 is masked, or its disk is full. But if only the last 3 ms are missing, it may have been killed."""
    write_story(tmp_path, (1, 1, "ccc"), *[(1, 2 + call, "cac") for call in range(calls)], (1, 2 + calls, "waa"))
    if not closed:
        (path := tmp_path / "1-1.trace").write_bytes(path.read_bytes()[: -ring.record_type(3).itemsize])
    assert findings(tmp_path)["hang"]["absent"] == absent


def test_runs_in_trouble_are_printed_first_and_the_latest_at_the_top(tmp_path):
    for day, (label, fates) in enumerate({"well": "ccc", "old": "faf", "new": "wwa", "newest": "ccc"}.items(), 1):
        write_story(tmp_path, (day, 1, fates), label=label, day=day)
    titles = [line.partition(":")[0] for line in report(tmp_path)[1].splitlines() if "3 ranks on" in line]
    assert titles == ["new", "old", "well", "newest"]
