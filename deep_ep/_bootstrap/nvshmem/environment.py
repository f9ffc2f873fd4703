"""Reads and sets the environment variables that configure NVSHMEM."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

IBGDA = "NVSHMEM_IB_ENABLE_IBGDA"
TRANSPORT = "NVSHMEM_REMOTE_TRANSPORT"
NIC_PREFIX = "NVSHMEM_HCA_PREFIX"


def is_on(variable: str, default: str = "0") -> bool:
    """Whether a boolean environment variable is on, by NVSHMEM's rules."""
    return os.environ.get(variable, default)[:1] not in "0nNfF"


def transport() -> str:
    """Returns the remote transport that the user has chosen, in lower case, or an empty string."""
    return os.environ.get(TRANSPORT, "").strip().lower()


@contextlib.contextmanager
def applied(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets variables only for the body: NVSHMEM needs them there, but child processes should not inherit them.

    IBGDA's variable stays set. NVSHMEM reads it again if other code starts it too, and would then stop giving the
    kernels the keys of new memory.
    """
    temporary = settings.keys() - {IBGDA}
    before = {name: os.environ[name] for name in temporary if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in temporary:
            del os.environ[name]
        os.environ.update(before)
