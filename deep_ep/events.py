"""Events that let callers overlap communication with their own work. Without CUDA they do nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from deep_ep._common.streams import Event, HeldTensors, StreamHandle, TorchEvent, current_stream, handle_of
from deep_ep._common.torch_private import never_compiled
from deep_ep.errors import DeepEPError


def _recorded_on(stream: StreamHandle) -> Event:
    event = TorchEvent()
    event.record(stream)
    return event


class EventHandle:
    """The point that the current stream had reached when this was made."""

    # The tensors of the asynchronous call that this marks the end of, until its caller has waited for it.
    _held: HeldTensors | None = None

    @never_compiled
    def __init__(self) -> None:
        self._event = _recorded_on(handle_of(torch.cuda.current_stream())) if torch.cuda.is_available() else None

    @classmethod
    def of(cls, event: Event | None, held: HeldTensors | None = None) -> EventHandle:
        """Returns the point that `event` has recorded or, given None, a point that has already passed."""
        handle = cls.__new__(cls)
        handle._event, handle._held = event, held
        return handle

    @classmethod
    def recorded_on(cls, stream: StreamHandle, held: HeldTensors | None = None) -> EventHandle:
        return cls.of(_recorded_on(stream), held)

    @never_compiled
    def current_stream_wait(self) -> None:
        """Makes the current stream wait for this point. The host does not wait."""
        if self._event is not None:
            stream = current_stream()
            self._event.wait(stream)
            if self._held is not None:
                self._held.release_after_wait(stream)


class EventOverlap:
    """What a call returns to say when it is done. `event` is set exactly when the call was asynchronous.

    As a context manager it waits on exit, so that the body overlaps with the call. `extra_tensors` are kept alive for
    as long as this object is.
    """

    _hooks: tuple[Callable[[], object], ...] = ()
    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[object, ...] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    @never_compiled
    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait for the call. With `release_handle` it then drops the event and the tensors.

        It then runs the registered hooks, and returns the first of their results that is not None.
        """
        if self.event is None:
            raise DeepEPError(
                "there is no event to wait for: only a call with async_finish=True or async_with_compute_stream=True "
                "returns one"
            )
        self.event.current_stream_wait()
        if not self._hooks and not release_handle:
            return None
        hooks, self._hooks = self._hooks, ()
        results = [hook() for hook in hooks]
        if release_handle:
            self.event = self.extra_tensors = None
        elif hooks and self.event is not None and self.event._event is not None:
            # A later wait, on another stream, must cover the hooks' work.
            self.event = EventHandle.recorded_on(current_stream(), self.event._held)
        return next((each for each in results if each is not None), None)

    def wait(self) -> Any:
        """The same as `current_stream_wait()`."""
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """Registers a function to be called once, after the next `current_stream_wait`."""
        self._hooks = (*self._hooks, hook_after_wait)

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        """Allows `with event(release_handle=True):`, which passes that argument to the wait on exit."""
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._release_on_exit)
