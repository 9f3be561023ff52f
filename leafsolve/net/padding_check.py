"""Tests that a plug-in layer gives a padded sequence the result of that sequence alone."""

from collections.abc import Mapping, Sequence

import numpy as np

from leafsolve.base.arrays import Array, get_lengths_name
from leafsolve.base.errors import InputError
from leafsolve.layers.base import Padded, PaddingError
from leafsolve.layers.tape import Tape
from leafsolve.net.builder import GraphBuilder
from leafsolve.net.node import Node, locate_errors
from leafsolve.net.topology import Topology
from leafsolve.ops import ReferenceBackend, Shape, Tensor
from leafsolve.params import ParameterStore

MAX_TEST_LENGTH = 48
TEST_BATCH_SIZE = 2


def require_padding_invariance(node: Node, topology: Topology) -> None:
    """Raise `PaddingError` if padding changes the result of the plug-in of `node` for the positions before it."""
    is_padded = [x in topology.lengths for x in node.input_tensors]
    if not (any(is_padded) and node.masks_padding) or isinstance(node.layer, Padded):
        return
    full_length = node.input_tensors[is_padded.index(True)].shape[-1]
    padded_length = min(full_length, MAX_TEST_LENGTH)
    length = max(padded_length * 2 // 3, 1)
    rng = np.random.default_rng(0)
    padded_inputs, unpadded_inputs = {}, {}
    for index, x in enumerate(node.input_tensors):
        is_sequence = x.shape[1:][-1:] == (full_length,)
        shape = (TEST_BATCH_SIZE, *x.shape[1:-1], padded_length) if is_sequence else (TEST_BATCH_SIZE, *x.shape[1:])
        array = padded_inputs[f"x{index}"] = rng.uniform(0.1, 1.9, shape)
        unpadded_inputs[f"x{index}"] = array[..., :length] if is_sequence else array
    lengths = {get_lengths_name(f"x{i}"): np.full(TEST_BATCH_SIZE, length) for i in np.flatnonzero(is_padded)}
    try:
        padded = _IsolatedPass(node, padded_inputs | lengths, {})
        unpadded = _IsolatedPass(node, unpadded_inputs, padded.tape.noise_shapes)
    except InputError:  # the layer takes one number of positions only, so there is no unpadded result
        return
    if padded.parameter_shapes == unpadded.parameter_shapes and not all(
        map(_starts_with, padded.compute_outputs(), unpadded.compute_outputs())
    ):
        with locate_errors(node.name, node.config_path):
            raise PaddingError.create(
                "its result for a sequence changes when that is padded", "derive it from Padded and use `lengths`"
            )


def _starts_with(padded: Array, unpadded: Array) -> bool:
    prefix = padded[tuple(map(slice, unpadded.shape))]
    return prefix.shape == unpadded.shape and np.allclose(prefix, unpadded, 1e-3, 1e-4, equal_nan=True)


class _IsolatedPass:
    """An evaluation pass of the layer of `node` alone, on `arrays`."""

    def __init__(self, node: Node, arrays: Mapping[str, Array], noise_shapes: Mapping[str, Sequence[int]]) -> None:
        layer = node.copy_isolated_layer()
        layer.name = "it"
        layer.inputs = list(arrays)[: len(node.inputs)]
        inputs = {name: Tensor(array.shape, persistent=True) for name, array in arrays.items()}
        self.tape = Tape(training=False, noise_shapes=noise_shapes)
        self._topology = GraphBuilder(self.tape, inputs).build([layer])
        self._arrays = {inputs[name]: array for name, array in arrays.items()}
        self.parameter_shapes: list[Shape] = [parameter.shape for parameter in self._topology.parameters.values()]

    def compute_outputs(self) -> list[Array]:
        """Return the outputs in float64, for random weights."""
        backend, rng = ReferenceBackend(), np.random.default_rng(0)
        for weight in ParameterStore(self._topology.parameters.values(), backend).get_arrays().values():
            weight.assign(rng.uniform(0.1, 1, weight.shape) / np.prod(weight.shape[1:]))
        limits = {x: constraint.limit for x, constraint in self.tape.index_constraints if not constraint.min_value}
        for x, array in self._arrays.items():
            backend.write(x, np.floor(array / 2 * limits[x]) if x in limits else array)
        copies = {y: Tensor.row_major(y.shape, persistent=True) for y in self._topology.nodes["it"].outputs.values()}
        for y, copy in copies.items():
            self.tape.fill(copy, y.at)
        with np.errstate(all="ignore"):
            backend.compile(self.tape.take_ops())[0](seed=0, draw=0)
        return list(map(backend.read, copies.values()))
