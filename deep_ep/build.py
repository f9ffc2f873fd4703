"""What this installation was built with."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from deep_ep._backends.native import loader
from deep_ep.errors import SetupError
from deep_ep.version import __version__


def _describe(module: Any) -> dict[str, Any]:
    return {
        "version": module.version,
        "architectures": re.findall(r"sm\w+", module.architectures),
        "ptx": re.findall(r"(sm\w+)\+PTX", module.architectures),
        "sm90_features": module.has_sm90_features,
        "cuda": loader.dotted(module.cuda_version),
        "nvshmem": loader.dotted(module.nvshmem_version) if module.across_nodes else None,
    }


def build_info() -> dict[str, Any]:
    """Returns the `version`, the `variant` ("base" or "nvshmem"), and under `modules` each native module that loads.

    It needs no GPU. Where the nvshmem module is installed it loads NVSHMEM's library, but does not start it.
    """
    modules = {}
    for name, load in (("core", loader.core), ("nvshmem", loader.nvshmem)):
        with contextlib.suppress(SetupError):
            modules[name] = _describe(load())
    return {"version": __version__, "variant": "nvshmem" if loader.nvshmem_package() else "base", "modules": modules}
