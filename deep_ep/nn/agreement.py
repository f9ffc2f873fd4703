"""What the ranks of a layer with spare slots tell each other besides their counts, and what must be equal in it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from deep_ep._common import checks, limits
from deep_ep._common.signature import checksum
from deep_ep._plan.arguments import SUMMABLE_TYPES
from deep_ep.balance import MIN_ROWS_ON_NVLINK, MIN_ROWS_ON_PCIE
from deep_ep.errors import MismatchError
from deep_ep.nn.copies import can_drop_copies
from deep_ep.nn.copyable import Copyable

_BITS = 63  # The ranks exchange int64.


class Options(NamedTuple):
    spare_slots: int
    min_rows: int  # 0 leaves it to the link.


def checked_options(spare_slots: object, min_rows: object, local_experts: int = 0) -> Options:
    return Options(
        checks.integer("spare_slots", spare_slots, 0, limits.MAX_LOCAL_EXPERTS - local_experts),
        0 if min_rows is None else checks.integer("min_rows", min_rows, 1, limits.MAX_ROWS),
    )


class Status(NamedTuple):
    """One rank's part. Every field is an integer."""

    spare_slots: int
    min_rows: int
    experts: int  # A checksum of their description.
    has_max_rows: int
    least_move: int  # `min_rows`, or what this rank's link calls for.
    has_room: int  # Whether its `max_rows` allows that many rows.
    drops_copies: int
    trained: int  # A bit for each position in an expert's list of tensors. Positions that are `_BITS` apart share one.


class Agreement(NamedTuple):
    """What follows from all ranks' statuses, and so is the same on all of them."""

    spare_slots: int  # 0 if no rank has room for the rows of a copy.
    min_rows: int
    fetches_again: bool  # Whether the backward pass does.
    trained: tuple[int, ...]  # The positions of the tensors that any rank trains.
    checksum: int  # Of the statuses.


def own_status(options: Options, experts: Copyable, max_rows: int | None, has_nvlink: bool) -> Status:
    least = options.min_rows or (MIN_ROWS_ON_NVLINK if has_nvlink else MIN_ROWS_ON_PCIE)
    positions = {position % _BITS for position, needed in enumerate(experts.needs_gradients()) if needed}
    return Status(
        *options,
        experts=checksum(list(experts.description.values())),
        has_max_rows=max_rows is not None,
        least_move=least,
        has_room=max_rows is None or max_rows >= least,
        drops_copies=can_drop_copies(),
        trained=sum(1 << each for each in positions),
    )


def agree(statuses: Sequence[Status], experts: Copyable) -> Agreement:
    for rank, theirs in enumerate(statuses):
        _check_alike(statuses[0], theirs, rank)
    bits = functools.reduce(operator.or_, (each.trained for each in statuses))
    kinds = enumerate(each.dtype for each in experts.tensors[: experts.positions])
    return Agreement(
        statuses[0].spare_slots * any(each.has_room for each in statuses),
        max(each.least_move for each in statuses),
        any(each.drops_copies for each in statuses),
        tuple(position for position, dtype in kinds if bits >> position % _BITS & 1 and dtype in SUMMABLE_TYPES),
        checksum(statuses),
    )


def _check_alike(first: Status, other: Status, rank: int) -> None:
    for name in Options._fields:
        if (a := getattr(first, name)) != (b := getattr(other, name)):
            raise MismatchError(
                f"ranks disagree on the layer: {name} is {a or None} on rank 0 and {b or None} on rank {rank}"
            )
    if first.has_max_rows != other.has_max_rows:
        raise MismatchError(f"ranks disagree on the layer: max_rows is set on only one of ranks 0 and {rank}")
    if first.experts != other.experts:
        raise MismatchError(
            f"spare_slots is set, but the experts of ranks 0 and {rank} are not alike. They must have the same types, "
            "shapes and dtypes, the same mode (train or eval), and the same numbers and strings in attributes whose "
            "names do not start with _"
        )
