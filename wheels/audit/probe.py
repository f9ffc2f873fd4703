"""The parts of the audit that load a wheel's code. It is run as a script, and prints JSON."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import inspect
import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

_PUBLIC_MODULES = ("deep_ep", "deep_ep.nn", "deep_ep.utils")


def _load(path: str, library: str) -> Any:
    """Loads a module. `library` is the NVSHMEM library to load it beside, or empty for the installed one."""
    name = Path(path).name.partition(".")[0]
    if library:
        ctypes.CDLL(library)
    elif name == "_nvshmem":
        importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvshmem_host")
    sys.setdlopenflags(os.RTLD_NOW)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(path: str, library: str) -> None:
    _load(path, library)


def versions(path: str, library: str) -> tuple[int, str]:
    """Returns the module's major version of CUDA, and its version of NVSHMEM or an empty string."""
    module = _load(path, library)
    return module.cuda_version[0], ".".join(map(str, getattr(module, "nvshmem_version", ())))


def launches(path: str, library: str, shared_bytes: str) -> dict[str, list[tuple[int, int, int]]]:
    """Returns each kernel's launches on a GPU with this much shared memory.

    A launch is given as (threads, dynamic shared bytes, blocks per SM).
    """
    module = _load(path, library)
    limits, shapes = module.Limits(100, int(shared_bytes), 40 << 20, 200), {"dispatch": set(), "combine": set()}  # type: ignore[var-annotated]
    row_sizes = [*range(16, 34 << 10, 112), *(1 << power for power in range(4, 20))]
    for row, topk, scales, sms in itertools.product(row_sizes, (0, 8, 32), (0, 56, 2048), (1, 100)):
        payload = [(0, size, 4, size) for size in (row, 8 * topk, 4 * topk, 4 * scales)]
        geometries = {"dispatch": module.dispatch_geometry(payload, module.RowForm.EXPANDED, 1, sms, 1 << 30, limits)}
        if not scales:
            geometries["combine"] = module.combine_geometry(payload, 8, 1, 1 << 30, limits)
        for kernel, geometry in geometries.items():
            shapes[kernel].add((geometry.threads, geometry.shared_bytes, 1))
    return {kernel: [bound] for kernel, bound in module.launch_bounds().items()} | {
        k: list(v) for k, v in shapes.items()
    }


def interface(folder: str) -> dict[str, str]:
    """Every public name, with its signature."""
    sys.path.insert(0, folder)
    names = {}

    def add(name: str, value: object) -> None:
        signed = inspect.isfunction(value) or inspect.ismethod(value)
        names[name] = re.sub(" at 0x[0-9a-f]+", "", str(inspect.signature(value))) if callable(value) and signed else ""

    for module in map(importlib.import_module, _PUBLIC_MODULES):
        for name in module.__all__:
            add(f"{module.__name__}.{name}", value := getattr(module, name))
            for member, item in inspect.getmembers(value) if inspect.isclass(value) else ():
                if member == "__init__" or not member.startswith("_"):
                    add(f"{module.__name__}.{name}.{member}", item)
    return names


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
