"""The command, on good folders and bad."""

import json
import os
import re
import shutil
import struct
import sys

import numpy as np
import pytest

from deep_ep.tracing import format, ring
from tests.installed.test_demo import run
from tests.tracing.reports import findings, report, simulate


def test_two_runs_of_the_demo_into_one_folder(tmp_path):
    def demo(mode):
        result = run(tmp_path, sys.executable, "-m", "deep_ep", "demo", "--ranks=2", mode, DEEP_EP_TRACE="traces")
        assert result.returncode == 0, result.stderr
        return {path: path.read_bytes() for path in (tmp_path / "traces").iterdir()}

    first, both = demo("--mode=normal"), demo("--mode=low-latency")
    assert (len(first), len(both)) == (2, 4) and first.items() < both.items()
    status, out, err = report(tmp_path / "traces")
    assert (status, err) == (0, "") and out.count("2 ranks on") == 2
    assert out.index("\ncombine, 6 calls") < out.index("\nlow_latency_dispatch, 6 calls")


def test_a_program_that_just_ends_closes_its_file(tmp_path):
    program = """
import torch, torch.distributed as dist, deep_ep
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
buffer = deep_ep.ElasticBuffer(dist.group.WORLD, backend="collective")
buffer.dispatch(torch.ones(4, 8), torch.zeros(4, 1).long(), None, None, 1, 4)
"""
    assert run(tmp_path, sys.executable, "-c", program, DEEP_EP_TRACE=".", GLOO_SOCKET_IFNAME="lo").returncode == 0
    status, out, err = report(tmp_path)
    assert (status, err) == (0, "") and "compact dispatch, 1 call\n" in out


def test_the_figures_do_not_depend_on_the_clocks(tmp_path):
    for same_clocks in (True, False):
        simulate(tmp_path, calls=600, same_clocks=same_clocks)
        figures = findings(tmp_path)["operations"]["cached dispatch"]
        assert figures["transfer_us"] == pytest.approx(50, abs=0.2) and figures["waited_for"] == 2
        assert figures["waiting_us"] == pytest.approx(2000 / 3 * 3 / 4, rel=0.01)
        assert figures["period"]["medians_us"] == pytest.approx([2050, 51, 51], rel=0.01)
        assert figures["stragglers"][0]["late_by_us"] == pytest.approx(2000 / 3, rel=0.01)
        assert figures["sent_bytes"]["3"] == [4000] * 4 and figures["tokens"]["3"] == 16


def test_perfetto_lines_the_clocks_up(tmp_path):
    simulate(tmp_path, calls=3000)
    assert report(tmp_path, "--perfetto", tmp_path / "out.json")[0] == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    transfers = [event for event in events if event["name"] == "cached dispatch"]
    ends = np.array([event["ts"] + event["dur"] for event in transfers]).reshape(4, 3000)
    assert np.ptp(ends, axis=0).max() < 10  # The clocks drift by 100 us meanwhile.
    long_waits = [event for event in events if event["name"].endswith("waiting") and event["dur"] > 1000]
    assert len(long_waits) == 3000 and {event["args"]["waited_for"] for event in long_waits} == {2}


