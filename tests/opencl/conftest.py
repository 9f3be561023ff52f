import pytest

from leafsolve.opencl import verification


@pytest.fixture
def new_driver():
    """Forget the results of self-tests, before and after a test."""
    verification._load_results.cache_clear()
    verification._warn_once.cache_clear()
    yield
    verification._load_results.cache_clear()
