"""Prints the tables of docs/performance.md. Run `python -m benchmarks [TABLE...]` on an idle machine."""

import argparse
import statistics
import tempfile
from functools import partial
from itertools import product

from benchmarks import commands, layers, updates
from benchmarks.finetuning import print_finetuning_table
from benchmarks.generation import print_generation_table
from benchmarks.harness import print_header, print_machine, print_row, run_in_child, time_child
from benchmarks.nets import MAIN, OTHERS, PRETRAINED, SEQUENCES
from benchmarks.prediction import print_prediction_tables

ROUND_COUNT = 3
FRAMEWORK_MODULES = ("ours", "torch_peer")
# The nets of the `mixed` table, each with the peer that is fastest in its float32 table: JAX or a PyTorch mode.
MIXED_PEERS = {
    "mlp": "JAX",
    "wide": "channels_last",
    "gpt": "compiled",
    "lstm": "compiled",
    "minilm": "channels_last",
    "odd-dense": "JAX",
    "odd-encoder": "compiled",
}
IMPORTED_CASES = [  # the dynamo exporter folds BatchNorm into convolutions, which would be another net
    ("gpt", "dynamo"),
    *product(("gpt", "gpt-1024", "minilm", "resnet20", "depthwise"), ["TorchScript"]),
]


def run_interleaved(*calls, round_count=ROUND_COUNT):
    """Return the median result of each call. The calls alternate, so that background load affects all equally."""
    rounds = [[run_in_child(*call) for call in calls] for _ in range(round_count)]
    return [statistics.median(results) for results in zip(*rounds, strict=True)]


def print_comparison_row(title, leafsolve_value, peer_value):
    print_row(title, leafsolve_value, peer_value, peer_value / leafsolve_value)


def print_step_table(names, torch_modes):
    """Time each mode of each peer once, then the fastest of them interleaved with leafsolve."""
    peak_flops = run_in_child("limits:measure_peak_flops")
    peer_titles = [*(f"PyTorch {mode}" for mode in torch_modes), "JAX"]
    print_header("Net", "leafsolve, ms", *peer_titles, "Ratio", f"Floor at {peak_flops / 1e9:.0f} GFLOP/s")
    ratios = []
    for name in names:
        peer_calls = [*(("torch_peer:time_step", name, mode) for mode in torch_modes), ("jax_peer:time_step", name)]
        peer_seconds = {call: run_in_child(*call) for call in peer_calls}
        fastest_call = min(peer_seconds, key=peer_seconds.get)
        seconds, peer_seconds[fastest_call] = run_interleaved(("ours:time_step", name), fastest_call)
        ratios.append(min(peer_seconds.values()) / seconds)
        floor_seconds = run_in_child("ours:count_flops", name) / peak_flops
        peer_cells = (1e3 * value for value in peer_seconds.values())
        print_row(name, 1e3 * seconds, *peer_cells, ratios[-1], 1e3 * floor_seconds)
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


def print_mixed_table(round_count=ROUND_COUNT):
    """Compare `precision: mixed` with each net's fastest peer, which computes in float32."""
    print_header("Net", "leafsolve in mixed, ms", "Peer in float32", "Peer, ms", "Ratio")
    for name, peer in MIXED_PEERS.items():
        peer_call = ("jax_peer:time_step", name) if peer == "JAX" else ("torch_peer:time_step", name, peer)
        call = "ours:time_step", name, "cpu", "mixed"
        seconds, peer_seconds = run_interleaved(call, peer_call, round_count=round_count)
        peer_title = peer if peer == "JAX" else f"PyTorch {peer}"
        print_row(name, 1e3 * seconds, peer_title, 1e3 * peer_seconds, peer_seconds / seconds)


def print_imported_table():
    """Compare each net in YAML with its PyTorch equivalent, exported to ONNX by either exporter and imported."""
    print_header("Net", "Exporter", "YAML, CPU ms", "Imported", "Imported over YAML", "YAML, MiB", "Imported")
    for name, exporter in IMPORTED_CASES:
        with tempfile.TemporaryDirectory() as directory:
            onnx_path = f"{directory}/net.onnx"
            run_in_child("torch_peer:export_net", name, exporter, onnx_path)
            seconds, imported_seconds, *byte_counts = run_in_child("imported:compare_steps", name, onnx_path)
        cells = 1e3 * seconds, 1e3 * imported_seconds, imported_seconds / seconds
        print_row(name, exporter, *cells, *(count / 2**20 for count in byte_counts))


def print_startup_table():
    """Time whole processes that train one step: with empty caches, then with those that the first one filled."""
    print_header("Net", "Cold start, s", "Warm start", "PyTorch eager", "torch.compile, cold")
    for name in ("lenet", "resnet20"):
        with tempfile.TemporaryDirectory() as cache_directory:
            env = dict.fromkeys(("POCL_CACHE_DIR", "LEAFSOLVE_CACHE", "TORCHINDUCTOR_CACHE_DIR"), cache_directory)
            calls = [("ours:measure_peak_memory", name, 1)] * 2
            calls += [("torch_peer:run_first_step", name, mode) for mode in ("eager", "compiled")]
            print_row(name, *(time_child(*call, env=env)[0] for call in calls))


