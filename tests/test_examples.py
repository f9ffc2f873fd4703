"""The programs in examples/ run, and print what they should."""

import re
from pathlib import Path

import pytest

from tests.installed.test_demo import TORCHRUN, run
from tests.tracing.reports import report


def output_of(folder, name, *arguments):
    result = run(folder, *TORCHRUN, Path(__file__).parents[1] / "examples" / name, *arguments, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_decode(tmp_path):
    assert output_of(tmp_path, "decode.py").count("matches") == 2


def test_train(tmp_path):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output_of(tmp_path, "train.py"))]
    assert len(losses) == 4 and losses[-1] < 0.3 < losses[0]  # No linear function gets below 0.36.


def test_imbalance(tmp_path):
    assert output_of(tmp_path, "imbalance.py", "traces", "--steps=4").count("ms a step") == 5
    text = report(tmp_path / "traces")[1]
    assert text.count("16 to 256, most on rank 0") == 8 and text.count("136 on each rank") == 2
    assert text.count("the busiest has 1.0 times the mean load") == 5


def test_mixtral(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    assert output_of(tmp_path, "mixtral.py").count("matches one process") == 2
