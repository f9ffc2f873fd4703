"""Our own kernels: the `cuda` backend with the core module, and the `nvshmem` backend with the nvshmem module."""

from __future__ import annotations

import torch

from deep_ep.backends.base import Backend
from deep_ep.backends.native.low_latency import NativeLowLatencyMode
from deep_ep.backends.native.normal import NativeNormalMode
from deep_ep.backends.native.window import Window
from deep_ep.errors import DeepEPError


class NativeBackend(Backend):
    def __init__(self, name: str, window: Window) -> None:
        super().__init__()
        self.name, self.node_of = name, window.node_of
        self.window = window
        self.normal = NativeNormalMode(window)
        self.low_latency = NativeLowLatencyMode(window)

    @property
    def device(self) -> torch.device:
        return self.window.device

    def accept(self, name: str, device: torch.device) -> None:
        if device != self.window.device:
            hint = '; for CPU tensors make the buffer with backend="collective"' if device.type == "cpu" else ""
            raise ValueError(f"{name} is on {device}; it must be on the buffer's GPU, {self.device}{hint}")

    def memory(self, rdma: bool) -> torch.Tensor:
        return self.window.memory(rdma)

    def raise_bad_expert(self) -> None:
        self.window.raise_bad_expert()

    def poll_failure(self) -> DeepEPError | None:
        return self.window.failure()

    def abandon(self) -> None:
        self.window.native.abandon()
