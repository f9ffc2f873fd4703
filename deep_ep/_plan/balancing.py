"""The calls that a balancing layer adds: it shares its counts, copies weights, and returns the copies' gradients.

The last two are the transfers of `redundancy.py`. Those take only dense tensors of certain sizes, and a layer's experts
may have any, so the others are padded here.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from deep_ep._common import limits
from deep_ep._plan import counts
from deep_ep._plan.elastic import ElasticCalls
from deep_ep._plan.layer import LayerCalls
from deep_ep._plan.redundancy import RedundancyCalls
from deep_ep._runtime.endpoint import Endpoint
from deep_ep.errors import DeepEPError
from deep_ep.events import EventHandle, EventOverlap


class BalancingCalls(LayerCalls):
    def __init__(
        self, endpoint: Endpoint, calls: ElasticCalls, redundancy: RedundancyCalls, layer: int, num_sms: int
    ) -> None:
        super().__init__(endpoint, calls, layer, num_sms)
        self._redundancy = redundancy

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the body raises and the tokens' calls have failed for good, this makes the transfers fail too.

        A peer that does not wait on the host may have begun one, and would otherwise wait out its time-out.
        """
        try:
            yield
        except BaseException as error:
            for transfers in self._redundancy.endpoints() if self.endpoint.has_failed() else ():
                with contextlib.suppress(DeepEPError):  # It may have been destroyed.
                    transfers.backend.fail("call of the layer", error)
            raise

    def share(self, values: Tensor, experts: int, checksum: int = 0) -> Tensor:
        """As `counts.share`."""
        return counts.share(self.calls.normal, self.when, values, experts, self.layer, checksum)

    def share_on_host(self, values: Tensor, experts: int) -> Tensor:
        shared = self.share(values, experts).cpu()
        self.endpoint.backend.raise_failure()  # The copy has waited for the call, which may have failed meanwhile.
        return shared

    def trace_loads(self, loads: Sequence[int], copies: int) -> None:
        self.endpoint.backend.trace_loads(self.endpoint.traced_layer(self.layer), loads, copies)

    def copy_weights(self, slots: Sequence[Tensor], experts: Sequence[Tensor], mapping: Tensor) -> EventOverlap:
        """Starts to fill the used slots, on the transfers' own stream. All tensors are stacked by slot or by expert."""
        if not experts:
            return EventOverlap(EventHandle.of(None))
        targets = list(map(_padded, slots))
        event = self._redundancy.prefetch_weights(targets, list(map(_padded, experts)), mapping, self.when)
        event.register_hook_after_wait(functools.partial(_unpad, slots, targets))
        return event

    def add_gradients(self, slots: Tensor, experts: Tensor, mapping: Tensor) -> None:
        """Adds the used slots to `experts`, which the current stream can then read."""
        self._redundancy.reduce_grads(_padded(slots), sums := _padded(experts), mapping, self.when).wait()
        _unpad([experts], [sums])


def _padded(stack: Tensor) -> Tensor:
    """Returns the tensor itself if a transfer can take it, and otherwise a copy that it can take."""
    size = stack.shape[1:].numel()
    width = limits.round_up(max(size, 1), limits.EXPERT_ALIGNMENT)  # So many elements are aligned, whatever their type.
    if size == width and stack.is_contiguous() and not stack.data_ptr() % limits.ROW_ALIGNMENT:
        return stack
    padded = stack.new_zeros(len(stack), width)
    padded[:, :size] = stack.reshape(len(stack), size)
    return padded


def _unpad(stacks: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for stack, padded in zip(stacks, results, strict=True):
        if padded is not stack:
            stack.copy_(padded[:, : stack.shape[1:].numel()].view(stack.shape))
