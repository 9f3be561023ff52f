"""The names that `import leafsolve` provides lazily."""

import pytest

import leafsolve


@pytest.mark.parametrize("name", leafsolve._MODULES)
def test_public_name_resolves(name):
    assert getattr(leafsolve, name).__name__ == name
