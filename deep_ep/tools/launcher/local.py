"""Starts ranks as processes on this host, and sees to it that they all end."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from deep_ep._common import settings
from deep_ep.tools.console import say

_POLL_SECONDS = 0.1

# What each process runs. It gets its rank and a function to call with the reason for a failure, and returns its exit
# status.
Body = Callable[[int, Callable[[str], object]], int]


def run_local_ranks(body: Body, ranks: int) -> int:
    """Returns the exit status. One failure makes the other ranks fail too, so only the first reason is printed."""
    context = multiprocessing.get_context("spawn")
    reasons, sender = context.Pipe(duplex=False)
    processes = [context.Process(target=_run, args=(body, rank, sender), daemon=True) for rank in range(ranks)]
    try:
        _start_deaf_to_ctrl_c(processes)
        status, reason = _supervise(processes)
        if reason is None and reasons.poll():
            reason = reasons.recv()
    finally:
        started = [process for process in processes if process.pid is not None]
        for process in started:
            process.kill()  # A stopped process heeds no other signal.
        for process in started:
            process.join()
    if reason is not None:
        say(reason)
    return status


def _start_deaf_to_ctrl_c(processes: Sequence[BaseProcess]) -> None:
    """Ctrl-C reaches the ranks too, and each would print a traceback. They inherit a signal mask that blocks it."""
    multiprocessing.resource_tracker.ensure_running()  # Starting it later would undo the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        for process in processes:
            process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run(body: Body, rank: int, sender: Connection) -> None:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    sys.exit(body(rank, sender.send))


def _end_with_launcher() -> None:
    if (launcher := multiprocessing.parent_process()) is not None:
        launcher.join()
        os._exit(1)


def _is_stopped(process: BaseProcess) -> bool:
    # With WEXITED a process that has just ended is no error, and WNOWAIT leaves it for `join` to collect.
    change = os.waitid(os.P_PID, process.pid or 0, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return change is not None and change.si_code == os.CLD_STOPPED


def _supervise(processes: Sequence[BaseProcess]) -> tuple[int, str | None]:
    """Waits until all ranks have ended or one has failed. Returns the status, and a reason that no rank could give.

    It also watches for stopped ranks, because a rank that is importing or exiting has no heartbeat.
    """
    timeout, running = settings.timeout(None), dict(enumerate(processes))
    stopped_at: dict[int, float] = {}
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running.values()], _POLL_SECONDS)
        statuses = {rank: status for rank, process in running.items() if (status := process.exitcode) is not None}
        for rank, status in sorted(statuses.items(), key=lambda each: each[1]):
            if status < 0:
                return 1, f"rank {rank} was ended by signal {-status} ({signal.strsignal(-status)})"
            if status > 0:
                return status, None
            del running[rank]
        now = time.monotonic()
        stopped_at = {rank: stopped_at.get(rank, now) for rank, process in running.items() if _is_stopped(process)}
        for rank, since in stopped_at.items():
            if now - since > timeout:
                return 1, f"rank {rank} (process {running[rank].pid}) has been stopped for {timeout:g} s"
    return 0, None
