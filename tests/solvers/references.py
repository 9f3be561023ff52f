"""Independent implementations of the rules: torch.optim, the authors' packages, or published formulas in NumPy.

A NumPy rule takes (w, g, lr, t, state, decay), and returns the step to subtract from w.
"""

from functools import reduce

import numpy as np
import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import optim

TORCH_OPTIMIZERS = {
    "SGD": optim.SGD, "Momentum": optim.SGD, "Nesterov": optim.SGD, "AdaGrad": optim.Adagrad, "RMSProp": optim.RMSprop,
    "AdaDelta": optim.Adadelta, "Adam": optim.Adam, "AdamW": optim.AdamW, "AMSGrad": optim.Adam, "AdaMax": optim.Adamax,
    "NAdam": optim.NAdam, "RAdam": optim.RAdam, "Adafactor": optim.Adafactor, "Prodigy": Prodigy,
    "ScheduleFree": AdamWScheduleFree,
}  # fmt: skip
IMPLIED_OPTIONS = {
    "SGD": {"lr": 0.01},
    "Momentum": {"lr": 0.01, "momentum": 0.9},
    "Nesterov": {"lr": 0.01, "momentum": 0.9, "nesterov": True},
    "AMSGrad": {"amsgrad": True},
}


def create_torch_optimizer(solver_type, tensors, options):
    """Return the PyTorch optimizer that is equivalent to `solver_type` with leafsolve's `options`."""
    options = IMPLIED_OPTIONS.get(solver_type, {}) | options
    options.pop("lr_in_history", None)
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    if "eps1" in options:
        options["eps"] = options.pop("eps1"), options.pop("eps2")
    if solver_type == "RMSProp" and "rho" in options:
        options["alpha"] = options.pop("rho")
    if options.pop("regularization", None) == "decoupled":
        options["decoupled_weight_decay"] = True
    optimizer = TORCH_OPTIMIZERS[solver_type](tensors, **options)
    if solver_type == "ScheduleFree":
        optimizer.train()
    return optimizer


def run_torch_optimizer(solver_type, options, weights, gradient_steps, lr_factors):
    tensors = [torch.tensor(weight, dtype=torch.float64) for weight in weights]
    optimizer = create_torch_optimizer(solver_type, tensors, options)
    base_lr = optimizer.param_groups[0]["lr"]
    for gradients, lr_factor in zip(gradient_steps, lr_factors, strict=True):
        optimizer.param_groups[0]["lr"] = base_lr * lr_factor
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
    if solver_type == "ScheduleFree":
        optimizer.eval()
    return [tensor.numpy() for tensor in tensors]


def run_numpy_rule(rule, decay, weights, gradient_steps, learning_rates):
    weights = [weight.astype(float) for weight in weights]
    states = [{"m": 0, "v": 0} for _ in weights]
    for t, (gradients, lr) in enumerate(zip(gradient_steps, learning_rates, strict=True), 1):
        weights = [
            w - rule(w, g.astype(float), lr, t, state, decay)
            for w, g, state in zip(weights, gradients, states, strict=True)
        ]
    return weights


def compute_adam_direction(g, t, state, eps):
    state["m"] = 0.9 * state["m"] + 0.1 * g
    state["v"] = 0.999 * state["v"] + 0.001 * g * g
    return state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + eps)


def compute_trust_ratio(w, direction, coefficient=1.0):
    return coefficient * np.linalg.norm(w) / np.linalg.norm(direction) if w.any() and direction.any() else 1.0


def compute_caffe_momentum_step(w, g, lr, t, state, decay):
    state["m"] = 0.9 * state["m"] + lr * (g + decay * w)
    return state["m"]


def compute_caffe_nesterov_step(w, g, lr, t, state, decay):
    previous_m = state["m"]
    return 1.9 * compute_caffe_momentum_step(w, g, lr, t, state, decay) - 0.9 * previous_m


def compute_caffe_adam_step(w, g, lr, t, state, decay):
    compute_adam_direction(g + decay * w, t, state, 1)
    return lr * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * state["m"] / (np.sqrt(state["v"]) + 0.01)


def compute_lion_step(w, g, lr, t, state, decay):
    direction = np.sign(0.9 * state["m"] + 0.1 * g)
    state["m"] = 0.99 * state["m"] + 0.01 * g
    return lr * (direction + decay * w)


def compute_lamb_step(w, g, lr, t, state, decay):
    direction = compute_adam_direction(g, t, state, 1e-6) + decay * w
    return lr * compute_trust_ratio(w, direction) * direction


def compute_lars_step(w, g, lr, t, state, decay):
    direction = g + decay * w
    state["m"] = 0.9 * state["m"] + lr * compute_trust_ratio(w, direction, 1e-3) * direction
    return state["m"]


def compute_muon_step(w, g, lr, t, state, decay):
    """Newton–Schulz acts on each singular value independently, so this applies its polynomial to those."""
    if w.ndim < 2:
        return lr * (compute_adam_direction(g, t, state, 1e-8) + decay * w)
    state["m"] = 0.95 * state["m"] + g
    matrix = (g + 0.95 * state["m"]).reshape(len(w), -1)
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
    return lr * (scale * (left * values @ right).reshape(w.shape) + decay * w)


def compute_cautious_adamw_step(w, g, lr, t, state, decay):
    direction = compute_adam_direction(g, t, state, 1e-8)
    mask = direction * g > 0
    return lr * (direction * mask / max(mask.mean(), 1e-3) + decay * w)


def compute_soap_step(w, g, lr, t, state, decay):
    """As in the paper, with m unrotated. The bases of all axes act on the flat tensor as one Kronecker product."""
    axes = range(w.ndim if w.ndim > 1 else 0)
    unfoldings = [np.moveaxis(g, axis, 0).reshape(g.shape[axis], -1) for axis in axes]
    previous_grams = state.get("grams", [0] * len(axes))
    state["grams"] = [0.95 * gram + 0.05 * x @ x.T for gram, x in zip(previous_grams, unfoldings, strict=True)]
    if t == 1:
        state["bases"] = [np.linalg.eigh(gram)[1][:, ::-1] for gram in state["grams"]]
        return 0
    rotation = reduce(np.kron, state["bases"]) if axes else np.eye(w.size)
    state["m"] = 0.95 * state["m"] + 0.05 * g
    state["v"] = 0.95 * state["v"] + 0.05 * (g.ravel() @ rotation).reshape(w.shape) ** 2
    rotated_direction = state["m"].ravel() @ rotation / (np.sqrt(state["v"].ravel()) + 1e-8)
    step = rotation @ rotated_direction * lr / np.sqrt(1 - 0.95 ** (t - 1))
    if t % 10 == 1:
        for axis in axes:
            gram, basis = state["grams"][axis], state["bases"][axis]
            order = np.argsort(-np.diag(basis.T @ gram @ basis))
            state["v"] = state["v"].take(order, axis)
            state["bases"][axis] = np.linalg.qr(gram @ basis[:, order])[0]
    return w - (w - step.reshape(w.shape)) * (1 - lr * decay)
