"""`deep-ep doctor` describes the installation, and explains each feature that is unavailable."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import cli
from deep_ep._backends.native import driver, loader, remedies
from deep_ep.errors import SetupError
from deep_ep.tools import diagnosis, variables
from deep_ep.tools.commands import peer_probe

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


def test_it_says_which_modules_were_picked(capsys):
    assert cli.main(["doctor"]) == 0
    text, picked = capsys.readouterr().out, diagnosis.diagnose()["picked"]
    assert list(picked) == list(deep_ep.build_info()["modules"])
    for name, each in picked.items():
        assert each["file"] == getattr(loader, name)().__file__
        assert re.search(rf"picked {re.escape(each['file'])}:\s+{re.escape(each['reason'])}", text)


@pytest.mark.parametrize(
    ("driver_cuda", "torch_cuda", "gpus", "text"),
    [
        ("11.8", "11.8", [A100], "runs CUDA 11.8, and deep_ep needs CUDA 12\n     fix: install driver 525"),
        ("12.4", "12.4", [A100], "the driver runs CUDA 12.4, and this build has CUDA 13\n     fix: install driver 580"),
        ("12.4", "12.4", [A100], "or a build for CUDA 12 (DEEP_EP_CUDA_MAJOR=12 "),
        ("12.4", "13.0", [], "runs CUDA 12.4, and torch is built for CUDA 13.0"),
        ("12.4", None, [], "pip install --force-reinstall 'torch<2.11'"),
        ("13.0", None, [], "cuda backend: this torch is not a CUDA build"),
        ("13.0", "13.0", [], "cuda backend: torch finds no GPU"),
        ("13.0", "13.0", [A100], "yes  cuda backend\nno   sm90 copy engine: the GPU is older than sm90"),
        ("13.0", "13.0", [A100] * 2, "peer access: GPU 0 cannot map all of the others"),
        ("13.0", "13.0", [A100 | {"peers": [1]}, A100 | {"peers": [0]}], "yes  peer access"),
    ],
)
def test_other_machines(capsys, driver_cuda, torch_cuda, gpus, text):
    with (
        mock.patch.object(driver, "describe", lambda: {"version": "1.2", "cuda": driver_cuda}),
        mock.patch.object(diagnosis, "_gpus", lambda: gpus),
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, get_device_capability=lambda: (8, 0)),
        mock.patch.object(torch.version, "cuda", torch_cuda),
        mock.patch.object(loader.core(), "cuda_version", (13, 0)),
        mock.patch.object(loader, "load_kernels"),
        mock.patch.object(peer_probe, "probe") as probe,
    ):
        assert cli.main(["doctor"]) == 0
    assert text in capsys.readouterr().out
    assert probe.call_args_list == [mock.call(2)] * (text == "yes  peer access")


@pytest.mark.parametrize(("value", "text"), [("Off", "turns it off"), ("maybe", "GPU 0 cannot map")])
def test_the_variable_for_peer_access(monkeypatch, value, text):
    monkeypatch.setenv("DEEP_EP_PEER_ACCESS", value)
    features = diagnosis._Features({"gpus": [A100] * 2, "unusable_variables": variables.unusable()}, None)
    with mock.patch.object(features, "cuda"), pytest.raises(SetupError, match=text):
        features.peer_access()


def test_the_test_of_peer_access_starts_its_own_ranks(capfd):
    if torch.cuda.is_available():
        peer_probe.probe(2)
    else:
        with pytest.raises(SetupError, match="the test of peer access did not finish"):
            peer_probe.probe(2)
        assert re.search(r"rank \d: ", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("driver_cuda", "capability", "module_cuda", "message"),
    [
        ("12.0", (8, 0), 13, "driver runs CUDA 12.0, and this build has CUDA 13.*deep-ep-nvshmem==.*cu12"),
        ("12.0", (7, 5), 12, "GPU is sm75, and the kernels need sm80.*DEEP_EP_BACKEND=collective"),
        (
            "13.0",
            (11, 0),
            12,
            "GPU is sm110, and this build has code for sm90.*TORCH_CUDA_ARCH_LIST=11.0 .*pip install",
        ),
    ],
)
def test_kernels_that_do_not_load_are_explained(driver_cuda, capability, module_cuda, message):
    module = mock.Mock(CudaError=OSError, cuda_version=(module_cuda, 0), architectures="sm90", across_nodes=True)
    module.load_kernels.side_effect = OSError("could not load the kernels")
    with (
        mock.patch.object(driver, "describe", lambda: {"version": None, "cuda": driver_cuda}),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: capability),
        mock.patch.object(torch.version, "cuda", "12.4"),
        mock.patch.object(remedies, "_is_from_source", lambda: False),
        pytest.raises(deep_ep.DeepEPError, match=message),
    ):
        loader.load_kernels(module, torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("DEEP_EP_TIMEOUT", "30s", "DEEP_EP_TIMEOUT is '30s'; it must be a number of seconds"),
        ("DEEP_EP_BACKEND", "nccl", "DEEP_EP_BACKEND is 'nccl'; allowed are"),
        ("DEEP_EP_BACKEND", " CUDA", "DEEP_EP_BACKEND is 'cuda', but there is no NVIDIA driver"),
        ("DEEP_EP_RANKS_PER_NODE", "2x4", "DEEP_EP_RANKS_PER_NODE is '2x4'"),
        ("DEEP_EP_TRACE", "1", "DEEP_EP_TRACE is '1'; it must name a folder"),
        ("DEEP_EP_TRACE", f"{__file__}/traces", f"but {__file__} takes no files"),
        ("DEEP_EP_TRACE", "~no-such-user/traces", "DEEP_EP_TRACE is '~no-such-user/traces'"),
        ("DEEP_EP_TIMOUT", "30", "DEEP_EP_TIMOUT has no effect; the variable's name is DEEP_EP_TIMEOUT"),
    ],
)
def test_an_unusable_variable_is_named(monkeypatch, capsys, name, value, text):
    monkeypatch.setattr(driver, "describe", lambda: None)
    monkeypatch.setenv(name, value)
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "no   DEEP_EP_* variables: " in output and text in output and f"(unset {name})" in output


def test_usable_variables_pass_and_no_folder_is_made(monkeypatch, tmp_path):
    usable = {"TIMEOUT": " 30 ", "BACKEND": "Collective", "TRACE": str(tmp_path / "a/b"), "NVSHMEM_VERSION": "3.8.0"}
    for name, value in usable.items():
        monkeypatch.setenv(f"DEEP_EP_{name}", value)
    assert diagnosis.diagnose()["features"]["variables"]["available"] and not list(tmp_path.iterdir())


def test_every_variable_that_the_package_reads_is_checked():
    sources = "".join(file.read_text() for file in Path(deep_ep.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"(DEEP_EP_[A-Z_]+)"', sources)) == set(variables.CHECKS)
