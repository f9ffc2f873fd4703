"""What `deep-ep bench` prints and draws, and what it refuses."""

import dataclasses
import functools
import re
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch

from deep_ep import cli
from deep_ep.tools.bench import machine, text
from deep_ep.tools.bench.batch import BatchShape
from deep_ep.tools.bench.results import Figure, Results, Table
from tests.bench.runs import SMALL, Outcome, bench
from tests.installed.test_demo import BACKEND, TORCHRUN, run

NORMAL, LOW_LATENCY = (
    ["dispatch", "dispatch, FP8", "dispatch, cached", "combine"],
    ["dispatch", "dispatch, FP8", "combine"],
)
ONE_TABLE = "--mode normal --interface buffer"


def test_by_default_it_times_both_modes_of_both_interfaces(world):
    outcome = bench(world, "--json", ranks=3)
    results = outcome.json
    assert (results["version"], results["backend"], results["ranks"]) == (1, BACKEND, 3)
    assert {table["title"]: [figure["operation"] for figure in table["figures"]] for table in results["tables"]} == {
        "normal, Buffer": NORMAL,
        "normal, ElasticBuffer, compact": NORMAL,
        "normal, ElasticBuffer, expanded": NORMAL,
        "low-latency, Buffer": LOW_LATENCY,
        "low-latency, ElasticBuffer, expanded": LOW_LATENCY,
    }
    assert re.findall(r"\[(\d+)/18\]", outcome.err) == [str(step + 1) for step in range(18)]


@pytest.mark.parametrize(
    ("interface", "titles"),
    [
        ("EPBuffer", ["normal, EPBuffer, compact", "normal, EPBuffer, expanded", "low-latency, EPBuffer, expanded"]),
        ("HybridEPBuffer", ["normal, HybridEPBuffer", "low-latency, HybridEPBuffer"]),
    ],
)
def test_the_other_interfaces_are_timed_when_asked_for(world, interface, titles):
    assert [table["title"] for table in bench(world, f"--json --interface {interface}").json["tables"]] == titles


def test_bandwidth_and_floor_count_the_right_bytes(world):
    """With every expert chosen, each rank gets all 48 tokens: once, or for each of its 2 experts."""
    results = bench(world, "--json --experts 4 --topk 4").json
    for table in results["tables"]:
        for figure in table["figures"]:
            row = 256 + 2 * 4 if figure["operation"] == "dispatch, FP8" else 512
            received = 48 * (2 if table["layout"] == "expanded" else 1) * row
            own = 24 * (512 if table["title"] == "low-latency, Buffer" else row)
            floor_us = results["ranks_per_device"] * (own + received) / results["copy_gb_per_s"] / 1e3
            assert figure["gb_per_s"] == pytest.approx(received / figure["us"] / 1e3)
            assert figure["floor_us"] == pytest.approx(floor_us)
            assert figure["share_of_copy_limit"] == pytest.approx(floor_us / figure["us"])


def test_the_text_has_a_row_for_each_call(world):
    outcome = bench(world, "--mode Low_Latency --interface ElasticBuffer --routing SKEWED")
    title, table, about, *_ = outcome.out.split("\n\n")
    heading, columns, *rows = table.splitlines()
    assert outcome.status == 0 and re.fullmatch(rf"deep-ep .*: 2 ranks on .*, {BACKEND} backend", title)
    assert heading.endswith("expanded: 24 tokens per rank, hidden 256, top-3 of 12 experts, skewed")
    assert re.search(r"time .*GB/s +of limit +baseline +speed-up$", columns) and "all_to_all_single" in about
    assert [re.fullmatch(r"  (.+?)  +\d.* [um]?s .* \d+% .* \d+\.\d\d", row)[1] for row in rows] == LOW_LATENCY


