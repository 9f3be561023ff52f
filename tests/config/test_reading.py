"""Parsing and validating configs, and the errors for invalid ones."""

from pathlib import Path

import jsonschema
import pytest

from leafsolve import InputError
from leafsolve.config import Document
from leafsolve.config.document import to_yaml
from leafsolve.solvers import SGD
from leafsolve.training.config import build_config_schema, read_config
from leafsolve.training.job import Job
from tests.helpers import ROOT

CONFIG = """\
data: {dataset: digits}
net:
  - type: Convolution
    name: conv2
    num_output: 4
    kernel_size: 3
  - {type: Linear, num_output: 10}
  - {type: SoftmaxCrossEntropy}
solver:
  type: Momentum
  base_lr: 1e-3
train: {max_iter: 1e4}
"""


def write_file(content, name="c.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "kernel_size: 3",
            "kernel_size: 3\n    strid: 2",
            r"^c.yaml:7: layer conv2: unknown option 'strid' \(did you mean 'stride'\?\)$",
        ),
        ("Linear", "Linaer", r"^c.yaml:7: .*did you mean 'Linear'"),
        (", num_output: 10", "", r"^c.yaml:7: layer Linear: needs the option 'num_output'"),
        ("num_output: 4", "num_output: true", r"^c.yaml:5: .*should be a number"),
        ("num_output: 4", "num_output: 4.5", r"^c.yaml:5: .*integer"),
        ("num_output: 10", "num_output: 9", r"^c.yaml:8: .*10 classes"),
        ("kernel_size: 3", "kernel_size: 9", r"^c.yaml:6: layer conv2: .*\(64, 1, 8, 8\) from data"),
        (
            "kernel_size: 3",
            "kernel_size: 3\n    params:\n      bias: {lr_mul: 2}",
            r"^c.yaml:8: layer conv2: .*did you mean 'lr_mult'",
        ),
        (
            "kernel_size: 3",
            "kernel_size: 3\n    name: again",
            r"^c.yaml:7: 'name' is given twice \(first at c.yaml:4\)",
        ),
        ("base_lr: 1e-3", "base_lr: -1", r"^c.yaml:11: solver Momentum: base_lr should be greater than or equal to 0"),
        ("base_lr: 1e-3", "base_lr: nan", r"^c.yaml:11: .*finite"),
        ("base_lr: 1e-3", "lr: 1", r"^c.yaml:11: .*did you mean 'base_lr'"),
        ("base_lr: 1e-3", "beta1: 0.9", r"^c.yaml:11: solver Momentum: unknown option 'beta1'"),
        ("Momentum", "Adam\n  beta2: 1", r"^c.yaml:11: .*less than 1"),
        ("Momentum", "Nesterov\n  dampening: 0.1", r"^c.yaml:11: .*does not apply"),
        ("base_lr: 1e-3", "lr_policy: step", r"^c.yaml:11: .*needs the option 'stepsize'"),
        ("max_iter: 1e4", "max_iter: 3 days", r"^c.yaml:12: .*'3 epochs'"),
        ("max_iter: 1e4", "max_iter: 1, epochs: 1", r"^c.yaml:12: .*either"),
        (
            "max_iter: 1e4",
            "max_iter: 1, weights: gone.safetensors",
            r"^c.yaml:12: gone.safetensors: there is no such file",
        ),
        ("digits", "digits, target: y", r"^c.yaml:1: .*does not apply"),
        ("digits}", "digits, val: 0}\nkernel: cpu", r"^c.yaml:2: .*did you mean 'kernels'"),
        ("  - {type: SoftmaxCrossEntropy}\n", "", r"^c.yaml:2: .*needs a loss"),
        ("  base_lr", "\tbase_lr", r"^c.yaml:11: tabs"),
        ("1e-3", "!!python/object/apply:os.getcwd []", r"^c.yaml:11: .*plain data"),
        ("1e-3", "[" * 5000, r"^c.yaml:11: nested more than"),
        ("1e-3", "&a [*a]", r"^c.yaml:11: .*aliases"),
        (CONFIG, "", r"should be a mapping"),
        (CONFIG, "#" * 2**21, r"at most 1 MiB"),
        (
            CONFIG,
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30)),
            "aliases",
        ),
    ],
    ids=lambda text: text[:24],
)
def test_error_names_file_line_and_fix(old, new, message):
    with pytest.raises(InputError, match=message):
        Job(write_file(CONFIG.replace(old, new))).load_initial_weights()


