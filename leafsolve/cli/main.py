"""The commands. Each imports its own dependencies, so that the others start fast."""

import gc
import io
import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer

import leafsolve
from leafsolve.cli import explanation, generation, importing
from leafsolve.cli.common import (
    DEVICE_OPTION,
    ConfigPath,
    DataOverrides,
    DataPath,
    IgnoredItems,
    JsonFlag,
    ModelPath,
    Overrides,
    PluginPaths,
    RunPaths,
    Threshold,
    add_threshold,
    print_line,
)

GC_THRESHOLD = 100_000  # of net allocations. Imports and traces create many long-lived objects, and few cycles

app = typer.Typer(
    help=leafsolve.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(importing.app, name="import")


@app.callback(invoke_without_command=True)
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"leafsolve {leafsolve.__version__}")
        raise typer.Exit


@app.command("init")
def write_config(
    data: Annotated[
        Path | None, typer.Argument(metavar="DATA", help="The training data. By default, the bundled digits.")
    ] = None,
    target: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="A table's column to predict.")] = None,
    drop: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="A table's column to exclude.")] = None,
    categorical: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A table's column whose numbers are categories.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="classes, multilabel, values, quantiles, poisson, segmentation, language, chat or forecast. "
            "By default it is inferred.",
        ),
    ] = None,
    base_model: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="MODEL", help="A hub name, a directory, a model file or a run to fine-tune; or none."
        ),
    ] = None,
    ignore: IgnoredItems = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the config.")] = Path("config.yaml"),
    overrides: DataOverrides = None,
) -> None:
    """Write a commented config that is ready to train."""
    from leafsolve.config.document import format_assignments
    from leafsolve.tools.init.writer import write_initial_config

    columns = {"target": target, "drop": drop, "categorical": categorical}
    assignments = format_assignments({f"data.{key}": names for key, names in columns.items() if names})
    assignments = [*assignments, *(overrides or ())]
    print_line(write_initial_config(out, data, assignments, task, base_model, print_line, ignore or ()))
    print_line(f"Wrote {out}. Next: leafsolve train {shlex.quote(str(out))}")


@app.command("check")
def check_config(
    config: ConfigPath,
    gradients: Annotated[bool, typer.Option("--gradients", help="Check every backward pass numerically.")] = False,
    overrides: Overrides = None,
) -> None:
    """Validate a config and its data without a device, and show the net."""
    from leafsolve.cli.reports import show_gradient_checks, show_job
    from leafsolve.training.job import Job

    job = Job(config, overrides or ())
    show_job(job)
    if gradients and not show_gradient_checks(job):
        raise typer.Exit(1)


@app.command("train")
def train_net(
    config: ConfigPath,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run directory. By default runs/<config name>.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the latest intact checkpoint.")] = False,
    device: Annotated[str | None, DEVICE_OPTION] = None,
    overrides: Overrides = None,
) -> None:
    """Train a net."""
    from leafsolve.base.failures import Interrupted

    try:
        leafsolve.train(config, out, resume=resume, device=device, overrides=overrides or ())
    except Interrupted as interruption:
        arguments = [str(config), "--out", str(interruption.directory), *(["--device", device] if device else [])]
        for assignment in overrides or ():
            arguments += ["--set", assignment]
        _exit_with_error(interruption, f":\n  leafsolve train {shlex.join(arguments)} --resume")


@app.command("sweep")
def run_sweep(
    config: ConfigPath,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The sweep's directory. Reuse it to resume or join the sweep.")
    ],
    over: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to try, or LOW:HIGH:COUNT for a log-spaced range."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Repeat each combination with N seeds.")] = None,
    folds: Annotated[int | None, typer.Option(metavar="K", help="Cross-validate each in K folds.")] = None,
    device: Annotated[str | None, DEVICE_OPTION] = None,
    overrides: Overrides = None,
) -> None:
    """Train each combination of settings, and report the best."""
    from leafsolve.base.failures import Interrupted
    from leafsolve.cli.comparisons import show_sweep

    try:
        sweep = leafsolve.sweep(
            config, over or (), out, seeds=seeds, folds=folds, device=device, overrides=overrides or ()
        )
    except Interrupted as interruption:
        _exit_with_error(Interrupted(interruption.signal_number, out))
    show_sweep(sweep)
    if not sweep.best:
        raise typer.Exit(1)


