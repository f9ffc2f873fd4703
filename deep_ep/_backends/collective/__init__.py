"""The `collective` backend, which gives the same results as the kernels through `torch.distributed`.

It works for CPU or CUDA tensors, on any hosts. Its tensor operations stand for kernels, and differ from one run of a
call to the next, so they are hidden from the caller's torch modes. Selective checkpointing would otherwise replay them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from deep_ep._backends.base import Backend, Options
from deep_ep._backends.collective.channel import Channel, refuse_capture
from deep_ep._backends.collective.low_latency import CollectiveLowLatencyMode
from deep_ep._backends.collective.normal import CollectiveNormalMode
from deep_ep._backends.collective.redundancy import CollectiveRedundancy
from deep_ep._backends.collective.transport import LowLatencyTransport
from deep_ep._backends.collective.workspace import Region, Workspace
from deep_ep._backends.point_to_point import PointToPoint
from deep_ep._common.streams import Streams
from deep_ep._common.torch_private import outside_torch_modes
from deep_ep.tracing.ring import TraceRing


class CollectiveBackend(Backend):
    """Uses three channels of tags from `channel` on: for normal mode, for low-latency mode, and for its resets."""

    name = "collective"

    def __init__(self, p2p: PointToPoint, channel: int, node_of: Sequence[int], options: Options) -> None:
        super().__init__()
        self.node_of = node_of
        if options.enable_shrink and not p2p.has_tags:
            raise ValueError(
                "enable_shrink is True, which on the collective backend needs a gloo group: NCCL pairs messages by "
                "their order, so it cannot skip a rank"
            )
        self._channel = Channel(p2p, channel)
        self._workspace = Workspace(options.num_nvl_bytes)
        self._region = Region(options.num_rdma_bytes)
        self.normal = CollectiveNormalMode(self._channel, self._workspace)
        self.redundancy = CollectiveRedundancy(self._channel, node_of)
        self._transport = LowLatencyTransport(p2p, channel + 1, options.enable_shrink)
        self.low_latency = CollectiveLowLatencyMode(self._transport, self._region)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

    def accept(self, name: str, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {device}; it must be on the CPU or a CUDA device")
        refuse_capture(device)

    @outside_torch_modes()
    def memory(self, rdma: bool) -> torch.Tensor:
        return (self._region if rdma else self._workspace).memory(self.device)

    def raise_bad_input(self) -> None:
        self._channel.raise_bad_input()

    def record(self, on: bool) -> Sequence[TraceRing]:
        rings = [TraceRing(len(self.node_of)) for _ in range(2 * on)]
        self._channel.ring, self._transport.ring = rings or (None, None)
        return rings

    @contextlib.contextmanager
    def communicating(self, operation: str, streams: Streams) -> Iterator[None]:
        with (
            outside_torch_modes(),
            super().communicating(operation, streams),
            streams.current(),
            self._channel.one_call(),
        ):
            yield

    def break_off(self, out_of_memory: bool) -> None:
        self._channel.break_off(out_of_memory)
