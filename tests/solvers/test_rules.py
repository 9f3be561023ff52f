"""Each built-in rule against an independent reference, and the properties that all solvers must have."""

import numpy as np
import pytest
import torch

from leafsolve import InputError, Stepper
from leafsolve.base.errors import is_built_in
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.plan import Plan
from leafsolve.solvers import LBFGS, SGD, Adam, ISolver, Muon
from tests.helpers import MLP, assert_close, assert_same_bits, make_samples, mark_thorough_except
from tests.solvers import references
from tests.solvers.helpers import (
    INNER_SOLVERS,
    LR_FACTORS,
    LR_POLICY,
    assert_final_weights,
    make_net,
    make_problem,
    train_net,
)

ADAM_OPTIONS = {"beta1": 0.7, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.1}
PYTORCH_MOMENTUM = {"lr_in_history": False}
SOLVER_TYPES = [cls.__name__ for cls in ISolver.get_registry().values() if is_built_in(cls)]
ELEMENTWISE_TYPES = [
    "SGD", "Momentum", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW", "AMSGrad", "AdaMax", "NAdam",
    "RAdam", "Lion",
]  # fmt: skip
ALTERNATIVE_VALUES = {  # for options that are neither booleans nor accept 0.3
    "base_lr": 0.123, "lr_policy": LR_POLICY, "regularization": "l1", "clip_gradients": 1e-3, "clip_value": 1e-3,
    "adjust_lr": "match_rms_adamw", "line_search": "none", "history_size": 1, "ns_steps": 2, "max_evaluations": 1,
    "solver": "SGD", "solvers": {"rest": "SGD"}, "k": 2, "beta2_decay": -0.3, "d": 1.1, "growth_rate": 1.01, "eps2": 1,
    "precondition_frequency": 2, "max_precond_dim": 7,
}  # fmt: skip


@pytest.mark.parametrize(
    ("solver_type", "options"),
    [
        *(
            (solver_type, PYTORCH_MOMENTUM if solver_type in ("Momentum", "Nesterov") else {})
            for solver_type in references.TORCH_OPTIMIZERS
            if solver_type != "Prodigy"
        ),
        ("Prodigy", {"d0": 1e-4}),  # smaller first steps are lost to float32 rounding
        *((solver_type, ADAM_OPTIONS) for solver_type in ("Adam", "AdamW", "AMSGrad", "AdaMax", "RAdam")),
        ("Momentum", {"momentum": 0.5, "dampening": 0.3, "weight_decay": 0.1} | PYTORCH_MOMENTUM),
        ("AdaGrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1}),
        ("RMSProp", {"rho": 0.8, "momentum": 0.5, "centered": True, "eps": 0.01}),
        ("AdaDelta", {"rho": 0.5, "eps": 0.01}),
        ("NAdam", ADAM_OPTIONS | {"momentum_decay": 0.5, "regularization": "decoupled"}),
        ("Adafactor", {"beta2_decay": -0.5, "eps1": 0.1, "eps2": 0.5, "d": 1.1, "weight_decay": 0.3}),
        ("Prodigy", ADAM_OPTIONS | {"d0": 1e-3, "beta3": 0.8, "d_coef": 2, "growth_rate": 1.2}),
        ("Prodigy", {"d0": 1e-2, "use_bias_correction": True, "safeguard_warmup": True}),
        ("ScheduleFree", ADAM_OPTIONS | {"r": 1.5, "weight_lr_power": 1}),
    ],
)
def test_rule_matches_torch_optim(solver_type, options):
    expected = references.run_torch_optimizer(solver_type, options, *make_problem(), LR_FACTORS)
    assert_final_weights({"type": solver_type, **options}, expected)


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        ({"type": "Momentum"}, references.compute_caffe_momentum_step),
        ({"type": "Nesterov"}, references.compute_caffe_nesterov_step),
        ({"type": "Adam", "raw_eps": True, "eps": 0.01}, references.compute_caffe_adam_step),
        ({"type": "Lion"}, references.compute_lion_step),
        ({"type": "LAMB"}, references.compute_lamb_step),
        ({"type": "LARS"}, references.compute_lars_step),
        ({"type": "Muon"}, references.compute_muon_step),
        ({"type": "Cautious", "solver": "AdamW"}, references.compute_cautious_adamw_step),
    ],
)
def test_rule_matches_published_formula(config, rule):
    expected = references.run_numpy_rule(rule, 0.2, *make_problem(), 0.05 * LR_FACTORS)
    assert_final_weights(config | {"base_lr": 0.05, "weight_decay": 0.2}, expected)


