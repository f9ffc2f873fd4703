"""Finds the CUDA compiler and NVSHMEM: where `CUDA_HOME` and `NVSHMEM_DIR` say, or else in NVIDIA's PyPI packages."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from wheels.variants import Variant

DEFAULT_CUDA = 13
# This version is also the default: torch 2.11 to 2.14 pin it, and a build with it runs on any later 3.x.
OLDEST_NVSHMEM = "3.4.5"


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def _packaged(distribution: str, folder: str) -> Path | None:
    return next(
        (Path(str(each.locate_file(folder))) for each in importlib.metadata.distributions(name=distribution)), None
    )


def _find(root: Path, variable: str, name: str, *folders: str) -> Path:
    for folder in folders:
        if match := next(root.glob(f"{folder}/{name}"), None):
            return match
    raise FileNotFoundError(f"{root} has no {name}; set {variable} to a whole installation, or unset it")


@dataclass(frozen=True)
class Cuda:
    nvcc: Path
    include: Path
    runtime: Path  # The static library, so that a module needs nothing from CUDA but the driver.

    @classmethod
    def find(cls) -> Cuda:
        root = (
            Path(home).expanduser() if (home := _setting("CUDA_HOME")) else _packaged("nvidia-cuda-nvcc", "nvidia/cu13")
        )
        if root is None:
            if (nvcc := shutil.which("nvcc")) is None:
                raise FileNotFoundError(
                    "no CUDA compiler was found; set CUDA_HOME, or build without --no-build-isolation"
                )
            # An nvcc on the PATH is often a wrapper script outside the toolkit. A dry run prints where the toolkit is.
            dry_run = subprocess.run([nvcc, "--dryrun", "-E", "none.cu"], capture_output=True, text=True, check=True)
            root = Path(re.findall(r"_HERE_=(.*)", dry_run.stderr)[0]).parent
        return cls(
            _find(root, "CUDA_HOME", "nvcc", "bin"),
            _find(root, "CUDA_HOME", "cuda_runtime_api.h", "include", "targets/*/include").parent,
            _find(root, "CUDA_HOME", "libcudart_static.a", "lib64", "lib", "targets/*/lib"),
        )

    @property
    def major(self) -> int:
        return (
            int(re.findall(r"define CUDART_VERSION +(\d+)", (self.include / "cuda_runtime_api.h").read_text())[0])
            // 1000
        )


@dataclass(frozen=True)
class Nvshmem:
    include: Path
    device_library: Path
    host_library: Path
    licence: Path

    @classmethod
    def find(cls, cuda: Cuda) -> Nvshmem:
        distribution = f"nvidia-nvshmem-cu{cuda.major}"
        if home := _setting("NVSHMEM_DIR"):
            root = Path(home).expanduser()
            licence = _find(
                root, "NVSHMEM_DIR", "[Ll][Ii][Cc][Ee][Nn][Ss][Ee]*", ".", "share", "../../nvidia_nvshmem*/licenses"
            )
        elif packaged := _packaged(distribution, "nvidia/nvshmem"):
            root = packaged
            files = importlib.metadata.files(distribution) or ()
            licence = next(Path(str(file.locate())) for file in files if file.name.lower().startswith("license"))
        else:
            raise FileNotFoundError(
                f"NVSHMEM was not found; install {distribution}, set NVSHMEM_DIR, or set DISABLE_NVSHMEM=1"
            )
        return cls(
            _find(root, "NVSHMEM_DIR", "nvshmem.h", "include").parent,
            _find(root, "NVSHMEM_DIR", "libnvshmem_device.a", "lib64", "lib"),
            _find(root, "NVSHMEM_DIR", "libnvshmem_host.so.3", "lib64", "lib"),
            licence,
        )

    @property
    def version(self) -> str:
        header = (self.include / "non_abi/nvshmem_version.h").read_text()
        return ".".join(re.findall(r"NVSHMEM_VENDOR_(?:MAJOR|MINOR|PATCH)_VERSION +(\d+)", header)[:3])


def nvshmem_version() -> str:
    """Returns the version of NVSHMEM to fetch for a build."""
    version = _setting("DEEP_EP_NVSHMEM_VERSION").lower().removeprefix("v") or OLDEST_NVSHMEM
    if not re.fullmatch(r"3\.\d+\.\d+", version) or int(version.split(".")[1]) < int(OLDEST_NVSHMEM.split(".")[1]):
        raise ValueError(f"DEEP_EP_NVSHMEM_VERSION is {version!r}; allowed are releases 3.x.y from {OLDEST_NVSHMEM} on")
    return version


def build_requirements(variant: Variant) -> list[str]:
    """Returns the packages that an isolated build must install."""
    requirements, major = [], DEFAULT_CUDA
    if _setting("CUDA_HOME"):
        major = Cuda.find().major
    else:
        # The umbrella package keeps nvcc, NVVM and ptxas in step. CUDA 13.0 runs on the most drivers, but its headers
        # clash with those of glibc 2.42 and later.
        glibc = tuple(int(part) for part in platform.libc_ver()[1].split(".") if part.isdigit())
        requirements.append(f"cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]=={'13.2.1' if glibc >= (2, 42) else '13.0.3'}")
    if "nvshmem" in variant.modules and not _setting("NVSHMEM_DIR"):
        requirements.append(f"nvidia-nvshmem-cu{major}=={nvshmem_version()}")
    return requirements


def nvshmem_requirements() -> list[str]:
    """Returns the nvshmem module's run-time requirements.

    NVSHMEM is not pinned to an exact version, because pip would then change torch's version to match.
    """
    try:
        cuda = Cuda.find()
        major, version = cuda.major, Nvshmem.find(cuda).version
    except FileNotFoundError:  # Only metadata is being made, as for an sdist.
        major, version = DEFAULT_CUDA, nvshmem_version()
    return [f"nvshmem4py-cu{major}>=0.3.1", f"nvidia-nvshmem-cu{major}>={version},<4"]
