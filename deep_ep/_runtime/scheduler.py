"""Chooses the stream of each call, and orders a buffer's calls across streams.

A normal-mode call runs inside `Scheduler.scope`, which makes its stream current. A low-latency call has no time for
that, so it uses `continue_on` and passes the stream to the backend.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator

import torch

from deep_ep._backends.base import Allocate, Payload, allocate_here
from deep_ep._common import torch_private
from deep_ep._common.streams import HeldTensors, StreamHandle, await_stream, current_stream, handle_of
from deep_ep.events import EventHandle, EventOverlap

_HIGH_PRIORITY = -1
_MOST_CALLS_AHEAD, _MOST_SECONDS_HELD_BACK = 3, 1.0  # See `Scheduler._limit_run_ahead`.

NewOutputs = Callable[[Payload, int], Payload]


class CallScope:
    """What `Scheduler.scope` and the call in its body tell each other."""

    def __init__(self) -> None:
        # The body adds every tensor that the call reads or returns, grouped in any way.
        self.tensors: list[Iterable[torch.Tensor | None]] = []
        self.event = EventOverlap()  # The event to return to the caller. It is filled in when the scope ends.
        self.allocate: Allocate = allocate_here  # For the backend's `Call`.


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

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.closed = False  # Set once the buffer has been destroyed.
        self.last: StreamHandle | None = None  # The stream that a `continue_on` method last moved to.
        self._comm_streams: dict[int, StreamHandle] = {}
        self._events: dict[int, torch.cuda.Event] = collections.defaultdict(torch_private.new_event)
        self._recent_calls: collections.deque[torch.cuda.Event] = collections.deque()

    def comm_stream(self, gpu: int) -> StreamHandle:
        """Returns the buffer's high-priority communication stream on this GPU, and creates it on first use."""
        with self.lock:
            if gpu not in self._comm_streams:
                self._comm_streams[gpu] = handle_of(torch.cuda.Stream(gpu, priority=_HIGH_PRIORITY))
                if self.last is not None:
                    self._order(self.last, self._comm_streams[gpu])
            return self._comm_streams[gpu]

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
            self._order(self.last, stream)
        self.last = stream

    def continue_on_comm_stream(self, caller: StreamHandle) -> StreamHandle:
        """Returns the communication stream, ordered after the last launch and after the caller's work so far."""
        comm = self.comm_stream(caller.gpu)
        if self.last is not comm:
            self.continue_on(caller)
        self._order(caller, comm)
        self.last = comm
        return comm

    def _used(self) -> list[torch.cuda.Stream]:
        return [handle.stream for handle in (*self._comm_streams.values(), self.last) if handle is not None]

    def _order(self, first: StreamHandle, then: StreamHandle) -> None:
        """Does `then.wait_stream(first)`, without making a new event each time."""
        event = self._events[first.gpu]
        event.record(first.stream)
        event.wait(then.stream)

    @contextlib.contextmanager
    def scope(self, device: torch.device, previous_event: object, async_finish: bool) -> Iterator[CallScope]:
        """Holds the lock and makes the call's stream current for the body, which runs one normal-mode call.

        The call runs on the communication stream if it has a `previous_event` or is asynchronous, and otherwise on the
        caller's. Its kernels must overtake neither the last user of the memory that it allocates, nor the fill that
        `torch.empty` makes in deterministic mode. So the body allocates on the stream on which it launches, except
        through `CallScope.allocate`, which orders the streams itself.
        """
        after = None if previous_event is None else event_in(previous_event)
        scope = CallScope()
        with self.lock:
            if device.index is None:  # The tensors are on the CPU.
                yield scope
                scope.event.event = EventHandle.recorded_on(None) if async_finish else None
                return

            # If nothing is to overlap, stay on the caller's stream, where freed memory can be reused at once.
            caller, stays = current_stream(device.index), after is None and not async_finish
            # While there is no communication stream, nothing needs ordering with it.
            if stays and not self._comm_streams:
                self.continue_on(caller)
                yield scope
                return

            comm = self.comm_stream(device.index)
            if after is None:
                self._order(caller, comm)
            if stays:
                self._order(comm, caller)
                try:
                    yield scope
                finally:
                    self._order(caller, comm)
                return

            allocate = self._allocate_for_caller if after is None else self._limit_run_ahead
            scope.allocate = functools.partial(allocate, caller, comm)
            try:
                with torch.cuda.stream(comm.stream):
                    if after is not None:
                        after.current_stream_wait()
                    yield scope
            except BaseException:
                self._order(comm, caller)  # The caller gets no event, and may free the inputs.
                raise
            tensors = [tensor for tensor in itertools.chain(*scope.tensors) if tensor is not None]
            for tensor in tensors:
                tensor.record_stream(caller.stream)  # This does nothing to a tensor that belongs to that stream.
            if after is None:
                scope.event.event = EventHandle.recorded_on(comm, HeldTensors(tensors, caller, comm))
                return
            for tensor in tensors:
                tensor.record_stream(comm.stream)
            if async_finish:
                scope.event.event = EventHandle.recorded_on(comm)
            else:
                self._order(comm, caller)

    def _allocate_for_caller(
        self, caller: StreamHandle, comm: StreamHandle, new_outputs: NewOutputs, payload: Payload, rows: int
    ) -> Payload:
        """Allocates on the caller's stream, where the memory can be reused as soon as the caller drops the outputs."""
        torch.cuda.set_stream(caller.stream)
        try:
            return new_outputs(payload, rows)
        finally:
            torch.cuda.set_stream(comm.stream)
            self._order(caller, comm)

    def _limit_run_ahead(
        self, caller: StreamHandle, comm: StreamHandle, new_outputs: NewOutputs, payload: Payload, rows: int
    ) -> Payload:
        """Allocates for a call with a `previous_event`, once the host is no more than a few such calls ahead.

        Such a call does not wait for the caller's stream, so it can reuse earlier outputs only when the GPU has really
        finished with them. A host that ran ahead freely would therefore take new memory for every call. The wait is
        limited, because the earlier calls may need a peer that is waiting for this host.
        """
        if not torch.cuda.is_current_stream_capturing():
            self._recent_calls.append(torch_private.new_event())
            self._recent_calls[-1].record(caller.stream)
            if len(self._recent_calls) > _MOST_CALLS_AHEAD:
                await_stream(self._recent_calls.popleft(), _MOST_SECONDS_HELD_BACK)
        return new_outputs(payload, rows)
