"""Measurements of the benchmark nets in leafsolve."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import leafsolve
from benchmarks.harness import get_peak_memory_mib, time_calls
from benchmarks.nets import CASES


def time_step(name, device="cpu", precision="float32"):
    """Return the seconds per step in the log of `leafsolve train`, with shuffling, over a run of about 3 seconds."""
    from leafsolve.config.document import to_yaml
    from leafsolve.storage.run_files import read_metrics

    case = CASES[name]

    def time_run(directory, record_count, log_interval):
        config = case.config("data.npz", max_iter=record_count * log_interval, log_interval=log_interval)
        config_path = directory / "config.yaml"
        config_path.write_text(to_yaml(config | {"precision": precision}))
        run_directory = directory / f"{record_count}-{log_interval}"
        subprocess.run(
            [sys.executable, "-m", "leafsolve", "train", config_path, "--out", run_directory, "--device", device],
            stdout=subprocess.DEVNULL,
            check=True,
        )
        timestamps = [record["seconds"] for record in read_metrics(run_directory)]
        stride = max(record_count // 8, 1)
        return statistics.median(np.diff(timestamps[::stride])) / (stride * log_interval)

    with tempfile.TemporaryDirectory() as directory:
        samples, labels = case.data()
        np.savez(Path(directory, "data.npz"), data=samples, label=labels)
        estimated_seconds = time_run(Path(directory), 3, 3)
        step_count = max(int(3 / estimated_seconds), 16)
        log_interval = min(step_count // 8, 100)
        return time_run(Path(directory), step_count // log_interval, log_interval)


def build_net(case):
    input_shapes = {"data": (case.batch, *case.sample), "label": (case.batch, *case.label_shape)}
    return leafsolve.Net(case.config(None)["net"], input_shapes, device="cpu")


def time_python_step(name):
    """Return the seconds per step of a custom training loop."""
    case = CASES[name]
    net = build_net(case)
    solver = leafsolve.solvers.ISolver.from_config(case.config(None)["solver"])
    solver.init(net)
    samples, labels = case.data()
    batch_starts = itertools.cycle(range(0, len(samples) - case.batch, case.batch))
    iterations = itertools.count()
    loss = None

    def run_step():
        nonlocal loss
        start = next(batch_starts)
        loss = net.forward(data=samples[start : start + case.batch], label=labels[start : start + case.batch])
        net.backward()
        solver.compute_update(net, next(iterations))

    return time_calls(run_step, lambda: float(loss))


def time_prediction(name, sample_count):
    model = leafsolve.Model(build_net(CASES[name]))
    samples = CASES[name].data()[0][:sample_count]
    return time_calls(lambda: model.predict(samples))


def measure_peak_memory(name, step_count=20):
    case = CASES[name]
    with tempfile.TemporaryDirectory() as directory:
        leafsolve.train(case.config(case.data(case.batch), max_iter=step_count), directory, quiet=True)
    return get_peak_memory_mib()


def train_to_accuracy(target_accuracy, val_interval):
    """Return the iterations that configs/lenet.yaml needs to reach `target_accuracy`."""

    def stop_at_target(record):
        if record.get("accuracy", 0) >= target_accuracy:
            raise leafsolve.StopTraining

    overrides = [f"train.val_interval={val_interval}", "device=cpu"]
    with tempfile.TemporaryDirectory() as directory:
        run = leafsolve.train(
            "configs/lenet.yaml", directory, overrides=overrides, callbacks=stop_at_target, quiet=True
        )
        return run.iterations


def count_flops(name):
    """Return the floating-point operations of one forward and backward pass."""
    from leafsolve.net.trace import TrainingTrace
    from leafsolve.ops import eliminate_dead_code

    (live_ops,) = eliminate_dead_code([TrainingTrace(build_net(CASES[name]).graph).ops])
    return sum(op.flops for op in live_ops)


def time_communication(name, step_count=40):
    """Under mpiexec, return the seconds per step, the seconds of those in all-reduces, and the all-reduces per step."""
    from leafsolve.base.ranks import ProcessGroup, get_process_group

    case = CASES[name]
    all_reduce_sum = ProcessGroup.all_reduce_sum
    durations = []

    def time_all_reduce(group, array):
        all_reduce_sum(group, np.zeros(1))  # a barrier: waiting for a slower rank is not communication
        start = time.perf_counter()
        total = all_reduce_sum(group, array)
        durations.append(time.perf_counter() - start)
        return total

    def train_case(run_directory):
        records = []
        config = case.config(case.data(), max_iter=2 * step_count, log_interval=step_count)
        leafsolve.train(config, run_directory, quiet=True, callbacks=records.append)
        return records

    with tempfile.TemporaryDirectory() as directory:
        records = train_case(f"{directory}/plain")
        ProcessGroup.all_reduce_sum = time_all_reduce
        train_case(f"{directory}/instrumented")

    def summarize_second_half():
        step_seconds = (records[1]["seconds"] - records[0]["seconds"]) / step_count
        return step_seconds, sum(durations[len(durations) // 2 :]) / step_count, len(durations) // (2 * step_count)

    return get_process_group().broadcast_result(summarize_second_half)
