"""Checks a layer's backward pass against finite differences, in float64."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.layers import Layer
from leafsolve.layers.base import Padded
from leafsolve.layers.containers import Container
from leafsolve.layers.losses import Loss, Metric
from leafsolve.net.graph import NetGraph
from leafsolve.net.probe import Probe
from leafsolve.net.trace import Trace
from leafsolve.ops import ReferenceBackend, Shape, Tensor
from leafsolve.ops.backward import MissingGradientError

TOLERANCE = 1e-4
STEP_SIZES = (1e-6, 1e-8, 1e-4, 1e-3)  # one must pass: large steps cross discontinuities, and small ones lose precision
DIRECTION_COUNT = 3
MAX_BATCH_SIZE = 3
INPUT_RANGES = ((-2, 2), (0.1, 0.9))  # the second is for functions such as log(x)


def check_layer(layer: Layer | Mapping[str, Any], *inputs: Shape | Array, seed: int = 0) -> float:
    """Raise `AssertionError` unless the gradients of `layer` are correct, and return the largest relative error.

    Args:
        layer: A layer or its config.
        inputs: For each input an array, or a shape to fill with random values. Each needs a gradient, except integer
            arrays and the last input of a loss.
        seed: The seed of the random values.
    """
    layer = Layer.from_config(layer)
    is_target = [isinstance(layer, Loss) and 0 < index == len(inputs) - 1 for index in range(len(inputs))]
    return _check_gradients(layer.copy_unbound({}), layer.name or type(layer).__name__, inputs, is_target, seed)


def check_graph(graph: NetGraph) -> Iterator[tuple[str, float | AssertionError]]:
    """Yield the name of each layer that propagates gradients, with its largest relative error or its failure."""
    trace = Trace(graph, training=True, batch_size=min(graph.batch_size, MAX_BATCH_SIZE))
    trained = [parameter.data for parameter in graph.parameters.values() if parameter.is_trained]
    dependents = trace.tape.find_dependents(trained)
    for node in trace.topology.all_nodes.values():
        if isinstance(node.layer, Container | Metric) or dependents.isdisjoint(node.outputs.values()):
            continue
        layer = node.copy_isolated_layer()
        if isinstance(layer, Padded) and node.lengths:
            layer.lengths = "lengths"
        shapes = [tensor.shape for tensor in node.input_tensors]
        is_constant = [tensor not in dependents for tensor in node.input_tensors]
        try:
            yield node.name, _check_gradients(layer, node.name, shapes, is_constant, seed=0)
        except AssertionError as failure:
            yield node.name, failure


def _check_gradients(
    layer: Layer, name: str, values: Sequence[Shape | Array], is_optional: Sequence[bool], seed: int
) -> float:
    """Check `layer`, which this modifies. An input that `is_optional` may have no gradient, but not a wrong one."""
    inputs = {f"input {number}": value for number, value in enumerate(values, 1)}
    optional_names = list(compress(inputs, is_optional))
    layer.name = name
    layer.inputs = list(inputs)
    layer.share = None
    if lengths_name := getattr(layer, "lengths", None):
        inputs[lengths_name] = _get_shape(values[0])[:1]
    try:
        errors = _compute_errors(layer, inputs, optional_names, np.random.default_rng(seed))
    except MissingGradientError as error:
        raise AssertionError(str(error)) from None
    failures = [f"{variable} ({error:.1e})" for variable, error in errors.items() if not error <= TOLERANCE]
    if failures:
        raise AssertionError(f"layer {name}: backward disagrees with finite differences for {', '.join(failures)}")
    return max(errors.values(), default=0.0)


def _get_shape(value: Shape | Array) -> Shape:
    return value.shape if isinstance(value, np.ndarray) else tuple(value)


def _compute_errors(
    layer: Layer, inputs: Mapping[str, Shape | Array], optional_names: Collection[str], rng: np.random.Generator
) -> dict[str, float]:
    """Return the relative error of the gradient of each variable, at its best step size."""
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    shapes = {name: _get_shape(value) for name, value in inputs.items()}
    optional_names = [*optional_names, *(name for name, array in arrays.items() if array.dtype.kind != "f")]
    backend = ReferenceBackend(smooth=True)
    probe = Probe(backend, [layer], shapes, rng, optional=optional_names)
    _write_inputs(probe, backend, shapes, arrays, rng)
    results = probe.compute_results()
    min_scale = 1e-4 * math.hypot(*map(np.linalg.norm, probe.output_gradients))

    def compute_directional_error(tensor: Tensor, gradient: Array, step_size: float) -> float:
        original = backend.read(tensor)
        direction = rng.standard_normal(tensor.shape)
        objectives = []
        for sign in (1, -1):
            backend.write(tensor, original + sign * step_size * direction)
            objectives.append(probe.compute_objective())
        backend.write(tensor, original)
        numeric = (objectives[0] - objectives[1]) / (2 * step_size)
        scale = max(float(np.linalg.norm(gradient)), abs(numeric), min_scale)
        return abs(float(np.vdot(gradient, direction)) - numeric) / scale

    errors: dict[str, float] = {}
    for name, tensor in probe.variables.items():
        if name not in probe.gradients and name in optional_names:
            continue
        gradient = results.get(f"d {name}", np.zeros(tensor.shape))
        for step_size in STEP_SIZES:
            error = max(compute_directional_error(tensor, gradient, step_size) for _ in range(DIRECTION_COUNT))
            errors[name] = min(error, errors.get(name, error))
            if error <= TOLERANCE:
                break
    return errors


def _write_inputs(
    probe: Probe, backend: ReferenceBackend, shapes: Mapping[str, Shape], arrays: Mapping[str, Array],
    rng: np.random.Generator,
) -> None:  # fmt: skip
    """Write `arrays`, and random values for the other inputs, from the first range that gives a finite objective."""
    for low, high in INPUT_RANGES:
        for name, shape in shapes.items():
            if constraint := probe.index_constraints.get(name):
                sampled: Array = rng.integers(constraint.min_value, constraint.limit, shape)
            else:
                sampled = rng.uniform(low, high, shape)
            backend.write(probe.inputs[name], arrays.get(name, sampled))
        backend.detached_values.clear()
        with np.errstate(all="ignore"):
            if np.isfinite(probe.compute_objective()):
                return
