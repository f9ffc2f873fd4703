"""Whatever the variant, each call works, or says on every rank what is missing and what to do about it."""

import contextlib
import os
import re
import sys
import types
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import Buffer, NvshmemUnavailableError
from deep_ep._backends.native import loader
from deep_ep._bootstrap import nvshmem, topology
from deep_ep._bootstrap.nvshmem import nics
from deep_ep._common import settings
from deep_ep.errors import SetupError
from tests.cases import Case, Combination, Inputs, round_trip
from tests.low_latency_cases import Step, clean, make_buffer, mask_of
from tests.pool import MIB, on_ranks
from wheels import variants

pytestmark = pytest.mark.platforms("collective_cpu", "native")
BOTH_REMEDIES = r"deep-ep\[nvshmem\].*DEEP_EP_BACKEND=collective"


@on_ranks(2)
def test_every_public_method_works(rank):
    called, public = set(), {name for name in dir(Buffer) if name[0] != "_" and callable(getattr(Buffer, name))}

    class Watched:
        def __getattr__(self, name):
            called.add(name)
            return getattr(real, name)

    real = make_buffer(rank, num_nvl_bytes=MIB, enable_shrink=True, explicitly_destroy=True)
    buffer, step, inputs, peer = Watched(), Step(rank), Inputs(rank, Case()), 1 - rank.index
    round_trip(rank, buffer)
    combination, handle = Combination(inputs), buffer.internode_dispatch(**inputs.dispatch_arguments())[4]
    combination.check(buffer.internode_combine(**combination.arguments, handle=handle))

    handle = step.dispatch(buffer)
    assert buffer.get_next_low_latency_combine_buffer(handle).shape == (4, 80, 512)
    step.combine(buffer, handle)
    buffer.low_latency_update_mask_buffer(peer, True)
    assert mask_of(rank, buffer) == {peer}
    step.run(buffer, without=[peer])
    buffer.low_latency_clean_mask_buffer()
    clean(buffer)
    step.run(buffer)

    buffer.set_num_sms(Buffer.num_sms)
    assert buffer.get_dispatch_config(16) == buffer.get_combine_config(16)
    assert buffer.get_dispatch_config(16).get_rdma_buffer_size_hint(14336, 16) > 0
    assert len(
        buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True)
    ) == buffer.get_low_latency_rdma_size_hint(40, 512, 2, 8)
    assert isinstance(buffer.capture(), deep_ep.EventOverlap) and isinstance(buffer.is_sm90_compiled(), bool)
    assert (buffer.get_comm_stream() is None) == (not torch.cuda.is_available())
    buffer.destroy()
    assert public <= called


@contextlib.contextmanager
def afresh(*patches):
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        for name in ("nvshmem", "nvshmem_library", "nvshmem_library_version"):
            if hasattr(cached := getattr(loader, name), "__wrapped__"):
                stack.enter_context(mock.patch.object(loader, name, cached.__wrapped__))
        yield


def fake_addon(version=deep_ep.__version__, built_for=(3, 4, 5), library=(3, 4, 5), library_cuda=13):
    """An add-on for CUDA 13 that has one module, and an NVSHMEM library."""
    module = types.SimpleNamespace(
        version=version,
        nvshmem_version=built_for,
        cuda_version=(13, 0),
        ibgda_layouts=" ".join(variants.ADDON_NVSHMEMS),
        newest_nvshmem=variants.NVSHMEM_RELEASES[-1],
    )
    return [
        mock.patch.object(loader, "nvshmem_package", lambda: "addon"),
        mock.patch.multiple(loader, nvshmem_library_version=lambda: library, nvshmem_library_cuda=lambda: library_cuda),
        mock.patch.dict(sys.modules, {"addon._nvshmem": module}),
    ]


def on_two_hosts(rank):
    return [
        mock.patch("deep_ep._bootstrap.group._current_gpu", lambda: f"GPU-{rank.index}"),
        mock.patch("socket.gethostname", lambda: f"host-{rank.index % 2}"),
    ]


