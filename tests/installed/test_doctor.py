"""`deep-ep doctor` describes the installation, and explains each feature that is unavailable."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import cli
from deep_ep._backends.native import loader
from deep_ep.tools import diagnosis

A100 = {"name": "A100", "architecture": "sm80", "memory_bytes": 80 << 30, "peers": []}


def doctor(folder, prelude="", *arguments):
    program = f"import sys; {prelude}\nfrom deep_ep.cli import main; sys.exit(main())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    return subprocess.check_output(
        [sys.executable, "-c", program, "doctor", *arguments], cwd=folder, env=environment, text=True
    )


def test_the_json_extends_build_info(tmp_path):
    report = json.loads(subprocess.check_output([sys.executable, "-m", "deep_ep", "doctor", "--json"], cwd=tmp_path))
    assert deep_ep.build_info().items() <= report.items()
    assert report["torch"]["version"] == torch.__version__ and len(report["gpus"]) == torch.cuda.device_count()
    available = {name for name, feature in report["features"].items() if feature["available"]}
    assert {"installation", "collective"} <= available and ("cuda" in available) == torch.cuda.is_available()
    for name, feature in report["features"].items():
        assert bool(feature["reason"]) == bool(feature["fix"]) == (name not in available)


def test_a_module_that_does_not_load_and_a_conflicting_package_are_explained(tmp_path):
    (record := tmp_path / "sgl_deep_ep-0.1.3.dist-info").mkdir()
    (record / "METADATA").write_text("Name: sgl-deep-ep\nVersion: 0.1.3\n")
    (record / "RECORD").write_text("deep_ep/__init__.py,,\r\n")
    text = doctor(tmp_path, "sys.modules['deep_ep._core'] = None")
    assert "no   cuda backend: deep_ep's native module does not load" in text and "yes  collective" in text
    assert "sgl-deep-ep also installs deep_ep/" in text and "pip uninstall sgl-deep-ep deep-ep" in text


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "gpus", "text"),
    [
        ("12.4", "12.4", [A100], "the driver runs CUDA 12.4, and this build has CUDA 13\n     fix: install driver 580"),
        ("13.0", None, [], "cuda backend: this torch is not a CUDA build"),
        ("13.0", "13.0", [], "cuda backend: torch finds no GPU"),
        ("13.0", "13.0", [A100], "yes  cuda backend\nno   sm90 copy engine: the GPU is older than sm90"),
        ("13.0", "13.0", [A100] * 2, "peer access: GPU 0 cannot map all of the others"),
        ("13.0", "13.0", [A100 | {"peers": [1]}, A100 | {"peers": [0]}], "yes  peer access"),
    ],
)
def test_other_machines(capsys, driver, torch_cuda, gpus, text):
    with (
        mock.patch.multiple(diagnosis, _driver=lambda: {"version": "1.2", "cuda": driver}, _gpus=lambda: gpus),
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, get_device_capability=lambda: (8, 0)),
        mock.patch.object(torch.version, "cuda", torch_cuda),
        mock.patch.object(loader.core(), "cuda_version", (13, 0)),
        mock.patch.object(loader, "load_kernels"),
    ):
        assert cli.main(["doctor"]) == 0
    assert text in capsys.readouterr().out
