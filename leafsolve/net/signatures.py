"""Numeric signatures of plug-in layers, which detect a changed computation but not a refactoring.

Files store them, so the test inputs and the projections must never change.
"""

from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.net.graph import NetGraph
from leafsolve.net.node import Node
from leafsolve.net.trace import Trace
from leafsolve.ops import ReferenceBackend, Shape
from leafsolve.params import ParameterStore

TARGET_ELEMENT_COUNT = 1024  # of the first test input of a small layer
MAX_WORK = 2**24  # beyond this, the reference backend would take seconds
TOLERANCES = {(0.018, 55.0): 1e-5, (55.0, 700.0): 1e-4, (700.0, 1e6): 1e-4}  # by the range of input magnitudes
UNKNOWN = 0.0  # an entry for inputs on which the layer fails, or overflows where an equivalent formula may not
PROJECTION_STREAMS = (10, 11)

Signatures = dict[str, list[float]]  # by layer name

_cache = WeakKeyDictionary[NetGraph, Signatures]()  # a run saves its net many times


def compute_signatures(graph: NetGraph) -> Signatures:
    """Return the signature of each distinct plug-in layer, except those that are not deterministic."""
    if graph not in _cache:
        signatures = {}
        for node in graph.distinct_plugin_nodes:
            signature = _compute_signature(node)
            if any(signature) and signature == _compute_signature(node):
                signatures[node.name] = signature
        _cache[graph] = signatures
    return _cache[graph]


def validate_signatures(source: object, graph: NetGraph, saved: Mapping[str, list[float]]) -> None:
    """Raise `InputError` if a layer of `graph` no longer has the signature that was `saved` in the file `source`."""
    for name in saved.keys() & graph.all_nodes.keys():
        node = graph.all_nodes[name]
        if _signatures_differ(_compute_signature(node), saved[name]):
            raise InputError(
                f"{source}: layer {name}: {type(node.layer).__name__} at {node.layer.defined_at} no longer computes "
                "what it did when this was saved: restore its code, or start a new run with train.weights"
            )


def _signatures_differ(current: list[float], saved: list[float]) -> bool:
    """Compare two signatures. An `UNKNOWN` entry matches anything, except in the smallest range of inputs."""
    entries_per_range = len(current) // len(TOLERANCES)
    tolerances = np.repeat(list(TOLERANCES.values()), entries_per_range)
    return any(
        abs(new - old) > tolerance and (index < entries_per_range or UNKNOWN not in (new, old))
        for index, (new, old, tolerance) in enumerate(zip(current, saved, tolerances, strict=False))
    )


def _compute_signature(node: Node) -> list[float]:
    return [
        entry
        for magnitudes in TOLERANCES
        for is_signed in (True, False)
        for entry in _project_outputs(node, magnitudes, is_signed)
    ]


def _generate_quasirandom(shape: Shape, stream: int) -> Array:
    """Return a low-discrepancy sequence in [0, 1) that does not depend on NumPy's random generators."""
    return np.asarray((np.arange(1, 1 + np.prod(shape)).reshape(shape) * np.sqrt(2 + 4 * stream) + 0.1) % 1)


def _project_outputs(node: Node, magnitudes: tuple[float, float], is_signed: bool) -> list[float]:
    """Return projections of the layer's outputs, for test inputs whose absolute values span `magnitudes`."""
    low = magnitudes[0]
    with suppress(Exception), np.errstate(all="ignore"):
        outputs = _compute_outputs(node, magnitudes, is_signed)
        if outputs is not None and (low < 1 or np.isfinite(outputs).all()):
            bounded = np.nan_to_num(np.arctan(outputs / max(low, 1)), nan=2)
            projections = (bounded @ _generate_quasirandom(outputs.shape, stream) for stream in PROJECTION_STREAMS)
            return [round(float(projection) / len(outputs) ** 0.5, 9) for projection in projections]
    return [UNKNOWN] * len(PROJECTION_STREAMS)


def _build_isolated_graph(node: Node) -> NetGraph:
    """Return a graph of the layer alone, without the options that only affect its training."""
    first_input = node.input_tensors[0]
    batch_size = min(max(TARGET_ELEMENT_COUNT * first_input.shape[0] // first_input.size, 2), TARGET_ELEMENT_COUNT)
    shapes = {f"x{index}": (batch_size, *tensor.shape[1:]) for index, tensor in enumerate(node.input_tensors)}
    layer = node.copy_isolated_layer()
    layer.name = "it"  # the name keys the layer's noise
    layer.inputs = list(shapes)
    layer.params = {}
    layer.lr_mult = layer.decay_mult = 1
    return NetGraph([layer], shapes)


def _compute_outputs(node: Node, magnitudes: tuple[float, float], is_signed: bool) -> Array | None:
    """Return the layer's flattened outputs for the test inputs, or None if it is too large to run."""
    graph = _build_isolated_graph(node)
    if graph.work_estimate > MAX_WORK:
        return None
    backend = ReferenceBackend()
    for index, array in enumerate(ParameterStore(graph.parameters.values(), backend).get_arrays().values()):
        array.assign(0.25 + _generate_quasirandom(array.shape, 20 + index))
    trace = Trace(graph, training=False)
    outputs = [trace.copy_to_persistent(y) for y in trace.nodes["it"].outputs.values()]
    constraints = dict(graph.index_constraints)
    low, high = magnitudes
    for index, (name, buffer) in enumerate(trace.input_buffers.items()):
        fractions = _generate_quasirandom(buffer.shape, 2 * index)
        if name in constraints:
            backend.write(buffer, np.floor(fractions * constraints[name].limit))
        else:
            is_negative = is_signed & (_generate_quasirandom(buffer.shape, 2 * index + 1) < 0.5)
            backend.write(buffer, np.where(is_negative, -1, 1) * low * (high / low) ** fractions)
    (program,) = backend.compile(trace.tape.take_ops())
    program(seed=0, draw=0)
    return np.concatenate([backend.read(y).ravel() for y in outputs], dtype=float)
