"""CUDA streams, in the form that both torch and the native modules can use."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from deep_ep._common import torch_private

# `await_stream` polls without a pause for the first of these times, and then sleeps for the second between polls.
_SPIN_SECONDS, _NAP_SECONDS = 0.02, 0.0005


class StreamHandle(int):
    """A `cudaStream_t`, as native code takes it. There is one object for each stream, so `is` compares them."""

    stream: torch.cuda.Stream
    gpu: int
    alone: Streams  # For a call on this stream that needs no ordering.


class Event(Protocol):
    """A point in a stream. The native modules have a class of this form, which takes less host time than torch's."""

    def record(self, stream: StreamHandle, /) -> None: ...

    def wait(self, stream: StreamHandle, /) -> None:
        """Makes `stream` wait for the point that was recorded last."""


class TorchEvent:
    def __init__(self) -> None:
        self._event = torch_private.new_event()

    def record(self, stream: StreamHandle) -> None:
        self._event.record(stream.stream)

    def wait(self, stream: StreamHandle) -> None:
        self._event.wait(stream.stream)


def order(first: StreamHandle, then: StreamHandle) -> None:
    """Makes `then` wait for the work so far on `first`."""
    event = TorchEvent()
    event.record(first)
    event.wait(then)


class Streams(NamedTuple):
    """Where a call runs. The native modules do this ordering themselves, in the same call as their launches."""

    launch: StreamHandle | None  # None for tensors on the CPU.
    # The current stream, if it is another one. The launches wait for its work so far. That includes the last use of any
    # memory that the call has just allocated, and the fill that `torch.empty` makes in deterministic mode.
    after: StreamHandle | None = None
    done: Event | None = None  # Given with `after`, and recorded behind the launches.

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Does the same for the torch operations in the body."""
        if self.launch is None or self.after is None or self.done is None:
            yield
            return
        order(self.after, self.launch)
        with torch.cuda.stream(self.launch.stream):
            yield
            self.done.record(self.launch)


ON_CPU = Streams(None)

_handles: dict[tuple[int, int], StreamHandle] = {}


def handle_of(stream: torch.cuda.Stream) -> StreamHandle:
    handle = StreamHandle(stream.cuda_stream)
    handle.stream, handle.gpu, handle.alone = stream, stream.device_index, Streams(handle)
    return _handles.setdefault((stream.device_index, stream.cuda_stream), handle)


def current_stream(device_index: int | None = None) -> StreamHandle:
    index = torch_private.current_device() if device_index is None else device_index
    handle = _handles.get((index, torch_private.current_raw_stream(index)))
    return handle_of(torch.cuda.current_stream(index)) if handle is None else handle


class HeldTensors:
    """Keeps the tensors of an asynchronous call alive until the caller's stream has waited for that call.

    From then on they can be freed and reused at once, like any tensor of that stream. `record_stream` would keep their
    memory from being reused until the GPU had caught up, so it is used only if the caller never waits.
    """

    def __init__(self, tensors: list[torch.Tensor], caller: StreamHandle, comm: StreamHandle) -> None:
        self._tensors, self._caller, self._comm = tensors, caller, comm

    def release_after_wait(self, waiting: StreamHandle) -> None:
        if waiting is self._caller:
            self._tensors = []

    def __del__(self) -> None:
        for tensor in self._tensors:
            tensor.record_stream(self._comm.stream)


def is_capturing(device: torch.device) -> bool:
    """Whether a call on tensors of this device would be captured in a CUDA graph."""
    return device.index is not None and torch.cuda.is_current_stream_capturing()


def this_thread_captures() -> bool:
    """Whether this thread is capturing a CUDA graph. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def await_stream(work: torch.cuda.Stream | torch.cuda.Event, seconds: float = math.inf) -> None:
    """Waits up to `seconds` for a stream to be idle, or an event to pass. It polls: CUDA's own wait ignores Ctrl-C."""
    start = time.monotonic()
    while not work.query() and (waited := time.monotonic() - start) < seconds:
        time.sleep(_NAP_SECONDS if waited > _SPIN_SECONDS else 0)
