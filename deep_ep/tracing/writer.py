"""Copies a buffer's call records from its rings to this rank's trace file, in a background thread."""

from __future__ import annotations

import contextlib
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


class Writer:
    def __init__(self, folder: Path, header: Header, rings: Sequence[TraceRing], in_use: Callable[[], object]) -> None:
        """Creates the file and starts the thread. The file is closed when `in_use` returns None or the program ends."""
        self.path = folder / f"rank{header.job_rank}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.trace"
        self._ranks = header.ranks
        # For each ring, the number of the first record that may still change.
        self._unsettled = {ring: ring.calls() for ring in rings}
        self._lock = threading.Lock()
        self._file = self.path.open("xb")
        self._file.write(header.encode())
        self._file.flush()
        # The file's first `_settled_bytes` are final. The tail follows them, and is rewritten when it changes.
        self._settled_bytes, self._tail = self._file.tell(), b""
        self._times: object = None  # The start and end times in the latest records.
        self._changed_at = 0.0  # When those times last changed, which tells how long a call has stalled.

        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        # The thread is not a daemon, so that Python waits for it at exit. Unlike atexit, that also works in the
        # children of multiprocessing.
        threading.Thread(
            target=self._flush_periodically, args=(in_use, gpu), name="deep_ep trace", daemon=False
        ).start()

    def flush(self, close: bool = False) -> bool:
        """Brings the file up to date, and returns whether all calls have ended."""
        with self._lock:
            if self._file.closed:
                return True
            try:
                ended = self._write(close)
            except (OSError, RuntimeError) as error:  # A full disk or a crashed GPU ends the trace, but not the job.
                warnings.warn(f"deep_ep has stopped writing {self.path}: {error}", stacklevel=1)
                ended = close = True
            if close:
                self._unsettled = {}
                with contextlib.suppress(OSError):  # Closing retries the write that failed.
                    self._file.close()
            return ended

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

    def _flush_periodically(self, in_use: Callable[[], object], gpu: int | None) -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)  # Otherwise this thread would create a CUDA context on GPU 0.
        program = threading.main_thread()
        while program.is_alive() and in_use() is not None and not self._file.closed:
            program.join(INTERVAL)
            self.flush()
        deadline = time.monotonic() + _LAST_WAIT
        while not self.flush() and time.monotonic() < deadline:
            time.sleep(INTERVAL / 10)
        self.flush(close=True)
