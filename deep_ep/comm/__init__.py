"""The path under which DeepEP 2.5 has its functions for process groups."""

from deep_ep.elastic.domains import get_logical_domain_size, get_physical_domain_size

__all__ = ["destroy_all_managed_nccl_comm", "get_logical_domain_size", "get_physical_domain_size"]


def destroy_all_managed_nccl_comm() -> None:
    """Has nothing to do, because buffers make no NCCL communicators of their own."""
