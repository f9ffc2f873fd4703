"""Which stream a call runs on. Backends are told, or find it current."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator

import torch

from deep_ep._common import torch_private
from deep_ep._common.streams import StreamHandle, await_stream, current_stream, handle_of
from deep_ep.events import EventHandle, EventOverlap

_HIGH_PRIORITY = -1


class CallScope:
    """One call's use of the buffer."""

    def __init__(self) -> None:
        self.tensors: list[Iterable[torch.Tensor | None]] = []  # All that the call reads or returns, in any groups.
        self.event = EventOverlap()  # Final once the turn has ended.


def _captures(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def event_in(previous_event: object) -> EventHandle | None:
    event = previous_event.event if isinstance(previous_event, EventOverlap) else previous_event
    if event is not None and not isinstance(event, EventHandle):
        raise TypeError(f"previous_event holds a {type(event).__name__}; it must come from Buffer.capture() or a call")
    return event


class Scheduler:
    """Runs a buffer's calls one after another, from whichever threads and streams they come."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.closed = False
        self.last: StreamHandle | None = None  # Of the latest launch that `continue_on` has ordered.
        self._comm_streams: dict[int, StreamHandle] = {}
        self._events: dict[int, torch.cuda.Event] = collections.defaultdict(torch_private.new_event)

    def comm_stream(self, gpu: int) -> StreamHandle:
        with self.lock:
            if gpu not in self._comm_streams:
                self._comm_streams[gpu] = handle_of(torch.cuda.Stream(gpu, priority=_HIGH_PRIORITY))
                if self.last is not None:
                    self._order(self.last, self._comm_streams[gpu])
            return self._comm_streams[gpu]

    def is_idle(self) -> bool:
        """Whether memory can be freed now without waiting for one of our kernels."""
        return all(stream.query() for stream in self._used())

    def synchronize(self) -> None:
        for stream in self._used():
            await_stream(stream)
            await_stream(torch.cuda.current_stream(stream.device))  # Where a graph of our calls may be replaying.

    def continue_on(self, stream: StreamHandle | None) -> None:
        """Puts the next launch, which will be on `stream`, after the last."""
        if stream is None or stream is self.last:
            return
        # No event can lead into a graph capture or out of one; whoever replays the graph orders it.
        if self.last is not None and _captures(self.last.stream) == _captures(stream.stream):
            self._order(self.last, stream)
        self.last = stream

    def continue_on_comm_stream(self, caller: StreamHandle) -> StreamHandle:
        """Likewise, and after what the caller's stream has been given so far."""
        comm = self.comm_stream(caller.gpu)
        if self.last is not comm:
            self.continue_on(caller)
        self._order(caller, comm)
        self.last = comm
        return comm

    def _used(self) -> list[torch.cuda.Stream]:
        return [handle.stream for handle in (*self._comm_streams.values(), self.last) if handle is not None]

    def _order(self, first: StreamHandle, then: StreamHandle) -> None:
        """`then.wait_stream(first)`, without making a new event each time."""
        event = self._events[first.gpu]
        event.record(first.stream)
        event.wait(then.stream)

    @contextlib.contextmanager
    def scope(self, device: torch.device, previous_event: object, async_finish: bool) -> Iterator[CallScope]:
        """Makes the call's stream current for the body.

        The body allocates on the stream on which it launches. So its kernels can neither overtake the last user of
        that memory, nor the fill that `torch.empty` makes in deterministic mode.
        """
        after = event_in(previous_event)
        scope = CallScope()
        with self.lock:
            if device.type != "cuda":
                yield scope
                scope.event.event = EventHandle.recorded_on(None) if async_finish else None
                return

            # If nothing is to overlap, stay on the caller's stream, where freed memory can be reused at once.
            caller, stays = current_stream(device.index), after is None and not async_finish
            if stays and not self._comm_streams:  # Until someone needs one, that takes no events.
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

            try:
                with torch.cuda.stream(comm.stream):
                    if after is not None:
                        after.current_stream_wait()
                    yield scope
            except BaseException:
                self._order(comm, caller)  # The caller gets no event, and may free the inputs.
                raise
            for tensor in itertools.chain(*scope.tensors):
                if tensor is not None:
                    tensor.record_stream(comm.stream)
                    tensor.record_stream(caller.stream)
            if async_finish:
                scope.event.event = EventHandle.recorded_on(comm)
            else:
                self._order(comm, caller)
