"""The keys under which plans are cached. A plan stands for arguments that have passed the checks, so its key must hold
all that those checks look at.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from deep_ep._common.signature import Operation

# 8.0 and True are equal to integers as keys, so a key also has the types. Other values, such as tensors, can change.
_UNCHANGING = frozenset({int, bool, type(None), str, Operation})


def key_of(tensors: Iterable[Any], *values: object) -> object:
    """Returns the key for these optional tensors and other values, or None if they cannot have one."""
    if not _UNCHANGING.issuperset(types := tuple(map(type, values))):
        return None
    try:
        return values, types, *[t if t is None else (type(t), t.shape, t.dtype, t.device, t.layout) for t in tensors]
    except AttributeError:  # It is no tensor.
        return None
