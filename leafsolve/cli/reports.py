"""Prints the reports of `check`, `evaluate`, `time` and `devices` as tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table

from leafsolve.base.terminal import Terminal, escape_control_characters, format_number
from leafsolve.cli.common import print_line

if TYPE_CHECKING:
    from leafsolve.net.node import Node
    from leafsolve.training.job import Job

MAX_CONFUSION_CLASSES = 20
UNWRAPPED_WIDTH = 1000
MAX_TIMING_WIDTH = 120  # a kernel is named after all of its layers
MAX_LISTED_MULTIPLIERS = 10


def show_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1, wrap: bool = False,
    max_width: int = UNWRAPPED_WIDTH,
) -> None:  # fmt: skip
    """Print a table whose first `text_columns` are left-aligned.

    It is at most `max_width` wide, but with `wrap`, it is fitted to a terminal's width.
    """
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        is_text = index < text_columns
        table.add_column(escape_control_characters(header), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*(escape_control_characters(str(cell)) for cell in row))
    terminal = Terminal()
    if not (wrap and terminal.is_terminal):
        terminal.width = max_width
    terminal.print(table)
    terminal.print()


def show_job(job: Job) -> None:
    """Print the inputs and layers of `job`, its length and its memory."""
    from leafsolve.tools.memory_estimate import estimate_memory
    from leafsolve.training.display import format_job_summary

    graph = job.graph
    input_rows = [(name, "input", shape, "", "", "") for name, shape in graph.input_shapes.items()]
    layer_rows = [_build_layer_row(node, node.name in graph.criterion_weights) for node in graph.nodes.values()]
    show_table(["layer", "type", "output", "weights", "lr ×", "decay ×"], [*input_rows, *layer_rows], text_columns=3)
    print_line(f"{format_job_summary(job)}, with {len(job.data.val or ()):,} to validate on.")
    memory = estimate_memory(job)
    print_line(
        f"It needs about {memory.device / 2**20:,.1f} MiB of device memory: {memory.weights / 2**20:,.1f} for weights, "
        f"{memory.solver_state / 2**20:,.1f} for gradients and the solver, and {memory.activations / 2**20:,.1f} for "
        f"activations{', most of which are recomputed' if memory.recomputes else ''}."
    )
    print_line(f"On a CPU, the whole process needs about {(memory.device + memory.host) / 2**20:,.0f} MiB.")


def _build_layer_row(node: Node, is_criterion: bool) -> Sequence[object]:
    from leafsolve.layers.containers import Container

    cells = (node.name, type(node.layer).__name__, "mean" if is_criterion else node.output.shape)
    weights = [weight for weight in node.parameters.values() if weight.param.learnable]
    if not weights or isinstance(node.layer, Container):
        return (*cells, "", "", "")
    size = f"{sum(weight.data.size for weight in weights):,}" if node.owner == node.name else f"of {node.owner}"
    lr_mults = _format_multipliers([weight.lr_mult for weight in weights])
    return (*cells, size, lr_mults, _format_multipliers([weight.decay_mult for weight in weights]))


def _format_multipliers(multipliers: Sequence[float]) -> str:
    """List the multiplier of each weight, or for a layer with many weights, the distinct ones."""
    texts = [f"{multiplier:g}" for multiplier in multipliers]
    return ", ".join(texts) if len(texts) <= MAX_LISTED_MULTIPLIERS else " or ".join(dict.fromkeys(texts))


def show_gradient_checks(job: Job) -> bool:
    """Check the gradients of each layer, print the results, and return whether all passed."""
    from leafsolve.net.gradcheck import check_graph

    all_passed = True
    for name, result in check_graph(job.graph):
        if isinstance(result, AssertionError):
            Terminal(stderr=True).print_line(str(result))
            all_passed = False
        else:
            print_line(f"layer {name}: gradients are right, to {result:.0e}")
    return all_passed


def show_assessment(assessment: Mapping[str, Any]) -> None:
    """Print a model's metrics beside the baseline's, those of each class, and the confusion matrix."""
    _show_metrics({name: value for name, value in assessment.items() if isinstance(value, int | float)})
    if "positive_class" in assessment:
        print_line(f"The positive class is '{assessment['positive_class']}'.")
        print_line("")
    for key, title in (("classes", "class"), ("labels", "label")):
        if assessment.get(key):
            _show_class_metrics(title, assessment[key])
    class_names = list(assessment.get("classes", ()))
    if "confusion" in assessment and 0 < len(class_names) <= MAX_CONFUSION_CLASSES:
        rows = [[f"{index} {name}", *assessment["confusion"][index]] for index, name in enumerate(class_names)]
        show_table(["actual \\ predicted", *map(str, range(len(class_names)))], rows)


def _show_metrics(metrics: Mapping[str, float]) -> None:
    names = [name for name in metrics if not name.startswith("baseline_")]
    rows = [["model", *(metrics[name] if name == "samples" else format_number(metrics[name]) for name in names)]]
    if len(names) < len(metrics):
        baselines = (metrics.get(f"baseline_{name}") for name in names)
        rows.append(["baseline", *("" if value is None else format_number(value) for value in baselines)])
    show_table(["", *names], rows)


def _show_class_metrics(title: str, class_metrics: Mapping[str, Mapping[str, Any]]) -> None:
    keys = [key for key in next(iter(class_metrics.values())) if key != "samples"]
    rows = [
        (name, metrics["samples"], *("-" if metrics[key] is None else f"{metrics[key]:.3f}" for key in keys))
        for name, metrics in class_metrics.items()
    ]
    show_table([title, "samples", *keys], rows)


def show_timing(timing: Mapping[str, Any]) -> None:
    """Print the result of `time_step`."""
    step = timing["step"]
    for title in ("layer", "kernel"):
        rows = [
            (
                entry["name"],
                f"{entry['ms']:.3f}",
                f"{entry['ms'] / step['ms']:.0%}",
                f"{entry['gflops']:.0f}" if entry["gflops"] else "",
            )
            for entry in timing[f"{title}s"]
        ]
        show_table([title, "ms", "of step", "GFLOP/s"], rows, wrap=True, max_width=MAX_TIMING_WIDTH)
    print_line(f"A step takes {step['ms']:.3f} ms ({step['gflops']:.0f} GFLOP/s) on {timing['device']}.")


def show_devices() -> None:
    """Print each OpenCL device, and whether it works."""
    from leafsolve.opencl.devices import choose_device, find_device_error, get_device_type, list_devices

    default_device = choose_device()
    rows = []
    for index, device in enumerate(list_devices()):
        driver = f"{device.platform.name} {device.driver_version}"
        status = find_device_error(device) or ("default" if device == default_device else "works")
        memory = f"{device.global_mem_size / 2**30:.1f}"
        name, device_type = device.name.strip(), get_device_type(device)
        rows.append((index, name, device_type, driver, status, device.max_compute_units, memory))
    show_table(["index", "name", "type", "driver", "status", "units", "GiB"], rows, text_columns=5, wrap=True)
