"""Builds the `data`, `solver` and `train` sections of a config from Caffe's data layers and solver."""

import os
from itertools import accumulate
from pathlib import Path
from typing import Any

from leafsolve.config.registry import normalize_type_name
from leafsolve.data.arrays.records import resolve_caffe_path
from leafsolve.interop.building import Config, reject_if
from leafsolve.interop.caffe.prototxt import get_enum_name

# The field that holds the options of each data layer type.
DATA_LAYER_FIELDS = {"data": "data_param", "hdf5data": "hdf5_data_param", "imagedata": "image_data_param"}
POLICY_OPTIONS = {
    "fixed": [],
    "step": ["gamma", "stepsize"],
    "exp": ["gamma"],
    "inv": ["gamma", "power"],
    "multistep": ["gamma"],
    "poly": ["power"],
    "sigmoid": ["gamma", "stepsize"],
}


def _drop_unset(options: Config) -> Config:
    return {key: value for key, value in options.items() if value}


def build_data_section(data_layer: Any, prototxt_path: Path) -> Config:
    """Return the `data` section for one data layer, with absolute paths."""
    layer_type = normalize_type_name(data_layer.type)
    options = getattr(data_layer, DATA_LAYER_FIELDS[layer_type])
    transform = data_layer.transform_param

    def resolve_path(name: str) -> str:
        return os.path.abspath(resolve_caffe_path(name, prototxt_path))

    section = {
        "train": resolve_path(options.source),
        "batch_size": options.batch_size,
        "shuffle": getattr(options, "shuffle", False),
        "scale": 1,
    }
    if layer_type == "hdf5data":
        reject_if(transform.ListFields(), "transform_param on HDF5Data")
        return section
    reject_if(layer_type == "data" and get_enum_name(options, "backend") != "LMDB", "the LevelDB backend")
    for field in filter(options.HasField, ("scale", "mirror", "crop_size", "mean_file")):  # their deprecated location
        setattr(transform, field, getattr(options, field))

    section["scale"] = transform.scale
    if transform.mean_file:
        section["mean"] = resolve_path(transform.mean_file)
    elif transform.mean_value:
        section["mean"] = list(transform.mean_value)
    if augment := _drop_unset({"crop": transform.crop_size, "flip": transform.mirror}):
        section["augment"] = augment
    if layer_type == "imagedata":
        section["channels"] = "bgr" if options.is_color else "grey"
        if options.new_height:
            section["image_size"] = [options.new_height, options.new_width]
        if options.root_folder:
            section["image_root"] = [resolve_path(options.root_folder)]
    return section


def merge_data_sections(train_section: Config, test_section: Config | None) -> Config:
    """Return `train_section` with the source of `test_section` as `val`."""
    if test_section is None:
        return train_section | {"val": 0}

    def get_preprocessing(section: Config) -> list[Any]:
        return [*map(section.get, ("scale", "mean", "channels", "image_size")), section.get("augment", {}).get("crop")]

    reject_if(
        get_preprocessing(train_section) != get_preprocessing(test_section),
        "a test net that scales, resizes or crops differently from the training net",
    )
    merged = {"train": train_section["train"], "val": test_section["train"]} | train_section
    image_roots = [section.get("image_root", [os.getcwd()])[0] for section in (train_section, test_section)]
    if image_roots[0] != image_roots[1]:
        merged["image_root"] = image_roots
    return merged


def build_solver_section(solver: Any) -> Config:
    solver_type = (get_enum_name(solver, "solver_type") if solver.HasField("solver_type") else solver.type).lower()
    eps, momentum = solver.delta, solver.momentum
    rules: dict[str, Config] = {
        "sgd": {"type": "SGD", "momentum": momentum},
        "nesterov": {"type": "Nesterov", "momentum": momentum},
        "adagrad": {"type": "AdaGrad", "eps": eps},
        "rmsprop": {"type": "RMSProp", "rho": solver.rms_decay, "eps": eps},
        "adadelta": {"type": "AdaDelta", "rho": momentum, "eps": eps},
        "adam": {"type": "Adam", "beta1": momentum, "beta2": solver.momentum2, "eps": eps, "raw_eps": True},
    }
    reject_if(solver_type not in rules, f"the solver type {solver.type}")
    reject_if(momentum and solver_type in ("adagrad", "rmsprop"), f"momentum with {solver_type}")
    reject_if(solver.lr_policy not in POLICY_OPTIONS, f"the lr_policy '{solver.lr_policy}'")
    reject_if(solver.regularization_type not in ("L1", "L2"), f"the regularization_type {solver.regularization_type}")

    policy = {"type": solver.lr_policy} | {key: getattr(solver, key) for key in POLICY_OPTIONS[solver.lr_policy]}
    if solver.lr_policy == "multistep":  # Caffe takes at most one step per iteration
        policy["steps"] = list(accumulate(solver.stepvalue, lambda previous, step: max(previous + 1, step)))
    optional = {
        "weight_decay": solver.weight_decay,
        "regularization": "l1" if solver.regularization_type == "L1" else None,
        "iter_size": solver.iter_size if solver.iter_size > 1 else None,
        "clip_gradients": max(solver.clip_gradients, 0) / max(solver.iter_size, 1),  # Caffe clips the sum
    }
    return rules[solver_type] | {"base_lr": solver.base_lr, "lr_policy": policy} | _drop_unset(optional)


def build_train_section(solver: Any, has_validation: bool) -> Config:
    intervals = {
        "log_interval": solver.display,
        "val_interval": solver.test_interval if has_validation else None,
        "checkpoint_interval": solver.snapshot,
    }
    return {"max_iter": solver.max_iter} | _drop_unset(intervals)
