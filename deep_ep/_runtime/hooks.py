"""Orders the sends and receives of low-latency calls, and makes the hooks that `return_recv_hook` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from deep_ep._backends.low_latency import Launch
from deep_ep._common.streams import Streams
from deep_ep._common.torch_private import never_compiled
from deep_ep._runtime.scheduler import Scheduler
from deep_ep.errors import destroyed
from deep_ep.events import EventHandle, EventOverlap

# A receive that has not been launched: the launch function, its first three arguments, and the objects to keep alive
# until then.
_Pending = tuple[Launch, Any, int, Streams, object]


class Hook:
    """Receives one call, on the stream on which it was sent. Calling it again does nothing."""

    __slots__ = ("_scheduler", "pending")

    def __init__(self, scheduler: Scheduler, pending: _Pending) -> None:
        self._scheduler = scheduler
        self.pending: _Pending | None = pending

    @never_compiled
    def __call__(self) -> None:
        scheduler = self._scheduler
        with scheduler.lock:
            if self.pending is None:
                return
            if scheduler.closed:
                raise destroyed()
            (launch, call, request_id, streams, _keep), self.pending = self.pending, None
            if streams.launch is not scheduler.last:
                scheduler.continue_on(streams.launch)
            launch(call, request_id, streams, False, True, False)


class OpenCalls:
    """Launches a buffer's low-latency calls. A call is open from its send until its receive.

    Before call n is sent, call n - 2 is received if it is still open. Peers rely on that when they reuse a phase of the
    region. It follows that at most two calls are open at once.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._requests = 0  # The last request id. Unlike the call number, it does not count the replays of a graph.
        self._older: Hook | None = None  # The hook of the call before the last, if it had one.
        self._newer: Hook | None = None  # The hook of the last call, if it had one.

    def run(
        self,
        launch: Launch,
        call: Any,
        keep: tuple[object, ...],
        gpu: int | None,
        async_finish: bool,
        return_hook: bool,
    ) -> tuple[EventOverlap, Callable[[], None] | None]:
        """Sends a call, and either receives it at once or returns a hook that does. Also returns the call's event.

        The caller must hold the scheduler's lock. `keep` is everything that must stay alive until the receive has been
        launched.
        """
        scheduler, older, newer = self._scheduler, self._older, self._newer
        if async_finish and return_hook:
            raise ValueError("async_finish and return_recv_hook are both True; at most one may be")
        if older is not None and older.pending is not None:
            older()
        streams = scheduler.streams_for(gpu, async_finish)

        self._requests += 1
        self._older, self._newer = newer, None
        launch(call, self._requests, streams, True, not return_hook, newer is not None and newer.pending is not None)
        if return_hook:
            self._newer = Hook(scheduler, (launch, call, self._requests, streams, keep))
            return EventOverlap(), self._newer
        if not async_finish:
            return EventOverlap(), None
        # The event keeps the tensors alive. Unlike `record_stream`, that also suits CUDA graphs.
        return EventOverlap(EventHandle.of(streams.done), keep), None
