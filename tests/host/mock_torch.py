"""Makes torch act as if it had a GPU, and finds races between that GPU's streams and torch's caching allocator.

The GPU's tensors are CPU tensors that claim to be on `cuda:0`. Nothing runs asynchronously. Instead each stream has the
set of operations that are certain to have ended before its next one, and events carry that set to other streams.
"""

import contextlib
import dataclasses
import functools
import os
import types
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from deep_ep._common import torch_private

GPU = torch.device("cuda", 0)
_READS = [getattr(torch.Tensor, name) for name in ("cpu", "tolist", "item", "__bool__", "__int__", "__index__")]

streams = []  # In the order of their `cudaStream_t`.
allocations = {}  # The live ones, by their first address.
races = []  # A finalizer cannot raise, so they are collected here.


class Stream:
    device, device_index = GPU, 0

    def __init__(self, device=None, priority=0):
        self.priority, self.past, self.is_capturing = priority, frozenset(), False
        self.cuda_stream = 16 * len(streams)  # CUDA gives 1 and 2 a meaning.
        streams.append(self)

    def run(self, operation):
        """Returns the operations that the new one is ordered after."""
        before, self.past = self.past, self.past | {operation}
        return before

    def query(self):
        return True

    def synchronize(self):
        for stream in streams:
            stream.past |= self.past


class Event:
    past = frozenset()

    def record(self, stream=None):
        self.past = (stream or current_stream()).past

    def wait(self, stream=None):
        (stream or current_stream()).past |= self.past

    def query(self):
        return True


_current = [Stream()]


def current_stream(device=None):
    return _current[0]


def set_stream(stream):
    _current[0] = stream


@contextlib.contextmanager
def on_stream(stream):
    before, _current[0] = _current[0], stream
    try:
        yield
    finally:
        _current[0] = before


@dataclasses.dataclass(eq=False)
class Allocation:
    """The allocator hands memory to a stream whose earlier work may still use it, and takes it back in the same way."""

    start: int
    size: int
    stream: Stream
    uses: list = dataclasses.field(default_factory=list)  # Pairs of an operation and its stream.
    recorded: set = dataclasses.field(default_factory=set)  # The streams that were passed to `record_stream`.

    def use(self, operation, stream):
        if self not in stream.past:
            races.append(f"{operation} may use memory before the stream that allocated it has got that far")
        self.uses.append((operation, stream))

    def free(self):
        del allocations[self.start]
        for operation, stream in self.uses:
            if operation not in self.stream.past and stream not in self.recorded:
                races.append(f"memory may be reused while {operation} still uses it")


def allocation_at(address):
    return next((each for each in list(allocations.values()) if 0 <= address - each.start < each.size), None)


def record_stream(tensor, stream):
    if allocation := allocations.get(tensor.untyped_storage().data_ptr()):
        allocation.recorded.add(stream)


class OnMockGpu(TorchFunctionMode):
    """A result is on the GPU if the call asks for that, or names no device and has an argument that is."""

    def __init__(self):
        super().__init__()
        self.made = 0  # The number of allocations so far.
        self.reads = 0  # How often the host has asked for a tensor's values, which would make it wait.
        self._storages = weakref.WeakSet()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {name: value for name, value in (keywords or {}).items() if name != "pin_memory"}
        on_gpu = any(storage in self._storages for storage in self._storages_in([arguments, keywords]))
        if on_gpu and function == torch.Tensor.device.__get__:
            return GPU
        if on_gpu and function in (torch.Tensor.is_cuda.__get__, torch.Tensor.is_cpu.__get__):
            return function == torch.Tensor.is_cuda.__get__
        if on_gpu and function in _READS:
            self.reads += 1
        if function == torch.Tensor.to and arguments[1:] == (GPU,):
            arguments, keywords = arguments[:1], keywords | {"device": GPU, "copy": not on_gpu}
        if (device := keywords.get("device")) is not None and (on_gpu := torch.device(device).type == "cuda"):
            keywords["device"] = "cpu"

        result = function(*arguments, **keywords)
        for storage in self._storages_in(result) if on_gpu else ():
            if storage not in self._storages:
                self._add(storage)
        return result

    def _storages_in(self, values):
        return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)]

    def _add(self, storage):
        self._storages.add(storage)
        self.made += 1
        if storage.nbytes():
            allocation = allocations[storage.data_ptr()] = Allocation(storage.data_ptr(), storage.nbytes(), _current[0])
            allocation.stream.run(allocation)
            weakref.finalize(storage, allocation.free)


@functools.cache
def install():
    """Changes torch for the rest of this process."""
    properties = types.SimpleNamespace(uuid=f"mock-{os.getpid()}")
    mock.patch.multiple(
        torch.cuda,
        Stream=Stream,
        Event=Event,
        stream=on_stream,
        set_stream=set_stream,
        current_stream=current_stream,
        is_current_stream_capturing=lambda: current_stream().is_capturing,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_device_properties=lambda device: properties,
        nvtx=mock.Mock(),
    ).start()
    mock.patch.object(torch.Tensor, "record_stream", record_stream).start()
    mock.patch.object(torch.version, "cuda", "13.0").start()
    for name in ("current_device", "current_raw_stream", "new_event", "empty_on_current_gpu"):
        setattr(torch_private, name, torch_private._NAMES[name][1])  # The public calls that they stand for.
