"""Prediction beside ONNX Runtime, and the cost of one `predict` command with BERT-base."""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import get_peak_memory_mib, print_header, print_row, run_in_child, time_calls, time_child

NET_NAMES = ("mlp", "lenet", "resnet18", "minilm")
SAMPLE_COUNTS = (1, 32)
ROUND_COUNT = 5
ROUND_SECONDS = 0.15
SPIN_SECONDS = 0.1  # after which ONNX Runtime's idle threads sleep
HUB_MODEL = "google-bert/bert-base-uncased"


def time_round(function):
    """Return the seconds per call of `function`. A call that outlasts the round needs no warm-up."""
    time.sleep(SPIN_SECONDS)
    start = time.perf_counter()
    function()
    seconds = time.perf_counter() - start
    return seconds if seconds > ROUND_SECONDS else time_calls(function, budget_seconds=ROUND_SECONDS, round_count=1)


def time_both_runtimes(name):
    """Return for each of `SAMPLE_COUNTS` the seconds of `predict`, and those of its export in ONNX Runtime."""
    import onnxruntime

    import leafsolve
    from benchmarks.nets import CASES
    from benchmarks.ours import build_net

    model = leafsolve.Model(build_net(CASES[name]))
    with tempfile.TemporaryDirectory() as directory:
        model.export(Path(directory, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(directory, "model.onnx"))
    results = []
    for sample_count in SAMPLE_COUNTS:
        samples, _ = CASES[name].data(sample_count)
        functions = partial(model.predict, samples), partial(session.run, None, {"data": samples})
        rounds = [list(map(time_round, functions)) for _ in range(1 + ROUND_COUNT)][1:]  # the first one compiles
        results.append([statistics.median(seconds) for seconds in zip(*rounds, strict=True)])
    return results


def run_command(*arguments):
    """Run `leafsolve ARGUMENTS` in this process, and return its peak memory in MiB."""
    from leafsolve.cli.main import main

    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as error:
        if error.code:
            raise
    return get_peak_memory_mib()


def print_prediction_tables():
    print_header("Prediction", "leafsolve, ms", "ONNX Runtime", "Ratio")
    for name in NET_NAMES:
        results = run_in_child("prediction:time_both_runtimes", name)
        for sample_count, (seconds, onnx_seconds) in zip(SAMPLE_COUNTS, results, strict=True):
            print_row(f"{name}, {sample_count} at once", 1e3 * seconds, 1e3 * onnx_seconds, onnx_seconds / seconds)
    print_command_table()


def print_command_table():
    print_header("`predict` for one sentence", "Seconds", "Peak memory, MiB", "Model file, MiB")
    with tempfile.TemporaryDirectory() as directory:
        model_path, text_path = Path(directory, "model.safetensors"), Path(directory, "text.csv")
        run_in_child("prediction:run_command", "import", "hub", HUB_MODEL, "--out", directory)
        text_path.write_text("text\nThe quick brown fox jumps over the lazy dog.\n")
        arguments = "predict", str(model_path), str(text_path), "--device", "cpu", "--out", f"{directory}/output.npy"
        runs = [time_child("prediction:run_command", *arguments) for _ in range(4)][1:]  # the first one compiles
        print_row("BERT-base", *map(statistics.median, zip(*runs, strict=True)), model_path.stat().st_size / 2**20)
