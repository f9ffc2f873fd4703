"""Loads the native modules on first use, so that the rest of the package works without them."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
from pathlib import Path
from typing import Any

import torch

from deep_ep.errors import SetupError
from deep_ep.version import __version__

# A warp has 32 lanes. The kernels use one lane for each rank of a node, and one for each link: a source rank for which
# this rank is the gateway.
MAX_NODE_RANKS = MAX_LINKS = 32
MAX_RANKS = 256

INSTALL_NVSHMEM = 'install deep-ep[nvshmem] (in a clone: pip install ".[nvshmem]")'
_REINSTALL = "build it for this Python and this GPU (in a clone: pip install .)"


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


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
        raise SetupError(f"deep_ep's native module does not load ({error})", _REINSTALL) from error


def nvshmem_package() -> str | None:
    """Names the package that has the nvshmem module: this one in a source build, the add-on wheel's, or None."""
    if importlib.util.find_spec("deep_ep._nvshmem"):
        return "deep_ep"
    return "deep_ep_nvshmem" if importlib.util.find_spec("deep_ep_nvshmem") else None


@functools.cache
def nvshmem_library_version() -> tuple[int, ...]:
    """Loads NVSHMEM's host library and returns its version. It is found as nvshmem4py finds it, so both share it."""
    try:
        library = ctypes.CDLL(
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvshmem_host").abs_path
        )
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"NVSHMEM's library, libnvshmem_host.so.3, does not load ({str(error).splitlines()[0]})"
        raise SetupError(reason, INSTALL_NVSHMEM) from error
    parts = [ctypes.c_int() for _ in range(3)]
    library.nvshmemx_vendor_get_version_info(*map(ctypes.byref, parts))
    return tuple(part.value for part in parts)


@functools.cache
def nvshmem() -> Any:
    """Returns the nvshmem module, after checking that its version fits this package and the NVSHMEM library."""
    if (package := nvshmem_package()) is None:
        _refuse_unbuilt_clone()
        raise SetupError("this build of deep_ep has no NVSHMEM module", INSTALL_NVSHMEM)
    running = nvshmem_library_version()
    try:
        module = importlib.import_module(f"{package}._nvshmem")
    except ImportError as error:
        reason = f"deep_ep's NVSHMEM module does not load beside NVSHMEM {dotted(running)} ({error})"
        raise SetupError(reason, INSTALL_NVSHMEM) from error

    if module.version != __version__:
        raise SetupError(
            f"the add-on deep-ep-nvshmem is version {module.version}, but deep-ep is {__version__}",
            f"install deep-ep[nvshmem] from both wheels of one release (pip install "
            f'"$(ls deep_ep-{__version__}-*.whl)[nvshmem]" deep_ep_nvshmem-{__version__}-*.whl)',
        )
    built = module.nvshmem_version
    if running[0] != built[0] or running[1] < built[1]:
        raise SetupError(
            f"the NVSHMEM library is version {dotted(running)}, and deep_ep was built for {dotted(built)} or a later "
            f"{built[0]}.x",
            f'upgrade it (pip install "nvidia-nvshmem-cu{module.cuda_version[0]}>={dotted(built)},<{built[0] + 1}"), '
            f"or build deep-ep[nvshmem] with DEEP_EP_NVSHMEM_VERSION={dotted(running)}",
        )
    return module


def load_kernels(module: Any, device: torch.device) -> None:
    """Loads the module's kernels onto the GPU. The error says how to rebuild if the build has no code for it."""
    try:
        module.load_kernels(device.index)
    except module.CudaError as error:
        major, minor = torch.cuda.get_device_capability(device)
        raise SetupError(
            f"{error}. The GPU is sm{major}{minor}, and this build has code for {module.architectures} from CUDA "
            f"{dotted(module.cuda_version)}",
            f"set TORCH_CUDA_ARCH_LIST={major}.{minor} and {_REINSTALL}",
        ) from error