@pytest.mark.parametrize(
    ("solver_type", "base_lr"),
    [("LAMB", 1e-3), ("Muon", 1e-3), ("Adafactor", 1e-2), ("SOAP", 3e-3), ("Prodigy", 1), ("ScheduleFree", 2.5e-3)],
)
def test_defaults_survive_multiple_inheritance(solver_type, base_lr):
    solver = ISolver.from_config(solver_type)
    assert (solver.base_lr, solver.regularization) == (base_lr, "decoupled")


def test_soap_matches_published_formula():
    """The first gradient has full rank along each axis, since its eigenvectors would otherwise be arbitrary."""
    shapes = [(5, 5), (7,), (4, 3, 2), (2, 2)]
    expected = references.run_numpy_rule(references.compute_soap_step, 0.2, *make_problem(shapes), 0.05 * LR_FACTORS)
    assert_final_weights({"type": "SOAP", "base_lr": 0.05, "weight_decay": 0.2, "eps": 1e-8}, expected, shapes)


@pytest.mark.parametrize("adjust_lr", ["original", "match_rms_adamw"])
def test_muon_matches_torch_within_bfloat16_precision(adjust_lr):
    weight, gradient = np.random.default_rng(0).standard_normal((2, 24, 9), np.float32)
    tensor = torch.tensor(weight)
    tensor.grad = torch.tensor(gradient)
    torch.optim.Muon([tensor], adjust_lr_fn=adjust_lr).step()
    (update,) = Stepper(Muon(adjust_lr=adjust_lr), [weight]).update([gradient])
    assert np.linalg.norm(weight - update - tensor.numpy()) < 0.05 * np.linalg.norm(update)


def make_regularized_solver(solver_type):
    """Return a solver with weight decay and, if it supports that, clipping."""
    stages = {"weight_decay": 0.1} | ({} if solver_type == "LBFGS" else {"clip_gradients": 0.5})
    if solver_type in ("Lookahead", "SAM"):
        return ISolver.from_config({"type": solver_type, "solver": {"type": "Adam"} | stages})
    conditioning = {"SOAP": {"max_precond_dim": 7}, "Prodigy": {"d0": 0.01}}.get(solver_type, {})
    return ISolver.from_config({"type": solver_type} | stages | INNER_SOLVERS.get(solver_type, {}) | conditioning)


@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_accumulation_equals_larger_batch(solver_type):
    accumulated = train_net(make_regularized_solver(solver_type), batch_count=2)
    assert_close(accumulated, train_net(make_regularized_solver(solver_type)), 1e-9)


@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_saved_state_resumes_exactly(solver_type):
    resumed = train_net(make_regularized_solver(solver_type), resume_at=3)
    assert_same_bits(resumed, train_net(make_regularized_solver(solver_type)))


@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_multipliers_scale_and_freeze(solver_type):
    def train_hidden_weight(step_count=3, **layer_options):
        layers = [MLP[0] | layer_options, *MLP[1:]]
        return train_net(make_regularized_solver(solver_type), step_count=step_count, layers=layers)["hidden.weight"]

    default_weight = train_hidden_weight()
    assert np.array_equal(train_hidden_weight(lr_mult=0), train_hidden_weight(step_count=0))
    assert not np.allclose(train_hidden_weight(lr_mult=3), default_weight, rtol=0, atol=1e-7)
    assert not np.allclose(train_hidden_weight(decay_mult=30), default_weight, rtol=0, atol=1e-7)


@pytest.mark.parametrize("solver_type", mark_thorough_except(SOLVER_TYPES, "SGD", "Adam", "Lookahead"))
def test_each_option_changes_result(solver_type):
    config = {"type": solver_type, "weight_decay": 0.1, "lr_policy": LR_POLICY | {"gamma": 0.9}}
    config |= INNER_SOLVERS.get(solver_type, {})
    config |= {"SGD": {"momentum": 0.1}, "Lion": {"base_lr": 0.05}, "LBFGS": {"base_lr": 5}}.get(solver_type, {})
    if solver_type in ("Lookahead", "SAM"):
        del config["weight_decay"]
    if solver_type == "ScheduleFree":  # its averaging weights depend on the largest rate so far
        config["lr_policy"] = {"type": "fixed", "warmup": 5}

    def train_hidden_weight(**options):
        return train_net(ISolver.from_config(config | options), step_count=12)["hidden.weight"]

    default_weight = train_hidden_weight()
    for name, field in ISolver.get_registry()[solver_type.lower()].get_fields().items():
        if name != "iter_size" and (solver_type, name) != ("Nesterov", "dampening"):
            value = ALTERNATIVE_VALUES.get(name, not field.default if isinstance(field.default, bool) else 0.3)
            assert not np.array_equal(train_hidden_weight(**{name: value}), default_weight), name


