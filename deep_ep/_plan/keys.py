"""The keys under which plans are cached. A plan stands for arguments that have passed the checks, so its key must hold
all that those checks look at.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from deep_ep._backends.base import Backend
from deep_ep._backends.normal import RouteShape
from deep_ep._common.limits import ROW_ALIGNMENT
from deep_ep._common.signature import Operation
from deep_ep._plan.low_latency_plans import Origin

# 8.0 and True are equal to integers as keys, so a key also has the types. Other values, such as tensors, can change.
_UNCHANGING = frozenset({int, bool, type(None), str, Operation, RouteShape, Origin})


def key_of(tensors: tuple[Any, ...], *values: object) -> object:
    """Returns the key for these optional tensors and other values, or None if they cannot have one."""
    if not _UNCHANGING.issuperset(types := tuple(map(type, values))):
        return None
    key: list[object] = [values, types]
    try:
        for t in tensors:
            key.append(t is None or (type(t), t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ROW_ALIGNMENT))
    except (AttributeError, RuntimeError):  # It is no tensor, or not a dense one.
        return None
    return tuple(key)


def fastest_key_of(backend: Backend) -> Callable[..., object]:
    native = backend.native_key_of()
    return key_of if native is None else functools.partial(native, _UNCHANGING)
