"""What is checked and set before NVSHMEM starts, on mock machines."""

import contextlib
import os
import types
from unittest import mock

import pytest
import torch

from deep_ep import DeepEPError, cli
from deep_ep._bootstrap import ipc
from deep_ep._bootstrap.nvshmem import environment, ibgda, network, nics
from deep_ep._bootstrap.nvshmem.environment import IBGDA, NIC_PREFIX, TRANSPORT
from deep_ep._bootstrap.nvshmem.heap import Heap
from deep_ep.errors import SetupError
from deep_ep.tools import diagnosis
from tests.installed.test_guards import afresh, fake_addon
from tests.machine import Machine
from tests.pool import MIB

pytestmark = pytest.mark.filterwarnings("error")
INTERFACE = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"


@pytest.fixture
def machine(tmp_path):
    clean = {name: value for name, value in os.environ.items() if "NVSHMEM_" not in name and "_IFNAME" not in name}
    with mock.patch.dict(os.environ, clean, clear=True), afresh(*fake_addon()), Machine(tmp_path) as machine:
        yield machine


def group(hosts="ab", peers_answer=None):
    """Stands in for a `Bootstrap` with a rank on each of these hosts. The peers give this rank's answer by default."""
    return types.SimpleNamespace(
        members=[types.SimpleNamespace(host=f"{host} boot-id") for host in hosts],
        hosts=len(set(hosts)),
        sharers=1,
        run_on_all=lambda step: [ours := step(), ours if peers_answer is None else peers_answer],
    )


def fails_with(text):
    with pytest.raises(SetupError, match=text):
        nics.check()


def test_each_fault_of_a_nic_has_its_message(machine):
    fails_with("no RDMA NIC in")
    machine.add_nic("mlx5_0", "mlx5_core", "1: DOWN")
    fails_with(r"no RDMA NIC has an active port \(mlx5_0\)")
    machine.add_nic("mlx5_1", "mlx5_core")
    fails_with("no device in /dev/infiniband")
    machine.add_file("dev/infiniband/uverbs1")
    for transport in ("", "libfabric"):  # The transport's name excuses nothing.
        os.environ[TRANSPORT] = transport
        fails_with("libibverbs")
    machine.libraries.add("libibverbs.so.1")
    nics.check()
    os.environ[TRANSPORT] = "None"
    fails_with("NVSHMEM_REMOTE_TRANSPORT=none")


def test_libraries_are_really_loaded():
    assert nics.library_loads("libm.so.6") and not nics.library_loads("libm.so.600")


def test_efa_is_known_by_its_driver_and_gets_its_variables(machine):
    machine.with_verbs("rdmap16s27", "efa")
    fails_with(r"on EFA, NVSHMEM 3\.4\.5 can announce a row before it has arrived.*3\.5 or later")
    with afresh(*fake_addon(library=(3, 8, 0))):
        fails_with("EFA needs libfabric.so.1")
        machine.libraries.add("libfabric.so.1")
        fails_with("EFA needs GDRCopy")
        machine.add_file("dev/gdrdrv")
        machine.libraries.add("libgdrapi.so.2")
        nics.check()
        expected = {TRANSPORT: "libfabric", "NVSHMEM_LIBFABRIC_PROVIDER": "efa", "NVSHMEM_DISABLE_CUDA_VMM": "1"}
        assert (expected | {"FI_EFA_ENABLE_SHM_TRANSFER": "0", IBGDA: "0"}).items() <= network.start_settings(
            group()
        ).items()
        os.environ[TRANSPORT] = " IBRC"
        fails_with("NVSHMEM_REMOTE_TRANSPORT is ibrc, but EFA needs libfabric")


def test_slingshot_beside_another_nic_is_used_on_request(machine):
    machine.add_file("sys/class/cxi/cxi0/dev")
    machine.libraries.add("libfabric.so.1")
    with afresh(*fake_addon(built_for=(3, 5, 19), library=(3, 8, 0))):
        nics.check()
        assert network.start_settings(group())["NVSHMEM_LIBFABRIC_PROVIDER"] == "cxi"
        machine.with_connectx()
        assert TRANSPORT not in (settings := network.start_settings(group())) and settings[IBGDA] == "1"
        os.environ[TRANSPORT] = "LibFabric"
        settings = network.start_settings(group())
        assert (settings["NVSHMEM_LIBFABRIC_PROVIDER"], settings[IBGDA]) == ("cxi", "0")


