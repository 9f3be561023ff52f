"""Finds the settings that change the scale of a metric, so that runs are ranked only by comparable values."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from leafsolve.base.errors import InputError
from leafsolve.config.options import remove_keys

Config = Mapping[str, Any]  # as resolved

LABEL_SCALE_KEYS = ("label_std",)
TOKEN_KEYS = ("tokens", "vocabulary")  # of the task language, all of whose metrics are per token
WEIGHT_SETTING = "data.sample_weight"  # weights every metric
IGNORED_LAYER_KEYS = ("name", "inputs", "lr_mult", "decay_mult", "params")
PREFERRED_METRICS = ("accuracy", "mae", "r2")


def _walk_losses(layers: Any) -> Iterator[dict[str, Any]]:
    """Yield the configs of the loss layers, which all have a `loss_weight`."""
    for position, layer in enumerate(layers if isinstance(layers, list) else (), 1):
        if isinstance(layer, dict):
            yield from _walk_losses(layer.get("layers"))
            if "loss_weight" in layer:
                yield layer | {"name": layer.get("name") or f"{str(layer.get('type')).lower()}{position}"}


def _get_scale_settings(config: Config, metric: str, is_error: bool) -> dict[str, Any]:
    """Return the settings that determine the scale of `metric`, by their description."""
    data = config.get("data") or {}
    settings = {f"data.{key}": data.get(key) for key in TOKEN_KEYS if data.get("task") == "language"}
    if data.get("task") == "language":
        settings["data.tokens"] = data.get("tokens") or "characters"
    settings[WEIGHT_SETTING] = data.get("sample_weight")
    if is_error:
        settings["data.target"] = data.get("target")
    losses = list(_walk_losses(config.get("net")))
    if metric != "loss":  # a named loss is logged without its weight
        losses = [loss | {"loss_weight": 1} for loss in losses if loss["name"] == metric.rpartition(".")[2]]
    if losses:
        settings["the loss layers"] = remove_keys(losses, IGNORED_LAYER_KEYS)
        settings |= {f"data.{key}": data.get(key) for key in LABEL_SCALE_KEYS}
    return settings


def find_scale_difference(configs: Sequence[Config], metric: str, is_error: bool) -> str | None:
    """Return a setting that gives `metric` different scales in `configs`, or None. Empty configs are skipped.

    Args:
        configs: The resolved configs of the runs.
        metric: The name of a loss or a metric.
        is_error: Whether lower is better. Such a metric has the scale of the targets.
    """
    settings = [_get_scale_settings(config, metric, is_error) for config in configs if config]
    keys = dict.fromkeys(key for one in settings for key in one)
    return next((key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)), None)


def choose_comparable_metric(configs: Sequence[Config], names: Collection[str], error_names: Collection[str]) -> str:
    """Return one of the metrics `names` that has one scale in all `configs`. Lower is better for `error_names`."""
    loss_names = {"loss", *(loss["name"] for config in configs for loss in _walk_losses(config.get("net")))}
    model_metrics = [name for name in names if name.rpartition(".")[2] not in loss_names]
    for name in (*PREFERRED_METRICS, *model_metrics):
        if name in names and not find_scale_difference(configs, name, name in error_names):
            return name
    raise create_no_common_metric_error(configs)


def create_no_common_metric_error(configs: Sequence[Config]) -> InputError:
    """Return the error for runs whose losses differ in scale, and that have no other metric to be ranked by."""
    difference = find_scale_difference(configs, "loss", is_error=True)
    if difference == WEIGHT_SETTING:
        return InputError(
            f"the runs differ in {difference}, which weights every metric: rank only runs that agree in it, or "
            "evaluate their models on one file without weights"
        )
    return InputError(
        f"the runs differ in {difference}, which changes the scale of the loss, and validation has no other metric "
        "with one scale: add a metric layer that is the same in all runs, or rank only runs that agree in that setting"
    )
