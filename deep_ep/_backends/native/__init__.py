"""The backends that run this package's CUDA kernels: `cuda` on the core module, and `nvshmem` on the nvshmem module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch

from deep_ep._backends.base import Backend
from deep_ep._backends.native.low_latency import NativeLowLatencyMode
from deep_ep._backends.native.normal import NativeNormalMode
from deep_ep._backends.native.redundancy import NativeRedundancy
from deep_ep._backends.native.trace import DeviceTraceRing
from deep_ep._backends.native.window import Window, drain_network
from deep_ep._common.signature import Operation, Signature
from deep_ep._common.streams import is_capturing
from deep_ep.errors import DeepEPError, not_delivered
from deep_ep.tracing.ring import TraceRing

_DRAIN_SECONDS_AFTER_FAILURE = 1


class NativeBackend(Backend):
    low_latency: NativeLowLatencyMode
    defers_counts = True

    def __init__(self, name: str, window: Window) -> None:
        super().__init__()
        self.name, self.node_of = name, window.node_of
        self.window, self.new_event = window, window.module.Event
        self.normal = NativeNormalMode(window)
        self.low_latency = NativeLowLatencyMode(window)
        self.redundancy = NativeRedundancy(window)
        self._rings: list[DeviceTraceRing] = []  # Never freed or replaced, since a CUDA graph may still write to them.

    @property
    def device(self) -> torch.device:
        return self.window.device

    def accept(self, name: str, device: torch.device) -> None:
        if device != self.window.device:
            hint = '; for CPU tensors make the buffer with backend="collective"' if device.type == "cpu" else ""
            raise ValueError(f"{name} is on {device}; it must be on the buffer's GPU, {self.device}{hint}")

    def memory(self, rdma: bool) -> torch.Tensor:
        return self.window.memory(rdma)

    def raise_bad_input(self) -> None:
        self.window.raise_bad_input()

    def record(self, on: bool) -> Sequence[TraceRing]:
        if on and not self._rings:
            self._rings = [DeviceTraceRing(self.window.module, len(self.node_of), self.device) for _ in range(2)]
        self.window.native.trace(*([ring.address for ring in self._rings] if on else (0, 0)))
        return self._rings

    def native_key_of(self) -> Callable[..., object] | None:
        return self.window.module.key_of if self.window.has_dlpack else None

    def poll_failure(self) -> DeepEPError | None:
        return None if (record := self.window.native.failure()) is None else self.window.explain(record)

    def close(self) -> None:
        window, causes = self.window, self.window.module.Cause
        unraised = [None if self._failure else window.native.failure(), window.native.take_low_latency_failure()]
        has_failed = any([*unraised, self._failure, self.low_latency.has_raised_failure()])
        # A call can end before its puts have left. After a failure their target may be gone, so that wait is short.
        seconds = _DRAIN_SECONDS_AFTER_FAILURE if has_failed else window.timeout
        is_drained = not window.module.across_nodes or drain_network(window.module, self.device.index, seconds)

        for record in filter(None, unraised):
            # Ctrl-C or a lack of memory on this rank has already raised its own exception.
            if record.reporter != window.rank or record.cause not in (causes.ABANDONED, causes.OUT_OF_MEMORY):
                raise window.explain(record)
        if not is_drained and not has_failed:
            raise not_delivered(seconds)
        super().close()

    def abandon(self, stop: bool) -> None:
        cause = self.window.module.Cause.ABANDONED if stop else self.window.module.Cause.NONE
        self.window.native.abandon(cause, cause)

    def break_off(self, out_of_memory: bool) -> None:
        causes = self.window.module.Cause
        cause = causes.OUT_OF_MEMORY if out_of_memory else causes.ABANDONED
        self.window.native.abandon(cause, causes.NONE)  # Ends the call's kernels that are already waiting.
        if not is_capturing(self.device):
            with contextlib.suppress(self.window.module.CudaError):  # The caller's own error says more than this one.
                self.window.native.break_off(self.window.stream(), Signature(Operation.DISPATCH), cause)