@app.command("compare")
def compare_runs(
    runs: RunPaths,
    score: Annotated[
        str | None, typer.Option(metavar="NAME", help="The metric to rank by. By default, train.monitor.")
    ] = None,
    target: Annotated[
        float | None, typer.Option(metavar="X", help="The value to reach. By default, the best that most runs reach.")
    ] = None,
) -> None:
    """Show how runs differ, their best metrics, and the steps and seconds to a target value."""
    from leafsolve.cli.comparisons import show_comparison

    show_comparison(leafsolve.compare(runs, score, target))


@app.command("evaluate")
def evaluate_model(
    model: ModelPath,
    data: DataPath,
    as_json: JsonFlag = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also plot the results, as a .png, .svg or .pdf file.")
    ] = None,
    interval: Annotated[
        float | None, typer.Option(metavar="LEVEL", help="Also measure the coverage and width of such intervals.")
    ] = None,
    threshold: Threshold = None,
    plugins: PluginPaths = None,
    device: Annotated[str, DEVICE_OPTION] = "auto",
    overrides: DataOverrides = None,
) -> None:
    """Measure a model's loss and metrics over every sample."""
    from leafsolve.cli.reports import show_assessment
    from leafsolve.model.assessment import remove_plot_data

    _validate_output(plot, model, data, *(plugins or ()))
    loaded_model = leafsolve.load(model, plugins or (), device, overrides=add_threshold(overrides, threshold))
    results = loaded_model.compute_finite_metrics(data, interval)
    if plot:
        from leafsolve.tools.plots.figure import plot_results

        plot_results(results, plot, data.name)
    assessment = remove_plot_data(results)
    if as_json:
        print(json.dumps(assessment))
    else:
        show_assessment(assessment)


@app.command("predict")
def predict_outputs(
    model: ModelPath,
    data: Annotated[
        list[Path], typer.Argument(metavar="DATA", help="Arrays, a table, images, a directory, or a dataset's name.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A .csv, .npy or .npz file, or a directory for masks. By default, CSV is printed."
        ),
    ] = None,
    layers: Annotated[
        list[str] | None,
        typer.Option("--layer", metavar="NAME", help="Write this layer's output instead of the net's."),
    ] = None,
    interval: Annotated[
        float | None, typer.Option(metavar="LEVEL", help="Add lower and upper bounds of this coverage, such as 0.9.")
    ] = None,
    threshold: Threshold = None,
    plugins: PluginPaths = None,
    device: Annotated[str, DEVICE_OPTION] = "auto",
    overrides: DataOverrides = None,
) -> None:
    """Run a model on new samples."""
    from leafsolve.base.terminal import format_count
    from leafsolve.model.predictions import write_predictions

    _validate_output(out, model, *(plugins or ()))
    loaded_model = leafsolve.load(model, plugins or (), device, overrides=add_threshold(overrides, threshold))
    prediction_count = write_predictions(loaded_model, data if len(data) > 1 else data[0], out, layers or (), interval)
    if out:
        print_line(f"Wrote {format_count(prediction_count, 'prediction')} to {out}")


app.command("explain")(explanation.explain_predictions)
app.command("generate")(generation.generate_text)


