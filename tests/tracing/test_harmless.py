"""Tracing never harms a job, and follows a program to its very end."""

import contextlib
import errno
import os
import resource
import sys
import threading
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest

import deep_ep
from deep_ep.tracing import format, ring, session
from tests.cases import round_trip
from tests.installed.test_demo import run
from tests.low_latency_cases import Step, make_buffer
from tests.pool import MIB, on_ranks
from tests.tracing.test_records import open_writer, own_files

NO_SPACE = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def when_opened_the_disk_is_full():
    real = Path.open

    def open_on_full_disk(path, *arguments, **options):
        if path.suffix != ".trace":
            return real(path, *arguments, **options)
        path.touch()
        return real(Path("/dev/full"), "wb")

    return mock.patch.object(Path, "open", open_on_full_disk)


def no_thread_for_the_writer():
    real = threading.Thread.start

    def start(thread):
        if thread.name == "deep_ep trace":
            raise RuntimeError("can't start new thread")
        real(thread)

    return mock.patch.object(threading.Thread, "start", start)


# For each fault, what the warning must say, and the patch that causes it.
FAULTS = {
    "file": ("No space left", when_opened_the_disk_is_full),
    "folder": ("No space left", lambda: mock.patch.object(Path, "mkdir", side_effect=NO_SPACE)),
    "thread": ("can't start new thread", no_thread_for_the_writer),
    "rings": ("MemoryError", lambda: mock.patch.object(ring.TraceRing, "bytes", side_effect=MemoryError)),
}


@pytest.mark.parametrize("how", ["variable", "block"])
@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(2)
def test_a_rank_that_cannot_start_its_trace_warns_and_goes_on(rank, fault, how, tmp_path):
    (cause, patch), is_faulty, folder = FAULTS[fault], rank.index == 1, tmp_path / str(rank.index)
    with contextlib.ExitStack() as tracing:
        # A buffer that another test has left behind may have its rings already, and would then start a file.
        tracing.enter_context(mock.patch.object(session, "buffers", weakref.WeakSet()))
        buffer = make_buffer(rank, num_nvl_bytes=MIB) if how == "block" else None
        with warnings.catch_warnings(record=True) as caught, patch() if is_faulty else contextlib.nullcontext():
            warnings.simplefilter("always")
            if buffer is None:
                with mock.patch.dict(os.environ, DEEP_EP_TRACE=str(folder)):
                    buffer = make_buffer(rank, num_nvl_bytes=MIB)
            else:
                tracing.enter_context(deep_ep.trace(folder))
        round_trip(rank, buffer)
        Step(rank).run(buffer)
    buffer.destroy()
    assert any("cannot trace" in str(each.message) and cause in str(each.message) for each in caught) == is_faulty
    if is_faulty:
        assert not list(folder.glob("*"))
    else:
        assert max(len(each.calls) for each in own_files(rank, folder)) >= 4


@pytest.mark.platforms("collective_cpu")
@on_ranks(1)
def test_a_folder_that_goes_bad_during_the_job_is_only_a_warning(rank, tmp_path):
    """Not even a program that turns warnings into errors is ended by it."""
    with mock.patch.dict(os.environ, DEEP_EP_TRACE=str(folder := tmp_path / "traces")):
        rank.buffer().destroy()
        folder.rename(tmp_path / "moved")
        folder.write_text("not a folder")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("error", UserWarning)
            round_trip(rank, rank.buffer())
    assert any("cannot trace" in str(each.message) for each in caught)


@pytest.mark.platforms("collective_cpu")
@on_ranks(1)
def test_a_limit_on_file_size_that_leaves_no_room_for_the_header(rank, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.dict(os.environ, DEEP_EP_TRACE=str(tmp_path)), pytest.warns(UserWarning, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, before[1]))
        try:
            buffer = rank.buffer()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    round_trip(rank, buffer)


def test_a_lack_of_memory_ends_the_trace_and_not_the_call(tmp_path):
    records = ring.TraceRing(2)
    writer = open_writer(tmp_path, records)
    with pytest.warns(UserWarning, match="stopped writing .*MemoryError"):
        records.read = mock.Mock(side_effect=MemoryError)
        writer.flush()


SERVER = """
import atexit, multiprocessing, os, threading, time
import torch, torch.distributed as dist, deep_ep

def program(name):
    os.environ["DEEP_EP_TRACE"] = name
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, backend="collective")

    def call():
        buffer.dispatch(torch.ones(4, 8), torch.zeros(4, 1).long(), None, None, 1, 4)

    def serve():
        threading.main_thread().join()
        for _ in range(3):
            time.sleep(0.2)
            call()

    program.keep_alive = buffer
    call()
    if name == "main":
        atexit.register(call)
        for thread in threading.enumerate():  # A common way to wait for one's workers.
            if thread is not threading.current_thread() and not thread.daemon:
                thread.join(5)
                assert not thread.is_alive(), thread
    threading.Thread(target=serve).start()

if __name__ == "__main__":
    children = [multiprocessing.get_context(how).Process(target=program, args=[how]) for how in ("fork", "spawn")]
    for child in children:
        child.start()
    for child in children:
        child.join()
    program("main")
"""


def test_every_call_of_a_thread_that_outlives_the_main_thread_is_recorded(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    result = run(tmp_path, sys.executable, "server.py", GLOO_SOCKET_IFNAME="lo")
    found = {path.parent.name: format.read_contents(path) for path in tmp_path.glob("*/*.trace")}
    assert {name: len(each.calls) for name, each in found.items()} == {"fork": 4, "spawn": 4, "main": 5}, result.stderr
    assert result.returncode == 0 and all(each.closed and not each.flaws for each in found.values())
