"""Loads the native module on first use, so that the rest of the package works without it."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from deep_ep.errors import DeepEPError

MAX_RANKS = 32  # A warp has a lane for each.


@functools.cache
def core() -> Any:
    try:
        return importlib.import_module("deep_ep._core")
    except ImportError as error:
        raise DeepEPError(
            f"deep_ep's native module does not load ({error}). Install the package with pip for this Python, "
            "or set DEEP_EP_BACKEND=collective to do without"
        ) from error
