"""Chooses the network interface on which gloo connects the ranks of a job."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from typing import Any

from deep_ep.tools.launcher.job import Job

_VARIABLE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915  # The ioctl that returns an interface's IPv4 address.


def check() -> None:
    """Raises if the user has named an interface that this host lacks."""
    known = [name for _, name in socket.if_nameindex()]
    chosen = os.environ.get(_VARIABLE, "")
    # An alias such as eth0:1 is not listed, but its interface is.
    if any(name and name.partition(":")[0] not in known for name in chosen.split(",")):
        raise ValueError(f"{_VARIABLE} is {chosen!r}; this host's network interfaces are {', '.join(known)}")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _address_towards(host: str) -> str:
    """Returns this host's IPv4 address on the route to another host, or the loopback address if there is no route."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # This sends nothing.
        return probe.getsockname()[0]
    return _LOOPBACK


def _interface_with(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # The interface has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _gloo_would_use_loopback() -> bool:
    """gloo takes the address of the host's own name, which Debian, Ubuntu and many containers make a loopback one."""
    with contextlib.suppress(OSError):
        return _is_loopback(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]))
    return True


def choose(store: Any, job: Job) -> None:
    """Sets gloo's interface to the one that leads to the other hosts, if gloo would choose one that they cannot reach.

    All ranks of the job must call it.
    """
    address = _address_towards(job.address)
    store.set(f"address/{job.rank}", address)
    if os.environ.get(_VARIABLE) or not _gloo_would_use_loopback():
        return
    if _is_loopback(address):  # MASTER_ADDR names this host, so the route to another rank must serve.
        others = (store.get(f"address/{rank}").decode() for rank in range(job.ranks))
        address = _address_towards(next((other for other in others if not _is_loopback(other)), _LOOPBACK))
    if interface := _interface_with(address):
        os.environ[_VARIABLE] = interface