@app.command("plot")
def plot_curves(
    runs: RunPaths,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .png, .svg or .pdf file. By default curves.png.")
    ] = None,
    log: Annotated[
        bool | None,
        typer.Option("--log/--linear", help="The scale of losses and the learning rate. By default log for a sweep."),
    ] = None,
    by_time: Annotated[bool, typer.Option("--time", help="Plot against seconds instead of iterations.")] = False,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot a model's forecast after the end of these series instead.")
    ] = None,
    plugins: PluginPaths = None,
) -> None:
    """Plot the loss, metrics and learning rate of one run, several, or a sweep."""
    from leafsolve.tools.plots.figure import plot_forecasts, plot_runs

    if data:
        if len(runs) > 1 or log is not None or by_time:
            raise typer.BadParameter("takes one model, and none of --log, --linear and --time", param_hint="--data")
        out = out or Path("forecast.png")
        _validate_output(out, runs[0], data, *(plugins or ()))
        plot_forecasts(leafsolve.load(runs[0], plugins or ()), data, out)
        print_line(f"Wrote {out}")
        return
    if plugins:
        raise typer.BadParameter("applies only with --data", param_hint="--plugin")
    print_line(f"Wrote {plot_runs(runs, out, log, by_time)}")


@app.command("export")
def export_model(
    model: ModelPath,
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file, or the new directory, to write.")],
    format_name: Annotated[
        str | None, typer.Option("--format", metavar="F", help="onnx, gguf, hub or peft; by default from the suffix.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="T", help="The type of the weights, for hub and gguf.")] = None,
    plugins: PluginPaths = None,
) -> None:
    """Write a model for ONNX runtimes, llama.cpp, transformers or PEFT."""
    from leafsolve.interop import export
    from leafsolve.storage.model_file import read_model

    _validate_output(out, model, *(plugins or ()))
    export.export_model(read_model(model, plugins or ()), out, format_name, dtype)
    print_line(f"Wrote {out}")


@app.command("time")
def time_config(
    config: ConfigPath,
    as_json: JsonFlag = False,
    source: Annotated[bool, typer.Option("--source", help="Print the generated OpenCL C instead.")] = False,
    device: Annotated[str | None, DEVICE_OPTION] = None,
    overrides: Overrides = None,
) -> None:
    """Time a training step, each layer and each kernel."""
    from leafsolve.cli.reports import show_timing
    from leafsolve.tools.timing import generate_step_source, time_step
    from leafsolve.training.job import Job

    job = Job(config, overrides or (), device)
    if source:
        print(generate_step_source(job))
    elif as_json:
        print(json.dumps(time_step(job)))
    else:
        show_timing(time_step(job))


@app.command("devices")
def list_devices() -> None:
    """List the OpenCL devices."""
    from leafsolve.cli.reports import show_devices

    show_devices()


@app.command("doctor")
def run_doctor(
    device: Annotated[str, DEVICE_OPTION] = "auto",
    kernels: Annotated[Literal["auto", "cpu", "gpu"], typer.Option(help="The kernel family to test.")] = "auto",
    install: Annotated[bool, typer.Option("--install", help="First install a CPU runtime, without root.")] = False,
) -> None:
    """Test a device, and report how to fix each failure."""
    from leafsolve.tools.doctor.diagnosis import diagnose_device

    if install:
        from leafsolve.opencl import runtime

        print_line(f"Installing conda-forge's PoCL into {runtime.get_runtime_directory()}")
        runtime.install_runtime()
    if not diagnose_device(device, kernels, print_line):
        raise typer.Exit(1)


@app.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of a config, for editors."""
    from leafsolve.training.config import build_config_schema

    print(json.dumps(build_config_schema(), indent=2))


def _validate_output(out: Path | None, model: Path, *inputs: Path) -> None:
    """Reject an `out` that would overwrite an input or the run's training data."""
    from leafsolve.storage.run_files import validate_run_output_path

    if out:
        validate_run_output_path(out, model, *inputs)


def _exit_with_error(error: BaseException, suffix: str = "") -> NoReturn:
    """Print the message of `error`, followed by `suffix`, and exit with its status."""
    from leafsolve.base.failures import describe_failure
    from leafsolve.base.terminal import warn

    status, message = describe_failure(error)
    warn(message + suffix)
    sys.exit(status)


def main() -> None:
    """Run the command in `sys.argv`."""
    gc.set_threshold(GC_THRESHOLD)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # pipes get UTF-8; a console escapes what it cannot encode
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        app()
    except Exception as error:
        _exit_with_error(error)
