"""Which stream a call runs on. Backends know nothing of this: they allocate and launch on the current stream."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from deep_ep.events import EventHandle, EventOverlap

_HIGH_PRIORITY = -1


@dataclass
class Turn:
    """One call's use of the buffer."""

    tensors: list[torch.Tensor | None] = field(default_factory=list)  # All that the call reads or returns.
    event: EventOverlap = field(default_factory=EventOverlap)  # Final once the turn has ended.


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _event_in(previous_event: object) -> EventHandle | None:
    event = previous_event.event if isinstance(previous_event, EventOverlap) else previous_event
    if event is not None and not isinstance(event, EventHandle):
        raise TypeError(f"previous_event holds a {type(event).__name__}; it must come from Buffer.capture() or a call")
    return event


class Scheduler:
    """Runs a buffer's calls one after another, from whichever threads and streams they come."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._events: dict[int, torch.cuda.Event] = collections.defaultdict(torch.cuda.Event)

    def comm_stream(self, device: torch.device) -> torch.cuda.Stream:
        with self.lock:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
            return self._streams[device]

    def is_idle(self) -> bool:
        """Whether memory can be freed now without waiting for one of our kernels, or breaking a graph capture."""
        return not any(is_capturing(device) or not stream.query() for device, stream in self._streams.items())

    def synchronize(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def _order(self, first: torch.cuda.Stream, then: torch.cuda.Stream) -> None:
        """`then.wait_stream(first)`, without making a new event each time."""
        event = self._events[first.device_index]
        event.record(first)
        event.wait(then)

    @contextlib.contextmanager
    def turn(self, device: torch.device, previous_event: object, async_finish: bool) -> Iterator[Turn]:
        """Makes the call's stream current for the body.

        The body allocates on the stream on which it launches. So its kernels can neither overtake the last user of
        that memory, nor the fill that `torch.empty` makes in deterministic mode.
        """
        after = _event_in(previous_event)
        turn = Turn()
        with self.lock:
            if device.type != "cuda":
                yield turn
                turn.event.event = EventHandle.recorded_on(None) if async_finish else None
                return

            caller, comm = torch.cuda.current_stream(device), self.comm_stream(device)
            if after is None:
                self._order(caller, comm)
            if after is None and not async_finish:
                # Nothing is to overlap, so stay on the caller's stream, where freed memory can be reused at once.
                self._order(comm, caller)
                try:
                    yield turn
                finally:
                    self._order(caller, comm)
                return

            try:
                with torch.cuda.stream(comm):
                    if after is not None:
                        after.current_stream_wait()
                    yield turn
            except BaseException:
                self._order(comm, caller)  # The caller gets no event, and may free the inputs.
                raise
            for tensor in turn.tensors:
                if tensor is not None:
                    tensor.record_stream(comm)
                    tensor.record_stream(caller)
            if async_finish:
                turn.event.event = EventHandle.recorded_on(comm)
            else:
                self._order(comm, caller)
