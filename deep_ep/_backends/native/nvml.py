"""Asks NVML, the driver's management library, what CUDA does not tell a process about its GPU."""

from __future__ import annotations

import ctypes

import torch


def physical_sms(device: torch.device) -> int:
    """The SMs of the whole GPU. CUDA reports only this process's part of them if MPS limits its threads.

    Returns CUDA's number where NVML has no answer, as for a MIG instance.
    """
    gpu = torch.cuda.get_device_properties(device)
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return gpu.multi_processor_count
    handle, cores = ctypes.c_void_p(), ctypes.c_uint(0)
    nvml.nvmlInit_v2()  # If a call fails, so do the later ones, and `cores` stays 0.
    nvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}".encode(), ctypes.byref(handle))
    nvml.nvmlDeviceGetNumGpuCores(handle, ctypes.byref(cores))
    nvml.nvmlShutdown()
    cores_per_sm = 64 if (gpu.major, gpu.minor) == (8, 0) else 128
    return max(gpu.multi_processor_count, cores.value // cores_per_sm)