@pytest.mark.parametrize(
    "variant",
    [
        CONFIG.replace("\n", "\r\n"),
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        "---\n# a comment\n" + CONFIG,
        CONFIG.replace("SoftmaxCrossEntropy", "softmax_cross_entropy").replace("Momentum", "MOMENTUM"),
        CONFIG.replace("1e-3", "0.001").replace("1e4", "10_000").replace("kernel_size: 3", "kernel_size: 03"),
        CONFIG.replace("type: Momentum", "<<: {type: Momentum, base_lr: 5}"),
    ],
    ids=range(7),
)
def test_equivalent_spellings_parse_equally(variant):
    assert read_config(write_file(variant))[0].to_config() == read_config(write_file(CONFIG))[0].to_config()


def test_yaml_1_1_literals_are_strings_and_round_trip():
    data = {"a": "no", "b": "on", "c": "1e3", "d": 1e-5, "e": "2001-01-01"}
    assert Document.from_file(write_file("{a: no, b: on, c: '1e3', d: 1e-5, e: 2001-01-01}")).data == data
    assert Document.from_file(write_file(to_yaml(data))).data == data


def test_included_file_has_its_own_locations_and_base_directory():
    write_file("type: Adam\nbeta1: 2\n", "deep/solver.yaml")
    config = write_file(
        CONFIG.replace("solver:\n  type: Momentum\n  base_lr: 1e-3", "solver: solver.yaml"), "deep/c.yaml"
    )
    with pytest.raises(InputError, match=r"^deep.solver.yaml:2: "):
        read_config(config)
    assert read_config(config, ["solver.beta1=0.5"])[0].solver.beta1 == 0.5


def test_overrides_select_items_by_name_or_index():
    overrides = [
        "net.conv2.stride=2",
        "net.1.bias=false",
        "solver.lr_policy=cosine",
        "solver.lr_policy.warmup=5",
        "train.epochs=2",
    ]
    config, _ = read_config(write_file(CONFIG), overrides)
    assert config.net[0].stride == 2
    assert config.net[1].bias is False
    assert config.solver.lr_policy.warmup == 5
    assert config.train.epochs == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [("solver.base_lr=x", "^--set solver.base_lr=x: "), ("seed", "KEY=VALUE"), ("net.9.pad=1", "position")],
)
def test_invalid_override_is_rejected(override, message):
    with pytest.raises(InputError, match=message):
        read_config(write_file(CONFIG), [override])


def test_schema_accepts_examples_and_rejects_invalid_configs():
    validator = jsonschema.Draft202012Validator(build_config_schema())
    validator.check_schema(validator.schema)
    for path in ROOT.glob("configs/*.yaml"):
        validator.validate(Document.from_file(path).data)
    for old, new in (("kernel_size", "kernel"), ("1e-3", "-1"), ("dataset", "set")):
        assert not validator.is_valid(Document.from_file(write_file(CONFIG.replace(old, new))).data)


def test_schema_omits_registries_that_no_option_uses():
    definitions = build_config_schema()["$defs"]
    assert "Adam" in definitions
    assert "InputTransform" not in definitions


def test_instances_do_not_share_defaults():
    SGD().lr_policy.warmup = 1000
    assert SGD().lr_policy.warmup == 0


def test_plugin_may_define_class_attributes_and_init():
    class CustomDefault(SGD):
        base_lr = 0.5
        helper = 3

    class CustomInit(SGD):
        def __init__(self, momentum):
            self.note = "set first"
            self.momentum = momentum

    assert CustomDefault().base_lr == 0.5
    assert CustomDefault().helper == 3
    assert "helper" not in CustomDefault().to_config()
    assert CustomInit("0.5").momentum == 0.5
    assert CustomInit(0).note == "set first"
    assert CustomInit(0).base_lr == 0.01
