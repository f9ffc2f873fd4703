"""Prints the commands' results and messages, also when a pipe is closed or a disk is full."""

from __future__ import annotations

import os
import re
import sys
from typing import TextIO

from deep_ep.tools.formatting import printable

# The errors that a wrong setting, a lack of resources or a lost rank can cause. Any other is a bug in deep-ep, and
# keeps its traceback.
EXPECTED_ERRORS = (OSError, RuntimeError, ValueError, MemoryError)


def _discard(stream: TextIO) -> None:
    """Sends a stream's output nowhere. Otherwise Python would try to write it again at exit, and print that failure."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def show(text: str = "", end: str = "\n") -> None:
    """Prints on standard output at once. If that fails, it raises an `OSError` that says so."""
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        _discard(sys.stdout)
        raise OSError(f"cannot write to standard output: {error.strerror}") from None


def say(message: object) -> None:
    """Prints one line on standard error, if it can. It uses one write, so that the lines of ranks do not mix."""
    if sys.stderr is not None:
        try:
            print(f"deep-ep: {printable(message)}\n", end="", file=sys.stderr, flush=True)
        except OSError:
            _discard(sys.stderr)


def describe(error: BaseException) -> str:
    """Returns an error's first line, without the source location that gloo puts before it."""
    first_line = str(error).strip().partition("\n")[0]
    return re.sub(r"^\[[^]]*:\d+\] ", "", first_line) or type(error).__name__
