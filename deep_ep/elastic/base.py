"""`BufferBase`: what the buffers of DeepEP's later interfaces share."""

from __future__ import annotations

import contextlib

from deep_ep._common.torch_private import never_compiled
from deep_ep._runtime.endpoint import Endpoint

_MIB = 1 << 20


class BufferBase:
    """The base class of `ElasticBuffer`, `EPBuffer` and `HybridEPBuffer`."""

    num_lb_bytes = 0  # The memory for redundant experts, which only an `EPBuffer` has.

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.rank, self.group_size = endpoint.rank, endpoint.ranks
        self.timeout, self.backend = endpoint.timeout, endpoint.backend.name
        self.uses_host_memory = endpoint.uses_host_memory

    @never_compiled
    def destroy(self) -> None:
        """Frees the buffer once this rank's calls have ended, and raises any error of theirs that is not yet raised.

        It does not involve peers, and can be repeated.
        """
        with contextlib.ExitStack() as stack:  # Each is freed even if another raises.
            for endpoint in self._endpoints():
                stack.callback(endpoint.destroy)

    @never_compiled
    def check(self) -> None:
        """Waits for this rank's calls, and raises the error of any that failed after it had returned."""
        for endpoint in self._endpoints():
            endpoint.check()

    def print_memory_usage(self) -> None:
        """Prints the sizes that the buffer was made with."""
        print(
            f"{type(self).__name__} on rank {self.rank}: {self._endpoint.options.num_nvl_bytes / _MIB:.1f} MiB for "
            f"rows, {self.num_lb_bytes / _MIB:.1f} MiB for redundant experts"
        )

    def _endpoints(self) -> list[Endpoint]:
        return [self._endpoint]
