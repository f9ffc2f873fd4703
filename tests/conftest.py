import dataclasses
import os
from pathlib import Path

import pytest
import torch

from deep_ep._backends.native import loader
from tests import proxy, quick, strict
from tests.pool import PLATFORMS, PROXY_PLATFORMS, Pools

ALL_PLATFORMS = PLATFORMS | PROXY_PLATFORMS


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that need a GPU, and fail without one")


def pytest_configure(config):
    if config.getoption("--gpu"):
        if not torch.cuda.is_available():
            raise pytest.UsageError("--gpu was given, but torch finds no GPU")
        config.option.markexpr = f"gpu and ({config.option.markexpr or 'gpu'})"


def pytest_generate_tests(metafunc):
    """A test runs on every platform, or on those that start as its closest `platforms` mark says."""
    if "platform" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("platforms")
        needs_gloo = metafunc.definition.get_closest_marker("needs_gloo")
        needs_peer_access = metafunc.definition.get_closest_marker("needs_peer_access")
        metafunc.parametrize(
            "platform",
            [
                pytest.param(name, marks=[pytest.mark.gpu] * (platform.device == "cuda"))
                for name, platform in ALL_PLATFORMS.items()
                if (name.startswith(mark.args) if mark else name in PLATFORMS)
                and not (needs_gloo and platform.group_backend != "gloo")
                and (platform.peer_access or not needs_peer_access)
            ],
            indirect=True,
        )


def platform_of(item):
    return item.callspec.params.get("platform") if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)  # The marks must be there before -m selects by them.
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [None, *ALL_PLATFORMS].index(platform_of(item)))  # Each platform starts its own ranks.
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        quick_tests = quick.TESTS.get(str(item.path.relative_to(Path(__file__).parent)), ())
        if item.originalname in quick_tests and platform_of(item) in quick.PLATFORMS:
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session", autouse=True)
def outside_the_repository(tmp_path_factory):
    """A Python that a test starts looks for deep_ep in the current folder first, and must find the installed one."""
    before = os.getcwd()
    os.chdir(tmp_path_factory.mktemp("cwd"))
    yield
    os.chdir(before)


@pytest.fixture(scope="session")
def pool():
    with Pools() as pools:
        yield pools


@pytest.fixture(scope="session")
def strict_module(tmp_path_factory):
    return strict.build(tmp_path_factory.mktemp("strict"))


@pytest.fixture(scope="session")
def proxy_folder(tmp_path_factory):
    if obstacle := proxy.obstacle():
        pytest.skip(obstacle)
    return proxy.build(tmp_path_factory.mktemp("proxy"), "{}.{}".format(*torch.cuda.get_device_capability()))


@pytest.fixture(scope="session")
def platform(request):
    chosen = ALL_PLATFORMS[request.param]
    if chosen.backend == "nvshmem" and not loader.nvshmem_package():
        pytest.skip("needs the nvshmem module")
    if request.param.startswith("strict"):
        return dataclasses.replace(chosen, strict_module=request.getfixturevalue("strict_module"))
    if request.param in PROXY_PLATFORMS:
        return dataclasses.replace(chosen, proxy_folder=request.getfixturevalue("proxy_folder"))
    return chosen
