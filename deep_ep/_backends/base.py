"""The interface that every backend implements. normal.py, low_latency.py and redundancy.py have those of its parts.

Backends do not check their arguments, because `_plan` has already done so.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from deep_ep._backends.low_latency import LowLatencyMode
from deep_ep._backends.normal import NormalMode
from deep_ep._backends.redundancy import Redundancy
from deep_ep._common.streams import Event, Streams, TorchEvent
from deep_ep._common.tensors import is_out_of_memory
from deep_ep.errors import DeepEPError
from deep_ep.tracing.format import LOADS, Header
from deep_ep.tracing.ranges import Range
from deep_ep.tracing.ring import TraceRing
from deep_ep.tracing.writer import Writer, warn_of_tracing

_NO_RANGE = contextlib.nullcontext()


@dataclass(frozen=True)
class Options:
    """The arguments of a buffer's constructor that backends need."""

    num_nvl_bytes: int
    num_rdma_bytes: int = 0
    enable_shrink: bool = False
    low_latency_mode: bool = False
    allow_nvlink_for_low_latency_mode: bool = True


class Backend(abc.ABC):
    """One buffer's way of moving tokens. This base class handles what all backends share: failures and trace files."""

    name: str
    node_of: Sequence[int]  # The node of each rank.
    normal: NormalMode
    low_latency: LowLatencyMode
    redundancy: Redundancy
    defers_counts = False  # Whether `NormalMode.route` leaves the host's wait for the counts to `dispatch`.

    def __init__(self) -> None:
        self.new_event: Callable[[int], Event] = lambda gpu: TorchEvent()
        self._failure: DeepEPError | None = None
        self.writer: Writer | None = None  # Writes the trace file. It is None while tracing is off.
        self._loads: TraceRing | None = None  # What the host adds to that file.

    @property
    @abc.abstractmethod
    def device(self) -> torch.device:
        """The device that holds the buffer's own memory."""

    @abc.abstractmethod
    def accept(self, name: str, device: torch.device) -> None:
        """Raises unless the backend can make a call now with tensors on `device`. Errors name the argument `name`."""

    @abc.abstractmethod
    def memory(self, rdma: bool) -> torch.Tensor:
        """Returns the buffer's `num_rdma_bytes` of memory if `rdma`, or else its `num_nvl_bytes`, as uint8."""

    @abc.abstractmethod
    def raise_bad_input(self) -> None:
        """Raises if a call has found an invalid expert id or row number. Each such error is raised only once."""

    @abc.abstractmethod
    def record(self, on: bool) -> Sequence[TraceRing]:
        """Turns trace records on or off for calls made or planned from here on. If on, returns each mode's ring."""

    def trace(self, file: tuple[Path, Header] | None) -> None:
        """Closes the current trace file. Given a folder and a header, it then starts a new one."""
        if self.writer is not None:
            self.writer.flush(close=True)
        self.writer = self._loads = None
        self.record(False)
        if file is not None:
            try:
                loads = TraceRing(len(self.node_of))
                self.writer, self._loads = Writer(*file, [*self.record(True), loads], weakref.ref(self)), loads
            except Exception as error:  # A lack of disk space, memory or threads costs the trace, but not the job.
                self.record(False)
                warn_of_tracing(f"cannot trace to {file[0]}, and goes on without", error)

    def trace_loads(self, layer: int, loads: Sequence[int], copies: int) -> None:
        """Records the rows that each rank would have had without balancing, and the number of copies that were made."""
        if self._loads is not None:
            self._loads.append(operation=LOADS, layer=layer, tokens=copies, peers=[(0, rows) for rows in loads])

    def range(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Returns a context that marks a call with an NVTX range while tracing is on, and otherwise does nothing."""
        return _NO_RANGE if self.writer is None else Range(self.writer, name)

    def poll_failure(self) -> DeepEPError | None:
        """Returns the error of a normal-mode call that failed after it had returned to the host, if there is one."""
        return None

    def abandon(self, stop: bool) -> None:  # noqa: B027
        """Sets whether the kernels of both modes must stop waiting for peers and fail.

        It does nothing by default, because only kernels can still be running after a call has returned.
        """

    @abc.abstractmethod
    def break_off(self, out_of_memory: bool) -> None:
        """Tells the peers that this rank will not finish its normal-mode call, so that they need not wait for it."""

    def close(self) -> None:
        """Ends the backend's use once its calls have ended. It raises any error of theirs that nothing has raised."""
        self.raise_bad_input()

    def native_key_of(self) -> Callable[..., object] | None:
        """Returns csrc/bindings/keys.cpp's function, if this backend has it and this torch can use it."""
        return None

    def raise_failure(self) -> None:
        """Raises normal mode's failure, if it has one.

        Such a failure is permanent: once a call has broken off, the ranks no longer agree on how far they have got.
        """
        self._failure = self._failure or self.poll_failure()
        if self._failure is not None:
            raise copy.copy(self._failure)

    def communicating(self, operation: str, streams: Streams) -> contextlib.AbstractContextManager[None]:
        """Wraps the part of a normal-mode call that peers take part in. Any exception in it fails normal mode."""
        return _Communicating(self, operation)

    def fail(self, operation: str, error: BaseException) -> None:
        """Fails normal mode because of an exception within a call, unless it has already failed."""
        if self._failure is None:
            # Store a copy of the error. The original's traceback would keep the call's tensors and buffer alive.
            message = f"an earlier {operation} was broken off by {type(error).__name__}; make a new buffer"
            self._failure = copy.copy(error) if isinstance(error, DeepEPError) else DeepEPError(message)
            self.break_off(is_out_of_memory(error))


class _Communicating:
    """The context of `Backend.communicating`. A generator would take three times as long."""

    __slots__ = ("_backend", "_operation", "_range")

    def __init__(self, backend: Backend, operation: str) -> None:
        self._backend, self._operation, self._range = backend, operation, backend.writer and backend.range(operation)

    def __enter__(self) -> None:
        if self._range:
            self._range.__enter__()
        try:
            self._backend.raise_failure()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._range:
            self._range.__exit__(kind, error, traceback)
        if error is not None:
            self._backend.fail(self._operation, error)