@on_ranks(2)
def test_nvshmem_without_a_gpu(rank):
    with (
        mock.patch("torch.cuda.is_available", lambda: False),
        pytest.raises(NvshmemUnavailableError, match=BOTH_REMEDIES) as caught,
    ):
        rank.buffer(backend="nvshmem")
    assert ("no NVIDIA GPU" if loader.nvshmem_package() else "no NVSHMEM module") in str(caught.value)


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@on_ranks(3)
def test_several_nodes_without_the_module(rank, backend):
    base_wheel = mock.patch.object(loader, "nvshmem_package", lambda: None)
    with (
        afresh(base_wheel, *on_two_hosts(rank)),
        pytest.raises(NvshmemUnavailableError, match=f"on 2 hosts.*{BOTH_REMEDIES}"),
    ):
        rank.buffer(backend=backend)
    with (
        afresh(base_wheel, on_two_hosts(rank)[0], mock.patch.dict(os.environ, DEEP_EP_RANKS_PER_NODE="1")),
        pytest.raises(NvshmemUnavailableError, match=f"into 3 nodes.*{BOTH_REMEDIES}"),
    ):
        rank.buffer(backend=backend)
    with afresh(base_wheel, *on_two_hosts(rank)):
        round_trip(rank, rank.buffer(backend="collective"))


CAUSES = {
    "no_library": "libnvshmem_host.so.3, does not load",
    "other_addon": f"deep-ep-nvshmem is version 0.9, but deep-ep is {deep_ep.__version__}",
    "older_library": "library is version 3.3.20, and deep_ep was built for 3.4.5",
    "other_major": "library is version 4.5.0, and deep_ep was built for 3.4.5",
    "other_cuda": "library is for CUDA 12, and deep_ep's NVSHMEM module is for CUDA 13",
    "no_nvshmem4py": "nvshmem4py does not load",
    "no_nic": "no RDMA NIC",
}


@pytest.mark.parametrize("cause", CAUSES)
@on_ranks(3)
def test_what_one_rank_lacks_is_named_on_all(rank, cause, tmp_path):
    bindings = types.SimpleNamespace(bindings=types.SimpleNamespace(init_status=lambda: 0))
    nvshmem4py = mock.patch.dict(sys.modules, {"nvshmem": bindings, "nvshmem.core": bindings})
    patches = [*fake_addon(), nvshmem4py, mock.patch.object(nics, "check")]
    if rank.index == 2:
        patches = {
            "no_library": [fake_addon()[0], mock.patch.dict(sys.modules, {"cuda.pathfinder": None})],
            "other_addon": fake_addon(version="0.9"),
            "older_library": fake_addon(library=(3, 3, 20)),
            "other_major": fake_addon(library=(4, 5, 0)),
            "other_cuda": fake_addon(library_cuda=12),
            "no_nvshmem4py": [*fake_addon(), mock.patch.dict(sys.modules, {"nvshmem.core": None})],
            "no_nic": [*fake_addon(), nvshmem4py, mock.patch.object(nics, "ROOT", tmp_path)],
        }[cause]
    pattern = f"on rank 2 .*{re.escape(CAUSES[cause])}.*To fix that.*DEEP_EP_BACKEND=collective"
    with afresh(*on_two_hosts(rank), *patches), pytest.raises(NvshmemUnavailableError, match=pattern):
        rank.buffer(backend="auto")


@pytest.mark.parametrize(
    ("node_of", "message"),
    [
        ([rank // 8 for rank in range(264)], "264 ranks.*at most 256"),
        ([0] * 33 + [1] * 8, "a node has 33 ranks"),
        ([0] + [1] * 16 + [2] * 16, "smallest node has 1 of the group's 33 ranks.*at least 2"),
    ],
)
def test_groups_past_the_limits_are_refused(node_of, message):
    with pytest.raises(SetupError, match=message):
        nvshmem.check_nodes(node_of)


def test_nodes_follow_hosts_and_not_rank_numbers():
    assert topology.find_nodes("abab" + "aac", None) == [0, 1, 0, 1, 0, 0, 2]
    assert topology.find_nodes("abab" + "aac", 3) == [0, 1, 0, 1, 0, 2, 3]


@pytest.mark.parametrize(("text", "size"), [("", None), (" 4\r", 4), ("08", 8)])
def test_ranks_per_node_as_people_type_it(monkeypatch, text, size):
    monkeypatch.setenv("DEEP_EP_RANKS_PER_NODE", text)
    assert settings.ranks_per_node() == size


@pytest.mark.parametrize("text", ["0", "-1", "2x4", "4.5", "four"])
def test_unusable_ranks_per_node_names_the_variable(monkeypatch, text):
    monkeypatch.setenv("DEEP_EP_RANKS_PER_NODE", text)
    with pytest.raises(ValueError, match=f"DEEP_EP_RANKS_PER_NODE is '{text}'.*whole number"):
        settings.ranks_per_node()