def test_ibgda_is_used_unless_the_library_has_outgrown_the_build(machine):
    machine.with_connectx()
    for built_for, library in [((3, 4, 5), (3, 4, 5)), ((3, 7, 2), (3, 8, 0))]:
        with afresh(*fake_addon(built_for=built_for, library=library)):
            assert network.start_settings(group())[IBGDA] == "1"
    with afresh(*fake_addon(library=(3, 8, 0))):
        with pytest.warns(UserWarning, match=r"proxy transport.*DEEP_EP_NVSHMEM_VERSION=3\.8\.0"):
            assert network.start_settings(group())[IBGDA] == "0"
        os.environ[IBGDA] = "false"
        assert network.start_settings(group())[IBGDA] == "0"
        os.environ[IBGDA] = "1"
        with pytest.raises(SetupError, match="IBGDA transport does not work"):
            ibgda.check_running()


def test_ibgda_is_off_without_its_library_or_if_a_peer_lacks_it(machine):
    machine.with_connectx()
    assert network.start_settings(group(peers_answer=False))[IBGDA] == "0"
    machine.libraries.remove("libmlx5.so.1")
    with pytest.warns(UserWarning, match=r"libmlx5\.so\.1.*proxy transport.*rdma-core"):
        assert network.start_settings(group())[IBGDA] == "0"


def test_other_makers_nics_use_the_proxy_and_warn_only_if_ibgda_was_asked_for(machine):
    machine.with_verbs("bnxt_re0", "bnxt_en")
    assert network.start_settings(group())[IBGDA] == "0"
    os.environ[IBGDA] = "1"
    with pytest.warns(UserWarning, match="mlx5 driver, and these have bnxt_en"):
        assert network.start_settings(group())[IBGDA] == "0"


def test_renamed_nics_keep_ibgda(machine):
    machine.with_connectx("ibp26s0").with_connectx("ibp60s0")
    assert {NIC_PREFIX: "ibp", IBGDA: "1"}.items() <= network.start_settings(group()).items()
    os.environ[NIC_PREFIX] = "roce"
    with pytest.warns(UserWarning, match=f"ibp26s0, ibp60s0, whose names lack 'roce'.*{NIC_PREFIX}"):
        assert network.start_settings(group())[IBGDA] == "0"


def test_a_nic_whose_driver_is_hidden_is_known_by_its_name(machine):
    (machine.with_connectx().root / "sys/class/infiniband/mlx5_0/device/driver").unlink()
    assert ibgda.choose()


def test_doctor_reports_three_levels_of_ibgda(machine, capsys):
    def line():
        with mock.patch.object(diagnosis._Features, "nvshmem"), mock.patch.object(diagnosis, "build_info", build_info):
            assert cli.main(["doctor"]) == 0
        text = capsys.readouterr().out
        assert "yes  GPU-driven NIC" in text and "mlx5_0 (mlx5_core, up)" in text
        return text.partition("\nIBGDA ")[2].splitlines()[0]

    def build_info():
        return {"version": "1", "variant": "base", "modules": {}}

    machine.with_connectx()
    with mock.patch.object(diagnosis, "_picked", dict):
        assert "through host memory" in line()
        machine.add_file("dev/gdrdrv")
        machine.libraries.add("libgdrapi.so.2")
        assert "through GDRCopy" in line()
        machine.add_file("proc/driver/nvidia/params", 'RegistryDwords: "PeerMappingOverride=1;"\n')
        assert "the GPU tells the NIC" in line()


