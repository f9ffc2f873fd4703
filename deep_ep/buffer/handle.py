"""The handle of `Buffer`'s normal mode."""

from __future__ import annotations

from typing import NamedTuple

import torch

from deep_ep._backends.normal import Route
from deep_ep._common.buffer_id import BufferId


class Handle(NamedTuple):
    """What `dispatch` returns for `combine`, and for later dispatches along the same route.

    Items 0, 3 and 4 have DeepEP's meaning. `received_prefix` is where DeepEP's multi-node handle has it, at index -4.
    """

    rank_prefix: torch.Tensor  # int32 [ranks, ranks]: (i, j) counts the tokens that ranks 0 to i send to rank j.
    route: Route
    received_prefix: torch.Tensor  # This rank's column of `rank_prefix`.
    source_tokens: torch.Tensor  # int32 [rows]: each row's token index on the rank that sent it.
    is_token_in_rank: torch.Tensor
    buffer_id: BufferId


def route_in(handle: object) -> Route:
    if not isinstance(handle, tuple | list) or len(handle) != len(Handle._fields) or not isinstance(handle[1], Route):
        raise TypeError(f"handle is a {type(handle).__name__} that dispatch did not return")
    return handle[1]
