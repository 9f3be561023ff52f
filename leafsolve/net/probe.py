"""Runs layers forward and backward from random output gradients, for gradient checks and device self-tests."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.layers.base import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.trace import Trace
from leafsolve.ops import Backend, Program, Shape, Tensor
from leafsolve.params import ParameterStore

Arrays = dict[str, Array]
RUNTIME_SCALARS = {"seed": 3, "draw": 5}


class Probe:
    """Differentiates the dot product of the last layer's outputs with random `output_gradients`.

    Its `variables` are the floating-point inputs and the learnable parameters.

    Args:
        backend: Runs the ops.
        layers: Layers or their configs.
        shapes: The shape of each input.
        rng: Samples the parameters and `output_gradients`.
        training: Whether to run a training pass.
        optional: The names of the inputs whose gradients a custom backward pass may omit.
        precision: As in a config.
    """

    def __init__(
        self, backend: Backend, layers: Sequence[Any], shapes: Mapping[str, Shape], rng: np.random.Generator,
        training: bool = True, optional: Collection[str] = (), precision: str = "float32",
    ) -> None:  # fmt: skip
        graph = NetGraph(list(map(Layer.from_config, layers)), shapes, precision)
        self._backend = backend
        self._store = ParameterStore(graph.parameters.values(), backend)
        self.initial_weights = self._initialize_parameters(rng)
        trace = Trace(graph, training)
        self.inputs = trace.input_buffers
        self.index_constraints = dict(graph.index_constraints)

        outputs = [node for node in trace.nodes.values() if node.parent is None][-1].outputs
        self._outputs = {f"output{suffix}": trace.copy_to_persistent(y) for suffix, y in outputs.items()}
        self.output_gradients = [rng.standard_normal(y.shape, np.float32) for y in outputs.values()]
        forward_ops = trace.tape.take_ops()

        seeds: dict[Tensor, Array] = {}
        for y, output_gradient in zip(outputs.values(), self.output_gradients, strict=True):
            seeds[y] = seeds.get(y, 0) + output_gradient.astype(float)
        weights = {name: parameter.data for name, parameter in graph.parameters.items() if parameter.param.learnable}
        self.variables = {name: x for name, x in self.inputs.items() if name not in self.index_constraints} | weights
        sources = {name: weights.get(name) or trace.inputs[name] for name in self.variables}
        backward_pass = trace.emit_backward(
            {y: Tensor.constant(seed).at for y, seed in seeds.items()},
            sources.values(),
            [sources[name] for name in optional if name in sources],
        )
        self.gradients = {
            name: trace.copy_to_persistent(gradient)
            for name, source in sources.items()
            if (gradient := backward_pass.get_gradient(source))
        }
        self._forward_ops, self._backward_ops = trace.finish_phases(forward_ops, backward_pass)

    def _initialize_parameters(self, rng: np.random.Generator) -> Arrays:
        """Assign perturbed initial values, since zeros and ones would hide errors, and return them."""
        values = {}
        for parameter, array in zip(self._store.parameters, self._store.get_arrays().values(), strict=True):
            initial = parameter.sample_initial_value(0)
            perturbed = initial + rng.uniform(0, 0.2, parameter.shape) * (initial.std() or 1)
            values[parameter.name] = perturbed.astype(np.float32)
            array.assign(values[parameter.name])
        return values

    @cached_property
    def _forward_program(self) -> Program:
        return self._backend.compile(self._forward_ops)[0]

    def compute_objective(self) -> float:
        """Run the forward pass, and return the scalar whose gradients `compute_results` returns."""
        self._forward_program(**RUNTIME_SCALARS)
        outputs = map(self._backend.read, self._outputs.values())
        return float(sum(map(np.vdot, outputs, self.output_gradients)))

    def compute_results(self) -> Arrays:
        """Run both passes, and return each `output`, the gradient `d <name>` of each variable, and the parameters."""
        (program,) = self._backend.compile(self._forward_ops + self._backward_ops)
        program(**RUNTIME_SCALARS)
        results = {name: self._backend.read(y) for name, y in self._outputs.items()}
        for name, gradient in self.gradients.items():
            saved_shape = self.initial_weights[name].shape if name in self.initial_weights else gradient.shape
            results[f"d {name}"] = self._backend.read(gradient).reshape(saved_shape)
        return results | {name: array.numpy() for name, array in self._store.get_arrays().items()}


def run_layers(
    backend: Backend,
    layers: Sequence[Any],
    arrays: Mapping[str, Array],
    training: bool = True,
    precision: str = "float32",
) -> tuple[Arrays, Arrays, Array]:
    """Run a `Probe` on the inputs `arrays`. Return its results, its initial weights and its first output gradient."""
    shapes = {name: array.shape for name, array in arrays.items()}
    probe = Probe(backend, layers, shapes, np.random.default_rng(1), training, precision=precision)
    for name, tensor in probe.inputs.items():
        backend.write(tensor, arrays[name])
    return probe.compute_results(), probe.initial_weights, probe.output_gradients[0]
