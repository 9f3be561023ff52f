"""`compare` and `plot`, on run directories with synthetic logs."""

import json
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

import leafsolve
from leafsolve import InputError
from leafsolve.cli.comparisons import show_comparison
from leafsolve.config.document import parse_argument
from leafsolve.storage.run_files import write_minimized_metrics
from leafsolve.tools.compare.settings import format_value
from leafsolve.tools.plots.figure import plot_runs
from leafsolve.training.config import read_config
from tests.helpers import MLP, make_config, write_config_file, write_regression_table

NORMS = {"weight_norm/one": 3, "weight_norm/two": 4, "update_norm/one": 3, "update_norm/two": 4}


def write_run(name, losses, **sections):
    """Write a run that validates every 10 iterations with `losses`, and logs every 20, which take 4 seconds."""
    directory = Path(name)
    directory.mkdir(parents=True)
    write_config_file(read_config(make_config() | sections)[0].to_config(), directory / "config.yaml")
    (directory / "model.safetensors").touch()
    records = []
    for number, loss in enumerate(losses, 1):
        if number % 2 == 0:
            records.append({"phase": "train", "iter": 10 * number, "lr": 0.1, "loss": 9, "seconds": 2 * number} | NORMS)
        records.append({"phase": "val", "iter": 10 * number, "loss": loss, "accuracy": 1 - loss / 10, "extra": loss})
    (directory / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return directory


@pytest.fixture
def runs():
    return [write_run("[bold]a", [5, 4, 2, 3]), write_run("b", [4, 1, 1.5, 2], solver={"type": "SGD"})]


@pytest.fixture
def plot_figure(monkeypatch):
    """Return a function that plots runs, and returns the panels by title and the legend's labels."""
    figures = []

    def capture_figure(figure, path):
        figures.append(figure)
        path.touch()

    def plot(paths, **options):
        plot_runs(paths, Path("p.png"), **options)
        figure = figures[-1]
        return {panel.get_title(): panel for panel in figure.axes}, [
            text.get_text() for text in figure.legends[0].texts
        ]

    monkeypatch.setattr(Figure, "savefig", capture_figure)
    return plot


def test_default_metric_and_target(runs):
    comparison = leafsolve.compare(runs)
    assert [row.settings for row in comparison.rows] == [{"solver.type": "SGD"}, {"solver.type": "Adam"}]
    assert comparison.target == 2
    results = [(row.scores["loss"].mean, row.iterations, row.seconds) for row in comparison.rows]
    assert results == [(1, 20, 4), (2, 30, 6)]


def test_explicit_metric_and_target(runs, capsys):
    comparison = leafsolve.compare(runs, "accuracy", 0.85)
    assert [(row.scores["accuracy"].mean, row.iterations) for row in comparison.rows] == [(0.9, 20), (0.8, None)]
    show_comparison(comparison)
    assert "[bold]a" in capsys.readouterr().out


def test_unknown_metric_or_run_is_rejected(runs):
    with pytest.raises(InputError, match="did you mean 'accuracy'"):
        leafsolve.compare(runs, "acuracy")
    with pytest.raises(InputError, match="is not the log of a run"):
        leafsolve.compare([*runs, "missing"])


def test_loss_layer_is_minimized_in_run_without_recorded_directions():
    net = [*MLP, {"type": "Huber", "name": "extra"}]
    run = write_run("a", [5, 2, 3, 4], net=net, train={"max_iter": 40, "monitor": "extra"})
    assert leafsolve.compare(run).best.scores["extra"].mean == 2


@pytest.mark.parametrize(("monitor", "select_best"), [("loss", min), ("extra", min), ("accuracy", max)])
def test_training_and_compare_select_the_same_validation(monitor, select_best):
    net = [*MLP, {"type": "SoftmaxCrossEntropy", "name": "extra", "label_smoothing": 0.5}]
    run = leafsolve.train(make_config(net=net, data={"val": 0.3}, train={"monitor": monitor, "val_interval": 4}))
    values = [record[monitor] for record in run.metrics if record["phase"] == "val"]
    assert min(values) < max(values)
    assert json.loads((run.folder / "best.json").read_text())[monitor] == select_best(values)
    assert leafsolve.compare(run).best.scores[monitor].mean == select_best(values)


def test_recorded_directions_apply_without_the_plugin():
    run = write_run("a", [5, 2, 3, 4])
    assert leafsolve.compare(run, "extra").best.scores["extra"].mean == 5
    write_minimized_metrics(run, ["loss", "extra"])
    assert leafsolve.compare(run, "extra").best.scores["extra"].mean == 2
    (run / "minimized.json").write_text("3")
    with pytest.raises(InputError, match="is not a list of metric names"):
        leafsolve.compare(run, "extra")


def test_run_records_error_metrics_of_its_task():
    run = leafsolve.train(write_regression_table("t.csv"), overrides={"train.max_iter": 2})
    assert {"loss", "mae", "rmse"} <= set(json.loads((run.folder / "minimized.json").read_text()))


def test_layers_are_keyed_by_name_and_other_nets_by_number():
    default_run = write_run("a", [1])
    wider_run = write_run("b", [2], net=[MLP[0] | {"num_output": 30}, *MLP[1:]])
    shallower_run = write_run("c", [2], net=MLP[2:])
    assert leafsolve.compare([default_run, wider_run]).rows[1].settings == {"net.hidden.num_output": 30}
    assert leafsolve.compare([default_run, shallower_run]).rows[1].settings == {"net": "#2"}


@pytest.mark.parametrize("value", [1e-5, None, [3, 3], ["a,b", "1"], {"type": "step", "steps": [1, "2 epochs"]}])
def test_formatted_value_parses_as_override(value):
    assert parse_argument(format_value(value), "--set").data == value


def test_plot_pools_seeds_and_labels_settings(plot_figure):
    paths = [write_run("a", [5, 3]), write_run("b", [7, 4], seed=1), write_run("c", [1, 1], solver="Adam")]
    panels, labels = plot_figure(paths, log_scale=True, by_time=True)
    assert labels[:2] == ["base_lr=0.01 (2 runs)", "base_lr=0.001"]
    assert [[2, 6], [4, 3.5]] in [line.get_xydata().tolist() for line in panels["loss"].lines]
    band_corners = {tuple(point) for point in panels["loss"].collections[1].get_paths()[0].vertices}
    assert band_corners == {(2, 5), (2, 7), (4, 3), (4, 4)}
    assert panels["loss"].get_yscale() == "log"
    assert panels["accuracy"].get_yscale() == "linear"
    assert panels["weight norm, all layers"].lines[0].get_ydata() == [5]


def test_plot_of_one_run_has_a_norm_line_per_layer(plot_figure):
    panels, _ = plot_figure([write_run("a", [5, 3])])
    assert list(panels) == ["loss", "accuracy", "extra", "learning rate", "weight norm", "update norm"]
    assert [line.get_ydata() for line in panels["update norm"].lines] == [[3], [4]]


def test_plot_of_sweep_shows_metric_against_learning_rate(plot_figure):
    planned_runs = {}
    for index, (base_lr, loss) in enumerate([(1, 3), (1, 5), (0.1, 6), (0.1, 8), (10, 1), (10, 1)]):
        planned_runs[f"run-{index}"] = {"solver.base_lr": base_lr, "seed": index % 2}
        directory = write_run(f"s/run-{index}", [9, loss])
        (directory / "outcome.json").write_text(json.dumps({"status": "diverged" if index == 5 else "finished"}))
    Path("s/sweep.json").write_text(json.dumps({"runs": planned_runs, "jobs": []}))
    panels, _ = plot_figure([Path("s")])
    assert panels["best loss"].get_xscale() == "log"
    assert np.array_equal(panels["best loss"].lines[0].get_xydata(), [[0.1, 7], [1, 4], [10, 1]])
    assert leafsolve.compare("s").best.settings == {"solver.base_lr": 1}  # 10 is ranked last, since one seed diverged


@pytest.mark.parametrize("option", [{"loss_weight": 0.01}, {"label_smoothing": 0.1}, {"class_weights": [1, 1, 1, 9]}])
def test_losses_of_different_scales_are_not_ranked(option):
    runs = [write_run("a", [5, 4]), write_run("b", [3, 2], net=[*MLP[:-1], MLP[-1] | option])]
    assert leafsolve.compare(runs).score == "accuracy"
    with pytest.raises(InputError, match="the loss layers, which changes the scale of loss: pass --score accuracy"):
        leafsolve.compare(runs, "loss")


def test_sweep_over_loss_scales_without_a_metric_is_rejected_before_training():
    config = make_config(net=[*MLP[:-1], MLP[-1] | {"name": "objective"}])
    with pytest.raises(InputError, match="validation has no other metric"):
        leafsolve.sweep(config, {"net.objective.loss_weight": [0.01, 1]}, "sweep", quiet=True)
    assert not Path("sweep").exists()


def test_svg_with_control_characters_is_xml(runs):
    results = {"confusion": [[1, 0], [0, 1]], "classes": ["\x1b[31mred", "\uffff"]}
    (runs[0] / "best.json").write_text(json.dumps(results))
    with (runs[0] / "metrics.jsonl").open("a") as file:
        print(json.dumps({"phase": "val", "iter": 50, "loss": 1, "metric\x07": 1}), file=file)
    with warnings.catch_warnings(action="ignore"):  # of a missing glyph
        assert ElementTree.parse(plot_runs(runs[:1], Path("curves.svg"))).getroot().tag.endswith("svg")
