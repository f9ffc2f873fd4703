"""The arguments that make setuptools build a variant. The root project and the add-on both use them."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from wheels import compiler, toolchain, variants


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Reports a bad setting or a missing tool in one line, since a traceback would only hide the message."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise SystemExit(f"deep-ep: {error}") from None


def selected_variant(addon: bool = False) -> variants.Variant:
    with one_line_errors():
        toolchain.nvshmem_version()
        return variants.from_environment(os.environ, addon)


def setup_arguments(variant: variants.Variant) -> dict[str, Any]:
    class Build(build_ext):
        def build_extension(self, ext: Extension) -> None:
            module, output = ext.name.rpartition("._")[2], Path(self.get_ext_fullpath(ext.name))
            with one_line_errors():
                compiler.build_module(module, variant, output)
            if module == "nvshmem":
                shutil.copyfile(
                    toolchain.Nvshmem.find(toolchain.Cuda.find()).licence, output.with_name(compiler.NVSHMEM_LICENCE)
                )

    return {
        "ext_modules": [Extension(f"{variant.package}._{module}", sources=[]) for module in variant.modules],
        "cmdclass": {"build_ext": Build},
        "license_expression": "MIT AND LicenseRef-NVIDIA-Proprietary" if "nvshmem" in variant.modules else "MIT",
        # Each variant has its own build folder, so that it picks up no other variant's files.
        "options": {"build": {"build_base": str(compiler.ROOT / "build" / variant.name)}},
    }
