"""The NVIDIA driver, and whether it can run a native module."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import torch

from deep_ep._backends.native import remedies
from deep_ep.errors import SetupError


def describe() -> dict[str, str | None] | None:
    """Returns the driver's version and the newest CUDA that it runs, or None if there is no driver."""
    try:
        library, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    library.cuDriverGetVersion(ctypes.byref(number))
    record = Path("/sys/module/nvidia/version")
    version = record.read_text().strip() if record.exists() else None
    return {"version": version, "cuda": f"{number.value // 1000}.{number.value % 1000 // 10}"}


def check(module: Any) -> None:
    """Raises unless there is a driver, and both torch and the module can use it."""
    if (driver := describe()) is None:
        raise SetupError("there is no NVIDIA driver", "run on a machine with an NVIDIA GPU (nvidia-smi lists them)")
    runs, drivers = f"the driver runs CUDA {driver['cuda']}", remedies.OLDEST_DRIVERS
    major, needed = int(float(str(driver["cuda"]))), module.cuda_version[0]
    if major < min(drivers):
        raise SetupError(f"{runs}, and deep_ep needs CUDA 12", f"install driver {drivers[12]} or later")
    if torch.version.cuda is None:
        raise SetupError("this torch is not a CUDA build", f"install one ({remedies.install_torch(major)})")
    if major == 12 and torch.version.cuda.startswith("13."):
        raise SetupError(
            f"{runs}, and torch is built for CUDA {torch.version.cuda}",
            f"install driver {drivers[13]} or later, or a torch for CUDA 12 ({remedies.install_torch(12)})",
        )
    if major < needed:
        command = remedies.reinstall_nvshmem() if module.across_nodes else remedies.rebuild(DEEP_EP_CUDA_MAJOR=major)
        raise SetupError(
            f"{runs}, and this build has CUDA {needed}",
            f"install driver {drivers[needed]} or later, or a build for CUDA {major} ({command})",
        )
