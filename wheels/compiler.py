"""Compiles a native module: its kernels with nvcc, and the rest with the C++ compiler.

Object files are cached in build/objects under a hash of all their inputs. Variants therefore share equal objects, and
no object can be stale.
"""

from __future__ import annotations

import functools
import hashlib
import os
import runpy
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from wheels.toolchain import Cuda, Nvshmem, setting
from wheels.variants import ADDON_NVSHMEMS, NVSHMEM_RELEASES, Variant

ROOT = Path(__file__).resolve().parents[1]
CSRC = ROOT / "csrc"
OBJECTS = Path(setting("DEEP_EP_OBJECT_CACHE") or ROOT / "build" / "objects").expanduser()
VERSION: str = runpy.run_path(str(ROOT / "deep_ep/version.py"))["__version__"]
NVSHMEM_LICENCE = "NVSHMEM-LICENSE.txt"  # This file is shipped beside the module that has a part of NVSHMEM linked in.

# The sources that belong to one module only. Every other .cpp file is in both modules.
OWN_SOURCES = {"core": ("bindings/core.cpp", "host/ipc.cpp", "host/pinned.cpp"), "nvshmem": ("bindings/nvshmem.cpp",)}


def _run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def compile_object(compiler: Sequence[str], flags: Sequence[str], includes: Sequence[object], source: Path) -> Path:
    """Compiles one source file unless its object is cached, and returns the object's path.

    The hash covers the contents of the files but not their paths, which differ from one isolated build to the next.
    """
    command = [*compiler, *flags, *(f"-I{folder}" for folder in includes), source]
    rule = _run(*command, "-M").replace("\\\n", " ")
    digest = hashlib.sha256(repr((_run(*compiler, "--version"), _run(*_cxx(), "--version"), flags)).encode())
    for name in shlex.split(rule.partition(":")[2]):
        digest.update(hashlib.sha256(Path(name).read_bytes()).digest())

    return _cached(source, digest.hexdigest(), *command, "-c")


def _cached(source: Path, digest: str, *command: object) -> Path:
    """Returns the object that a command makes from a source. It runs the command only if the cache lacks the digest."""
    result = OBJECTS / f"{source.stem}-{digest[:24]}.o"
    if not result.exists():
        print(f"compiling {source.name}", flush=True)
        OBJECTS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=OBJECTS) as folder:  # An interrupted build must leave no partial object.
            _run(*command, "-o", Path(folder, result.name))
            Path(folder, result.name).replace(result)
    return result


def _link_device_code(cuda: Cuda, gencode: Sequence[str], kernels: Path, library: Path) -> Path:
    """Links the kernels to NVSHMEM's device library. That takes minutes for a GPU for which it has only PTX."""
    flags = ["-dlink", "-Xcompiler=-fPIC,-fvisibility=hidden", "-cudadevrt=none", *gencode]
    digest = hashlib.sha256(repr(flags).encode() + kernels.read_bytes() + library.read_bytes()).hexdigest()
    return _cached(library, digest, cuda.nvcc, *flags, f"-L{cuda.runtime.parent}", kernels, library)


def _cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX", "").strip() or "g++")


def _jobs() -> int:
    text = os.environ.get("MAX_JOBS", "").strip() or str(len(os.sched_getaffinity(0)))
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"MAX_JOBS is {text!r}; it must be a whole number, at least 1")
    return int(text)


def _gencode(module: str, variant: Variant) -> list[str]:
    return [
        f"-gencode=arch=compute_{target.number},code={kind}_{target.number}"
        for target in variant.targets_of(module)
        for kind in (("sm", "compute") if target.ptx else ("sm",))
    ]


def build_module(
    module: str, variant: Variant, output: Path, kernels: Path | None = None, nvshmem: Nvshmem | None = None
) -> None:
    """Compiles and links a native module.

    `kernels`, if given, is compiled instead of the module's file in csrc/modules. `nvshmem`, if given, is used instead
    of the installed NVSHMEM.
    """
    import pybind11  # pybind11 is not installed yet when the add-on's build requirements are worked out.

    cuda = Cuda.find(variant)
    nvshmem = (nvshmem or Nvshmem.find(cuda.major)) if module == "nvshmem" else None
    includes: list[object] = [CSRC, cuda.include, *([nvshmem.include] if nvshmem else [])]
    common = ["-std=c++17", f"-DDEEP_EP_ACROSS_NODES={int(bool(nvshmem))}"]

    # There is no --compress-mode here, because drivers before 550 cannot read what it produces.
    device_flags = [*common, "-O3", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden", *_gencode(module, variant)]
    if not variant.sm90_features:
        device_flags.append("-DDISABLE_SM90_FEATURES")
    if any(target.ptx and target.major < 9 for target in variant.targets_of(module)):
        device_flags.append("-DDEEP_EP_HAS_AMPERE_PTX")  # See copy_in in csrc/device/copy.cuh.
    # NVSHMEM's device library is linked in. Functions that a block of 1024 threads calls must fit in 64 registers.
    if nvshmem:
        device_flags += ["-rdc=true", "-maxrregcount=64"]
    jobs = [
        functools.partial(
            compile_object, [str(cuda.nvcc)], device_flags, includes, kernels or CSRC / f"modules/{module}.cu"
        )
    ]

    host_flags = [
        *common,
        "-O2",
        "-DNDEBUG",
        "-fPIC",
        "-fvisibility=hidden",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    # Each of these definitions goes only to the file that reads it, so that variants share all other objects.
    definitions = {
        "common.cpp": [
            f'-DDEEP_EP_VERSION="{VERSION}"',
            f'-DDEEP_EP_ARCHITECTURES="{", ".join(map(str, variant.targets_of(module)))}"',
            f"-DDEEP_EP_HAS_SM90_FEATURES={int(any(map(variant.uses_tma, variant.targets)))}",
        ],
        "nvshmem.cpp": [
            f'-DDEEP_EP_IBGDA_LAYOUTS="{" ".join(ADDON_NVSHMEMS)}"',
            f'-DDEEP_EP_NEWEST_NVSHMEM="{NVSHMEM_RELEASES[-1]}"',
        ],
    }
    includes = [*includes, pybind11.get_include(), sysconfig.get_path("include")]
    foreign = {CSRC / name for other, names in OWN_SOURCES.items() if other != module for name in names}
    for source in sorted(set(CSRC.rglob("*.cpp")) - foreign):
        flags = [*host_flags, *definitions.get(source.name, ())]
        jobs.append(functools.partial(compile_object, _cxx(), flags, includes, source))

    with ThreadPoolExecutor(_jobs()) as pool:
        inputs = list(pool.map(lambda job: job(), jobs))

    output.parent.mkdir(parents=True, exist_ok=True)
    if nvshmem:
        linked = _link_device_code(cuda, _gencode(module, variant), inputs[0], nvshmem.device_library)
        inputs += [linked, nvshmem.device_library, nvshmem.host_library]
    # Hides the static libraries' symbols, which must not be confused with those of torch's own copies.
    flags = ["-shared", "-s", "-Wl,--exclude-libs,ALL", *shlex.split(os.environ.get("LDFLAGS", ""))]
    _run(*_cxx(), *flags, *inputs, cuda.runtime, "-ldl", "-lpthread", "-lrt", "-o", output)
