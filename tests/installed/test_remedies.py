"""The commands in errors name the installer and the source that the package came from."""

import importlib.metadata
import json
import types
from unittest import mock

import pytest
import torch

from deep_ep import __version__
from deep_ep._backends.native import loader, remedies
from deep_ep.tools import diagnosis
from tests.installed.test_guards import afresh, fake_addon

REBUILD = "install --force-reinstall --no-deps --no-cache-dir"
SDIST = f"deep_ep-{__version__}.tar.gz"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Adds a distribution with these files to an otherwise empty environment."""

    def add(name, **files):
        (folder := tmp_path / f"{name}-1.dist-info").mkdir()
        for file, text in ({"METADATA": f"Name: {name}\nVersion: 1\n"} | files).items():
            (folder / file).write_text(text)

    def find(name):
        return next(iter(importlib.metadata.distributions(name=name, path=[str(tmp_path)])), None)

    monkeypatch.setattr(remedies, "distribution", find)
    return add


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"url": "file:///my%20clone", "dir_info": {}}, "'/my clone'"),
        ({"url": "file:///clone", "dir_info": {"editable": True}}, "-e /clone"),
        (
            {"url": "https://example.org/it", "vcs_info": {"vcs": "git", "commit_id": "1a"}},
            "git+https://example.org/it@1a",
        ),
        ({"url": "file:///files/deep_ep-1-any.whl", "archive_info": {}}, f"/files/{SDIST}"),
        ({}, f"dist/{SDIST}"),
    ],
)
@pytest.mark.parametrize(("installer", "pip"), [("pip\n", "pip"), ("uv", "uv pip")])
def test_a_rebuild_uses_the_same_source_and_installer(installed, record, source, installer, pip):
    installed("deep_ep", INSTALLER=installer, **{"direct_url.json": json.dumps(record)})
    assert remedies.rebuild(A="8.0;9.0") == f"A='8.0;9.0' {pip} {REBUILD} {source}"


@pytest.mark.parametrize(("torch_cuda", "label"), [("12.8", "cu12"), ("13.0", "cu13"), (None, "cu13")])
def test_a_release_gets_the_addon_for_torchs_cuda_from_its_own_page(installed, monkeypatch, torch_cuda, label):
    installed("deep_ep", METADATA="Name: deep-ep\nProject-URL: Release files, https://example.org/v1/\n")
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    pins = f"deep-ep-nvshmem=={__version__}+{label} torch=={torch.__version__.partition('+')[0]}"
    assert remedies.install_nvshmem() == f"pip install -f https://example.org/v1/ {pins}"


def test_the_packages_of_both_cudas_are_told_apart_and_reported(installed, tmp_path, monkeypatch):
    (library := tmp_path / "libnvshmem_host.so.3").write_text("12 wrote it")
    monkeypatch.setattr(loader, "nvshmem_library", lambda: library)
    assert loader.nvshmem_library_cuda() is None
    installed("nvidia_nvshmem_cu12", RECORD=f"{library.name},,11\n")
    installed("nvidia_nvshmem_cu13", RECORD=f"{library.name},,2\n")
    assert loader.nvshmem_library_cuda() == 12
    library.write_text("13")
    assert loader.nvshmem_library_cuda() == 13

    with afresh(*fake_addon(), mock.patch.object(torch.version, "cuda", "12.8")):
        feature = diagnosis._availability(diagnosis._Features({}).nvshmem)
    assert "are both installed" in feature["reason"]
    assert (
        "pip uninstall -y nvidia-nvshmem-cu12 nvidia-nvshmem-cu13 && " in feature["fix"] and "+cu12" in feature["fix"]
    )


def test_a_package_that_has_lost_files_is_reinstalled_in_its_own_version(installed, tmp_path):
    (tmp_path / "library.so").touch()
    installed("nvidia_nvshmem_cu13", RECORD="library.so,sha256=x,0\nuncompiled.pyc,,\n")
    assert "install deep-ep[nvshmem]" in loader.missing_nvshmem_library("it does not load").fix
    (tmp_path / "library.so").unlink()
    fix = loader.missing_nvshmem_library("it does not load").fix
    assert "(pip install --force-reinstall --no-deps nvidia-nvshmem-cu13==1)" in fix


def test_an_empty_folder_is_no_addon(tmp_path):
    spec = types.SimpleNamespace(submodule_search_locations=[tmp_path])
    with mock.patch("importlib.util.find_spec", {"deep_ep_nvshmem": spec}.get):
        assert loader.nvshmem_package() is None
        (tmp_path / "v3_4_5").mkdir()
        (tmp_path / "v3_4_5/_nvshmem.so").touch()
        assert loader.nvshmem_package() == "deep_ep_nvshmem"
