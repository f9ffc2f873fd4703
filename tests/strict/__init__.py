"""Builds and loads the nvshmem module with the strict network of network.cu in NVSHMEM's place."""

import contextlib
import ctypes
import functools
import importlib.util
from pathlib import Path
from unittest import mock

import torch

from deep_ep._backends.native import loader

FAULTS = ("none", "no_fence", "no_quiet", "signal_apart", "late_bytes")


class Meter(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("puts", "bytes", "signals", "refused"))


def build(folder):
    """Builds the module for this machine's GPU with nvcc. That takes a minute or two unless its objects are cached."""
    from wheels import compiler, variants

    targets = variants.parse_targets("{}.{}".format(*torch.cuda.get_device_capability()))
    variant = variants.Variant(targets, ("nvshmem",), sm90_features=loader.core().has_sm90_features)
    compiler.build_module("nvshmem", variant, folder / "_nvshmem.so", Path(__file__).with_name("network.cu"))
    return str(folder / "_nvshmem.so")


class Network:
    def __init__(self, path):
        loader.nvshmem_library_version()
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_nvshmem", path))
        module.__spec__.loader.exec_module(module)
        mock.patch.object(loader, "nvshmem", lambda: module).start()
        self._controls = ctypes.CDLL(path)

    def read_meter(self):
        """What this rank has sent since the last reading."""
        meter = Meter()
        assert self._controls.read_meter(ctypes.byref(meter)) == 0
        return meter

    @contextlib.contextmanager
    def fault(self, name):
        assert self._controls.set_fault(FAULTS.index(name)) == 0
        try:
            yield
        finally:
            self._controls.set_fault(0)

    def put_from(self, tensor):
        assert self._controls.put_from(ctypes.c_void_p(tensor.data_ptr())) == 0


install = functools.cache(Network)
