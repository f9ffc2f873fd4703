"""Where the `cuda` backend puts its windows, and what it says when it cannot."""

import contextlib
import gc
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import deep_ep
from deep_ep import DeepEPError, MismatchError
from deep_ep._bootstrap import host_memory
from deep_ep.errors import SetupError
from deep_ep.tools.commands import peer_probe
from tests.host.mock_gpu import EXPERTS, RANKS, on_mock_gpus
from tests.pool import MIB


def peer_access(value):
    return mock.patch.dict(os.environ, DEEP_EP_PEER_ACCESS=value)


def mapped_windows():
    """Their names. A file that counts as deleted is in no folder, so it cannot outlast the processes that map it."""
    gc.collect()
    return set(re.findall(r"/memfd:(deep_ep-\w+) \(deleted\)", Path("/proc/self/maps").read_text()))


def open_windows():
    return [file for file in Path("/proc/self/fd").iterdir() if "memfd:deep_ep" in str(file.resolve())]


@pytest.mark.parametrize("value", ["0", " Off ", "FALSE"])
@on_mock_gpus
def test_ranks_that_are_asked_to_share_host_memory_map_the_same_files_and_leave_none(gpu, value):
    modes, open_window = [], host_memory._open_window

    def open_and_look(*arguments):
        modes.append(os.fstat(file := open_window(*arguments)).st_mode & 0o777)
        return file

    with peer_access(value), mock.patch.object(host_memory, "_open_window", open_and_look), warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer = gpu.buffer(explicitly_destroy=True)
    dist.all_gather_object(names := [None] * RANKS, mapped_windows())
    assert len(names[0]) == RANKS and names[0] == names[1] and modes == [0o600] * RANKS and not open_windows()
    assert buffer.backend == "cuda" and buffer.uses_host_memory and not buffer._endpoint.has_nvlink
    buffer.destroy()
    assert not mapped_windows()


@pytest.mark.parametrize(("access", "blocks"), [("1", [16, 16, 2]), ("0", [4, 16, 2])])
@on_mock_gpus
def test_a_combine_through_host_memory_takes_few_sms_unless_it_adds_up_a_ranks_rows(gpu, access, blocks):
    with peer_access(access):
        buffer = gpu.elastic_buffer(num_bytes=8 * MIB)
    taken = []
    for expand, sms in ((False, 16), (True, 16), (False, 2)):
        rows, _, _, handle, _ = buffer.dispatch(*gpu.batch(), num_experts=EXPERTS, do_expand=expand)
        buffer.combine(rows, handle, num_sms=sms)
        taken.append(gpu.take()[-1]["blocks"])
    assert taken == blocks


@on_mock_gpus
def test_lost_bytes_on_one_rank_move_all_to_host_memory(gpu):
    assert not gpu.buffer().uses_host_memory
    gpu.unreachable = [0] * gpu.rank.index
    with pytest.warns(UserWarning, match="through host memory.*on rank 1, bytes to or from rank 0 were lost.*IOMMU"):
        assert gpu.buffer().uses_host_memory


@pytest.mark.parametrize(
    ("size", "other_container", "cause"),
    [
        (64 * MIB, False, r"on rank 0, could not pin a window of \d+ bytes.*ulimit -l"),
        (1 << 40, False, r"on rank 0, the windows need \d+ bytes of host memory, and \d+ are free"),
        (MIB, True, "on rank 0, the host memory of rank 1 cannot be opened.*one container"),
    ],
    ids=["not_lockable", "too_large", "other_container"],
)
@on_mock_gpus
def test_without_host_memory_either_the_collective_backend_takes_over(gpu, size, other_container, cause):
    dist.all_gather_object(processes := [None] * RANKS, os.getpid())
    # Seen from another container, a rank's process id is that of some other process.
    path = mock.patch.object(host_memory, "os", wraps=os, O_RDWR=os.O_RDWR)
    with peer_access("0"), path as patched:
        patched.getpid = lambda: processes[0] if other_container else os.getpid()
        with pytest.raises(DeepEPError, match=f'{cause}.*backend="collective"'):
            deep_ep.Buffer(gpu.rank.group, size, backend="cuda")
        with pytest.warns(UserWarning, match=f"slower collective backend.*{cause}"):
            assert deep_ep.Buffer(gpu.rank.group, size).backend == "collective"
    assert not open_windows() and not mapped_windows()


@on_mock_gpus
def test_the_variable_must_be_clear_and_the_same_on_all_ranks(gpu):
    with peer_access("host"), pytest.raises(ValueError, match="DEEP_EP_PEER_ACCESS is 'host'; it must be 1, or 0"):
        gpu.buffer()
    with peer_access(str(gpu.rank.index)), pytest.raises(MismatchError, match="disagree on DEEP_EP_PEER_ACCESS"):
        gpu.buffer()


@on_mock_gpus
def test_doctor_makes_the_same_test(gpu):
    with mock.patch.object(peer_probe, "launch_locally", lambda command, options, ranks: command(options)):
        peer_probe.probe(RANKS)
        gpu.unreachable = [0] * gpu.rank.index
        lost = pytest.raises(SetupError, match=r"on rank 1, bytes to or from rank 0 were lost.*IOMMU")
        with lost if gpu.rank.index == 0 else contextlib.nullcontext():  # Only rank 0 reports.
            peer_probe.probe(RANKS)
