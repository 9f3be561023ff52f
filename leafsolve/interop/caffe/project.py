"""Reads a prototxt file with the files that it refers to: its nets and its stored weights."""

from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.config.registry import normalize_type_name
from leafsolve.data.arrays.caffe_schema import read_caffemodel
from leafsolve.data.arrays.records import resolve_caffe_path
from leafsolve.interop.building import UnsupportedFeatures
from leafsolve.interop.caffe.prototxt import read_prototxt, select_layers
from leafsolve.interop.caffe.sections import DATA_LAYER_FIELDS


class NetFile(NamedTuple):
    path: Path
    layers: list[Any]  # the layer messages of one phase

    @property
    def data_layers(self) -> list[Any]:
        return [layer for layer in self.layers if normalize_type_name(layer.type) in DATA_LAYER_FIELDS]


class Project(NamedTuple):
    solver: Any  # None if the prototxt file is a net
    train_net: NetFile
    test_nets: list[NetFile]
    stored_blobs: dict[str, list[Array]]  # by layer name


def read_project(path: Path, weights_path: Path | None, unsupported: UnsupportedFeatures) -> Project:
    """Read a solver or a net. `weights_path` replaces a solver's `weights`. Unknown fields go to `unsupported`."""
    message = read_prototxt(path, unsupported)
    if message.DESCRIPTOR.name == "Solver":
        solver = message
        train_net, *test_nets = _read_solver_nets(solver, path, unsupported)
        weights_paths = [
            resolve_caffe_path(name.strip(), path) for names in solver.weights for name in names.split(",")
        ]
    else:
        solver = None
        train_net, *test_nets = (NetFile(path, select_layers(message, phase)) for phase in ("TRAIN", "TEST"))
        weights_paths = []
    stored_blobs: dict[str, list[Array]] = {}
    for caffemodel_path in [weights_path] if weights_path else weights_paths:
        stored_blobs |= read_caffemodel(caffemodel_path)
    return Project(solver, train_net, test_nets, stored_blobs)


def _read_solver_nets(solver: Any, path: Path, unsupported: UnsupportedFeatures) -> list[NetFile]:
    """Return the training net of `solver`, followed by its test nets."""

    def read_net(source: Any, phase: str, state: Any) -> NetFile:
        if not isinstance(source, str):  # an inline net
            return NetFile(path, select_layers(source, phase, state))
        net_path = resolve_caffe_path(source, path)
        return NetFile(net_path, select_layers(read_prototxt(net_path, unsupported, "Net"), phase, state))

    net_fields = list(filter(solver.HasField, ("train_net_param", "train_net", "net_param", "net")))
    if len(net_fields) != 1:
        raise InputError(f"{path}: expected a net, or a solver with exactly one training net")
    train_source = getattr(solver, net_fields[0])
    test_sources = [*solver.test_net_param, *solver.test_net]
    if net_fields[0] in ("net_param", "net"):  # also provides a test net for each remaining test_iter
        test_sources += [train_source] * (len(solver.test_iter) - len(test_sources))
    test_states = chain(solver.test_state, repeat(None))
    return [
        read_net(train_source, "TRAIN", solver.train_state),
        *(read_net(source, "TEST", state) for source, state in zip(test_sources, test_states, strict=False)),
    ]
