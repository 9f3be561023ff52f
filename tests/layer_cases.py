"""The example config and inputs of every layer, as pytest parameters."""

import pytest

from leafsolve.tools.doctor import examples


def make_case(example):
    option_names = list(example.config)[3:]  # after type, name and inputs
    return pytest.param(*example, id="-".join([example.config["type"], *option_names]))


LAYER_CASES = list(map(make_case, examples.LAYER_EXAMPLES))
CRITERION_CASES = list(map(make_case, examples.CRITERION_EXAMPLES))
