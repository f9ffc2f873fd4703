"""The `collective` backend: the same results through `torch.distributed`, for CPU or CUDA tensors on any hosts."""

from __future__ import annotations

import torch

from deep_ep.backends.base import Backend, BufferSizes
from deep_ep.backends.collective.channel import Channel
from deep_ep.backends.collective.normal import CollectiveNormalMode
from deep_ep.backends.collective.workspace import Workspace
from deep_ep.errors import DeepEPError
from deep_ep.mailbox import Mailbox
from deep_ep.streams import is_capturing


class CollectiveBackend(Backend):
    name = "collective"

    def __init__(self, mailbox: Mailbox, channel: int, sizes: BufferSizes) -> None:
        super().__init__()
        self._channel = Channel(mailbox, channel)
        self._workspace = Workspace(sizes.num_nvl_bytes)
        self._region = Workspace(sizes.num_rdma_bytes)
        self.normal = CollectiveNormalMode(self._channel, self._workspace)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

    def accept(self, name: str, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {device}; it must be on the CPU or a CUDA device")
        if is_capturing(device):
            raise DeepEPError("the collective backend waits on the host, so a CUDA graph cannot capture its calls")

    def memory(self, rdma: bool) -> torch.Tensor:
        return (self._region if rdma else self._workspace).memory(self.device)

    def raise_bad_expert(self) -> None:
        self._channel.raise_bad_expert()