def damage(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


RECORD = ring.record_type(4).itemsize
FLAWS = {
    "cut": (lambda path: os.truncate(path, path.stat().st_size - 30 * RECORD - 5), "cut short after 30 records"),
    "cut_between": (lambda path: os.truncate(path, path.stat().st_size - 30 * RECORD), "was not closed"),
    "cut_header": (lambda path: os.truncate(path, 40), "cut short or damaged in its first line"),
    "empty": (lambda path: os.truncate(path, 0), "cut short or damaged in its first line"),
    "missing": (lambda path: path.unlink(), "missing from rank 1 of 4"),
    "shifted": (lambda path: damage(path, b"\n", b"\nabcd"), "damaged after 0 records"),
    "foreign": (lambda path: path.write_bytes(b"\x89PNG\r\n"), "not a deep-ep trace"),
    "newer": (lambda path: damage(path, b'"version": 2', b'"version": 3'), "format 3, and this deep-ep reads up to 2"),
    "no_rank": (lambda path: damage(path, b'"rank": 1', b'"rank": 4'), "rank 4 out of 4"),
    "bad_field": (lambda path: damage(path, b'"rank": 1', b'"rank": "1"'), "no valid 'rank'"),
    "copied": (lambda path: shutil.copy(path, path.with_name("z")), "z: it is a copy of group1.trace"),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_one_bad_file_gives_a_warning_and_a_report_on_the_rest(tmp_path, flaw):
    poison, warning = FLAWS[flaw]
    poison(simulate(tmp_path)[1])
    status, out, err = report(tmp_path, "--html", tmp_path / "out.html", "--perfetto", tmp_path / "out.json")
    assert status == 0 and "deep-ep: warning: " in err and warning in err
    assert "60 calls" in out and "for rank 2, which spends" in out and "repeats every 3 calls" in out


def test_the_straggler_is_found_without_its_own_file(tmp_path):
    simulate(tmp_path)[2].unlink()
    assert "a call for rank 2. " in findings(tmp_path)["conclusion"]


def test_a_few_long_waits_make_no_straggler(tmp_path):
    simulate(tmp_path, calls=15)
    assert findings(tmp_path)["operations"]["cached dispatch"]["stragglers"] == []


def test_a_group_that_was_idle_is_left_out(tmp_path):
    simulate(tmp_path)
    idle = format.Header("idle", 1, 0, 2, "cuda", 0, 0, "host", "", "2026-01-01T00:00:00")
    (tmp_path / "idle").write_bytes(idle.encode() + format.marker(2, format.CLOSED).tobytes())
    assert findings(tmp_path)["ranks"] == 4 and report(tmp_path)[2] == ""


@pytest.mark.parametrize("calls", [0, 1, 13])
@pytest.mark.parametrize("ranks", [1, 2])
def test_very_small_runs(tmp_path, ranks, calls):
    paths = simulate(tmp_path, ranks, calls=13, late=0)
    for path in paths:
        os.truncate(path, path.stat().st_size - (14 - calls) * ring.record_type(ranks).itemsize)
    assert report(tmp_path, "--html", tmp_path / "out.html", "--perfetto", tmp_path / "out.json")[0] == 0
    assert (findings(tmp_path)["conclusion"] == "No call was completed.") == (calls == 0)


def refusal(*arguments):
    status, out, err = report(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    return err


def test_folders_without_a_trace(tmp_path):
    assert "has no traces; run the job with DEEP_EP_TRACE" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "nowhere")
    (path,) = simulate(tmp_path, ranks=1, late=0)
    assert "is not a folder" in refusal(path)
    FLAWS["newer"][0](path)
    assert "format 3, and this deep-ep reads up to 2; upgrade deep-ep" in refusal(tmp_path)
    FLAWS["foreign"][0](path)
    assert "group0.trace: it is not a deep-ep trace" in refusal(tmp_path)


@pytest.mark.parametrize("flag", ["--html", "--perfetto"])
def test_only_an_earlier_report_is_replaced(tmp_path, flag):
    path = simulate(tmp_path)[0]
    before = path.read_bytes()
    assert "exists, and is not such a report" in refusal(tmp_path, flag, path) and path.read_bytes() == before
    assert "No such file or directory" in refusal(tmp_path, flag, tmp_path / "nowhere/out")
    assert [report(tmp_path, flag, tmp_path / "out")[0] for _ in range(2)] == [0, 0]


def test_names_cannot_steer_the_terminal(tmp_path):
    simulate(tmp_path, host="a\x1b[2Jb", label="c\nd\ud800")
    assert report(tmp_path)[1].startswith(r"c\nd\ud800: 4 ranks on a\x1b[2Jb, ")


def test_format_1_stays_readable(tmp_path):
    """The file is spelled out here byte by byte, so that no change to the package can change it."""
    header = (
        '{"format": "deep-ep trace", "version": 1, "group": "g", "buffer": 1, "part": 0, "ranks": 2, '
        '"backend": "cuda", "rank": 1, "job_rank": 9, "host": "h", "label": "l", "created": "2026-01-01T00:00:00"}\n'
    )
    record = struct.pack("<5q2I2f6I", 1000, 5000, 2000, 9000, 7, 3, 10, 0, 1500, 4, 16, 528, 0, 4, 22)
    (tmp_path / "old").write_bytes(header.encode() + record + struct.pack("<fIfI", 1500, 5, 0, 6))
    assert format.read_header(tmp_path / "old").job_rank == 9
    figures = findings(tmp_path)["operations"]["low_latency_dispatch"]
    assert (figures["latency_us"]["median"], figures["waiting_us"], figures["waited_for"]) == (5, 1.5, 0)
    assert figures["sent_bytes"] == {"1": [5 * 528, 6 * 528]} and figures["experts"]["busiest_over_mean"] == 10 / 5.5


def test_64_ranks_of_20000_calls(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    simulate(folder, ranks=64, calls=20_000, late=41)
    program = """
import sys, time, deep_ep.cli
start = time.process_time()
deep_ep.cli.main(sys.argv[1:])
print(f"Seconds: {time.process_time() - start:.0f}", open("/proc/self/status").read())
"""
    result = run(tmp_path, sys.executable, "-c", program, "report", folder, "--html")
    shutil.rmtree(folder)
    assert "for rank 41, which spends" in result.stdout and "repeats every 3 calls" in result.stdout
    seconds, kilobytes = (int(re.search(rf"{name}:\s*(\d+)", result.stdout)[1]) for name in ("Seconds", "VmHWM"))
    assert result.stderr.count("deep-ep: read ") == 64 and seconds < 10 and kilobytes < 1e6
