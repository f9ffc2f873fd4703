"""The manual's commands succeed on the CPU, except those that this suite cannot run."""

import re
import sys

import pytest

from tests.docs.pages import ROOT, blocks_outside_the_tutorial
from tests.installed.test_demo import run

# These install or test the project, need a cluster, or stand for a program of the reader's own.
LEFT_OUT = re.compile(r"\b(pip|nox|pytest|micromamba)\b|--nnodes|\.\.\.")

# The commands of the Python under test, with torchrun kept on the loopback interface.
PRELUDE = """
deep-ep() { "$PYTHON" -m deep_ep "$@"; }
torchrun() { "$PYTHON" -m torch.distributed.run --standalone --local-addr=127.0.0.1 "$@"; }
"""


def lines_for_the_cpu(script):
    """The CPU has neither SMs nor MPS, and eight ranks would take minutes on a small machine."""
    script = script.replace("benchmarks/with_mps.sh ", "").replace("--nproc-per-node 8", "--nproc-per-node 2")
    return [line for line in script.splitlines() if "--sms" not in line]


@pytest.mark.parametrize(
    "script",
    [pytest.param(code, id=page.name) for page, code in blocks_outside_the_tutorial("sh") if not LEFT_OUT.search(code)],
)
def test_a_block_of_commands(tmp_path, script):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    for line in lines_for_the_cpu(script):
        result = run(tmp_path, "bash", "-c", PRELUDE + line, **environment)
        assert result.returncode == 0 and result.stdout, f"{line}\n{result.stdout}{result.stderr}"
