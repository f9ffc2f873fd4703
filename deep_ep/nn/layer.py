"""`ExpertParallel`: a module that sends tokens to their experts, runs those, and combines the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from deep_ep.elastic import ElasticBuffer
from deep_ep.nn.dispatcher import Dispatcher

# Runs all of a rank's experts, given the rows grouped by expert and each expert's number of rows.
GroupedExperts = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class _OneByOne(torch.nn.ModuleList):
    """Runs a list of experts in turn. Each runs even if it has no rows, so that it has a gradient after every step."""

    def forward(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return torch.cat([expert(part) for expert, part in zip(self, rows.split(counts.tolist()), strict=True)])


class ExpertParallel(torch.nn.Module):
    """The experts of a Mixture-of-Experts layer, spread over the ranks of a group.

    Each expert's gradient comes from the tokens of all ranks, so it must not be all-reduced over that group.
    """

    def __init__(
        self,
        experts: Iterable[torch.nn.Module] | GroupedExperts,
        num_experts: int,
        group: dist.ProcessGroup | ElasticBuffer | None = None,
        *,
        num_sms: int = 0,
        backend: str | None = None,
    ) -> None:
        """
        Args:
            experts: This rank's experts. Either a list of modules that each map `[rows, hidden]` to
                `[rows, any width]`, or one module or function for them all. That gets the rows grouped by expert, and
                a CPU tensor with each expert's number of rows.
            num_experts, group, num_sms, backend: As for `Dispatcher`.
        """
        super().__init__()
        self.experts: GroupedExperts = _OneByOne(experts) if isinstance(experts, Iterable) else experts
        self.dispatcher = Dispatcher(num_experts, group, num_sms=num_sms, backend=backend)
        if isinstance(self.experts, _OneByOne) and len(self.experts) != (expected := self.dispatcher.num_local_experts):
            raise ValueError(
                f"experts has {len(self.experts)} modules; it must have this rank's {expected} of {num_experts}"
            )

    def forward(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Returns each token's weighted sum of its experts. `x` is `[..., hidden]`, and the others `[..., top-k]`."""
        rows, weights, counts, handle = self.dispatcher.dispatch(
            *(torch.atleast_2d(each).flatten(0, -2) for each in (x, topk_idx, topk_weights))
        )
        y = self.experts(rows, counts)
        return self.dispatcher.combine((y * weights[:, None]).to(y.dtype), handle).view(*x.shape[:-1], y.size(1))