@pytest.mark.parametrize("solver_type", ELEMENTWISE_TYPES)
def test_elementwise_rule_is_one_launch_with_zeroed_history(solver_type):
    solver = ISolver.from_config({"type": solver_type, "weight_decay": 0.1, "clip_value": 1})
    solver.init(make_net())
    ((launch,),) = Plan([solver.trace_update()], CpuTarget()).phases
    assert len(launch.functions) == 1
    assert [array.shape for array in solver.history] == [(9, 7), (9,), (4, 9), (4,)] * (len(solver.history) // 4)
    assert not any(array.numpy().any() for array in solver.history)


@pytest.mark.parametrize(("magnitude", "max_norm"), [(1e-10, 1e-12), (1.0, 6), (1e20, 6), (1e35, 6)])
def test_clipping_neither_overflows_nor_underflows(magnitude, max_norm):
    weights = [np.zeros(100, np.float32), np.zeros(44, np.float32)]
    gradients = [np.full_like(weight, magnitude) for weight in weights]
    Stepper(SGD(base_lr=1, clip_gradients=max_norm), weights).step(gradients)
    np.testing.assert_allclose(np.concatenate(weights), -max_norm / 12, rtol=1e-5)


def test_clipping_precedes_regularization():
    weight = np.float32([1, -2, 0])
    gradient = np.float32([6, 0.8, -8])
    solver = SGD(base_lr=0.5, clip_gradients=5, clip_value=3.5, weight_decay=0.1, regularization="l1")
    (update,) = Stepper(solver, [weight]).update([gradient])
    clipped = np.clip(gradient * 5 / np.linalg.norm(gradient), -3.5, 3.5)
    np.testing.assert_allclose(update, 0.5 * (clipped + 0.1 * np.sign(weight)), rtol=1e-6)


def test_options_assigned_after_init_take_effect():
    stepper = Stepper(SGD(base_lr=1), [np.ones(2)])
    assert stepper.update([np.ones(2)])[0].tolist() == [1, 1]
    stepper.solver.base_lr = 0.5
    stepper.solver.weight_decay = 2
    assert stepper.rate == 0.5
    assert stepper.update([np.ones(2)])[0].tolist() == [1.5, 1.5]


def test_assigning_lr_is_rejected():
    with pytest.raises(InputError, match="base_lr"):
        Adam().lr = 0.5


def test_update_requires_init():
    with pytest.raises(InputError, match=r"solver.init"):
        Adam().compute_update(make_net(), 0)


@pytest.mark.parametrize("line_search", ["strong_wolfe", "none"])
def test_lbfgs_matches_torch(line_search):
    solver = LBFGS(line_search=line_search, history_size=3, lr_policy={"type": "exp", "gamma": 0.98})
    actual = train_net(solver, step_count=8)
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in train_net(SGD(), step_count=0).items()}
    optimizer = torch.optim.LBFGS(
        tensors.values(),
        max_iter=1,
        max_eval=26,
        history_size=3,
        line_search_fn=None if line_search == "none" else line_search,
    )
    features, labels = map(torch.tensor, make_samples(10).values())
    w1, b1, w2, b2 = tensors.values()

    def compute_loss():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy((features.double() @ w1.T + b1).tanh() @ w2.T + b2, labels)
        loss.backward()
        return loss

    for iteration in range(8):
        optimizer.param_groups[0]["lr"] = 0.98**iteration
        optimizer.step(compute_loss)
    assert_close(actual, {name: tensor.detach().numpy() for name, tensor in tensors.items()}, 1e-6)


def test_lbfgs_minimizes_rosenbrock_on_device():
    point = np.float32([-1.2, 1])

    def evaluate_rosenbrock():
        x, y = point.astype(float)
        loss = (1 - x) ** 2 + 100 * (y - x * x) ** 2
        gradient = np.array([2 * (x - 1) - 400 * x * (y - x * x), 200 * (y - x * x)])
        return loss, [gradient]

    stepper = Stepper(LBFGS(), [point])
    for _ in range(60):
        stepper.step(evaluate_rosenbrock)
    np.testing.assert_allclose(point, 1, atol=1e-3)
