"""Imports a Caffe solver or training net as a config, and a deploy net as a model."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.files import PathLike, get_relative_path, write_atomically
from leafsolve.base.tensor_files import write_tensors
from leafsolve.config.document import to_yaml
from leafsolve.config.registry import normalize_type_name, restrict_plugins
from leafsolve.interop.building import EARLIER_ERROR, Config, UnsupportedFeatures, reject_if
from leafsolve.interop.caffe.builder import CaffeNetBuilder
from leafsolve.interop.caffe.conversion import convert_net, reshape_stored_weights
from leafsolve.interop.caffe.project import NetFile, read_project
from leafsolve.interop.caffe.sections import (
    build_data_section,
    build_solver_section,
    build_train_section,
    merge_data_sections,
)
from leafsolve.interop.imported import (
    ImportedModel,
    Overrides,
    format_layers,
    infer_preprocessing,
    require_new_files,
    write_imported_model,
)
from leafsolve.net.graph import NetGraph
from leafsolve.ops import Shape
from leafsolve.solvers import ISolver
from leafsolve.storage.model_file import ModelFile
from leafsolve.tasks import TaskOptions
from leafsolve.tasks.regression import Regression

MAX_DEPLOY_BATCH_SIZE = 64
DATA_PATH_KEYS = ("train", "mean", "val")
CONFIG_FILE = "config.yaml"
WEIGHTS_FILE = "weights.safetensors"


def import_caffe(
    prototxt: PathLike,
    out: PathLike,
    weights: PathLike | None = None,
    log: Callable[[str], None] = print,
    overrides: Overrides = (),
) -> Path:
    """Import a Caffe solver or net, and return the path of the config or the model file.

    Args:
        prototxt: A solver or a training net, which becomes a config, or a deploy net, which becomes a model.
        out: The output directory.
        weights: A .caffemodel file.
        log: Receives each message for the user.
        overrides: `data` keys that describe the image preprocessing of a deploy net.
    """
    with restrict_plugins(()):
        importer = _CaffeImporter(Path(prototxt), Path(weights) if weights else None, Path(out), log)
        if importer.is_deploy_net:
            return importer.write_model(overrides)
        if overrides:
            raise InputError(f"{prototxt}: --set applies only to a deploy net: edit the imported config instead")
        return importer.write_config()


class _CaffeImporter:
    def __init__(
        self, path: Path, weights_path: Path | None, output_directory: Path, log: Callable[[str], None]
    ) -> None:
        self.path = path
        self.output_directory = output_directory
        self.log = log
        self.unsupported = UnsupportedFeatures()
        self.project = read_project(path, weights_path, self.unsupported)
        self.is_deploy_net = not (self.project.solver or self.project.train_net.data_layers)

    def write_model(self, overrides: Overrides) -> Path:
        net_file = self.project.test_nets[0]
        for layer in net_file.layers:
            if layer.batch_norm_param.HasField("use_global_stats") and not layer.batch_norm_param.use_global_stats:
                self.unsupported.add(f"{net_file.path}: layer {layer.name}", "use_global_stats: false in a deploy net")
        blob_shapes = _get_declared_shapes(net_file)
        blobs = {blob: "data" if len(blob_shapes) == 1 else blob for blob in blob_shapes}
        declared_shapes = {blobs[blob]: shape for blob, shape in blob_shapes.items()}
        builder = self._convert_net(net_file, blobs, declared_shapes)
        if not blobs or not builder.layers:
            raise InputError(f"{net_file.path}: expected layers, and either a data layer or inputs with shapes")

        shapes = {name: (min(shape[0], MAX_DEPLOY_BATCH_SIZE), *shape[1:]) for name, shape in declared_shapes.items()}
        graph = builder.build_graph(shapes, self.path)
        if not graph.losses and not builder.unconsumed_outputs <= shapes.keys():
            builder.prune_layers(builder.unconsumed_outputs)
            graph = builder.build_graph(shapes, self.path)
        stored_weights = self._get_stored_weights(builder, graph)
        if not self.project.stored_blobs:
            self.log("No weights were given, so the model is initialized by its fillers.")
        weights = {
            name: stored_weights[name] if name in stored_weights else parameter.sample_initial_value(0)
            for name, parameter in graph.parameters.items()
        }
        model = ModelFile.create(graph, weights, infer_preprocessing(graph, overrides, bgr=True))
        return write_imported_model(ImportedModel(model, builder.layers), self.output_directory)

    def write_config(self) -> Path:
        solver, train_net = self.project.solver, self.project.train_net
        solver_section: Config = {"type": "Momentum", "base_lr": 0.01}
        if solver:
            with self.unsupported.collect_errors(self.path):
                solver_section = build_solver_section(solver)
                ISolver.from_config(solver_section)  # validates the options
        data_section: Config = {}
        shapes: Mapping[str, Shape] | str = EARLIER_ERROR
        with self.unsupported.collect_errors(train_net.path):
            data_section = self._convert_data_layers()
            shapes = self._read_input_shapes(data_section)
        builder = self._convert_net(train_net, _get_data_blobs(train_net), shapes)
        graph = None if isinstance(shapes, str) else builder.build_graph(shapes, self.path)
        weights = self._get_stored_weights(builder, graph)

        require_new_files(self.output_directory, [CONFIG_FILE, WEIGHTS_FILE] if weights else [CONFIG_FILE])
        self.output_directory.mkdir(parents=True, exist_ok=True)
        if solver:
            train_section = build_train_section(solver, has_validation=bool(data_section["val"]))
        else:
            train_section = {"epochs": 10}
            self.log("There is no solver, so the config has a default one: check its solver and train sections.")
        if weights:
            write_tensors(self.output_directory / WEIGHTS_FILE, weights, {})
            train_section["weights"] = WEIGHTS_FILE
            if builder.layers_without_weights:
                train_section["reinit"] = builder.layers_without_weights
        for key in DATA_PATH_KEYS:
            if isinstance(data_section.get(key), str):
                data_section[key] = get_relative_path(data_section[key], self.output_directory)

        seed = {"seed": solver.random_seed} if solver and solver.random_seed >= 0 else {}
        text = to_yaml(seed | {"device": "auto", "data": data_section})
        text += "net:\n" + "".join(f"  {line}\n" for line in format_layers(builder.layers))
        text += to_yaml({"solver": solver_section, "train": train_section})
        config_path = self.output_directory / CONFIG_FILE
        write_atomically(config_path, text.encode())
        return config_path

    def _convert_net(
        self, net_file: NetFile, blobs: Mapping[str, str], input_shapes: Mapping[str, Shape] | str
    ) -> CaffeNetBuilder:
        """Convert the layers of `net_file`, and raise an error for all unsupported features found so far."""
        layer_names = {layer.name for layer in net_file.layers}
        builder = CaffeNetBuilder(blobs, input_shapes, self.project.stored_blobs, layer_names, self.is_deploy_net)
        convert_net(net_file, builder, self.unsupported)
        self.unsupported.raise_if_any(self.path)
        return builder

    def _get_stored_weights(self, builder: CaffeNetBuilder, graph: NetGraph | None) -> dict[str, Array]:
        weights = reshape_stored_weights(builder, graph, self.path)
        if self.project.stored_blobs and builder.layers_without_weights:
            names = ", ".join(builder.layers_without_weights)
            self.log(f"The stored weights lack {names}: these layers are initialized by their fillers.")
        return weights

    def _convert_data_layers(self) -> Config:
        """Return the `data` section, and add the validation net's Accuracy layers to the training net.

        The validation net is the last test net that reads other data than training, or else the last test net.
        """
        train_net = self.project.train_net
        layer_count = len(train_net.data_layers)
        reject_if(layer_count != 1, f"{layer_count} data layers of the types Data, HDF5Data and ImageData")
        train_section = build_data_section(train_net.data_layers[0], train_net.path)
        candidates = [
            (build_data_section(net.data_layers[0], net.path), net)
            for net in self.project.test_nets
            if len(net.data_layers) == 1
        ]
        if not candidates:
            return merge_data_sections(train_section, None)
        held_out = [(section, net) for section, net in candidates if section["train"] != train_section["train"]]
        test_section, test_net = (held_out or candidates)[-1]
        train_blobs = {top for layer in train_net.layers for top in layer.top}
        for layer in test_net.layers:
            is_accuracy = normalize_type_name(layer.type) == "accuracy"
            if is_accuracy and train_blobs.issuperset(layer.bottom) and train_blobs.isdisjoint(layer.top):
                train_net.layers.append(layer)
        return merge_data_sections(train_section, test_section)

    def _read_input_shapes(self, data_section: Config) -> Mapping[str, Shape] | str:
        """Return the shapes of a batch, or the path of a missing file that they depend on."""
        paths = map(data_section.get, DATA_PATH_KEYS)
        missing_paths = [path for path in paths if isinstance(path, str) and not os.path.exists(path)]
        for path in dict.fromkeys(missing_paths):
            self.log(f"{get_relative_path(path)} is missing: the config needs it for training.")
        if data_section["train"] in missing_paths or data_section.get("mean") in missing_paths:
            return get_relative_path(missing_paths[0])
        dataset = Regression().load_data(TaskOptions.from_config(data_section | {"val": 0}), 0).train
        return dataset.get_batch_shapes(data_section["batch_size"])


def _get_declared_shapes(net_file: NetFile) -> dict[str, Shape]:
    """Return the shape of each top of the Input layers. A layer's last shape applies to its remaining tops."""
    shapes: dict[str, Shape] = {}
    for layer in net_file.layers:
        if normalize_type_name(layer.type) == "input" and (declared := layer.input_param.shape):
            shapes |= {top: tuple(declared[min(index, len(declared) - 1)].dim) for index, top in enumerate(layer.top)}
    return shapes


def _get_data_blobs(net_file: NetFile) -> dict[str, str]:
    """Return the name of the input array for each top of the data layers."""
    blobs: dict[str, str] = {}
    for layer in net_file.data_layers:
        array_names = layer.top if normalize_type_name(layer.type) == "hdf5data" else ("data", "label")
        blobs.update(zip(layer.top, array_names, strict=False))
    return blobs
