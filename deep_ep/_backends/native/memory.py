"""Frees the native modules' GPU memory only where that is safe.

Freeing GPU memory breaks a CUDA graph capture in any thread, and a thread can see only its own capture. The garbage
collector may run in any thread, so it frees memory only in the thread that allocated it, and outside a capture.
"""

from __future__ import annotations

import threading
import weakref

from deep_ep._common.streams import this_thread_captures

_deferred: list[object] = []  # Memory that lost its last user at a moment when it could not be freed.


def keep_for(user: object, memory: object) -> None:
    """Holds `memory` until `user` is gone and freeing is safe. A traceback or a view can keep `user` past `destroy`."""
    weakref.finalize(user, _free_or_defer, memory, threading.get_ident()).atexit = False


def _free_or_defer(memory: object, allocating_thread: int) -> None:
    """Returning drops the finalizer's reference and so frees the memory, unless this has added it to `_deferred`."""
    if threading.get_ident() != allocating_thread or this_thread_captures():
        _deferred.append(memory)


def free_deferred() -> None:
    """Frees the memory that could not be freed earlier. The caller must know that no graph is being captured."""
    _deferred.clear()
