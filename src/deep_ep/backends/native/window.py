"""This rank's window, its connection to the others, and what its kernels report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from deep_ep import errors
from deep_ep.backends.base import BufferSizes
from deep_ep.backends.native import loader
from deep_ep.backends.signature import Signature, mismatch


class _View:
    """Lends part of a window to torch. The tensor holds this object, and so keeps the window allocated."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}


class Window:
    def __init__(self, rank: int, ranks: int, sizes: BufferSizes, timeout: float) -> None:
        self.core = loader.core()
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.rank, self.ranks, self.sizes, self.timeout = rank, ranks, sizes, timeout
        self._load_kernels()
        self.native = self.core.Window(
            self.device.index, rank, ranks, sizes.num_nvl_bytes, sizes.num_rdma_bytes, timeout
        )
        self.limits: Any = None  # Known once connected.

    def _load_kernels(self) -> None:
        try:
            self.core.load_kernels(self.device.index)
        except self.core.CudaError as error:
            major, minor = torch.cuda.get_device_capability(self.device)
            raise errors.DeepEPError(
                f"{error}. The GPU is sm{major}{minor}, and this build has code for {self.core.architectures}"
            ) from error

    def describe(self, sharers: int) -> dict[str, Any]:
        """What the other ranks need in order to connect. `sharers` ranks run on our GPU."""
        limits = self.core.query_limits(self.device.index)
        return {
            "handle": self.native.ipc_handle().hex() if self.ranks > 1 else "",
            "limits": {
                "sms": limits.sms // sharers,
                "shared_bytes": limits.shared_bytes,
                "l2_bytes": limits.l2_bytes // sharers,
            },
        }

    def connect(self, descriptions: Sequence[dict[str, Any]]) -> None:
        self.native.connect([bytes.fromhex(description["handle"]) for description in descriptions])
        limits = [description["limits"] for description in descriptions]
        self.limits = self.core.Limits(**{name: min(each[name] for each in limits) for name in limits[0]})

    def stream(self) -> int:
        """The current stream's handle, without the microseconds that it takes to make a `torch.cuda.Stream`."""
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def memory(self, rdma: bool) -> torch.Tensor:
        if rdma:
            view = _View(self.native, self.native.region_address, self.sizes.num_rdma_bytes)
        else:
            view = _View(self.native, self.native.ring_address, self.sizes.num_nvl_bytes)
        return torch.as_tensor(view, device=self.device)

    def raise_bad_expert(self) -> None:
        if (record := self.native.take_bad_expert()) is not None:
            raise errors.bad_expert(record.id, record.token, record.experts)

    def failure(self) -> errors.DeepEPError | None:
        if (record := self.native.failure()) is None:
            return None
        causes, operation = self.core.Cause, Signature(*record.ours.signature).name
        ranks = [rank for rank in range(self.ranks) if record.rank_bits >> rank & 1]
        if record.cause == causes.MISMATCH:
            return mismatch(self.rank, record.ours.signature, ranks[0], record.theirs.signature)
        if record.reporter == self.rank:
            if record.cause == causes.TIMEOUT:
                return errors.timed_out(operation, ranks, self.timeout)
            if record.cause == causes.OVERFLOW:
                return errors.overflowed(self.rank, record.rows, record.capacity)

        stopped = f"{operation} stopped because rank {record.reporter}"
        if record.cause == causes.TIMEOUT:
            message = f"{stopped} gave up on {errors.name_ranks(ranks)} (the limit here is {self.timeout:g} s)"
            return errors.PeerTimeoutError(message, ranks)
        if record.cause == causes.OVERFLOW:
            return errors.DeepEPError(f"{stopped} was sent more rows than its num_worst_tokens")
        return errors.DeepEPError(f"{stopped} broke off its call")
