import pytest

from tests.pool import Platform


@pytest.fixture(params=[pytest.param(Platform("cuda", "cuda"), id="native", marks=pytest.mark.gpu)])
def platform(request):
    return request.param
