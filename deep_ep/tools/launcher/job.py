"""Joins the job that the variables of `torchrun` describe, and says which of them is wrong if that fails."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from deep_ep.errors import name_ranks
from deep_ep.tools.console import describe, say
from deep_ep.tools.launcher import limits

_MAX_RANKS, _MAX_PORT = 1 << 15, 65535
_MOST_NAMED = 8  # The most absent ranks that a message lists.
_POLL_SECONDS = 0.05


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _required(name: str) -> str:
    if not _variable(name):
        raise ValueError(
            f"{name} is not set, though RANK and WORLD_SIZE are; set it, or unset those two to start local ranks"
        )
    return _variable(name)


def _number(name: str, least: int, most: int) -> int:
    text = _required(name)
    if not text.isdecimal() or not least <= int(text) <= most:
        raise ValueError(f"{name} is {text!r}; it must be a whole number from {least} to {most}")
    return int(text)


@dataclass(frozen=True)
class Job:
    rank: int
    ranks: int
    local_rank: int
    address: str
    port: int


def find_job(ranks_option: int | None) -> Job | None:
    """Returns the job that this process is in, or None if it is in none. A wrong variable raises `ValueError`."""
    unset = [name for name in ("RANK", "WORLD_SIZE") if not _variable(name)]
    if len(unset) == 1:
        say(f"{unset[0]} is not set, so this starts local ranks; to join a job, set both RANK and WORLD_SIZE")
    if unset:
        return None
    ranks = _number("WORLD_SIZE", 1, _MAX_RANKS)
    if ranks_option not in (None, ranks):
        raise ValueError(f"--ranks is {ranks_option}, but this torchrun job has {ranks}; leave it out")
    job = Job(
        rank=_number("RANK", 0, ranks - 1),
        ranks=ranks,
        local_rank=_number("LOCAL_RANK", 0, _MAX_RANKS) if _variable("LOCAL_RANK") else 0,
        address=_required("MASTER_ADDR"),
        port=_number("MASTER_PORT", int(ranks > 1), _MAX_PORT),  # Port 0 picks any port, which no peer could find.
    )
    try:
        socket.getaddrinfo(job.address, job.port)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"MASTER_ADDR is {job.address!r}, which names no host: {describe(error)}") from None
    return job


@contextlib.contextmanager
def deadline(what: Callable[[], str], give_up: Callable[[str], object]) -> Iterator[None]:
    """Calls `give_up` in another thread if a step of joining takes too long. `what` says what is being waited for.

    torch's own time-outs would not do: it retries a connection beyond them, and waits on a frozen store for ever.
    """
    timer = threading.Timer(
        limits.limit(limits.JOIN).total_seconds(), lambda: give_up(limits.gave_up(what(), limits.JOIN))
    )
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def _without_native_logs() -> Iterator[Callable[[], object]]:
    """Hides standard error, where torch's store logs a C++ traceback for each failure. Yields a way to end that."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield lambda: os.dup2(saved, 2)
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def meet(job: Job, give_up: Callable[[str], object]) -> Any:
    """Returns the job's store, once all ranks have reached it."""
    where = f"MASTER_ADDR {job.address}, MASTER_PORT {job.port}"
    is_server = job.rank == 0 and _variable("TORCHELASTIC_USE_AGENT_STORE") != "True"  # Or else torchrun serves it.
    absent: list[int] = []

    def missing() -> str:
        if not absent:
            return f"rank 0 has not answered at {where}"
        more = f" and {len(absent) - _MOST_NAMED} more" * (len(absent) > _MOST_NAMED)
        return f"{name_ranks(absent[:_MOST_NAMED])}{more} of WORLD_SIZE {job.ranks} did not join at {where}"

    def give_up_aloud(reason: str) -> None:
        restore_logs()
        give_up(reason)

    with _without_native_logs() as restore_logs, deadline(missing, give_up_aloud):
        try:
            tcp = dist.TCPStore(  # type: ignore[attr-defined]
                job.address, job.port, None, is_server, limits.limit(limits.BUSY), wait_for_workers=False
            )
        except RuntimeError as error:
            raise ValueError(f"cannot {'listen' if is_server else 'join'} at {where}: {describe(error)}") from None
        # torchrun keeps its store when it restarts the ranks, so each attempt needs keys of its own.
        attempt = _variable("TORCHELASTIC_RESTART_COUNT")
        store = dist.PrefixStore(f"deep-ep/{attempt}", tcp)  # type: ignore[attr-defined]
        try:
            store.set(f"joined/{job.rank}", str(job.ranks))
            if (ranks := int(store.get("joined/0"))) != job.ranks:
                raise ValueError(f"WORLD_SIZE is {job.ranks} here, and {ranks} on rank 0")
            while absent := [rank for rank in absent or range(ranks) if not store.check([f"joined/{rank}"])]:
                time.sleep(_POLL_SECONDS)
        except RuntimeError:
            raise ConnectionError(f"{missing()}, and the connection to rank 0 is lost") from None
    return store
