"""Builds and controls transport.cpp, with which ranks on one GPU use NVSHMEM's real proxy thread."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from deep_ep._backends.native import loader
from deep_ep._backends.native.window import drain_network
from tests.machine import Machine

SOURCE_VARIABLE, VERSION = "NVSHMEM_SOURCE_DIR", (3, 4, 5)
HERE = Path(__file__).parent


class Settings(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("cost_ns", "fence_ns", "jitter_ns", "no_fences"))


class Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("puts", "bytes", "sets", "adds", "fences", "busy_fences", "quiets", "gets")
    )


def obstacle():
    """Says why the proxy platforms cannot run here, or returns None."""
    version = loader.dotted(VERSION)
    if not os.environ.get(SOURCE_VARIABLE):
        return f"needs {SOURCE_VARIABLE}, a checkout of github.com/NVIDIA/nvshmem at v{version}-0"
    if loader.nvshmem_library_version() != VERSION:
        return f"needs NVSHMEM {version}"
    return None if "CUDA_MPS_PIPE_DIRECTORY" in os.environ else "needs benchmarks/with_mps.sh"


def build(folder, capability):
    """Builds the transport and the simulated NIC, and returns their folder."""
    from wheels import compiler, toolchain, variants

    (target,) = targets = variants.parse_targets(capability)
    cuda = toolchain.Cuda.find(variants.Variant(targets, ("nvshmem",)))
    source = Path(os.environ[SOURCE_VARIABLE]).expanduser() / "src"
    includes = cuda.include, toolchain.Nvshmem.find(cuda.major).include, source / "include"
    flags = ["-std=c++17", "-O2"]

    transport = compiler.compile_object(
        ["g++"], [*flags, "-fPIC"], [*includes, source / "modules/transport/common"], HERE / "transport.cpp"
    )
    soname = "-Wl,-soname,nvshmem_transport_libfabric.so.3"
    subprocess.run(["g++", "-shared", soname, transport, "-ldl", "-lrt", "-o", folder / "transport.so"], check=True)
    nic = compiler.compile_object([str(cuda.nvcc)], [*flags, f"-arch=sm_{target.number}"], includes, HERE / "nic.cu")
    subprocess.run(["g++", nic, cuda.runtime, "-ldl", "-lpthread", "-lrt", "-o", folder / "nic"], check=True)
    return str(folder)


def environment(folder, host):
    return {
        "LD_PRELOAD": f"{folder}/transport.so",
        "PROXY_NIC": f"{folder}/nic",
        "PROXY_HOST": f"host-{host}",
        "NVSHMEM_REMOTE_TRANSPORT": "libfabric",
        "NVSHMEM_DISABLE_CUDA_VMM": "1",  # The NIC maps each heap as a whole.
        # NVSHMEM asks nvidia-cuda-mps-control once for each host, and hangs if the answers differ. This hides it.
        "PATH": folder,
    }


class Proxy:
    """A rank's transport. Making it also gives the rank a mock NIC, which deep_ep's checks accept."""

    def __init__(self, folder):
        Machine(Path(tempfile.mkdtemp(dir=folder))).with_verbs("mock0", "mock").__enter__()
        library = ctypes.CDLL(f"{folder}/transport.so")
        self._settings, self._counts = (
            Settings.in_dll(library, "proxy_settings"),
            Counts.in_dll(library, "proxy_counts"),
        )

    def read_counts(self):
        """What this rank has sent since the last reading."""
        assert drain_network(loader.nvshmem(), torch.cuda.current_device(), 30)
        counts = Counts.from_buffer_copy(self._counts)
        ctypes.memset(ctypes.addressof(self._counts), 0, ctypes.sizeof(Counts))
        return counts

    @contextlib.contextmanager
    def settings(self, **values):
        for name, value in values.items():
            setattr(self._settings, name, value)
        try:
            yield
        finally:
            ctypes.memset(ctypes.addressof(self._settings), 0, ctypes.sizeof(Settings))


install = functools.cache(Proxy)
