import pytest

from tests.host import mock_gpu
from tests.pool import Pool


@pytest.fixture(scope="session")
def mock_gpu_module(tmp_path_factory):
    pytest.importorskip("pybind11", reason="needs the build's requirements, which `nox -s tests` installs")
    return mock_gpu.build(tmp_path_factory.mktemp("mock_gpu"))


@pytest.fixture(scope="package")
def mock_gpu_pool():
    with Pool(mock_gpu.RANKS) as pool:  # These processes' torch is changed for good, so no other test may use them.
        yield pool
