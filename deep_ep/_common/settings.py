"""Settings that come from a keyword argument, or else from the environment."""

from __future__ import annotations

import os
from pathlib import Path

BACKENDS = ("auto", "cuda", "nvshmem", "collective")
DEFAULT_TIMEOUT = 300.0
MAX_TIMEOUT = 1e7
_YES, _NO = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


def _choose(keyword: str, argument: object, variable: str, default: object) -> tuple[str, object]:
    """Returns the name of the keyword or variable that decides a setting, and its value. An empty variable is unset."""
    if argument is not None:
        return keyword, argument
    return variable, os.environ.get(variable, "").strip() or default


def backend(argument: str | None) -> str:
    source, value = _choose("backend", argument, "DEEP_EP_BACKEND", "auto")
    name = str(value).strip().lower()
    if name not in BACKENDS:
        raise ValueError(f"{source} is {value!r}; allowed are {', '.join(BACKENDS)}")
    return name


def timeout(argument: float | None) -> float:
    return seconds(*_choose("timeout", argument, "DEEP_EP_TIMEOUT", DEFAULT_TIMEOUT))


def seconds(source: str, value: object) -> float:
    """Checks a time-out. `source` names the keyword or variable that it came from."""
    message = f"{source} is {value!r}; it must be a number of seconds, above 0 and at most {MAX_TIMEOUT:.0f}"
    try:
        number = float(str(value))
    except ValueError:
        raise ValueError(message) from None
    if not 0 < number <= MAX_TIMEOUT:
        raise ValueError(message)
    return number


def path(source: str, value: str | os.PathLike[str]) -> Path:
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise ValueError(f"{source} is {str(value)!r}, whose ~ stands for no known home folder") from None


def trace_folder() -> Path | None:
    """The folder that `DEEP_EP_TRACE` names, or None if tracing is off."""
    source, value = _choose("", None, "DEEP_EP_TRACE", "off")
    if str(value).lower() in _YES:
        raise ValueError(f"{source} is {value!r}; it must name a folder, such as ./traces")
    return None if str(value).lower() in _NO else path(source, str(value))


def peer_access() -> bool:
    """Whether `DEEP_EP_PEER_ACCESS` lets the `cuda` backend keep its windows in GPU memory."""
    source, value = _choose("", None, "DEEP_EP_PEER_ACCESS", "1")
    if str(value).lower() not in (*_YES, *_NO):
        raise ValueError(f"{source} is {value!r}; it must be 1, or 0 to go through host memory")
    return str(value).lower() in _YES


def ranks_per_node() -> int | None:
    """The value of `DEEP_EP_RANKS_PER_NODE`, which splits each host into virtual nodes of that size, or None."""
    source, value = _choose("", None, "DEEP_EP_RANKS_PER_NODE", None)
    if value is None:
        return None
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise ValueError(f"{source} is {value!r}; it must be a whole number of ranks, at least 1")
    return int(str(value))
