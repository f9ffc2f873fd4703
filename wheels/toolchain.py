"""Finds the CUDA compiler: in `CUDA_HOME` if that is set, else in NVIDIA's PyPI packages, else on `PATH`."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path


def requirements() -> list[str]:
    """What an isolated build must install to have a compiler."""
    if os.environ.get("CUDA_HOME", "").strip():
        return []
    # The umbrella package keeps nvcc, NVVM and ptxas in step. CUDA 13.0 runs on the most drivers, but its headers clash
    # with those of glibc 2.42 and later.
    glibc = tuple(int(part) for part in platform.libc_ver()[1].split(".") if part.isdigit())
    return [f"cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]=={'13.2.1' if glibc >= (2, 42) else '13.0.3'}"]


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    include: Path
    runtime: Path  # The static library, so that the module needs nothing from CUDA but the driver.

    @classmethod
    def at(cls, root: Path) -> Toolchain:
        def find(name: str, *folders: str) -> Path:
            for folder in folders:
                if match := next(root.glob(f"{folder}/{name}"), None):
                    return match
            raise FileNotFoundError(
                f"the CUDA toolkit in {root} has no {name}; set CUDA_HOME to a whole one, or unset it"
            )

        return cls(
            find("nvcc", "bin"),
            find("cuda_runtime_api.h", "include", "targets/*/include").parent,
            find("libcudart_static.a", "lib64", "lib", "targets/*/lib"),
        )


def find() -> Toolchain:
    if home := os.environ.get("CUDA_HOME", "").strip():
        return Toolchain.at(Path(home).expanduser())
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        return Toolchain.at(Path(str(package.locate_file("nvidia/cu13"))))
    if nvcc := shutil.which("nvcc"):
        # Often a wrapper script, so its own path says little. A dry run prints where the toolkit is.
        plan = subprocess.run([nvcc, "--dryrun", "-E", "none.cu"], capture_output=True, text=True, check=True).stderr
        return Toolchain.at(Path(re.findall(r"_HERE_=(.*)", plan)[0]).parent)
    raise FileNotFoundError("no CUDA compiler was found; set CUDA_HOME, or build without --no-build-isolation")
