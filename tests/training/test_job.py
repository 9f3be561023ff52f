"""A job validates its config and its net against its data, without a device."""

from pathlib import Path

import pytest

from leafsolve import InputError
from leafsolve.config.document import to_yaml
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config, make_samples, write_regression_table


@pytest.mark.parametrize("sections", [{"train": {"early_stopping": 2}}, {"solver": {"lr_policy": "plateau"}}])
def test_options_that_need_validation_data_are_rejected_without_it(sections):
    with pytest.raises(InputError, match="needs validation"):
        Job(make_config(**sections))


def test_redundant_softmax_and_unused_output_cause_warnings(capsys):
    Job(make_config(net=[*MLP[:3], {"type": "Softmax"}, MLP[3], {"type": "ReLU", "name": "spare"}]))
    warnings = capsys.readouterr().err
    assert "the Softmax before it" in warnings
    assert "nothing uses the output of layer spare" in warnings


def test_sigmoid_targets_outside_the_unit_interval_are_rejected():
    samples = make_samples()
    samples["label"] = samples["label"] % 2 * 2 - 1
    net = [MLP[0] | {"num_output": 1}, {"type": "SigmoidCrossEntropy"}]
    with pytest.raises(InputError, match="from 0 to 1, not from -1 to 1"):
        Job(make_config(data={"train": samples}, net=net))


def test_targets_are_validated_after_scaling():
    net = [
        {"type": "Linear", "name": "reconstruction", "num_output": 64},
        {"type": "SigmoidCrossEntropy", "inputs": ["reconstruction", "data"]},
    ]
    config = make_config(data={"train": None, "dataset": "digits"}, net=net)
    assert Job(config).graph.input_shapes == {"data": (5, 1, 8, 8)}
    with pytest.raises(InputError, match="from 0 to 1, not from 0 to 16"):
        Job(config, ["data.scale=1"])


def test_values_whose_differences_float32_would_lose_are_rejected():
    samples = make_samples()
    samples["data"] = 1.7e9 + samples["data"].astype(float)
    with pytest.raises(InputError, match=r"differ too little for float32: set data.mean"):
        Job(make_config(data={"train": samples}))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.batch_size=10000000000", "a batch may hold"),
        ("net.1={type: Sequential, repeat: 1000000000, layers: [ReLU]}", "10,000 layers"),
    ],
)
def test_excessive_sizes_are_rejected(override, message):
    with pytest.raises(InputError, match=message):
        Job(make_config(), [override])


@pytest.mark.parametrize("line", ["seed: 1\t\n", "seed:\t1\n", "seed: 1\t# a comment\n", "\t\nseed: 1\n"])
def test_tabs_that_do_not_indent_are_whitespace(line):
    Path("c.yaml").write_text(line + to_yaml(write_regression_table("t.csv")))
    assert Job("c.yaml").config.seed == 1
