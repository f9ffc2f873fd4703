"""This rank's window: the memory that its peers access."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from deep_ep import errors
from deep_ep._backends.base import Options
from deep_ep._backends.native import failures, loader, nvml
from deep_ep._backends.native.memory import keep_for
from deep_ep._common.streams import await_stream, current_stream, is_capturing

_ELEMENTS = {torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16", torch.float32: "FLOAT32"}


def drain_network(module: Any, gpu: int, seconds: float) -> bool:
    """Waits up to `seconds` until all that this rank has sent through NVSHMEM has landed. Returns whether it has."""
    stream, drained = current_stream(gpu), torch.cuda.Event()
    await_stream(stream.stream)  # The caller's own work must not use up the time.
    module.launch_drain(gpu, stream)
    drained.record(stream.stream)
    await_stream(drained, seconds)
    return drained.query()


class _View:
    """Exposes part of a window to `torch.as_tensor`. The tensor holds this object, which keeps the window allocated."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}


class Window:
    """A window is set up in two steps: the constructor works out its size, and `open` makes it usable.

    Between the two, `_bootstrap` allocates the memory, and the ranks exchange addresses and the results of `describe`.
    """

    def __init__(self, module: Any, rank: int, node_of: Sequence[int], options: Options, timeout: float) -> None:
        self.module = module
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.rank, self.node_of, self.options, self.timeout = rank, node_of, options, timeout
        self._nodes = module.Nodes(node_of)
        self._layout = module.WindowLayout(
            self._nodes, options.num_nvl_bytes, options.num_rdma_bytes, options.low_latency_mode
        )
        self.bytes: int = self._layout.bytes
        self.native: Any = None  # The module's `Window`, once `open` has run.
        self.limits: Any = None  # The GPU resources that every rank has, once `open` has run.
        self.is_in_host_memory = False
        self.peer_atomics = False  # Whether this GPU can make atomic updates in the windows of all peers.
        self.puts_are_copies = False  # See `Topology` in csrc/transport/group.hpp. It must be the same on all ranks.
        self.element = {dtype: getattr(module.Element, name) for dtype, name in _ELEMENTS.items()}
        self.has_dlpack: bool = module.use_dlpack(torch.Tensor)
        loader.load_kernels(module, self.device)

    def describe(self, sharers: int) -> dict[str, int]:
        """Returns the resources that this GPU has for each of the `sharers` ranks that run on it."""
        limits = self.module.query_limits(
            self.device.index, sharers, nvml.physical_sms(self.device) if sharers > 1 else 0
        )
        return {name: getattr(limits, name) for name in ("sms", "shared_bytes", "l2_bytes", "blocks")}

    def open(
        self, owner: object, addresses: Sequence[int], descriptions: Sequence[dict[str, int]], pes: Sequence[int] = ()
    ) -> None:
        """Connects the window to its peers. `owner` holds its memory, and is kept alive while the window is in use.

        `addresses` says where each rank's window is mapped in this process, which only those on this node need to be.
        `descriptions` has each rank's result of `describe`. On the nvshmem backend, `pes` has each rank's number in
        NVSHMEM.
        """
        self.limits = self.module.Limits(**{name: min(each[name] for each in descriptions) for name in descriptions[0]})
        late = self.module.across_nodes and not self.module.orders_nic_writes(self.device.index)
        self.native = self.module.Window(
            self.device.index,
            self.rank,
            self._nodes,
            pes,
            addresses,
            self._layout,
            self.timeout,
            self.is_in_host_memory,
            late,
            self.puts_are_copies,
            owner,
        )
        keep_for(self, self.native)

    def check_probes(self) -> None:
        """Raises unless the bytes of every peer's `native.write_probes` are here, and can be read there."""
        if peers := self.native.check_probes():
            raise errors.DeepEPError(f"bytes to or from {errors.name_ranks(peers)} were lost")

    def stream(self) -> int:
        return current_stream(self.device.index)

    def memory(self, rdma: bool) -> torch.Tensor:
        if rdma:
            view = _View(self, self.native.region_address, self.options.num_rdma_bytes)
        else:
            view = _View(self, self.native.ring_address, self.options.num_nvl_bytes)
        return torch.as_tensor(view, device=self.device)

    def raise_bad_input(self) -> None:
        if (record := self.native.take_bad_input()) is None:
            return
        # The call may still be running and find more bad input. Wait for it and discard that, so that it raises only
        # once.
        if not is_capturing(self.device):
            await_stream(torch.cuda.current_stream(self.device))
            self.native.take_bad_input()
        raise failures.explain_bad_input(record)

    def explain(self, record: Any) -> errors.DeepEPError:
        return failures.explain_failure(record, self.module.Cause, self.rank, self.timeout, any(self.node_of))
