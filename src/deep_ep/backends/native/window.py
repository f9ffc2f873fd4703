"""This rank's window, its connection to the others, and what its kernels report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from deep_ep import errors
from deep_ep.backends.base import Options
from deep_ep.backends.native import loader
from deep_ep.backends.signature import Signature, mismatch
from deep_ep.shortcuts import current_stream

_ELEMENTS = {torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16", torch.float32: "FLOAT32"}


class _View:
    """Lends part of a window to torch. The tensor holds this object, and so keeps the window allocated."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}


class Window:
    def __init__(self, rank: int, ranks: int, options: Options, timeout: float) -> None:
        self.core = loader.core()
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.rank, self.ranks, self.options, self.timeout = rank, ranks, options, timeout
        self._load_kernels()
        self.native = self.core.Window(
            self.device.index, rank, ranks, options.num_nvl_bytes, options.num_rdma_bytes, timeout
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
        limits = self.core.query_limits(self.device.index, sharers)
        return {
            "handle": self.native.ipc_handle().hex() if self.ranks > 1 else "",
            "limits": {name: getattr(limits, name) for name in ("sms", "shared_bytes", "l2_bytes", "blocks")},
        }

    def connect(self, descriptions: Sequence[dict[str, Any]]) -> None:
        self.native.connect([bytes.fromhex(description["handle"]) for description in descriptions])
        limits = [description["limits"] for description in descriptions]
        self.limits = self.core.Limits(**{name: min(each[name] for each in limits) for name in limits[0]})

    def stream(self) -> int:
        return current_stream(self.device.index)

    def element(self, dtype: torch.dtype) -> Any:
        return getattr(self.core.Element, _ELEMENTS[dtype])

    def memory(self, rdma: bool) -> torch.Tensor:
        if rdma:
            view = _View(self.native, self.native.region_address, self.options.num_rdma_bytes)
        else:
            view = _View(self.native, self.native.ring_address, self.options.num_nvl_bytes)
        return torch.as_tensor(view, device=self.device)

    def raise_bad_expert(self) -> None:
        if (record := self.native.take_bad_expert()) is not None:
            raise errors.bad_expert(record.id, record.token, record.experts)

    def failure(self) -> errors.DeepEPError | None:
        """Of normal mode."""
        return None if (record := self.native.failure()) is None else self.explain(record)

    def explain(self, record: Any) -> errors.DeepEPError:
        causes, operation = self.core.Cause, Signature(*record.ours).name
        ranks = [rank for rank in range(self.ranks) if record.rank_bits >> rank & 1]
        if record.cause == causes.MISMATCH:
            return mismatch(self.rank, record.ours, ranks[0], record.theirs)
        if record.cause == causes.OVERWRITTEN:
            return errors.DeepEPError(
                f"{operation} found the low-latency region overwritten; call clean_low_latency_buffer on all ranks"
            )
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
