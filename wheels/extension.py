"""Compiles a native module: its kernels with nvcc, and the rest with the C++ compiler."""

from __future__ import annotations

import subprocess
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools.command.build_ext import build_ext

from wheels import toolchain
from wheels.variants import Variant


class CudaExtension(Pybind11Extension):
    def __init__(self, module: str, variant: Variant) -> None:
        self.kernels = f"csrc/modules/{module}.cu"
        self.variant = variant
        super().__init__(
            f"deep_ep._{module}",
            sources=sorted(str(path) for path in Path("csrc").rglob("*.cpp")),
            include_dirs=["csrc"],
            define_macros=[
                ("DEEP_EP_ARCHITECTURES", f'"{", ".join(map(str, variant.targets))}"'),
                ("DEEP_EP_HAS_SM90_FEATURES", str(int(variant.uses_tma))),
            ],
            libraries=["dl", "pthread", "rt"],
            # Hides the CUDA runtime's symbols, which torch's own copy must not be confused with.
            extra_link_args=["-Wl,--exclude-libs,ALL", "-s"],
            cxx_std=17,
        )

    def nvcc_flags(self) -> list[str]:
        flags = ["-std=c++17", "-O3", "-Icsrc", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        for target in self.variant.targets:
            flags.append(f"-gencode=arch=compute_{target.number},code=sm_{target.number}")
            if target.ptx:
                flags.append(f"-gencode=arch=compute_{target.number},code=compute_{target.number}")
        return flags if self.variant.sm90_features else [*flags, "-DDISABLE_SM90_FEATURES"]


class BuildExtension(build_ext):
    def build_extension(self, ext: CudaExtension) -> None:
        cuda = toolchain.find()
        kernels = Path(self.build_temp, ext.kernels).with_suffix(".o")
        kernels.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([cuda.nvcc, *ext.nvcc_flags(), "-c", ext.kernels, "-o", kernels], check=True)

        ext.include_dirs.append(str(cuda.include))
        ext.extra_objects = [str(kernels), str(cuda.runtime)]
        self.force = True  # setuptools compares the dates of sources only, not of headers or objects.
        with ParallelCompile("MAX_JOBS"):
            super().build_extension(ext)
