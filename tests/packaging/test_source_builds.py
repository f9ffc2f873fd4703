"""What a source build chooses on each kind of machine, with a mock driver, toolkits and environment."""

import os
import subprocess
import sys
import types
import venv

import pytest

from wheels import compiler, extension, machine, requirements, toolchain, variants

FETCHED = "cuda-toolkit"
ADDON = f"deep-ep-nvshmem=={compiler.VERSION}"
DRIVER = """
extern "C" {
int cuInit(int) { return %d; }
int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = which == 75 ? 8 : 6 * device; return 0; }
}
"""


class Machine:
    """It starts with no GPU, no toolkit and an empty environment."""

    def __init__(self, root, monkeypatch):
        self.root, self.set = root, monkeypatch.setenv
        self.driver = None
        for name in [*variants.MATRIX["base-sm90"].environment(), "DEEP_EP_NVSHMEM_VERSION", "NVSHMEM_DIR"]:
            monkeypatch.delenv(name, raising=False)
        for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "PATH"):
            self.set(name, "")
        monkeypatch.setattr(toolchain, "ROOT", root)
        monkeypatch.setattr(machine, "driver", lambda: self.driver)
        monkeypatch.setattr(machine, "_package_folders", lambda: [str(root)])

    def add_toolkit(self, major, minor, nvcc="exit 0"):
        home = self.root / f"usr/local/cuda-{major}.{minor}"
        files = {
            "bin/nvcc": f"#!/bin/sh\n{nvcc}\n",
            "include/cuda_runtime_api.h": f"#define CUDART_VERSION {major * 1000 + minor * 10}",
            "lib64/libcudart_static.a": "",
        }
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True)
            (home / name).write_text(text)
            (home / name).chmod(0o755)
        return home

    def install(self, **versions):
        for name, version in versions.items():
            add_package(self.root, name, version)

    def build_requirements(self):
        with extension.one_line_errors():
            found = requirements.for_building(extension.selected_variant(before_fetching=True))
        return [FETCHED if each.startswith(FETCHED) else each for each in found]

    def extra(self, name="nvshmem"):
        return requirements.nvshmem_extras(extension.selected_variant())[name]


