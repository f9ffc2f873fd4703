"""The demo, as installed, run from outside the checkout."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest
import torch

import deep_ep

BACKEND = "cuda" if torch.cuda.is_available() else "collective"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run(folder, *command, **environment):
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=200
    )


def assert_passed(result, ranks):
    assert result.returncode == 0, result.stderr
    assert re.search(rf"ranks +{ranks},.*\nbackend +{BACKEND}\nerror +\d.*\ntime +\d.* ms .*\nOK\n", result.stdout)


def test_the_command_runs_three_ranks(tmp_path):
    assert_passed(run(tmp_path, os.path.join(sysconfig.get_path("scripts"), "deep-ep"), "demo", "--ranks", "3"), 3)


def test_low_latency_mode(tmp_path):
    assert_passed(run(tmp_path, sys.executable, "-m", "deep_ep", "demo", "--mode", "low-latency", "--ranks", "3"), 3)


@pytest.mark.gpu
def test_it_says_when_tokens_go_through_host_memory(tmp_path):
    result = run(tmp_path, sys.executable, "-m", "deep_ep", "demo", DEEP_EP_PEER_ACCESS="0")
    assert result.returncode == 0 and "backend  cuda, through host memory" in result.stdout, result.stderr


def test_under_torchrun_it_joins_the_job(tmp_path):
    assert_passed(run(tmp_path, *TORCHRUN, "-m", "deep_ep", "demo", GLOO_SOCKET_IFNAME="lo"), 2)


def test_a_mismatch_fails(tmp_path):
    (tmp_path / "faulty.py").write_text("""
import sys, deep_ep, deep_ep.cli
combine = deep_ep.Buffer.combine

def lose_one_token(buffer, *arguments):
    x, *rest = combine(buffer, *arguments)
    x[-1] *= buffer.rank == 0
    return x, *rest

deep_ep.Buffer.combine = lose_one_token
if __name__ == "__main__":
    sys.exit(deep_ep.cli.main(["demo", "--ranks", "2"]))
""")
    result = run(tmp_path, sys.executable, "faulty.py")
    assert result.returncode == 1 and "MISMATCH" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--ranks", "0"], {}, "0 is not between 1 and 32"),
        ([], {"DEEP_EP_BACKEND": "gloo"}, "DEEP_EP_BACKEND is 'gloo'"),
        (["--ranks", "3"], {"RANK": "0", "WORLD_SIZE": "2"}, "--ranks is 3, but this torchrun job has 2"),
    ],
)
def test_bad_usage_is_one_line(tmp_path, arguments, environment, message):
    result = run(tmp_path, sys.executable, "-m", "deep_ep", "demo", *arguments, **environment)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["normal", "low-latency"])
def test_virtual_nodes_use_nvshmem_or_say_why_not(tmp_path, mode):
    command = [sys.executable, "-m", "deep_ep", "demo", "--ranks", "4", "--mode", mode]
    result = run(tmp_path, *command, DEEP_EP_RANKS_PER_NODE="2")
    has_module = "nvshmem" in deep_ep.build_info()["modules"]
    assert result.returncode == 0 and f"backend  {'nvshmem' if has_module else 'collective'}" in result.stdout, (
        result.stderr
    )
    assert ("deep-ep[nvshmem]" in result.stderr) != has_module
