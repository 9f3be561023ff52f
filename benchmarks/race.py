"""The convergence of each solver, at its best learning rate, on three small nets: `python -m benchmarks.race [NET...]`.

`python -m benchmarks.race --overhead` times a sweep against a `train` command for each of its runs.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import leafsolve
from benchmarks.harness import print_header, print_machine, print_row
from leafsolve.config.document import to_yaml
from leafsolve.solvers import ISolver

STEP_COUNT = 200
VAL_INTERVAL = 10
SEED_COUNT = 3
LR_GRID = [float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 3)]

RELU = {"type": "ReLU"}
HEAD = [{"type": "Linear", "num_output": 10}, {"type": "SoftmaxCrossEntropy"}]
NETS = {  # (target validation loss, layers)
    "dense": (0.2, [{"type": "Linear", "num_output": 64}, RELU, {"type": "Linear", "num_output": 64}, RELU, *HEAD]),
    "convolutional": (
        0.18,
        [
            {"type": "Convolution", "num_output": 16, "kernel_size": 3},
            RELU,
            {"type": "Convolution", "num_output": 16, "kernel_size": 3, "stride": 2},
            RELU,
            *HEAD,
        ],
    ),
    "transformer": (
        0.3,
        [
            {"type": "Reshape", "shape": [8, 8]},
            {"type": "Linear", "num_output": 32, "flatten": False},
            {"type": "PositionEmbedding", "params": {"weight": {"init": {"type": "gaussian", "std": 0.5}}}},
            {"type": "Transformer", "num_heads": 2},
            {"type": "Pooling", "pool": "average", "global_pooling": True},
            *HEAD,
        ],
    ),
}
INNER_SOLVERS = {
    **{wrapper: {"solver": "AdamW"} for wrapper in ("Cautious", "Lookahead", "SAM")},
    "Mixed": {"solvers": {"matrices": {"type": "Muon", "base_lr": 1}, "rest": {"type": "AdamW", "base_lr": 0.1}}},
}
# The center of the searched learning rates, if it is not 0.03.
CENTER_LRS = {
    "SGD": 0.3, "Momentum": 0.1, "Nesterov": 0.1, "AdaGrad": 0.1, "AdaDelta": 3, "RMSProp": 0.01, "Lion": 3e-3,
    "LARS": 3, "LAMB": 0.01, "LBFGS": 0.3, "Prodigy": 1, "Adafactor": 0.1, "SOAP": 0.01,
}  # fmt: skip


def make_config(net, solver):
    _, layers = NETS[net]
    return {
        "data": {"dataset": "digits", "batch_size": 64},
        "net": layers,
        "solver": {"type": solver, **INNER_SOLVERS.get(solver, {}), "lr_policy": {"type": "wsd", "warmup": 10}},
        "train": {"max_iter": STEP_COUNT, "log_interval": VAL_INTERVAL, "val_interval": VAL_INTERVAL},
    }


def measure_convergence(net, solver, directory):
    """Return three cells: the learning rate that is fastest with one seed, and its median steps and seconds."""
    target_loss, _ = NETS[net]
    config = make_config(net, solver)
    center = LR_GRID.index(CENTER_LRS.get(solver, 0.03))
    learning_rates = LR_GRID[center - 2 : center + 3]
    lr_sweep = leafsolve.sweep(config, {"solver.base_lr": learning_rates}, directory / "rates", quiet=True)
    rows = leafsolve.compare(lr_sweep, target=target_loss).rows
    best_settings = min(rows, key=lambda row: row.iterations or math.inf).settings
    seed_sweep = leafsolve.sweep(
        config | {"seed": 1}, {}, directory / "seeds", seeds=SEED_COUNT, overrides=best_settings, quiet=True
    )
    (row,) = leafsolve.compare(seed_sweep, target=target_loss).rows
    base_lr = best_settings["solver.base_lr"]
    lr_cell = f"{base_lr:g}" + ("*" if base_lr in (learning_rates[0], learning_rates[-1]) else "")
    return (lr_cell, f"{row.iterations:.0f}", f"{row.seconds:.3f}") if row.iterations else (lr_cell, "–", "–")


def print_convergence_table(nets, directory):
    print_header("Solver", *(title for net in nets for title in (f"{net.capitalize()}: `base_lr`", "steps", "seconds")))
    for solver in (cls.__name__ for cls in ISolver.get_registry().values()):
        cells = (cell for net in nets for cell in measure_convergence(net, solver, directory / net / solver))
        print_row(f"`{solver}`", *cells)


def print_overhead_table(directory, run_count=20):
    (directory / "config.yaml").write_text(to_yaml(make_config("dense", "Adam")))

    def time_command(command, *arguments):
        start = time.perf_counter()
        command_line = [sys.executable, "-m", "leafsolve", command, "config.yaml", *arguments]
        subprocess.run(command_line, cwd=directory, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start

    time_command("train")  # compiles the kernels for both
    learning_rates = [f"{1e-3 * 1.2**index:.3g}" for index in range(run_count)]
    train_seconds = sum(time_command("train", "--set", f"solver.base_lr={base_lr}") for base_lr in learning_rates)
    sweep_seconds = time_command("sweep", "--over", f"solver.base_lr={','.join(learning_rates)}", "--out", "sweep")
    print_header(f"{run_count} train commands, s", "One sweep, s", "Ratio")
    print_row(train_seconds, sweep_seconds, sweep_seconds / train_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", metavar="NET", help=", ".join(NETS))
    parser.add_argument("--overhead", action="store_true")
    arguments = parser.parse_args()
    if unknown_nets := set(arguments.nets) - set(NETS):
        parser.error(f"unknown net {unknown_nets.pop()}: choose from {', '.join(NETS)}")
    print_machine("leafsolve")
    with tempfile.TemporaryDirectory() as directory:
        if arguments.overhead:
            print_overhead_table(Path(directory))
        else:
            print_convergence_table(arguments.nets or list(NETS), Path(directory))


if __name__ == "__main__":
    main()
