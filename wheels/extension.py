"""The arguments that make setuptools build a variant. The root project and the add-on both use them."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from wheels import compiler, machine, toolchain, variants


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Reports a bad setting or a missing tool in one line, since a traceback would only hide the message."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise SystemExit(f"deep-ep: {error}") from None


def _with_this_machines_gpus(variant: variants.Variant) -> variants.Variant:
    """Adds a target for each GPU here that has no machine code in the variant."""
    if toolchain.setting("TORCH_CUDA_ARCH_LIST") or (driver := machine.driver()) is None:
        return variant
    machine_code = variants.Variant(variant.targets, ("nvshmem",))
    missing = {"{}.{}".format(*gpu) for gpu in driver.capabilities if not machine_code.runs_on("nvshmem", *gpu)}
    added = (variants.Target(capability) for capability in variants.CAPABILITIES if capability in missing)
    return dataclasses.replace(variant, targets=(*variant.targets, *added))


def _without_unusable_nvshmem(variant: variants.Variant, before_fetching: bool) -> variants.Variant:
    """Leaves out the nvshmem module if the installed NVSHMEM is for another CUDA than the build's.

    The module's requirements would overwrite that NVSHMEM, or make the installer change the torch that brought it.
    """
    is_asked_for = variant.cuda or variant.is_addon or toolchain.setting("NVSHMEM_DIR") or toolchain.requested_nvshmem()
    if "nvshmem" not in variant.modules or is_asked_for or not (installed := machine.installed_nvshmems()):
        return variant
    if before_fetching and toolchain.cuda_instead_of_fetching(variant) is None:
        major = toolchain.FETCHED_CUDA  # Until it is fetched, `cuda_major` would find any other that is on PATH.
    else:
        major = toolchain.cuda_major(variant)
    if major in installed:
        return variant
    print(
        f"deep-ep: the nvshmem module is left out, because this build has CUDA {major} and the installed NVSHMEM is "
        f"for CUDA {max(installed)}. To get it, set DEEP_EP_CUDA_MAJOR={max(installed)}",
        file=sys.stderr,
    )
    return dataclasses.replace(variant, modules=("core",))


def selected_variant(addon: bool = False, before_fetching: bool = False) -> variants.Variant:
    """Returns the variant that the environment variables select, fitted to this machine where they leave a choice."""
    with one_line_errors():
        toolchain.requested_nvshmem()
        variant = variants.from_environment(os.environ, addon)
        return _without_unusable_nvshmem(_with_this_machines_gpus(variant), before_fetching)


def _addon_modules(variant: variants.Variant) -> dict[str, str]:
    """Maps the name of each of the add-on's modules to its version of NVSHMEM, which the loader reads from the name."""
    if toolchain.setting("NVSHMEM_DIR"):
        versions: tuple[str, ...] = (toolchain.Nvshmem.find(toolchain.cuda_major(variant)).version,)
    else:
        versions = (requested,) if (requested := toolchain.requested_nvshmem()) else variants.ADDON_NVSHMEMS
    return {f"{variant.package}.v{version.replace('.', '_')}._nvshmem": version for version in versions}


def setup_arguments(variant: variants.Variant) -> dict[str, Any]:
    with one_line_errors():
        addon_modules = _addon_modules(variant) if variant.is_addon else {}

    class Build(build_ext):
        def build_extension(self, ext: Extension) -> None:
            module, output = ext.name.rpartition("._")[2], Path(self.get_ext_fullpath(ext.name))
            with one_line_errors():
                if module == "core":
                    compiler.build_module(module, variant, output)
                    return
                cuda = toolchain.Cuda.find(variant).major
                if variant.is_addon and not toolchain.setting("NVSHMEM_DIR"):
                    nvshmem = toolchain.Nvshmem.fetch(cuda, addon_modules[ext.name])
                else:
                    nvshmem = toolchain.Nvshmem.find(cuda)
                compiler.build_module(module, variant, output, nvshmem=nvshmem)
                shutil.copyfile(nvshmem.licence, output.with_name(compiler.NVSHMEM_LICENCE))

    # Each build has a new folder, so that it picks up no file of another variant or of an earlier tree.
    folder = tempfile.mkdtemp(prefix="deep-ep-build-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    names = list(addon_modules) or [f"{variant.package}._{module}" for module in variant.modules]
    return {
        "ext_modules": [Extension(name, sources=[]) for name in names],
        "cmdclass": {"build_ext": Build},
        "license_expression": "MIT AND LicenseRef-NVIDIA-Proprietary" if "nvshmem" in variant.modules else "MIT",
        "options": {"build": {"build_base": folder}},
    }
