"""The benchmark uses the default group, so each size of group has a pool of its own."""

import contextlib

import pytest

from tests.pool import PLATFORMS, Pool


@pytest.fixture(scope="package")
def world():
    """`world(body, ranks, **arguments)` gives each rank's result."""
    with contextlib.ExitStack() as stack:
        pools = {ranks: stack.enter_context(Pool(ranks)) for ranks in (1, 2, 3)}
        yield lambda body, ranks, **arguments: pools[ranks].run(body, ranks, PLATFORMS["collective_cpu"], **arguments)