def print_job_table():
    print_header("Measure", "leafsolve", "PyTorch", "Ratio")
    for name, sample_count in product(("lenet", "quick", "resnet20"), (1024, 1)):
        print_comparison_row(
            f"{name}: predicting {sample_count} sample{'s' if sample_count > 1 else ''}, ms",
            *(1e3 * run_in_child(f"{module}:time_prediction", name, sample_count) for module in FRAMEWORK_MODULES),
        )
    run_in_child("ours:measure_peak_memory", "resnet20")  # fills the caches
    print_comparison_row(
        "resnet20: peak memory, MiB",
        *(run_in_child(f"{module}:measure_peak_memory", "resnet20") for module in FRAMEWORK_MODULES),
    )
    run_in_child("ours:train_to_accuracy", 0.1, 500)  # fills the caches
    seconds, iterations = time_child("ours:train_to_accuracy", 0.9, 500)
    torch_seconds, torch_iterations = time_child("torch_peer:train_to_accuracy", 0.9, 500)
    print_comparison_row(
        f"LeNet to 90% on Fashion-MNIST ({iterations} and {torch_iterations} iterations), s", seconds, torch_seconds
    )
    api_seconds, cli_seconds = run_interleaved(("ours:time_python_step", "lenet"), ("ours:time_step", "lenet"))
    print(f"\nA lenet step takes {1e3 * api_seconds:.2f} ms from Python, and {1e3 * cli_seconds:.2f} ms in `train`.")


def print_command_table():
    print_header("Default input", "Command or function", *(f"{title}, s" for title in commands.SCALES))
    results_by_scale = [run_in_child("commands:time_all", scale) for scale in commands.SCALES.values()]
    for results in zip(*results_by_scale, strict=True):
        input_description, command_line, _ = results[0]
        command, *arguments = command_line.split()
        title = " ".join([command, *(argument for argument in arguments if argument in ("caffe", "--gradients"))])
        print_row(input_description, f"`{title}`", *(seconds for *_, seconds in results))


def print_solver_table():
    results = {size: run_in_child("updates:time_leafsolve", size) for size in updates.SIZES}
    torch_results = {size: run_in_child("updates:time_pytorch", size) for size in updates.SIZES}
    max_size = updates.SIZES[-1]
    floor_seconds = {count: run_in_child("limits:time_streaming", max_size, count) for count in range(1, 5)}
    print_header("Rule", *(title for size in updates.SIZES for title in (f"{size:,}: ms", "Ratio")), "Time over floor")
    for rule in updates.RULES:
        cells = []
        for size in updates.SIZES:
            seconds, _ = results[size][rule]
            cells += [1e3 * seconds, torch_results[size][rule] / seconds if rule in torch_results[size] else ""]
        seconds, array_count = results[max_size][rule]
        print_row(rule, *cells, seconds / floor_seconds[array_count] if rule in updates.ELEMENTWISE_RULES else "")


def print_layer_table():
    results = [
        (run_in_child("layers:time_leafsolve", size), run_in_child("layers:time_pytorch", size))
        for size in layers.SIZES
    ]
    print_header("Layer", *(title for size in layers.SIZES for title in (f"{size}: ms", "Ratio")))
    for name in results[0][0]:
        cells = []
        for seconds, torch_seconds in results:
            cells += [1e3 * seconds[name], torch_seconds[name] / seconds[name]]
        print_row(name, *cells)


def print_rank_table():
    print_header("Net", "Step with 2 ranks, ms", "All-reduces per step", "Time in them, ms", "Fraction")
    for name in ("mlp", "lenet", "resnet20"):
        step_seconds, reduce_seconds, reduce_count = run_in_child("ours:time_communication", name, rank_count=2)
        print_row(name, 1e3 * step_seconds, reduce_count, 1e3 * reduce_seconds, f"{reduce_seconds / step_seconds:.1%}")


def print_bfloat16_table():
    """Compare with PyTorch's autocast on the CPU, which should have AVX-512 BF16."""
    print_header("Net", "float32, ms", "bfloat16", "PyTorch autocast", "Ratio")
    for name in ("mlp", "wide", "lenet", "resnet20", "gpt"):
        float32_seconds, bfloat16_seconds, torch_seconds = run_interleaved(
            ("ours:time_step", name, "cpu", "float32"),
            ("ours:time_step", name, "cpu", "bfloat16"),
            ("torch_peer:time_step", name, "channels_last", "cpu", "bfloat16"),
        )
        cells = (1e3 * seconds for seconds in (float32_seconds, bfloat16_seconds, torch_seconds))
        print_row(name, *cells, torch_seconds / bfloat16_seconds)


DEFAULT_TABLES = {
    "steps": partial(print_step_table, MAIN, ["eager", "channels_last", "compiled"]),
    "others": partial(print_step_table, OTHERS, ["channels_last"]),
    "sequences": partial(print_step_table, SEQUENCES, ["eager", "compiled"]),
    "pretrained": partial(print_step_table, PRETRAINED, ["eager", "channels_last"]),
    "prediction": print_prediction_tables,
    "generation": print_generation_table,
    "mixed": print_mixed_table,
    "finetuning": print_finetuning_table,
    "imported": print_imported_table,
    "startup": print_startup_table,
    "jobs": print_job_table,
    "commands": print_command_table,
    "solvers": print_solver_table,
    "layers": print_layer_table,
    "ranks": print_rank_table,
}
TABLES = DEFAULT_TABLES | {"bfloat16": print_bfloat16_table, "mixed-once": partial(print_mixed_table, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    table_help = f"bfloat16, mixed-once, or any of the default {', '.join(DEFAULT_TABLES)}"
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=table_help)
    names = parser.parse_args().tables or DEFAULT_TABLES
    if unknown_names := set(names) - set(TABLES):
        parser.error(f"unknown table {unknown_names.pop()}: choose from {', '.join(TABLES)}")
    print_machine("torch", "jax")
    for name in names:
        TABLES[name]()


if __name__ == "__main__":
    main()
