"""Times training steps on a GPU beside PyTorch's CUDA graphs: `python -m benchmarks.gpu [NET[:PRECISION]]...`.

First all nets are built and tuned, in parallel processes that take turns on the device. Then they are timed one at a
time, through `leafsolve.train`.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np
from filelock import FileLock

from benchmarks.harness import print_header, print_row, run_in_child
from benchmarks.nets import CASES

NETS = ["tabular", "mlp", "wide", "lenet", "resnet20", "resnet18", "gpt", "minilm", "lstm"]
PRECISIONS = ["float32", "mixed", "bfloat16"]
INTERVAL_SECONDS = 0.1
INTERVAL_COUNT = 7


def measure_training(name, precision, interval, interval_count):
    """Return the median seconds of a step, from the log of a run with shuffled data."""
    import leafsolve

    case = CASES[name]
    config = case.config(case.data(), max_iter=interval * interval_count, log_interval=interval)
    config |= {"device": "gpu", "precision": precision, "launch_mode": "tuned"}
    config["solver"]["base_lr"] = 1e-6
    with tempfile.TemporaryDirectory() as directory:
        records = leafsolve.train(config, directory, quiet=True).metrics
    return float(np.median(np.diff([record["seconds"] for record in records]))) / interval


def tune_case(name, precision, lock_path):
    """Fill the caches for one net. The lock keeps other processes off the device while this one uses it."""
    from leafsolve.opencl import parallel_build, trials, tuning

    parallel_build.MAX_WORKERS = 0  # the other cases occupy the cores, and each worker would hold device memory
    lock = FileLock(lock_path)
    tuning.measure_seconds = lock(trials.measure_seconds)
    trials.Trials.run = lock(trials.Trials.run)
    return measure_training(name, precision, 16, 2)


def measure_ours(cases, estimates):
    intervals = [max(int(INTERVAL_SECONDS / estimate), 32) for estimate in estimates]
    return [measure_training(*case, interval, INTERVAL_COUNT) for case, interval in zip(cases, intervals, strict=True)]


def measure_pytorch(cases):
    """Return the seconds of a step for each case, in the faster memory format."""
    from benchmarks.torch_peer import time_step

    def list_formats(name):
        return ["eager", "channels_last"] if len(CASES[name].sample) == 3 else ["eager"]

    return [
        min(
            time_step(name, form, "cuda", precision, use_cuda_graph=True, budget_seconds=0.3)
            for form in list_formats(name)
        )
        for name, precision in cases
    ]


def main(arguments):
    selections = [argument.partition(":") for argument in arguments or NETS]
    cases = [(name, precision) for name, _, only in selections for precision in ([only] if only else PRECISIONS)]
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        lock_path = str(Path(directory, "device.lock"))
        estimates = list(pool.map(lambda case: run_in_child("gpu:tune_case", *case, lock_path), cases))
    print(run_in_child("harness:describe_device", "gpu"))
    print_header("Net", "Precision", "leafsolve, ms", "PyTorch with CUDA graphs, ms", "Ratio")
    for _, group in groupby(zip(cases, estimates, strict=True), lambda pair: pair[0][0]):
        net_cases, net_estimates = zip(*group, strict=True)
        ours = run_in_child("gpu:measure_ours", net_cases, net_estimates)
        peers = run_in_child("gpu:measure_pytorch", net_cases)
        for case, our_seconds, peer_seconds in zip(net_cases, ours, peers, strict=True):
            print_row(*case, 1e3 * our_seconds, 1e3 * peer_seconds, peer_seconds / our_seconds)


if __name__ == "__main__":
    main(sys.argv[1:])
