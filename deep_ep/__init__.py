"""Mixture-of-Experts dispatch and combine for PyTorch, with DeepEP's interface.

Importing this package makes no CUDA call and starts no thread, so it is safe to fork afterwards.
"""

import importlib
from types import ModuleType

import torch

from deep_ep import comm
from deep_ep.balance import BalancePlan, plan_balance
from deep_ep.buffer import Buffer
from deep_ep.build import build_info
from deep_ep.comm import destroy_all_managed_nccl_comm, get_logical_domain_size, get_physical_domain_size
from deep_ep.config import Config
from deep_ep.elastic import BufferBase, ElasticBuffer, EPBuffer, EPHandle
from deep_ep.elastic.allocator import (
    BufferAllocator,
    get_num_allocation_alignment,
    get_num_rdma_alignment,
    get_num_tma_alignment,
)
from deep_ep.errors import (
    DeepEPError,
    ExpertIdError,
    MaxRowsError,
    MismatchError,
    NvshmemUnavailableError,
    PeerTimeoutError,
)
from deep_ep.events import EventHandle, EventOverlap
from deep_ep.hybrid_ep_buffer import HybridEPBuffer, HybridEpConfigInstance
from deep_ep.tracing.session import trace
from deep_ep.version import __version__

topk_idx_t = torch.int64

__all__ = [
    "BalancePlan",
    "Buffer",
    "BufferAllocator",
    "BufferBase",
    "Config",
    "DeepEPError",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "ExpertIdError",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "MaxRowsError",
    "MismatchError",
    "NvshmemUnavailableError",
    "PeerTimeoutError",
    "__version__",
    "build_info",
    "comm",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "plan_balance",
    "topk_idx_t",
    "trace",
]


def __getattr__(name: str) -> ModuleType:
    # Imported on first use, because registering its operators with torch takes time.
    if name == "nn":
        return importlib.import_module("deep_ep.nn")
    raise AttributeError(f"module 'deep_ep' has no attribute {name!r}")
