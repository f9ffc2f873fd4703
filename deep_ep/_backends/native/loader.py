"""Loads the native modules on first use, so that the rest of the package works without them.

A source build has one nvshmem module. The add-on has one for each layout of IBGDA's queues, in a folder named after the
NVSHMEM that it was built for, and the loader picks the one that fits the installed library.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import re
from pathlib import Path
from typing import Any

import torch

from deep_ep._backends.native import driver, remedies
from deep_ep.errors import SetupError
from deep_ep.version import __version__

# A warp has 32 lanes. The kernels use one lane for each rank of a node, and one for each link: a source rank for which
# this rank is the gateway.
MAX_NODE_RANKS = MAX_LINKS = 32
MAX_RANKS = 256
OLDEST_GPU = (8, 0)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _refuse_unbuilt_clone() -> None:
    """In a clone, Python finds the source folder before the installed package, and that folder has no kernels."""
    package = Path(__file__).resolve().parents[2]
    if (package.parent / "csrc").is_dir() and not any(package.glob("_core.*")):
        raise SetupError(
            f"deep_ep was imported from the source folder {package}, which has no compiled kernels",
            f"start Python outside {package.parent} to use the installed package, or build the kernels in that folder "
            "(pip install -e .)",
        )


@functools.cache
def core() -> Any:
    """Returns the core module, whose kernels serve one node. Raises `SetupError` if it does not load."""
    _refuse_unbuilt_clone()
    try:
        return importlib.import_module("deep_ep._core")
    except ImportError as error:
        reason = f"deep_ep's native module does not load ({error})"
        raise SetupError(reason, f"build it for this Python ({remedies.rebuild()})") from error


def nvshmem_package() -> str | None:
    """Names the package that has the nvshmem module: this one in a source build, the add-on wheel's, or None."""
    if importlib.util.find_spec("deep_ep._nvshmem"):
        return "deep_ep"
    spec = importlib.util.find_spec("deep_ep_nvshmem")
    folders = (spec and spec.submodule_search_locations) or []  # Removing the add-on with pip can leave its folder.
    return "deep_ep_nvshmem" if any(any(Path(folder).rglob("_nvshmem.*")) for folder in folders) else None


def _nvshmem_modules() -> dict[tuple[int, ...], str]:
    """Maps the NVSHMEM that each installed module was built for to its name. The key is empty if the name lacks it."""
    if (package := nvshmem_package()) is None:
        return {}
    spec = importlib.util.find_spec(package)
    folders = (spec.submodule_search_locations or []) if spec else []
    names = {file.parent.name for folder in folders for file in Path(folder).glob("v*/_nvshmem.*")}
    return {numbers(name): f"{package}.{name}._nvshmem" for name in names} or {(): f"{package}._nvshmem"}


def missing_nvshmem_library(reason: str) -> SetupError:
    """Returns the error for NVSHMEM's library or nvshmem4py when it does not load."""
    if command := remedies.restore_lost_files():
        return SetupError(reason, f"restore the files that a package of deep-ep[nvshmem] has lost ({command})")
    if nvshmem_package() == "deep_ep":  # A source build's modules all have the same CUDA.
        command = remedies.install_libraries(core().cuda_version[0])
    else:
        command = remedies.install_nvshmem()
    return SetupError(reason, f"install deep-ep[nvshmem] ({command})")


