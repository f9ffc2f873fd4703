"""The programs in examples/ run, and print what they should."""

import re
from pathlib import Path

import pytest
import torch

from tests.installed.test_demo import TORCHRUN, run
from tests.nn.models import needs_fsdp_on_the_cpu
from tests.tracing.reports import report


def output_of(folder, name, *arguments, ranks=2):
    program = Path(__file__).parents[1] / "examples" / name
    result = run(folder, *TORCHRUN, f"--nproc-per-node={ranks}", program, *arguments, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_decode(tmp_path):
    assert output_of(tmp_path, "decode.py").count("matches") == 2


@needs_fsdp_on_the_cpu
def test_train_resumes_on_other_ranks_as_if_it_had_not_stopped(tmp_path):
    def losses(ranks, *arguments):
        output = output_of(tmp_path, "train.py", *arguments, ranks=ranks)
        return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+): loss (\S+)", output)}

    alone = losses(1, "--steps=60")
    assert alone[60] < 0.3 < alone[1]  # No linear function gets below 0.36.
    before, after = (
        losses(2, "--steps=50", "--checkpoints=runs"),
        losses(4, "--steps=60", "--checkpoints=runs", "--copies=2"),
    )
    assert list(after) == [60] and before | after == pytest.approx(alone, abs=3e-4)


def test_imbalance(tmp_path):
    assert output_of(tmp_path, "imbalance.py", "traces", "--steps=4").count("ms a step") == 7
    text = report(tmp_path / "traces")[1]
    assert text.count("16 to 256, most on rank 0") == 8 and text.count("136 on each rank") == 2
    assert text.count("the busiest has 1.0 times the mean load") == 6
    assert "the busiest rank goes from 2.00 times the mean to 1.00, with a mean of 1.0 copies in 1 call" in text


@pytest.mark.skipif(
    torch.version.cuda and torch.cuda.device_count() < 2, reason="transformers wants a GPU for each rank"
)
def test_mixtral(tmp_path):
    pytest.importorskip("transformers", minversion="5.23")
    assert output_of(tmp_path, "mixtral.py").count("matches one process") == 2
