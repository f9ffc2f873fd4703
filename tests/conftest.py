import pytest
import torch

from tests.pool import Platform, Pool


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that need a GPU, and fail without one")


def pytest_configure(config):
    if config.getoption("--gpu"):
        if not torch.cuda.is_available():
            raise pytest.UsageError("--gpu was given, but torch finds no GPU")
        config.option.markexpr = "gpu"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def pool():
    with Pool(8) as ranks:
        yield ranks


@pytest.fixture(
    params=[
        pytest.param(Platform("collective", "cpu"), id="collective_cpu"),
        pytest.param(Platform("collective", "cuda"), id="collective_gpu", marks=pytest.mark.gpu),
        pytest.param(Platform("cuda", "cuda"), id="native", marks=pytest.mark.gpu),
    ],
    scope="session",
)
def platform(request):
    return request.param
