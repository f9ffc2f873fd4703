"""What a source build can see of the machine: its driver, its GPUs, and the environment being installed into."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import site
import sys
from pathlib import Path
from typing import NamedTuple

from wheels.variants import OLDEST_DRIVERS

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.


class Driver(NamedTuple):
    cuda: tuple[int, int]  # The newest version of CUDA that it runs.
    capabilities: list[tuple[int, int]]  # The compute capability of each GPU.


def driver() -> Driver | None:
    """Returns the NVIDIA driver, or None if there is none or it has no GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        getattr(library, function)(ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

    if library.cuInit(0) != 0 or (count := ask("cuDeviceGetCount")) == 0:
        return None
    capabilities = []
    for index in range(count):
        major, minor = (ask("cuDeviceGetAttribute", each, ask("cuDeviceGet", index)) for each in _CAPABILITY_ATTRIBUTES)
        capabilities.append((major, minor))
    version = ask("cuDriverGetVersion")
    return Driver((version // 1000, version % 1000 // 10), capabilities)


def _package_folders() -> list[str]:
    """Returns where the environment being installed into keeps its packages. No installer tells a build that."""
    # pip builds with that environment's own Python, and only takes these folders off sys.path. Other installers build
    # in a temporary virtual environment. That holds the build requirements, and is told apart by having no pip.
    own = [*site.getsitepackages(), *([site.getusersitepackages()] if sys.prefix == sys.base_prefix else [])]
    if any(Path(folder, name).is_dir() for folder in own for name in ("pip", "torch")):
        return own

    # They replace VIRTUAL_ENV, but an activated environment is still on PATH. Failing that, uv takes conda's
    # environment, or the nearest .venv to the folder in which it was started.
    activated = [Path(folder).parent for folder in os.get_exec_path() if Path(folder, "../pyvenv.cfg").is_file()]
    conda = [Path(prefix)] if (prefix := os.environ.get("CONDA_PREFIX")) else []
    started_in = Path(os.environ.get("PWD", "/"))
    for root in (*activated, *conda, *(folder / ".venv" for folder in (started_in, *started_in.parents))):
        packages = root / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        if packages.is_dir() and not root.samefile(sys.prefix):
            return [str(packages)]
    return site.getsitepackages([sys.base_prefix])  # As for `uv pip install --system`.


def find_distribution(name: str, folders: list[str]) -> importlib.metadata.Distribution | None:
    # `importlib.metadata.distributions` would also ask pip's finder, which gives this project whatever the name.
    context = importlib.metadata.DistributionFinder.Context(name=name, path=folders)
    return next(iter(importlib.metadata.MetadataPathFinder().find_distributions(context)), None)


def installed_version(distribution: str) -> str | None:
    """Returns the version of a distribution in the environment being installed into, if it can be seen there."""
    found = find_distribution(distribution, _package_folders())
    return found.version if found else None


def installed_nvshmems() -> dict[int, str]:
    """Returns the version of each NVSHMEM package in that environment, by its major version of CUDA."""
    return {major: version for major in OLDEST_DRIVERS if (version := installed_version(f"nvidia-nvshmem-cu{major}"))}
