"""Whether calls are being traced, and where to."""

from __future__ import annotations

import contextlib
import errno
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from deep_ep._common import settings
from deep_ep._common.streams import this_thread_captures
from deep_ep.errors import DeepEPError
from deep_ep.tracing import writer
from deep_ep.tracing.format import MAX_LABEL


class Destination(NamedTuple):
    folder: Path
    label: str = ""


class Traceable(Protocol):
    def trace_to(self, destination: Destination | None, wait: bool) -> None:
        """Closes the buffer's trace file, and begins a new one if there is a destination.

        With `wait`, it first waits for the buffer's calls to end.
        """


buffers: weakref.WeakSet[Traceable] = weakref.WeakSet()
_blocks: list[Destination] = []  # The destinations of the open `trace` blocks, outermost first.
_accepted: set[str] = set()  # The folders that have passed `_checked`.

# These errors say that a path is wrong. Others, such as a full disk, say only that it cannot be used at the moment.
_WRONG_PATH = {
    errno.EACCES,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
}


def _checked(source: str, folder: Path) -> Path:
    """Makes the folder and returns its full path. Raises if the setting that `source` names makes no sense.

    Any other failure is left to the writer, which warns. So is whatever happens to a folder after it was accepted.
    """
    full = str(folder)
    try:
        full = os.path.realpath(folder)
        if full not in _accepted:
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise ValueError(f"{source} is {str(folder)!r}, a folder that this process may not write to")
    except OSError as error:
        if error.errno in _WRONG_PATH:
            raise ValueError(f"{source} is {str(folder)!r}, where no folder can be made ({error.strerror})") from None
    _accepted.add(full)
    return Path(full)


def destination() -> Destination | None:
    """Returns where calls are traced to: the innermost `trace` block's folder, or else DEEP_EP_TRACE, or else None."""
    if _blocks:
        return _blocks[-1]
    folder = settings.trace_folder()
    return None if folder is None else Destination(_checked("DEEP_EP_TRACE", folder))


def _redirect(wait: bool) -> None:
    earlier = writer.open_writers()
    for buffer in list(buffers):
        buffer.trace_to(destination(), wait)
    writer.close(earlier)  # A buffer that was dropped is no longer in `buffers`, but its file may still be open.


@contextlib.contextmanager
def trace(folder: str | os.PathLike[str], label: str = "") -> Iterator[None]:
    """Records the calls of all this process's buffers in `folder`, for `deep-ep report`. All ranks should do so.

    Entering and leaving wait for the calls made so far. A CUDA graph is traced only if it was captured while tracing.
    """
    if not isinstance(folder, str | os.PathLike) or not str(folder).strip():
        raise TypeError(f"folder is {folder!r}; it must be a path")
    if not isinstance(label, str) or len(label) > MAX_LABEL:
        raise ValueError(f"label is {label!r:.40}; it must be text of at most {MAX_LABEL} characters")
    if this_thread_captures():
        raise DeepEPError("deep_ep.trace cannot begin inside a graph capture; put it around the capture")

    _blocks.append(Destination(_checked("folder", settings.path("folder", folder)), label))
    ended_well = False
    try:
        _redirect(wait=True)
        yield
        ended_well = True
    finally:
        _blocks.pop()
        _redirect(wait=ended_well)