@pytest.mark.parametrize(
    ("device", "mode", "operations", "expected"),
    [
        ("a GPU", "normal", NORMAL, ["-", "-", "42 us", "43 us"]),
        ("a GPU", "low-latency", LOW_LATENCY, ["40 us", "41 us", "42 us"]),
        ("CPU", "normal", NORMAL, [None] * 4),
    ],
)
def test_the_text_has_the_host_time_of_each_call_that_does_not_wait(device, mode, operations, expected):
    figures = [Figure(name, None, 900, 40 + index, 3, 1, 1, 1, 1) for index, name in enumerate(operations)]
    table = Table(mode, mode, "Buffer", "compact", BatchShape(24, 256, 3, 12, "uniform"), figures, None)
    results = Results("1", "2", "cuda", device, 2, 1, "gloo", 1, [], [table])
    _, columns, *rows = text.as_text(results).split("\n\n")[1].splitlines()
    cells = [dict(zip(re.split("  +", columns), re.split("  +", row.strip()), strict=False)) for row in rows]
    assert [row.get("host") for row in cells] == expected


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, ""),
        (2, "--experts 64 --topk 32 --routing skewed"),
        (3, "--tokens 1 --experts 3 --topk 1 --routing skewed"),  # Some rank receives nothing.
    ],
)
def test_other_shapes_pass_their_checks(world, ranks, words):
    assert len(bench(world, f"--json {words}", ranks=ranks).json["tables"]) == 5


def test_it_says_why_fp8_is_left_out(world):
    results = bench(world, "--json --hidden 72").json
    assert not any("FP8" in figure["operation"] for table in results["tables"] for figure in table["figures"])
    assert "multiple of 128" in results["notes"][-1]


def test_it_draws_both_formats_and_replaces_only_its_own(world, tmp_path):
    pytest.importorskip("matplotlib")
    for name in ("a.PNG", "a.PNG", "a.svg", "a.svg"):
        assert bench(world, ONE_TABLE, "--plot", tmp_path / name).status == 0
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert all(f"<!-- {label} -->" in (tmp_path / "a.svg").read_text() for label in [*NORMAL, "copy limit"])

    (tmp_path / "photo.png").write_bytes(b"precious")
    for name, message in (
        ("photo.png", "is not such a plot"),
        ("a.gif", ".png or .svg"),
        ("no/a.png", "not a folder"),
    ):
        outcome = bench(world, "--plot", tmp_path / name)
        assert outcome.status == 2 and message in outcome.err and outcome.err.count("\n") == 1
    assert (tmp_path / "photo.png").read_bytes() == b"precious"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--experts 7", "--experts is 7; it must be a multiple of the number of ranks, 2"),
        ("--topk 13", "--topk is 13; it must be 1 to 12"),
        ("--hidden 100", "hidden size 100"),
        ("--tokens 99999999999", "--tokens is 99999999999"),
        ("--tokens 5000000 --hidden 65536", "lower --tokens, --hidden or --ranks"),
        ("--sms 100000", "--sms"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_does(world, words, message):
    outcome = bench(world, words)
    assert outcome.status == 2 and message in outcome.err and outcome.err.count("\n") == 1


@pytest.mark.parametrize("words", ["--tokens 0", "--hidden 4k", "--sms 4,x", "--seconds -1", "--mode fast"])
def test_a_bad_value_is_named(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", *words.split()])
    assert f"argument {words.split()[0]}: " in capsys.readouterr().err


def share_a_gpu_without_mps(patch, rank):
    survey = machine.survey
    patch.setattr(machine.Machine, "on_gpu", True)
    patch.setattr(machine, "survey", lambda: dataclasses.replace(survey(), device_ids=["one"] * 2, time_sliced=True))


def test_it_says_when_ranks_share_a_gpu(world):
    out = " ".join(bench(world, ONE_TABLE, prepare=share_a_gpu_without_mps).out.split())
    assert "2 ranks share a GPU" in out and "nothing of NVLink" in out and "start MPS" in out
    assert torch.cuda.is_available() or "share a GPU" not in bench(world, ONE_TABLE).out


def test_under_torchrun_it_joins_the_job(tmp_path):
    command = [*TORCHRUN, "-m", "deep_ep", "bench", *f"{SMALL} {ONE_TABLE} --json".split()]
    result = run(tmp_path, *command, GLOO_SOCKET_IFNAME="lo")
    assert Outcome(result.returncode, result.stdout, result.stderr).json["ranks"] == 2


def test_local_ranks_refuse_in_one_line(tmp_path):
    result = run(tmp_path, sys.executable, "-m", "deep_ep", "bench", "--ranks", "4", "--experts", "7")
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "--experts is 7" in result.stderr


def test_ctrl_c_ends_all_ranks():
    command = [sys.executable, "-m", "deep_ep", "bench", *SMALL.split(), "--seconds", "100"]
    # A job in the background inherits a setting that ignores SIGINT.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        assert any("measuring" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        start, rest = time.monotonic(), process.stderr.read()  # The read ends when no rank holds the pipe open.
    assert (process.returncode, rest) == (130, "deep-ep: interrupted\n") and time.monotonic() - start < 20
