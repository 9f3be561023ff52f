"""Compares the training step of a net in YAML with that of the same net, imported from ONNX."""

import statistics
import tempfile
import time

from benchmarks.nets import CASES
from leafsolve.compiler.plan import estimate_buffer_sizes
from leafsolve.interop.onnx_importer import import_onnx
from leafsolve.net.trace import TrainingTrace
from leafsolve.opencl.devices import open_backend
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step

ROUND_COUNT = 9
STEPS_PER_ROUND = 2


def measure_cpu_seconds(step):
    start = time.process_time()
    for _ in range(STEPS_PER_ROUND):
        step.queue_iterations()
    step.synchronize()
    return (time.process_time() - start) / STEPS_PER_ROUND


def compare_steps(name, onnx_path):
    """Return the CPU seconds per step of the YAML net and of `onnx_path`, then the buffer bytes of their passes."""
    case = CASES[name]
    config = case.config(case.data(4 * case.batch), max_iter=1000)
    with tempfile.TemporaryDirectory() as directory:
        body = {"type": "Pretrained", "model": str(import_onnx(onnx_path, directory))}
        jobs = [Job(config), Job(config | {"net": [body, config["net"][-1]]})]
        steps = [
            create_train_step(job, job.load_initial_weights(), open_backend("cpu", job.config.kernels)) for job in jobs
        ]
    rounds = [list(map(measure_cpu_seconds, steps)) for _ in range(1 + ROUND_COUNT)][1:]  # the first is a warm-up
    seconds = map(statistics.median, zip(*rounds, strict=True))
    return [*seconds, *(sum(estimate_buffer_sizes(TrainingTrace(job.graph).ops)) for job in jobs)]