def add_package(folder, name, version):
    (record := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.fixture
def here(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("status", "expected"), [(0, "Driver(cuda=(12, 4), capabilities=[(8, 0), (8, 6)])"), (100, "None")]
)
def test_the_driver_is_read_from_its_library(tmp_path, status, expected):
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER % status, text=True, check=True)
    program = [sys.executable, "-c", "from wheels import machine; print(machine.driver())"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output(program, cwd=compiler.ROOT, env=environment, text=True).strip() == expected


@pytest.mark.parametrize("driver", [None, machine.Driver((13, 0), [(8, 9), (9, 0)])])
def test_with_no_gpu_or_a_new_driver_the_toolkit_is_fetched(here, driver):
    here.driver = driver
    here.add_toolkit(12, 9)
    assert here.build_requirements() == [FETCHED, "nvidia-nvshmem-cu13==3.4.5"]
    assert extension.selected_variant() == variants.VARIANTS["source"]


def test_an_old_driver_gets_the_newest_installed_cuda_12_that_works(here):
    here.driver = machine.Driver((12, 2), [(8, 0)])
    here.add_toolkit(12, 9, nvcc="echo 'error: unsupported GNU version' >&2; exit 1")
    here.add_toolkit(13, 0)
    with pytest.raises(SystemExit, match=r"runs only CUDA 12\.2.*cuda-12\.9 does not work here \(error: unsupported"):
        here.build_requirements()
    here.add_toolkit(12, 2)
    wanted = here.add_toolkit(12, 6)
    assert here.build_requirements() == ["nvidia-nvshmem-cu12==3.4.5"]
    assert toolchain.Cuda.find(extension.selected_variant()).root == wanted
    assert here.extra() == ["nvshmem4py-cu12>=0.3.1", "nvidia-nvshmem-cu12>=3.4.5,<4"]


@pytest.mark.parametrize(
    ("cuda", "message"),
    [((12, 4), "no CUDA 12 toolkit is installed.*released wheel.*micromamba create"), ((11, 8), "install driver 525")],
)
def test_an_old_driver_with_no_toolkit_stops_the_build_unless_it_is_for_another_machine(here, cuda, message):
    here.driver = machine.Driver(cuda, [(8, 0)])
    with pytest.raises(SystemExit, match=f"{message}.*DEEP_EP_CUDA_MAJOR=13"):
        here.build_requirements()
    assert here.extra()  # An sdist can still be made.
    here.set("DEEP_EP_CUDA_MAJOR", "13")
    assert here.build_requirements()[0] == FETCHED


def test_cuda_home_wins_unless_it_is_unusable(here):
    here.driver = machine.Driver((12, 4), [(8, 0)])
    here.set("CUDA_HOME", f" {here.add_toolkit(13, 0)}/\r")
    assert here.build_requirements() == ["nvidia-nvshmem-cu13==3.4.5"]
    here.set("DEEP_EP_CUDA_MAJOR", "12")
    with pytest.raises(SystemExit, match=r"DEEP_EP_CUDA_MAJOR is 12, but .* has CUDA 13"):
        here.build_requirements()
    here.set("CUDA_HOME", str(here.add_toolkit(11, 8)))
    with pytest.raises(SystemExit, match="has CUDA 11; set CUDA_HOME to CUDA 12 or 13"):
        here.build_requirements()


def test_a_later_gpu_becomes_a_target_unless_the_targets_are_given(here):
    here.driver = machine.Driver((13, 0), [(7, 5), (12, 0), (10, 3)])
    assert " ".join(map(str, extension.selected_variant().targets)) == "sm80 sm86 sm90+PTX sm103 sm120"
    here.set("TORCH_CUDA_ARCH_LIST", "9.0")
    assert extension.selected_variant() == variants.MATRIX["nvshmem-sm90"]


@pytest.mark.parametrize(
    ("installed", "wanted"),
    [
        ({"torch": "2.16.0", "nvidia_nvshmem_cu13": "3.8.0"}, "==3.8.0"),
        ({"torch": "2.13.0", "nvidia_nvshmem_cu13": "3.4.5"}, "==3.4.5"),
        ({"torch": "2.13.0+cpu"}, ">=3.4.5,<=3.5.19"),
    ],
)
def test_the_module_is_built_for_the_nvshmem_that_will_run_it(here, installed, wanted):
    here.install(**installed)
    assert here.build_requirements() == [FETCHED, f"nvidia-nvshmem-cu13{wanted}"]
    here.set("DEEP_EP_NVSHMEM_VERSION", " v3.9.1\r")
    assert here.build_requirements() == [FETCHED, "nvidia-nvshmem-cu13==3.9.1"]
    assert here.extra() == ["nvshmem4py-cu13>=0.3.1", "nvidia-nvshmem-cu13>=3.4.5,<4"]
    for name, value in (("NVSHMEM_DIR", "/opt/nvshmem"), ("DISABLE_NVSHMEM", "1")):
        here.set("NVSHMEM_DIR", "")
        here.set(name, value)
        assert here.build_requirements() == [FETCHED]


def test_a_torch_for_cuda_12_never_gets_the_packages_for_cuda_13(here, capsys):
    here.install(torch="2.10.0", nvidia_nvshmem_cu12="3.4.5")
    here.set("CUDA_HOME", str(here.add_toolkit(13, 0)))
    assert here.build_requirements() == [] and here.extra() == [f"{ADDON}+cu12"]
    here.set("CUDA_HOME", "")
    assert here.build_requirements() == [FETCHED] and "set DEEP_EP_CUDA_MAJOR=12" in capsys.readouterr().err
    here.add_toolkit(12, 8)
    assert here.build_requirements() == ["nvidia-nvshmem-cu12==3.4.5"] and "nvshmem4py-cu12>=0.3.1" in here.extra()


def test_a_torch_whose_nvshmem_is_too_old_is_pinned(here):
    here.install(torch="2.9.1", nvidia_nvshmem_cu13="3.3.24")
    assert here.build_requirements() == [FETCHED, "nvidia-nvshmem-cu13==3.4.5"] and "torch==2.9.1" in here.extra()


def test_the_released_extras_do_not_depend_on_the_machine(here):
    here.install(torch="2.9.1", nvidia_nvshmem_cu12="3.3.20")
    assert requirements.nvshmem_extras(variants.RELEASED["base"]) == {
        "nvshmem": [f"{ADDON}+cu13"],
        "nvshmem-cu12": [f"{ADDON}+cu12"],
        "nvshmem-cu13": [f"{ADDON}+cu13"],
    }


def test_a_finder_that_ignores_the_name_is_not_believed(here, monkeypatch):
    here.install(deep_ep="1")
    finder = types.SimpleNamespace(
        find_distributions=lambda context: [machine.find_distribution("deep-ep", [here.root])]
    )
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    assert machine.installed_version("deep-ep") == "1" and machine.installed_version("torch") is None


def test_the_environment_is_seen_from_each_installers_build(tmp_path):
    for name in ("temporary", "activated", "project/.venv"):
        venv.create(tmp_path / name, symlinks=True)
    for name, version in (("activated", "1"), ("project/.venv", "2")):
        add_package(packages := next((tmp_path / name).glob("lib/*/site-packages")), "marker", version)
        (packages / "pip").mkdir()

    def seen(python, *path, started_in=tmp_path):
        program = "from wheels import machine; print(machine.installed_version('marker'))"
        variables = {"PATH": os.pathsep.join(str(tmp_path / each / "bin") for each in path), "PWD": str(started_in)}
        command = [tmp_path / python / "bin/python", "-c", program]
        return subprocess.check_output(command, cwd=compiler.ROOT, env=variables, text=True).strip()

    assert seen("project/.venv", "activated") == "2"  # pip
    assert seen("temporary", "temporary", "activated", started_in=tmp_path / "project") == "1"  # uv
    assert seen("temporary", "temporary", started_in=tmp_path / "project/src") == "2"
    assert seen("temporary", "temporary") == "None"
