"""Chooses the stream of each call, and orders a buffer's calls across streams.

A normal-mode call runs inside `Scheduler.scope`. A low-latency call has no `previous_event`, and needs only
`Scheduler.streams_for`.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator

import torch

from deep_ep._common import torch_private
from deep_ep._common.streams import (
    ON_CPU,
    Event,
    HeldTensors,
    StreamHandle,
    Streams,
    await_stream,
    current_stream,
    handle_of,
    order,
)
from deep_ep.events import EventHandle, EventOverlap

_HIGH_PRIORITY = -1
_MOST_CALLS_AHEAD, _MOST_SECONDS_HELD_BACK = 3, 1.0  # See `Scheduler._limit_run_ahead`.


class CallScope:
    """What `Scheduler.scope` and the call in its body tell each other."""

    __slots__ = ("event", "streams", "tensors")

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        # The body sets this to every tensor that the call reads or returns, grouped in any way.
        self.tensors: Iterable[Iterable[torch.Tensor | None]] = ()
        self.event = EventOverlap()  # The event to return to the caller. It is filled in when the scope ends.


class _OnCallersStream(CallScope):
    """The scope of a call that overlaps nothing. A generator would take three times as long."""

    __slots__ = ("_caller", "_comm", "_gpu", "_scheduler")

    def __init__(self, scheduler: Scheduler, gpu: int | None) -> None:
        self._scheduler, self._gpu, self.event = scheduler, gpu, EventOverlap()

    def __enter__(self) -> CallScope:
        scheduler, gpu = self._scheduler, self._gpu
        scheduler.lock.acquire()
        try:
            # While there is no communication stream, nothing needs ordering with it.
            self._comm = scheduler.comm_stream(gpu) if scheduler.comm_streams and gpu is not None else None
            if self._comm is None:
                self.streams = scheduler.streams_for(gpu, False)
                return self
            self._caller = current_stream(gpu)
            order(self._caller, self._comm)  # In a CUDA graph, this makes the communication stream join the capture.
            order(self._comm, self._caller)
            self.streams = self._caller.alone
            return self
        except BaseException:
            scheduler.lock.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            if self._comm is not None:
                order(self._caller, self._comm)
        finally:
            self._scheduler.lock.release()


def _captures(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def event_in(previous_event: object, name: str = "previous_event") -> EventHandle | None:
    """Returns the event in a `previous_event` argument, which may be an `EventOverlap`, an `EventHandle` or None."""
    event = previous_event.event if isinstance(previous_event, EventOverlap) else previous_event
    if event is not None and not isinstance(event, EventHandle):
        raise TypeError(f"{name} holds a {type(event).__name__}; it must come from Buffer.capture() or a call")
    return event


class Scheduler:
    """Runs a buffer's calls one after another, from whichever threads and streams they come."""

    def __init__(self, new_event: Callable[[int], Event]) -> None:
        self._new_event = new_event
        self.lock = threading.RLock()
        self.closed = False  # Set once the buffer has been destroyed.
        self.last: StreamHandle | None = None  # The stream that `continue_on` or `streams_for` last moved to.
        self.comm_streams: dict[int, StreamHandle] = {}
        self._recent_calls: collections.deque[torch.cuda.Event] = collections.deque()

    def comm_stream(self, gpu: int) -> StreamHandle:
        """Returns the buffer's high-priority communication stream on this GPU, and creates it on first use."""
        with self.lock:
            if gpu not in self.comm_streams:
                self.comm_streams[gpu] = handle_of(torch.cuda.Stream(gpu, priority=_HIGH_PRIORITY))
                if self.last is not None:
                    order(self.last, self.comm_streams[gpu])
            return self.comm_streams[gpu]

    def is_idle(self) -> bool:
        """Whether all of the buffer's kernels have ended, so that freeing its memory would not wait for them."""
        return all(stream.query() for stream in self._used())

    def synchronize(self) -> None:
        """Blocks the host until the buffer's calls have ended."""
        for stream in self._used():
            await_stream(stream)
            await_stream(torch.cuda.current_stream(stream.device))  # A captured call may be replaying there.

    def continue_on(self, stream: StreamHandle | None) -> None:
        """Orders the next launch, which will be on `stream`, after the last one."""
        if stream is None or stream is self.last:
            return
        # An event cannot order a captured stream with one that is not. Whoever replays the graph must order it.
        if self.last is not None and _captures(self.last.stream) == _captures(stream.stream):
            order(self.last, stream)
        self.last = stream

    def streams_for(self, gpu: int | None, asynchronous: bool) -> Streams:
        """Orders the next launch after the last one, and after the caller's work so far."""
        if gpu is None:
            return ON_CPU
        caller = current_stream(gpu)
        if not asynchronous:
            if caller is not self.last:
                self.continue_on(caller)
            return caller.alone
        if self.last is not (comm := self.comm_streams.get(gpu) or self.comm_stream(gpu)):
            self.continue_on(caller)
            self.last = comm
        return Streams(comm, caller, self._new_event(gpu))

    def _used(self) -> list[torch.cuda.Stream]:
        return [handle.stream for handle in (*self.comm_streams.values(), self.last) if handle is not None]

    def scope(
        self, device: torch.device, previous_event: object, asynchronous: bool, moves_rows: bool = False
    ) -> contextlib.AbstractContextManager[CallScope]:
        """Holds the lock for the body, which runs one normal-mode call on `CallScope.streams`.

        That is the communication stream if the call has a `previous_event` or is asynchronous, and otherwise the
        caller's. Where it can, the body allocates on the caller's stream, so that the memory can be reused as soon as
        the caller drops the outputs. With a `previous_event` it cannot, because its kernels could overtake the last
        user of that memory. The communication stream is then made the current one.
        """
        after = None if previous_event is None else event_in(previous_event)
        if after is None and not asynchronous:
            return _OnCallersStream(self, device.index)
        return self._on_comm_stream(device.index, after, asynchronous, moves_rows)

    @contextlib.contextmanager
    def _on_comm_stream(
        self, gpu: int | None, after: EventHandle | None, asynchronous: bool, moves_rows: bool
    ) -> Iterator[CallScope]:
        with self.lock:
            if gpu is None:
                yield (scope := CallScope(ON_CPU))
                scope.event.event = EventHandle.of(None) if asynchronous else None
                return

            caller, comm = current_stream(gpu), self.comm_stream(gpu)
            try:
                if after is None:
                    yield (scope := CallScope(Streams(comm, caller, self._new_event(gpu))))
                else:
                    if moves_rows:
                        self._limit_run_ahead(caller)
                    with torch.cuda.stream(comm.stream):
                        after.current_stream_wait()
                        yield (scope := CallScope(comm.alone))
            except BaseException:
                order(comm, caller)  # The caller gets no event, and may free the inputs.
                raise
            tensors = [tensor for tensor in itertools.chain(*scope.tensors) if tensor is not None]
            for tensor in tensors:
                tensor.record_stream(caller.stream)  # This does nothing to a tensor that belongs to that stream.
            if after is None:
                scope.event.event = EventHandle.of(scope.streams.done, HeldTensors(tensors, caller, comm))
                return
            for tensor in tensors:
                tensor.record_stream(comm.stream)
            if asynchronous:
                scope.event.event = EventHandle.recorded_on(comm)
            else:
                order(comm, caller)

    def _limit_run_ahead(self, caller: StreamHandle) -> None:
        """Waits until the host is no more than a few calls with a `previous_event` ahead of the GPU.

        Such a call does not wait for the caller's stream, so it can reuse earlier outputs only when the GPU has really
        finished with them. A host that ran ahead freely would therefore take new memory for every call. The wait is
        limited, because the earlier calls may need a peer that is waiting for this host.
        """
        if not torch.cuda.is_current_stream_capturing():
            self._recent_calls.append(torch_private.new_event())
            self._recent_calls[-1].record(caller.stream)
            if len(self._recent_calls) > _MOST_CALLS_AHEAD:
                await_stream(self._recent_calls.popleft(), _MOST_SECONDS_HELD_BACK)