def test_an_unknown_nvshmem_gets_a_warning(machine):
    ibgda.warn_of_unknown_version()
    with afresh(*fake_addon(built_for=(3, 5, 19), library=(3, 99, 0))):
        with pytest.warns(UserWarning, match=r"NVSHMEM 3\.99\.0 is newer than.*NVSHMEM_IB_ENABLE_IBGDA=0"):
            ibgda.warn_of_unknown_version()
        machine.with_connectx()
        assert ibgda.choose()


def test_hosts_must_have_equal_numbers_of_ranks_before_3_9(machine):
    machine.with_connectx()
    with pytest.raises(SetupError, match=r"3\.4\.5 needs the same number.* 3 on b and 1 on c\..*NVSHMEM 3\.9"):
        network.start_settings(group("abbbac"))
    with afresh(*fake_addon(built_for=(3, 5, 19), library=(3, 9, 1))):
        assert network.start_settings(group("abbbac"))[IBGDA] == "1"


@pytest.mark.parametrize(
    ("variables", "interface"),
    [
        ({}, None),
        ({"GLOO_SOCKET_IFNAME": "eth1"}, "=eth1"),
        ({"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "^docker,lo"}, "^docker,lo"),
        ({"GLOO_SOCKET_IFNAME": "eth1", INTERFACE: "eth2"}, None),
    ],
)
def test_nvshmem_meets_on_the_interface_of_nccl_or_gloo(machine, variables, interface):
    machine.with_connectx()
    os.environ.update(variables)
    assert network.start_settings(group()).get(INTERFACE) == interface


@pytest.mark.parametrize(("has_atomics", "has_nic"), [(True, True), (False, True), (False, False)])
def test_one_host_uses_its_nic_only_for_atomics_that_its_gpus_lack(machine, has_atomics, has_nic):
    if has_nic:
        machine.with_connectx()
    with (
        mock.patch.object(ipc, "has_peer_atomics", return_value=has_atomics),
        mock.patch.object(torch.cuda, "current_device"),
        contextlib.nullcontext() if has_nic else pytest.warns(UserWarning, match="lack atomics.*no RDMA NIC"),
    ):
        settings = network.start_settings(group("aa"))
    assert settings[INTERFACE] == "lo"
    assert settings.get(TRANSPORT) == (None if has_nic and not has_atomics else "none")


def test_only_ibgdas_variable_outlasts_the_start(machine):
    os.environ[TRANSPORT] = "ucx"
    before = dict(os.environ)
    with environment.applied({IBGDA: "1", TRANSPORT: "none", NIC_PREFIX: "ibp"}):
        assert (os.environ[TRANSPORT], os.environ[NIC_PREFIX]) == ("none", "ibp")
    assert os.environ == before | {IBGDA: "1"}


def test_the_heap_needs_room_for_a_whole_request_unless_a_gap_fits(machine):
    gpu = types.SimpleNamespace(free=0, cached=0)

    def allocate(size, free, cached=0):
        gpu.free, gpu.cached = free * MIB, cached * MIB
        with (
            mock.patch.object(torch.cuda, "mem_get_info", lambda index: (gpu.free, 0)),
            mock.patch.object(torch.cuda, "empty_cache", lambda: setattr(gpu, "free", gpu.free + gpu.cached)),
        ):
            return heap.allocate(group(), size * MIB)

    bindings = mock.Mock(**{"malloc.side_effect": [MIB * at for at in (1, 2, 602, 2)]})
    heap = Heap(bindings, 0)
    with pytest.raises(DeepEPError, match=f"would grow by {1024 * MIB}"):
        allocate(600, free=1023)
    blocks = [allocate(600, free=1000, cached=24), allocate(10, free=512)]
    del blocks[0]
    heap.free(heap.unused())
    bindings.free.assert_called_once_with(2 * MIB)
    with pytest.raises(DeepEPError, match="would grow"):  # Only 10 MiB are missing, but NVSHMEM adds them all.
        allocate(610, free=1023)
    allocate(600, free=0)

    os.environ["NVSHMEM_CUMEM_GRANULARITY"] = "64M"
    heap = Heap(mock.Mock(**{"malloc.return_value": MIB}), 0)
    with pytest.raises(DeepEPError, match=f"would grow by {128 * MIB}"):
        allocate(64, free=100)
