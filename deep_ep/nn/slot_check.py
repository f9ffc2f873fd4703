"""Checks that a module with stacked tensors runs as many experts as it is given.

With `max_rows` the module gets its own experts and then the slots. One that loops over a fixed number of experts would
never reach the slots, and nothing would fail.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deep_ep.nn.copyable import Copyable
from deep_ep.nn.likeness import cannot_copy

_USED_ROWS = 16
_TOLERANCE = 0.05  # Of the largest result. It allows for any order of summation, in any type.


@torch.no_grad()
def check_runs_slots(experts: Copyable, count: int, rows: Tensor, run: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
    """Makes the first expert also the last of `count`, and raises unless both give the same results.

    `rows` is uninitialized, and has the shape of the real calls. `run` takes the experts, the rows and the counts.
    """
    used, device = min(len(rows), _USED_ROWS), rows.device
    rows.normal_(generator=torch.Generator(device).manual_seed(0))
    tensors = [torch.cat([own, *[own[:1]] * (count - len(own))]) for own in experts.tensors]

    def results_of(expert: int) -> Tensor:
        counts = (torch.arange(count, device=device) == expert) * used
        with torch.random.fork_rng([device] if rows.is_cuda else []):  # Dropout then draws the same masks.
            return experts.run_copies(tensors, count, lambda module: run(module, rows.clone(), counts))[:used].float()

    first, last = results_of(0), results_of(count - 1)
    if not torch.allclose(first, last, 0, _TOLERANCE * float(first.nan_to_num(0, 0, 0).abs().max()), equal_nan=True):
        raise cannot_copy(
            f"given the tensors of {count} experts, they do not run the last one as they run the first. They must take "
            "their number from `counts` or from their tensors, and not from an attribute"
        )
