"""The commands work between hosts whose own names stand for the loopback address, as on Debian and Ubuntu."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

ADDRESSES = ("192.0.2.1", "192.0.2.2")


def ip(command, check=True):
    return subprocess.run(["ip", *command.split()], check=check, capture_output=True)


@pytest.fixture
def hosts():
    """Two network namespaces with one link between them."""
    names = [f"deep-ep-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or ip(f"netns add {name}", check=False).returncode:
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add link0 netns {names[0]} type veth peer name link1 netns {names[1]}")
        for index, (name, address) in enumerate(zip(names, ADDRESSES, strict=True)):
            for command in (f"address add {address}/24 dev link{index}", f"link set link{index} up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


def test_the_demo_finds_the_interface_between_the_hosts(hosts):
    program = "import socket, deep_ep.cli; socket.sethostname('localhost'); exit(deep_ep.cli.main(['demo']))"
    job = {"WORLD_SIZE": "2", "MASTER_PORT": "29400", "GLOO_SOCKET_IFNAME": "", "DEEP_EP_BACKEND": "collective"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, "unshare", "--uts", sys.executable, "-c", program],
            env=os.environ | job | {"RANK": str(rank), "MASTER_ADDR": first_host},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        # The first host's name is a loopback address only on that host.
        for rank, (host, first_host) in enumerate(zip(hosts, ("localhost", ADDRESSES[0]), strict=True))
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0] and "\nOK\n" in outputs[0], outputs
