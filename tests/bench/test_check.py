"""`deep-ep check` passes where all is well, and its file says what went wrong where it is not."""

import json

import pytest
import torch

from deep_ep import DeepEPError, HybridEPBuffer
from deep_ep._plan.balancing import BalancingCalls
from deep_ep.tools.bench.callers import SUITES
from deep_ep.tools.check import run as steps
from tests.bench.runs import run_here
from tests.installed.test_demo import BACKEND, TORCHRUN, run

SMALL = ["--seconds=0.001", "--tokens=8", "--hidden=128"]


def check(world, file, prepare=None):
    first, *others = world(run_here, 2, arguments=[*SMALL, f"--output={file}"], prepare=prepare, command="check")
    assert all(outcome == (first.status, "", "") for outcome in others)
    return first


def outcomes(file):
    return {(step["backend"], step["name"]): step["outcome"] for step in json.loads(file.read_text())["steps"]}


def test_under_torchrun(tmp_path):
    result = run(tmp_path, *TORCHRUN, "--nproc-per-node=2", "-m", "deep_ep", "check", *SMALL, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stdout + result.stderr
    first, *_, last = result.stdout.splitlines()
    assert first.startswith(f"Rank 0 writes {tmp_path}/deep-ep-check.json on ") and last.startswith(
        f"OK: {BACKEND} on "
    )
    record, found = json.loads((file := tmp_path / "deep-ep-check.json").read_text()), outcomes(file)
    assert (record["format"], record["version"], record["passed"]) == ("deep-ep check", 1, True)
    assert record["finished"] and record["options"] == {"seconds": 0.001, "tokens": 8, "hidden": 128}
    (host,) = record["hosts"].values()
    assert (host["ranks"], host["variables"]["GLOO_SOCKET_IFNAME"]) == ([0, 1], "lo") and "features" in host["doctor"]
    assert [outcome for (backend, _), outcome in found.items() if backend == BACKEND] == ["ok"] * (len(SUITES) + 3)
    assert found["cuda", "start"] == ("ok" if torch.cuda.is_available() else "unavailable")
    assert (record["bench"]["backend"], len(record["bench"]["tables"])) == (BACKEND, len(SUITES))


def only_hybrid(patch, rank):
    patch.setenv("DEEP_EP_BACKEND", "collective")
    patch.setattr(steps, "SUITES", [suite for suite in SUITES if suite.interface == "hybrid"])


def with_wrong_results(patch, rank):
    """Rank 1 gets one stale sum, late in the soak of one suite. A copy's gradient never reaches its expert."""
    only_hybrid(patch, rank)
    combine, calls = HybridEPBuffer.combine_with_unpermute, []

    def stale(*arguments, **keywords):
        calls.append(result := combine(*arguments, **keywords))
        return (calls[0][0][: len(result[0])], None) if len(calls) == 6 and rank.index == 1 else result

    patch.setattr(HybridEPBuffer, "combine_with_unpermute", stale)
    patch.setattr(BalancingCalls, "add_gradients", lambda *_: None)


def test_wrong_results_are_named_and_the_other_steps_run(world, tmp_path):
    outcome = check(world, file := tmp_path / "record", with_wrong_results)
    assert outcome.status == 1 and outcome.out.endswith("FAILED in 2 of 5 steps\n")
    assert "failed: wrong result on rank 1 (normal, HybridEPBuffer: combine)" in outcome.out
    assert "the experts' gradient differs" in outcome.out
    assert list(outcomes(file).values()) == ["ok", "failed", "ok", "failed", "ok"]
    assert not json.loads(file.read_text())["passed"]


def with_an_error(patch, rank):
    only_hybrid(patch, rank)

    def fail(*_):
        raise DeepEPError("the NIC is gone")

    patch.setattr(steps, "check_layer", fail)


def test_the_file_names_the_step_that_ended_the_job(world, tmp_path):
    world(run_here, 2, arguments=[*SMALL, f"--output={tmp_path / 'record'}"], prepare=with_an_error, command="check")
    record = json.loads((tmp_path / "record").read_text())
    assert not record["finished"] and record["steps"][-1]["detail"] == "DeepEPError: the NIC is gone"


def demanding_cuda(patch, rank):
    patch.setenv("DEEP_EP_BACKEND", "cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the backend must be unavailable")
def test_a_demanded_backend_that_cannot_start_fails_and_only_a_record_is_replaced(world, tmp_path):
    for _ in range(2):
        outcome = check(world, file := tmp_path / "record", demanding_cuda)
        assert outcome.status == 1 and "unavailable: the cuda backend cannot be used" in outcome.out
    file.write_text("{}")
    for path, message in ((file, "exists, and is not from deep-ep check"), (tmp_path / "no/folder", "cannot write")):
        outcome = check(world, path, demanding_cuda)
        assert (outcome.status, outcome.out) == (2, "") and message in outcome.err
    assert file.read_text() == "{}"


def as_a_node_with_its_own_variables(patch, rank):
    only_hybrid(patch, rank)
    patch.setenv("LOCAL_RANK", "0")
    patch.setenv("NCCL_DEBUG", ["WARN", "INFO"][rank.index])


def test_each_node_prints_the_verdict_and_has_its_variables_recorded(world, tmp_path):
    arguments = [*SMALL, f"--output={tmp_path / 'record'}"]
    for outcome in world(run_here, 2, arguments=arguments, prepare=as_a_node_with_its_own_variables, command="check"):
        assert outcome.out.splitlines()[-1].startswith("OK: collective on ")
    hosts = json.loads((tmp_path / "record").read_text())["hosts"].values()
    assert [(host["ranks"], host["variables"]["NCCL_DEBUG"]) for host in hosts] == [([0], "WARN"), ([1], "INFO")]


def with_more_on_rank_1(rank, command, arguments, more):
    return run_here(rank, [*arguments, *[more] * (rank.index == 1)], None, command)


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        ("check", "--tokens=9", "--tokens: it is 8 on rank 0 and 9 on rank 1"),
        ("bench", "--tokens=9", "--tokens: it is 8 on rank 0 and 9 on rank 1"),
        ("bench", "--routing=skewed", "--routing: it is uniform on rank 0 and skewed on rank 1"),
        ("bench", "--mode=normal", "--mode or --interface"),
    ],
)
def test_nodes_with_different_options_are_refused(world, command, more, message):
    first, second = world(with_more_on_rank_1, 2, command=command, arguments=SMALL, more=more)
    assert (first.status, second.status, first.out) == (2, 2, "") and f"ranks disagree on {message}" in first.err


@pytest.mark.parametrize(("option", "status"), [("--hidden=100", 2), ("--tokens=1000000000", 1)])
def test_a_size_that_cannot_be_timed_does_not_pass(world, tmp_path, option, status):
    arguments = [*SMALL, option, f"--output={tmp_path / 'record'}"]
    outcome, _ = world(run_here, 2, arguments=arguments, prepare=only_hybrid, command="check")
    assert outcome.status == status and option.partition("=")[2] in outcome.out + outcome.err
