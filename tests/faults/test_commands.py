"""The commands end soon and with one line when a rank is frozen or absent, or when a setting is wrong."""

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import types

import pytest

import tests.pool  # noqa: F401  It tells the fork server to load torch, so that a command starts in no time.
from deep_ep import cli
from deep_ep.tools.bench import machine
from deep_ep.tools.bench.baseline import Baseline
from tests.bench.runs import SMALL
from tests.tracing.reports import simulate

BENCH = f"bench {SMALL} --mode normal --interface buffer".split()
PATIENCE = 240  # Seconds. It is enough for a loaded machine, and far below torch's 30 minutes.
PROGRESS = ("deep-ep: [", "deep-ep: measuring")
UNSET = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def job(rank, ranks, port):
    variables = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return variables | {"GLOO_SOCKET_IFNAME": "lo", "DEEP_EP_TIMEOUT": 2, "OMP_NUM_THREADS": 1}


def run_command(arguments, environment, out, err, prepare):
    for name, value in (UNSET | environment).items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: str(value)})
    for number, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    machine._COPY_BYTES = 1 << 20  # Measuring the copy limit would take most of the time.
    if prepare:
        prepare()
    sys.exit(cli.main(arguments))


@contextlib.contextmanager
def starter(folder):
    """Yields a function that starts a command. That returns another, which waits for its status and standard error."""
    processes = []

    def start(arguments, environment, out=os.devnull, prepare=None):
        err, deadline = folder / f"err{len(processes)}", time.monotonic() + PATIENCE
        process = multiprocessing.get_context("forkserver").Process(
            target=run_command, args=([*map(str, arguments)], environment, out, err, prepare)
        )
        process.start()
        processes.append(process)

        def finish():
            process.join(max(deadline - time.monotonic(), 0))
            lines = err.read_text().splitlines(keepends=True)
            return process.exitcode, "".join(line for line in lines if not line.startswith(PROGRESS))

        return finish

    try:
        yield start
    finally:
        for process in processes:
            process.kill()
            process.join()


@pytest.fixture
def start(tmp_path):
    with starter(tmp_path) as start:
        yield start


def assert_one_line(outcome, status, words):
    assert outcome[0] == status and outcome[1].count("\n") == 1 and words in outcome[1], outcome


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"WORLD_SIZE": 1, "MASTER_ADDR": None, "MASTER_PORT": None}, "MASTER_ADDR is not set"),
        ({"MASTER_ADDR": "a..b"}, "MASTER_ADDR is 'a..b', which names no host"),
        ({"MASTER_PORT": None}, "MASTER_PORT is not set"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT is 'http'"),
        ({"MASTER_PORT": 65536}, "MASTER_PORT is '65536'"),
        ({"MASTER_PORT": 0}, "MASTER_PORT is '0'"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": 0}, "WORLD_SIZE is '0'"),
        ({"RANK": "$RANK"}, "RANK is '$RANK'"),
        ({"RANK": 2}, "RANK is '2'; it must be a whole number from 0 to 1"),
        ({"RANK": -1}, "RANK is '-1'"),
        ({"LOCAL_RANK": "gpu0"}, "LOCAL_RANK is 'gpu0'"),
        ({"GLOO_SOCKET_IFNAME": "lo,nonesuch"}, "GLOO_SOCKET_IFNAME is 'lo,nonesuch'"),
        ({**UNSET, "GLOO_SOCKET_IFNAME": "nonesuch"}, "GLOO_SOCKET_IFNAME is 'nonesuch'"),
        ({"DEEP_EP_TRACE": "~nonesuch/traces"}, "DEEP_EP_TRACE is '~nonesuch/traces', whose ~"),
    ],
)
def test_a_wrong_variable_is_named(start, changes, words):
    assert_one_line(start(["demo"], job(0, 2, free_port()) | changes)(), 2, words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required: COMMAND"),
        ("demo --ranks many", "argument --ranks"),
        ("bench --fast", "unrecognized arguments: --fast"),
        ("report ~nonesuch/traces", "no known home folder"),
    ],
)
def test_a_wrong_argument_is_named(start, arguments, words):
    assert_one_line(start(arguments.split(), {})(), 2, words)


