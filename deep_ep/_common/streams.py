"""CUDA streams, in the form that both torch and the native modules can use."""

from __future__ import annotations

import time

import torch

from deep_ep._common import torch_private

# `await_stream` polls without a pause for the first of these times, and then sleeps for the second between polls.
_SPIN_SECONDS, _NAP_SECONDS = 0.02, 0.0005


class StreamHandle(int):
    """A `cudaStream_t`, as native code takes it. There is one object for each stream, so `is` compares them."""

    stream: torch.cuda.Stream
    gpu: int


_handles: dict[tuple[int, int], StreamHandle] = {}


def handle_of(stream: torch.cuda.Stream) -> StreamHandle:
    handle = StreamHandle(stream.cuda_stream)
    handle.stream, handle.gpu = stream, stream.device_index
    return _handles.setdefault((stream.device_index, stream.cuda_stream), handle)


def current_stream(device_index: int | None = None) -> StreamHandle:
    index = torch_private.current_device() if device_index is None else device_index
    handle = _handles.get((index, torch_private.current_raw_stream(index)))
    return handle_of(torch.cuda.current_stream(index)) if handle is None else handle


def is_capturing(device: torch.device) -> bool:
    """Whether a call on tensors of this device would be captured in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def this_thread_captures() -> bool:
    """Whether this thread is capturing a CUDA graph. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def await_stream(stream: torch.cuda.Stream) -> None:
    """Waits until the stream is idle. It polls, because CUDA's own wait ignores Ctrl-C."""
    start = time.monotonic()
    while not stream.query():
        time.sleep(_NAP_SECONDS if time.monotonic() - start > _SPIN_SECONDS else 0)
