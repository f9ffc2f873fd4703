"""The one file that uses torch's private names.

Most of them are faster forms of public calls, the ones that torch's own compiler generates. A low-latency call has only
a few microseconds of host time, and `torch.empty` or `torch.cuda.current_stream` alone would use them up.

Any release of torch may drop a private name. So each is looked up when it is first used, and a public call takes its
place if it is missing. Write `torch_private.name(...)`: importing the name itself would look it up at once.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

Function = TypeVar("Function", bound=Callable[..., Any])

current_device: Callable[[], int]
current_raw_stream: Callable[[int], int]  # The `cudaStream_t` of a GPU's current stream.
new_event: Callable[[], torch.cuda.Event]
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # Size, stride and dtype.
keep_gpu_busy: Callable[[int], None]  # For this many clock cycles.
without_dispatch_modes: Callable[[], contextlib.AbstractContextManager[object]]
without_function_modes: Callable[[], contextlib.AbstractContextManager[object]]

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
    # There are no public forms of these two either. Without them, the caller's modes see our own operations.
    "without_dispatch_modes": ("utils._python_dispatch._disable_current_modes", contextlib.nullcontext),
    "without_function_modes": ("_C.DisableTorchFunction", contextlib.nullcontext),
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path, function = _NAMES[name]
    with contextlib.suppress(AttributeError):
        function = operator.attrgetter(path)(torch)
    globals()[name] = function  # Later uses find it here, and do not call this function.
    return function


@contextlib.contextmanager
def outside_torch_modes() -> Iterator[None]:
    """Hides the body from the caller's modes, such as selective checkpointing, fake tensors or a default device.

    It is for bookkeeping that is no part of the caller's computation, and that a mode must not record or replace.
    """
    this_module = sys.modules[__name__]  # Only an attribute of the module is looked up on first use.
    with this_module.without_dispatch_modes(), this_module.without_function_modes():
        yield


def never_compiled(function: Function) -> Function:
    """Makes `torch.compile` break its graph at `function`, and run it and all that it calls as ordinary Python.

    `torch.compiler.disable` does the same, but importing it takes a second, and it adds microseconds to every call.
    """
    try:
        frames: Any = operator.attrgetter("_C._dynamo.eval_frame")(torch)
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        function = _disabled_once_needed(function)
    vars(function)["_torchdynamo_disable"] = True  # Keeps dynamo from tracing into it from a compiled caller.
    return function


def _disabled_once_needed(function: Function) -> Function:
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" not in sys.modules:  # Then nothing can be compiling.
            return function(*arguments, **keywords)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*arguments, **keywords)

    return cast(Function, call)


def carries_cpu_tensors(group: dist.ProcessGroup) -> bool:
    """Whether the group has a backend for the CPU, such as gloo."""
    try:
        devices = group._device_types
    except AttributeError:
        return "cpu:" in dist.get_backend_config(group)
    if devices:
        return torch.device("cpu") in devices
    # A group without backends is a stand-in written in Python, which forwards its calls to a real group.
    for value in getattr(group, "__dict__", {}).values():
        if isinstance(value, dist.ProcessGroup):
            return carries_cpu_tensors(value)
    return not torch.cuda.is_available() or "gloo" in group.name().lower()