def test_a_port_in_use(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        outcome = start(["demo"], job(0, 1, port))()
    assert_one_line(outcome, 2, f"MASTER_PORT {port}")
    assert "in use" in outcome[1]


def test_output_that_cannot_be_written(start, tmp_path):
    simulate(tmp_path)
    full = "cannot write to standard output: No space left"
    assert_one_line(start(["demo"], job(0, 1, 0), out="/dev/full")(), 1, full)
    assert_one_line(start(["doctor"], {}, out="/dev/full")(), 1, "No space left")
    assert_one_line(start(["report", tmp_path, "--html", "/dev/full"], {})(), 2, "cannot write /dev/full: No space")


def test_a_closed_pipe(tmp_path):
    simulate(tmp_path, label="\N{SNOWMAN}")
    reader, writer = os.pipe()
    os.close(reader)
    command, environment = [sys.executable, "-m", "deep_ep", "report", tmp_path], {"PYTHONIOENCODING": "ascii"}
    with open(writer) as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, env=os.environ | environment)
    assert_one_line((result.returncode, result.stderr), 2, "cannot write to standard output: Broken pipe")


def freeze_in_the_baseline():
    Baseline.combine = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)


def test_a_frozen_rank_of_a_job_is_named(start):
    """The frozen rank also serves the job's store."""
    port = free_port()
    start(BENCH, job(0, 3, port), prepare=freeze_in_the_baseline)
    for finish in [start(BENCH, job(rank, 3, port)) for rank in (1, 2)]:
        assert_one_line(outcome := finish(), 1, "rank 0 ")
        assert "answer" in outcome[1]


# Local ranks import the launcher's main module. This takes its place, and makes the second rank run a fault.
MAIN_MODULE = """
import atexit, multiprocessing, os, pathlib, signal, time
from deep_ep.tools.bench import machine
from deep_ep.tools.bench.baseline import Baseline
from deep_ep.tools.bench.trial import Trial

def freeze(*_, launcher=os.getppid()):
    if os.getppid() == launcher:  # Once the launcher has gone, nobody would end this process.
        pathlib.Path(__file__).with_suffix(".pid").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

def work_long(*arguments, work=Trial._expert_outputs):
    Trial._expert_outputs = work
    time.sleep(7)
    pathlib.Path(__file__).with_suffix(".worked").touch()
    return work(*arguments)

machine._COPY_BYTES = 1 << 20
if multiprocessing.current_process().name.endswith(":2"):
    {fault}
"""
FAULTS = {
    "import": "freeze()",
    "baseline": "Baseline.combine = freeze",
    "exit": "atexit.register(freeze)",
    "slow": "time.sleep(6); Trial._expert_outputs = work_long",
}


def use_main_module(path):
    sys.modules["__main__"] = types.SimpleNamespace(__file__=str(path), __spec__=None)


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    """The commands that spend most of their time waiting. They run side by side, to save time."""
    folder, commands, port = tmp_path_factory.mktemp("commands"), {}, free_port()
    with starter(folder) as start, socket.create_server(("127.0.0.1", 0)) as mute, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        commands["no peer"] = [start(["demo"], job(rank, 3, port)) for rank in (0, 2)]
        commands["no server"] = [start(["demo"], job(1, 2, each.getsockname()[1])) for each in (closed, mute)]
        for name, fault in FAULTS.items():
            (path := folder / f"{name}.py").write_text(MAIN_MODULE.format(fault=fault))
            prepare = functools.partial(use_main_module, path)
            commands[name] = start([*BENCH, "--ranks=2"], {"DEEP_EP_TIMEOUT": 2}, prepare=prepare)
        yield types.SimpleNamespace(commands=commands, folder=folder)
        for name in FAULTS:  # A launcher that has not ended has not collected its frozen rank either.
            if commands[name]()[0] is None:
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    os.kill(int((folder / f"{name}.pid").read_text()), signal.SIGKILL)


def test_an_absent_node_is_named(waiting):
    for finish in waiting.commands["no peer"]:
        assert_one_line(finish(), 1, "rank 1 of WORLD_SIZE 3 did not join")


def test_an_absent_or_mute_first_node_is_named(waiting):
    for finish in waiting.commands["no server"]:
        assert_one_line(finish(), 1, "rank 0 has not answered at MASTER_ADDR 127.0.0.1")


@pytest.mark.parametrize("during", ["import", "baseline", "exit"])
def test_a_frozen_local_rank_is_named_and_ended(waiting, during):
    assert_one_line(waiting.commands[during](), 1, "rank 1 ")
    assert not os.path.exists(f"/proc/{(waiting.folder / f'{during}.pid').read_text()}")


def test_a_slow_import_and_long_work_on_one_rank_are_waited_for(waiting):
    assert waiting.commands["slow"]() == (0, "") and (waiting.folder / "slow.worked").exists()
