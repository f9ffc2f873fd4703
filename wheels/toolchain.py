"""Chooses and finds the CUDA toolkit and the NVSHMEM to build with."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from wheels import download, machine
from wheels.variants import NVSHMEM_RELEASES, OLDEST_DRIVERS, Variant

FETCHED_CUDA = 13  # PyPI has a compiler only for this major version.
CONDA_CUDA_12 = ("cuda-nvcc-impl=12.9", "cuda-cudart-static=12.9")  # On conda-forge.
SYSTEM_CUDAS = ("usr/local/cuda*", "opt/cuda*")
ROOT = Path("/")
_PACKAGED_LICENCES = "../../nvidia_nvshmem*/licenses"  # From nvidia/nvshmem in a folder of packages.


def setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _packaged(distribution: str, folder: str) -> Path | None:
    found = machine.find_distribution(distribution, sys.path)
    return Path(str(found.locate_file(folder))) if found else None


def _find(root: Path, variable: str, name: str, *folders: str) -> Path:
    for folder in folders:
        if match := next(root.glob(f"{folder}/{name}"), None):
            return match
    raise FileNotFoundError(f"{root} has no {name}; set {variable} to a whole installation, or unset it")


def _root_of_nvcc_on_path() -> Path | None:
    if (nvcc := shutil.which("nvcc")) is None:
        return None
    # An nvcc on the PATH is often a wrapper script outside the toolkit. A dry run prints where the toolkit is.
    dry_run = subprocess.run([nvcc, "--dryrun", "-E", "none.cu"], capture_output=True, text=True)
    return next((Path(folder).parent for folder in re.findall(r"_HERE_=(.*)", dry_run.stderr)), None)


@dataclass(frozen=True)
class Cuda:
    nvcc: Path
    include: Path
    runtime: Path  # The static library, so that a module needs nothing from CUDA but the driver.

    @classmethod
    def at(cls, root: Path) -> Cuda:
        return cls(
            _find(root, "CUDA_HOME", "nvcc", "bin"),
            _find(root, "CUDA_HOME", "cuda_runtime_api.h", "include", "targets/*/include").parent,
            _find(root, "CUDA_HOME", "libcudart_static.a", "lib64", "lib", "targets/*/lib"),
        )

    @classmethod
    def find(cls, variant: Variant) -> Cuda:
        """Returns the toolkit that builds a variant, once the build requirements are installed."""
        if chosen := cuda_instead_of_fetching(variant):
            return chosen
        if (root := _packaged("nvidia-cuda-nvcc", f"nvidia/cu{FETCHED_CUDA}") or _root_of_nvcc_on_path()) is None:
            raise FileNotFoundError("no CUDA compiler was found; set CUDA_HOME, or build without --no-build-isolation")
        return _suitable(cls.at(root), variant)

    @property
    def root(self) -> Path:
        return self.nvcc.parents[1]

    @property
    def version(self) -> tuple[int, int]:
        number = int(re.findall(r"define CUDART_VERSION +(\d+)", (self.include / "cuda_runtime_api.h").read_text())[0])
        return number // 1000, number % 1000 // 10

    @property
    def major(self) -> int:
        return self.version[0]


@functools.cache
def compile_error(cuda: Cuda, variant: Variant) -> str | None:
    """Returns the toolkit's first error for an empty file. It has one if g++, glibc or a target is too new for it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.cu").touch()
        command = [str(cuda.nvcc.absolute()), f"-arch=compute_{variant.targets[-1].number}", "-ptx", "empty.cu"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    return next((line.strip() for line in result.stderr.splitlines() if re.search("error|fatal", line)), "it failed")


def _suitable(cuda: Cuda, variant: Variant) -> Cuda:
    if cuda.major not in OLDEST_DRIVERS:
        raise FileNotFoundError(f"{cuda.root} has CUDA {cuda.major}; set CUDA_HOME to CUDA 12 or 13, or unset it")
    if variant.cuda not in (None, cuda.major):
        raise FileNotFoundError(
            f"DEEP_EP_CUDA_MAJOR is {variant.cuda}, but {cuda.root} has CUDA {cuda.major}; set CUDA_HOME to match"
        )
    return cuda


def _installed_cudas() -> Iterator[Cuda]:
    named = [Path(value) for name in ("CUDA_PATH", "CONDA_PREFIX") if (value := setting(name))]
    for root in (_root_of_nvcc_on_path(), *named, *(each for pattern in SYSTEM_CUDAS for each in ROOT.glob(pattern))):
        try:
            if root is not None:
                yield Cuda.at(root)
        except FileNotFoundError:  # Many installations have only the runtime.
            continue


def installed_cuda_12(variant: Variant, why: str) -> Cuda:
    """Returns the newest installed CUDA 12 that works here. If there is none, the error starts with `why`."""
    problem = "no CUDA 12 toolkit is installed (PyPI has none)"
    for cuda in sorted(_installed_cudas(), key=lambda each: each.version, reverse=True):
        if cuda.major == 12:
            if (error := compile_error(cuda, variant)) is None:
                return cuda
            problem = f"the CUDA 12 in {cuda.root} does not work here ({error})"
    raise FileNotFoundError(
        f"{why}, and {problem}. Install a released wheel, which runs on driver {OLDEST_DRIVERS[12]} and later; or get "
        f"a toolkit (micromamba create -y -p ~/cuda-12 -c conda-forge {' '.join(CONDA_CUDA_12)}) and set "
        f"CUDA_HOME=~/cuda-12. To build for another machine, set DEEP_EP_CUDA_MAJOR={FETCHED_CUDA}"
    )


def cuda_instead_of_fetching(variant: Variant) -> Cuda | None:
    """Returns the installed toolkit that the build must use, or None if the one that pip fetches will do."""
    if home := setting("CUDA_HOME"):
        return _suitable(Cuda.at(Path(home).expanduser()), variant)
    if variant.cuda is not None:
        return None if variant.cuda == FETCHED_CUDA else installed_cuda_12(variant, "DEEP_EP_CUDA_MAJOR is 12")

    if (driver := machine.driver()) and driver.cuda[0] < FETCHED_CUDA:
        why = "this machine's driver runs only CUDA {}.{}".format(*driver.cuda)
        if driver.cuda[0] < 12:
            raise FileNotFoundError(
                f"{why}; install driver {OLDEST_DRIVERS[12]} or later. To build for the collective backend or for "
                f"another machine, set DEEP_EP_CUDA_MAJOR={FETCHED_CUDA}"
            )
        return installed_cuda_12(variant, why)
    if "nvshmem" in variant.modules and not variant.is_addon and list(machine.installed_nvshmems()) == [12]:
        try:
            return installed_cuda_12(variant, "the installed NVSHMEM is for CUDA 12")
        except FileNotFoundError:  # The core module works with either CUDA, so the build goes on without NVSHMEM.
            return None
    return None


def cuda_major(variant: Variant) -> int:
    """Returns the major version of CUDA for a variant's metadata, which an sdist needs even with no compiler."""
    try:
        return Cuda.find(variant).major
    except FileNotFoundError:
        return variant.cuda or FETCHED_CUDA


@dataclass(frozen=True)
class Nvshmem:
    include: Path
    device_library: Path
    host_library: Path
    licence: Path

    @classmethod
    def at(cls, root: Path, *licence_folders: str) -> Nvshmem:
        return cls(
            _find(root, "NVSHMEM_DIR", "nvshmem.h", "include").parent,
            _find(root, "NVSHMEM_DIR", "libnvshmem_device.a", "lib64", "lib"),
            _find(root, "NVSHMEM_DIR", "libnvshmem_host.so.3", "lib64", "lib"),
            _find(root, "NVSHMEM_DIR", "[Ll][Ii][Cc][Ee][Nn][Ss][Ee]*", *licence_folders),
        )

    @classmethod
    def find(cls, cuda_major: int) -> Nvshmem:
        """Returns the NVSHMEM that `NVSHMEM_DIR` names, or else the one among the build requirements."""
        distribution = f"nvidia-nvshmem-cu{cuda_major}"
        home = setting("NVSHMEM_DIR")
        if (root := Path(home).expanduser() if home else _packaged(distribution, "nvidia/nvshmem")) is None:
            raise FileNotFoundError(
                f"NVSHMEM was not found; install {distribution}, set NVSHMEM_DIR, or set DISABLE_NVSHMEM=1"
            )
        nvshmem = cls.at(root, ".", "share", _PACKAGED_LICENCES)
        if numbers(nvshmem.version) < numbers(NVSHMEM_RELEASES[0]):
            raise FileNotFoundError(
                f"{root} has NVSHMEM {nvshmem.version}; use {NVSHMEM_RELEASES[0]} or later, or set DISABLE_NVSHMEM=1"
            )
        return nvshmem

    @classmethod
    def fetch(cls, cuda_major: int, version: str) -> Nvshmem:
        folder = download.package(f"nvidia-nvshmem-cu{cuda_major}", version)
        return cls.at(folder / "nvidia/nvshmem", _PACKAGED_LICENCES)

    @property
    def version(self) -> str:
        header = _find(self.include, "NVSHMEM_DIR", "nvshmem_version.h", "c_api", "non_abi").read_text()
        return ".".join(re.findall(r"define NVSHMEM_VENDOR_(?:MAJOR|MINOR|PATCH)_VERSION +(\d+)", header)[:3])


def requested_nvshmem() -> str | None:
    """Returns the version of NVSHMEM that `DEEP_EP_NVSHMEM_VERSION` asks for, if it is set."""
    if not (text := setting("DEEP_EP_NVSHMEM_VERSION")):
        return None
    version, oldest = text.lower().removeprefix("v"), NVSHMEM_RELEASES[0]
    if not re.fullmatch(r"3\.\d+\.\d+", version) or numbers(version) < numbers(oldest):
        raise ValueError(f"DEEP_EP_NVSHMEM_VERSION is {text!r}; allowed are releases 3.x.y from {oldest} on")
    return version
