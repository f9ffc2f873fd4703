"""The one file that uses torch's private names.

Most of them are faster forms of public calls, the ones that torch's own compiler generates. A low-latency call has only
a few microseconds of host time, and `torch.empty` or `torch.cuda.current_stream` alone would use them up.

Any release of torch may drop a private name. So each is looked up when it is first used, and a public call takes its
place if it is missing. Write `torch_private.name(...)`: importing the name itself would look it up at once.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

current_device: Callable[[], int]
current_raw_stream: Callable[[int], int]  # The `cudaStream_t` of a GPU's current stream.
new_event: Callable[[], torch.cuda.Event]
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # Size, stride and dtype.
keep_gpu_busy: Callable[[int], None]  # For this many clock cycles.

# For each of the names above: where torch keeps it, and what to call instead.
_NAMES: dict[str, tuple[str, Callable[..., Any]]] = {
    "current_device": ("_C._cuda_getDevice", lambda: torch.cuda.current_device()),
    "current_raw_stream": ("_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream),
    "new_event": ("_C._CudaEventBase", lambda: torch.cuda.Event()),
    "empty_on_current_gpu": (
        "_C._dynamo.guards._empty_strided_cuda",
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda"),
    ),
    # There is no public form. Without it, the GPU times of `deep-ep bench` include the host's time to launch.
    "keep_gpu_busy": ("cuda._sleep", lambda cycles: None),
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path, function = _NAMES[name]
    with contextlib.suppress(AttributeError):
        function = operator.attrgetter(path)(torch)
    globals()[name] = function  # Later uses find it here, and do not call this function.
    return function


def carries_cpu_tensors(group: dist.ProcessGroup) -> bool:
    """Whether the group has a backend for the CPU, such as gloo."""
    try:
        return torch.device("cpu") in group._device_types
    except AttributeError:
        return "cpu:" in dist.get_backend_config(group)