@functools.cache
def nvshmem_library() -> Path:
    """Loads NVSHMEM's host library and returns its file. It is found as nvshmem4py finds it, so both share it."""
    try:
        return Path(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvshmem_host").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"NVSHMEM's library, libnvshmem_host.so.3, does not load ({str(error).splitlines()[0]})"
        raise missing_nvshmem_library(reason) from error


@functools.cache
def nvshmem_library_version() -> tuple[int, ...]:
    parts = [ctypes.c_int() for _ in range(3)]
    ctypes.CDLL(str(nvshmem_library())).nvshmemx_vendor_get_version_info(*map(ctypes.byref, parts))
    return tuple(part.value for part in parts)


def nvshmem_library_cuda() -> int | None:
    """Returns the library's major version of CUDA, or None if it is not from one of NVIDIA's Python packages.

    The packages for CUDA 12 and 13 write the same file, so its size tells whose it is.
    """
    library = nvshmem_library().resolve()
    for major, package in remedies.nvshmem_packages().items():
        for file in package.files or ():
            if file.size == library.stat().st_size and Path(str(file.locate())).resolve() == library:
                return major
    return None


def rebuild_for_nvshmem(version: tuple[int, ...]) -> str:
    """Returns the fix that builds the nvshmem module for this version of NVSHMEM, and for the same GPUs as before."""
    targets = re.sub(r"sm(\d+)(\d)", r"\1.\2", core().architectures).replace(", ", ";")
    cuda = nvshmem_library_cuda() or remedies.cuda_for_nvshmem()
    command = remedies.rebuild(
        DEEP_EP_NVSHMEM_VERSION=dotted(version), DEEP_EP_CUDA_MAJOR=cuda, TORCH_CUDA_ARCH_LIST=targets
    )
    return f"build deep-ep[nvshmem] for that version ({command})"


def _import_nvshmem(name: str, running: tuple[int, ...]) -> Any:
    """Imports an nvshmem module, and checks it against this package and against the library's version."""
    if not numbers(remedies.OLDEST_NVSHMEM) <= running < (4,):
        command = remedies.replace_library(nvshmem_library_cuda() or remedies.cuda_for_nvshmem())
        raise SetupError(
            f"the NVSHMEM library is version {dotted(running)}, and deep_ep was built for {remedies.OLDEST_NVSHMEM} "
            "or a later 3.x",
            f"install a version that deep-ep[nvshmem] supports ({command})",
        )
    is_addon = not name.startswith("deep_ep.")
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        reason = f"deep_ep's NVSHMEM module does not load beside NVSHMEM {dotted(running)} ({error})"
        fix = f"reinstall deep-ep[nvshmem] ({remedies.reinstall_nvshmem()})" if is_addon else None
        raise SetupError(reason, fix or rebuild_for_nvshmem(running)) from error

    if module.version != __version__:
        raise SetupError(
            f"the {'add-on deep-ep-nvshmem' if is_addon else 'NVSHMEM module'} is version {module.version}, but "
            f"deep-ep is {__version__}",
            f"install deep-ep[nvshmem] from one release ({remedies.install_nvshmem()})",
        )
    if running[:2] < module.nvshmem_version[:2]:
        raise SetupError(
            f"the NVSHMEM library is version {dotted(running)}, and deep_ep was built for "
            f"{dotted(module.nvshmem_version)} or a later 3.x",
            rebuild_for_nvshmem(running),
        )
    return module


@functools.cache
def nvshmem() -> Any:
    """Returns the newest nvshmem module that the NVSHMEM library can run. Raises `SetupError` if none fits."""
    if not (modules := _nvshmem_modules()):
        _refuse_unbuilt_clone()
        fix = f"install deep-ep[nvshmem] ({remedies.install_nvshmem()})"
        raise SetupError("this build of deep_ep has no NVSHMEM module", fix)
    running = nvshmem_library_version()
    picked = max((built for built in modules if built[:2] <= running[:2]), default=min(modules))
    module = _import_nvshmem(modules[picked], running)
    if (library_cuda := nvshmem_library_cuda()) not in (None, module.cuda_version[0]):
        raise SetupError(
            f"the NVSHMEM library is for CUDA {library_cuda}, and deep_ep's NVSHMEM module is for CUDA "
            f"{module.cuda_version[0]}",
            f"install deep-ep[nvshmem] for CUDA {remedies.cuda_for_nvshmem()} ({remedies.reinstall_nvshmem()})",
        )
    return module


def why_nvshmem_was_picked() -> str:
    running, modules = dotted(nvshmem_library_version()), _nvshmem_modules()
    if len(modules) == 1:
        return f"it is the only one installed, and runs on NVSHMEM {running}"
    choices = " and ".join(map(dotted, sorted(modules)))
    return f"of the add-on's modules, built for NVSHMEM {choices}, it is the newest that runs on {running}"


def load_kernels(module: Any, device: torch.device) -> None:
    """Loads the module's kernels onto the GPU. The error says what to do if the driver or the GPU does not fit."""
    try:
        module.load_kernels(device.index)
    except module.CudaError as error:
        driver.check(module)
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < OLDEST_GPU:
            reason = f"the GPU is sm{major}{minor}, and the kernels need sm80 or later"
            raise SetupError(reason, "use a newer GPU") from error
        raise SetupError(
            f"{error}. The GPU is sm{major}{minor}, and this build has code for {module.architectures} from CUDA "
            f"{dotted(module.cuda_version)}",
            f"build for this GPU ({remedies.rebuild(TORCH_CUDA_ARCH_LIST=f'{major}.{minor}')})",
        ) from error
