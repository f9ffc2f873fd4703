"""Finds the DEEP_EP_* environment variables that a buffer would refuse, or that look like a typing mistake."""

from __future__ import annotations

import contextlib
import difflib
import os
import tempfile
from collections.abc import Callable

from deep_ep._common import settings


def _check_trace_folder() -> None:
    """Tries to write where the folder is or would be made. It makes no folder, and the file has no name."""
    if (folder := settings.trace_folder()) is None:
        return
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ValueError(f"DEEP_EP_TRACE is {str(folder)!r}, but {nearest} takes no files ({error.strerror})") from None


# Each function raises ValueError if its variable is unusable.
CHECKS: dict[str, Callable[[], object]] = {
    "DEEP_EP_BACKEND": lambda: settings.backend(None),
    "DEEP_EP_RANKS_PER_NODE": settings.ranks_per_node,
    "DEEP_EP_PEER_ACCESS": settings.peer_access,
    "DEEP_EP_TIMEOUT": lambda: settings.timeout(None),
    "DEEP_EP_TRACE": _check_trace_folder,
}


def unusable() -> dict[str, str]:
    """Maps the name of each unusable variable to a sentence that says what is wrong with it."""
    problems = {}
    for name in sorted(os.environ):
        if name in CHECKS:
            try:
                CHECKS[name]()
            except ValueError as error:
                problems[name] = str(error)
        elif meant := difflib.get_close_matches(name.upper(), CHECKS, n=1, cutoff=0.87):
            problems[name] = f"{name} has no effect; the variable's name is {meant[0]}"
    return problems


def demanded_backend() -> str | None:
    """Returns the backend that DEEP_EP_BACKEND names, unless it leaves the choice to the buffer or is unusable."""
    with contextlib.suppress(ValueError):
        if (name := settings.backend(None)) != "auto":
            return name
    return None
