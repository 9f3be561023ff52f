"""The time of one update of each rule, on weights in 60 tensors: 30 square matrices and their biases."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import time_calls

SIZES = (30_000, 500_000, 16_000_000)
LAYER_COUNT = 30
ELEMENTWISE_RULES = (
    "SGD", "Momentum", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW", "AMSGrad", "AdaMax", "NAdam",
    "RAdam", "Lion",
)  # fmt: skip
WRAPPERS = ("Lookahead", "SAM", "Cautious")  # each wraps AdamW
RULES = (*ELEMENTWISE_RULES, "LAMB", "LARS", "Muon", "LBFGS", "Adafactor", "Prodigy", "ScheduleFree", "SOAP", *WRAPPERS)
PERIODS = {"SOAP": 10, "Lookahead": 5}  # the number of updates over which the time is averaged
LBFGS_WARMUP_UPDATES = 12  # fills its history
BUDGET_SECONDS = 0.5


def make_arrays(size, seed):
    width = round(math.sqrt(size / LAYER_COUNT))
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in [(width, width), (width,)] * LAYER_COUNT]


def time_update(rule, run_update, synchronize=lambda: None):
    period = PERIODS.get(rule, 1)
    return time_calls(lambda: [run_update() for _ in range(period)], synchronize, BUDGET_SECONDS) / period


def time_leafsolve(size, rules=RULES):
    """Return each rule's seconds, and the number of weight-sized arrays that it writes. LBFGS has no line search."""
    from leafsolve import Stepper
    from leafsolve.solvers import ISolver

    def time_rule(rule):
        options = {"line_search": "none"} if rule == "LBFGS" else {"solver": "AdamW"} if rule in WRAPPERS else {}
        solver = ISolver.from_config({"type": rule, "base_lr": 1e-6} | options)
        stepper = Stepper(solver, make_arrays(size, 0), device="cpu")
        stepper.step(lambda: (0.0, make_arrays(size, 1)))
        table = stepper.table
        net = SimpleNamespace(table=table, get_objective=lambda: lambda: 0.0)  # evaluating it costs nothing
        iterations = itertools.count(1)

        def run_update():
            table.begin_pass()
            solver.compute_update(net, next(iterations))

        if rule == "SAM":  # the second gradient is not part of the update
            solver.set_objective(net.get_objective())
        if rule == "LBFGS":  # weight decay alone provides the curvature
            solver.base_lr = 1e-3
            solver.weight_decay = 1e3
            solver.init(net)
            for _ in range(LBFGS_WARMUP_UPDATES):
                run_update()
        array_count = 1 + len(solver.history) // (2 * LAYER_COUNT)
        return time_update(rule, run_update, table.backend.queue.finish), array_count

    return {rule: time_rule(rule) for rule in rules}


def time_pytorch(size, rules=RULES):
    """Time each rule's fastest implementation in PyTorch, its authors' package or pytorch-optimizer."""
    import pytorch_optimizer
    import torch

    from tests.solvers.references import TORCH_OPTIMIZERS, create_torch_optimizer

    create_fused_adamw = partial(torch.optim.AdamW, lr=1e-6, fused=True)

    def make_tensors():
        tensors = list(map(torch.from_numpy, make_arrays(size, 0)))
        for tensor, gradient in zip(tensors, make_arrays(size, 1), strict=True):
            tensor.grad = torch.from_numpy(gradient)
        return tensors

    def create_muon_step(tensors):
        matrix_optimizer = torch.optim.Muon(tensors[::2])
        bias_optimizer = create_fused_adamw(tensors[1::2])
        return lambda: (matrix_optimizer.step(), bias_optimizer.step())

    def create_lbfgs_step(tensors):
        optimizer = torch.optim.LBFGS(tensors, 1e-3, max_iter=1, history_size=10, tolerance_change=0)

        def compute_decay_gradients():
            for tensor in tensors:
                torch.mul(tensor, 1e3, out=tensor.grad)
            return 0.0

        for _ in range(LBFGS_WARMUP_UPDATES):
            optimizer.step(compute_decay_gradients)
        return partial(optimizer.step, compute_decay_gradients)

    def create_sam_step(tensors):
        optimizer = pytorch_optimizer.SAM(tensors, torch.optim.AdamW, lr=1e-6, fused=True)
        return lambda: (optimizer.first_step(), optimizer.second_step())

    def create_cautious_step(tensors):
        """AdamW with the paper's mask."""
        moments = [(torch.zeros_like(tensor), torch.zeros_like(tensor)) for tensor in tensors]

        def run_step():
            for tensor, (m, v) in zip(tensors, moments, strict=True):
                m.lerp_(tensor.grad, 0.1)
                v.mul_(0.999).addcmul_(tensor.grad, tensor.grad, value=0.001)
                mask = (m * tensor.grad > 0).float()
                mask /= mask.mean().clamp(min=1e-3)
                tensor.mul_(1 - 1e-8).addcdiv_(m * mask, v.sqrt().add_(1e-8), value=-1e-6)

        return run_step

    step_factories = {
        "Muon": create_muon_step,
        "LBFGS": create_lbfgs_step,
        "SAM": create_sam_step,
        "SOAP": lambda tensors: pytorch_optimizer.SOAP(tensors, 1e-6).step,
        "Lookahead": lambda tensors: pytorch_optimizer.Lookahead(create_fused_adamw(tensors)).step,
        "Cautious": create_cautious_step,
    }

    def create_steps(rule):
        """Yield a step function for each implementation of `rule`."""
        if rule in step_factories:
            yield step_factories[rule](make_tensors())
            return
        variants = [{}] if rule == "Prodigy" else [{"foreach": False}, {"foreach": True}]
        if TORCH_OPTIMIZERS[rule].__name__ in ("SGD", "Adam", "AdamW", "Adagrad"):
            variants.append({"fused": True})
        for options in variants:
            yield create_torch_optimizer(rule, make_tensors(), options).step

    rules = [rule for rule in rules if rule in TORCH_OPTIMIZERS or rule in step_factories]
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Muon's bfloat16 would be emulated, and take minutes
        rules = [rule for rule in rules if rule != "Muon"]
    return {rule: min(time_update(rule, step) for step in create_steps(rule)) for rule in rules}
