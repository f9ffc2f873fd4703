"""In a clone without compiled kernels, `-m deep_ep demo` runs the installed package on every rank."""

import pytest

from tests.installed.test_clone import make_clone, mark_commands, python_in

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["python", "torchrun"])
def test_the_demo_works(tmp_path, launcher):
    result = python_in(mark_commands(make_clone(tmp_path)), *launcher, "-m", "deep_ep", "demo", "--ranks", "2")
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("\nOK\n")
