import importlib

import pytest

from tests import quick


@pytest.mark.parametrize("path", quick.TESTS)
def test_the_quick_subset_names_tests_that_exist(path):
    module = importlib.import_module("tests." + path.removesuffix(".py").replace("/", "."))
    assert not set(quick.TESTS[path]) - set(vars(module))
