"""`Dispatcher`: differentiable dispatch and combine on an `ElasticBuffer`."""

from __future__ import annotations

import uuid
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from deep_ep._common import checks, settings
from deep_ep.elastic import ElasticBuffer
from deep_ep.nn import operators

# The buffer that all dispatchers of one group and backend use. It is never freed.
_shared: dict[tuple[dist.ProcessGroup, str], ElasticBuffer] = {}


class Dispatched(NamedTuple):
    """What a dispatch returns: one row for each pair of a received token and one of its experts on this rank.

    The rows are ordered by expert, then by source rank, then by token.
    """

    rows: torch.Tensor  # [rows, hidden]
    weights: torch.Tensor  # fp32 [rows]
    counts: torch.Tensor  # int64 [local experts], on the CPU
    handle: tuple[torch.Tensor, int]  # To be passed to `Dispatcher.combine`.


class Dispatcher:
    """Differentiable dispatch and combine.

    All ranks construct it together, and then make the same calls in the same order, in the backward pass too.
    """

    def __init__(
        self,
        num_experts: int,
        group: dist.ProcessGroup | ElasticBuffer | None = None,
        *,
        num_sms: int = 0,
        backend: str | None = None,
    ) -> None:
        """
        Args:
            num_experts: The total over all ranks. Each rank holds an equal, consecutive range of them.
            group: By default the whole job. All dispatchers of a group share one buffer, which is never freed. To
                choose the buffer's time-out or its lifetime, pass an `ElasticBuffer` here.
            num_sms, backend: As for `ElasticBuffer`.
        """
        buffer = group if isinstance(group, ElasticBuffer) else _shared_buffer(group, backend)
        self.num_experts = checks.expert_count("num_experts", num_experts, buffer.group_size)
        self.num_local_experts = self.num_experts // buffer.group_size
        self.num_sms = checks.integer("num_sms", num_sms)
        # Operators take a buffer by its number. That is random, so that a dispatcher unpickled in another process does
        # not find an unrelated buffer under it.
        self._buffer = next(
            (number for number, known in operators.buffers.items() if known is buffer), uuid.uuid4().int >> 66
        )
        operators.buffers[self._buffer] = buffer
        # An input that requires a gradient, so that a dispatch enters the autograd graph even if no other input does.
        with torch.inference_mode(False):
            self._anchor = torch.zeros((), device="cpu", requires_grad=True)

    def dispatch(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> Dispatched:
        """Sends each token to its experts. Ranks may have different numbers of tokens, including zero.

        Args:
            x: bf16, fp16 or fp32 `[tokens, hidden]`.
            topk_idx: `[tokens, top-k]`; -1 is no expert. A token may not name the same expert twice.
            topk_weights: `[tokens, top-k]`, of any float type.
        """
        rows, weights, counts, key = operators.dispatch(
            x,
            topk_idx,
            topk_weights.float(),
            self._anchor,
            self._buffer,
            self.num_experts,
            self.num_local_experts,
            self.num_sms,
        )
        return Dispatched(rows, weights, counts, (key, x.size(0)))

    def combine(self, rows: torch.Tensor, handle: tuple[torch.Tensor, int]) -> torch.Tensor:
        """Returns the sum of each token's rows. Weight them first. Their width may differ from the dispatch's."""
        return operators.combine(rows, *handle)


def _shared_buffer(group: dist.ProcessGroup | None, backend: str | None) -> ElasticBuffer:
    chosen: Any = dist.group.WORLD if group is None else group
    if chosen is None:
        raise ValueError("group is None, and there is no default one; call torch.distributed.init_process_group first")
    key = checks.process_group(chosen), settings.backend(backend)
    if key not in _shared:
        _shared[key] = ElasticBuffer(chosen, backend=backend)
    return _shared[key]
