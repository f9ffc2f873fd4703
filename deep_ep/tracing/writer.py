"""Copies a buffer's call records from its rings to this rank's trace file, in a background thread."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from deep_ep.tracing.format import CLOSED, LOST, STALLED, Header, marker
from deep_ep.tracing.ring import TraceRing, has_ended

INTERVAL = 0.1  # Seconds between flushes.

_OPEN_CALLS = 2  # This many of a ring's latest records can still change, so the next flush writes them again.
_LAST_WAIT = 1.0  # Seconds to wait, before closing, for kernels that the program has left running.
_THREAD_NAME = "deep_ep trace"

_writers: set[Writer] = set()  # The writers whose threads are running.
os.register_at_fork(after_in_child=_writers.clear)


def warn_of_tracing(what: str, error: Exception) -> None:
    """Reports a failure of tracing. It must not end the job, even in a program that turns warnings into errors."""
    try:
        warnings.warn(f"deep_ep {what}: {str(error) or type(error).__name__}", stacklevel=1)
    except UserWarning as warning:
        warnings.showwarning(warning, UserWarning, __file__, 0)


def open_writers() -> list[Writer]:
    return list(_writers)


def close(writers: Sequence[Writer]) -> None:
    """Closes these writers' files, and waits for their threads to end."""
    for writer in writers:
        writer.stop.set()
    for writer in writers:
        writer.thread.join()


@atexit.register
def close_all() -> None:
    close(open_writers())


def _program_is_running() -> bool:
    """Whether Python still has a thread to wait for before it exits, other than those of writers."""
    main = threading.main_thread()
    return main.is_alive() or any(
        thread is not main and not thread.daemon and thread.name != _THREAD_NAME for thread in threading.enumerate()
    )


class Writer:
    def __init__(self, folder: Path, header: Header, rings: Sequence[TraceRing], in_use: Callable[[], object]) -> None:
        """Creates the file and starts the thread. The file is closed when `in_use` returns None or the program ends."""
        self.path = folder / f"rank{header.job_rank}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.trace"
        self._ranks = header.ranks
        # For each ring, the number of the first record that may still change.
        self._unsettled = {ring: ring.calls() for ring in rings}
        self._lock = threading.Lock()
        self._times: object = None  # The start and end times in the latest records.
        self._changed_at = 0.0  # When those times last changed, which tells how long a call has stalled.

        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self.stop = threading.Event()
        # `close_all` ends a daemon thread at exit. But a child of multiprocessing may skip its atexit handlers, so
        # there the thread is one that Python waits for, and it ends once the program's own threads have.
        is_daemon = multiprocessing.parent_process() is None
        self.thread = threading.Thread(target=self._run, args=(in_use, gpu), name=_THREAD_NAME, daemon=is_daemon)

        folder.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("xb")
        try:
            self._file.write(header.encode())
            self._file.flush()
            # The file's first `_settled_bytes` are final. The tail follows them, and is rewritten when it changes.
            self._settled_bytes, self._tail = self._file.tell(), b""
            _writers.add(self)
            self.thread.start()
        except Exception:
            _writers.discard(self)
            self._close()
            self.path.unlink()  # A file without calls would make the report say that this rank made none.
            raise

    def flush(self, close: bool = False) -> bool:
        """Brings the file up to date, and returns whether all calls have ended."""
        with self._lock:
            if self._file.closed:
                return True
            try:
                ended = self._write(close)
            except Exception as error:  # A full disk or a crashed GPU ends the trace, but not the job.
                warn_of_tracing(f"has stopped writing {self.path}", error)
                ended = close = True
            if close:
                self._close()
            return ended

    def _close(self) -> None:
        self._unsettled = {}
        self.stop.set()
        with contextlib.suppress(OSError):  # Closing retries a write that failed.
            self._file.close()

    def _write(self, close: bool) -> bool:
        settled, latest = [], []
        for ring, first in self._unsettled.items():
            lost, records = ring.read(first)
            settled += [marker(self._ranks, LOST, lost)] * bool(lost) + [records[:-_OPEN_CALLS]]
            latest.append(records[-_OPEN_CALLS:])
            self._unsettled[ring] = first + lost + len(settled[-1])

        ended = all(has_ended(records).all() for records in latest)
        times = [records[field].tolist() for records in latest for field in ("start_ns", "end_ns")]
        if ended or times != self._times:
            self._times, self._changed_at = times, time.monotonic()
        if stalled := int(time.monotonic() - self._changed_at):
            latest.append(marker(self._ranks, STALLED, stalled))
        if close:
            latest.append(marker(self._ranks, CLOSED))

        new, tail = (b"".join(records.tobytes() for records in part) for part in (settled, latest))
        if new or tail != self._tail:
            self._file.seek(self._settled_bytes)
            self._file.write(new + tail)
            self._file.truncate()
            self._settled_bytes, self._tail = self._settled_bytes + len(new), tail
        return ended

    def _run(self, in_use: Callable[[], object], gpu: int | None) -> None:
        if gpu is not None:
            with contextlib.suppress(RuntimeError):  # If the GPU has crashed, `flush` says so.
                torch.cuda.set_device(gpu)  # Otherwise this thread would create a CUDA context on GPU 0.
        while not self.stop.wait(INTERVAL) and in_use() is not None and (self.thread.daemon or _program_is_running()):
            self.flush()
        deadline = time.monotonic() + _LAST_WAIT
        while not self.flush() and time.monotonic() < deadline:
            time.sleep(INTERVAL / 10)
        self.flush(close=True)
        _writers.discard(self)
