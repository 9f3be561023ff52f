"""`Stepper`: applies a solver to the user's arrays, without a net."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.base.failures import DivergedError
from leafsolve.base.files import PathLike
from leafsolve.base.tensor_files import read_tensors, write_tensors
from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.external_arrays import DeviceArrays, HostArrays, is_device_array
from leafsolve.ops import Graph, Program, Tensor, axes, sum_over
from leafsolve.params import Param, Parameter, ParameterStore, ParamOptions
from leafsolve.solvers import ISolver, SGDSolver

Closure = Callable[[], tuple[float, Sequence[Any]]]  # returns (loss, gradients)
Multiplier = float | Sequence[float]

OVERFLOW_GUARD = 2.0**-100  # keeps the sum of any finite float32 values finite


class Stepper:
    """Updates a list of arrays in place, in float32 arithmetic.

    Args:
        solver: The solver, which is initialized here.
        weights: NumPy arrays, or pyopencl arrays of one context.
        lr_mult: The learning rate multiplier: one number, or one per array. 0 freezes an array.
        decay_mult: The weight decay multiplier: one number, or one per array.
        device: The device that updates NumPy arrays.
    """

    def __init__(
        self,
        solver: ISolver,
        weights: Sequence[Any],
        lr_mult: Multiplier = 1.0,
        decay_mult: Multiplier = 1.0,
        device: str | int = "auto",
    ) -> None:
        if not (isinstance(weights, list | tuple) and weights and all(getattr(array, "size", 0) for array in weights)):
            raise InputError("weights should be a list of arrays, none of them empty")
        self.solver = solver
        self.weights = list(weights)
        self.iteration = 0
        self._transfer = DeviceArrays(weights[0]) if is_device_array(weights[0]) else HostArrays(open_backend(device))
        self._closure: Closure | None = None
        self._validate_array_types(weights)
        parameters = _create_parameters(weights, lr_mult, decay_mult)
        self.table = ParameterStore(parameters, self._transfer.backend)
        self._weight_tensors = [parameter.data for parameter in parameters]
        self._gradient_tensors = [parameter.gradient for parameter in self.table.trained]
        self._sum = Tensor.row_major((1,), persistent=True)
        self._sum_programs = {flat: self._compile_sum(flat) for flat in (self.table.data, self.table.gradients)}
        solver.init(self)

    @property
    def rate(self) -> float:
        """The learning rate of the next step. To change it, set `solver.base_lr`."""
        return self.solver.rate(self.iteration)

    def step(self, gradients: Sequence[Any] | Closure) -> None:
        """Update the weights from `gradients`: one array per weight, or a function that returns (loss, gradients)."""
        self._closure = gradients if callable(gradients) else None
        self._transfer.upload(self.weights, self._weight_tensors)
        self._upload_gradients(gradients()[1] if callable(gradients) else gradients)
        self._require_finite(self.table.gradients, "the gradients hold")
        initial_weights = [array.copy() for array in self.weights] if self._closure else None
        try:
            self.solver.compute_update(self, self.iteration)
            self._require_finite(self.table.data, "the update gives")
        except DivergedError:
            if initial_weights:  # each call of the closure has overwritten the user's arrays
                self._transfer.upload(initial_weights, self._weight_tensors)
                self._transfer.download(self.weights, self._weight_tensors)
            raise
        self.iteration += 1
        self._transfer.download(self.weights, self._weight_tensors)

    def update(self, gradients: Sequence[Any]) -> list[Any]:
        """Advance the solver with `gradients`, and return what `step` would subtract. The weights do not change."""
        if not isinstance(self.solver, SGDSolver):
            raise InputError(f"{type(self.solver).__name__} must change the weights to compute its update: use step")
        self._transfer.upload(self.weights, self._weight_tensors)
        self._upload_gradients(gradients)
        self._require_finite(self.table.gradients, "the gradients hold")
        self.solver.compute_update(self, self.iteration, apply=False)
        self._require_finite(self.table.gradients, "the update gives")
        self.iteration += 1
        updates = [self._transfer.zeros_like(array) for array in self.weights]
        if self.table.trained:
            self._transfer.download(self._select_trained(updates), self._gradient_tensors)
        return updates

    def evaluated(self) -> list[Any]:
        """Return copies of the weights to evaluate, which differ from the trained ones for ScheduleFree."""
        copies = [self._transfer.zeros_like(array) for array in self.weights]
        self._transfer.upload(self.weights, self._weight_tensors)
        with self.solver.evaluated_weights():
            self._transfer.download(copies, self._weight_tensors)
        return copies

    def save(self, path: PathLike) -> None:
        """Write the solver's state and the iteration, but not the weights, to `path`."""
        write_tensors(path, self.solver.state(), {"iteration": self.iteration})

    def load(self, path: PathLike) -> None:
        """Restore the state that `save` wrote to `path`."""
        state, description = read_tensors(path)
        if "iteration" not in description:
            raise InputError(f"{path}: was not saved by a Stepper")
        self.solver.load_state(state)
        self.iteration = description["iteration"]

    def get_objective(self) -> Callable[[], float]:
        return self._evaluate_closure

    def _evaluate_closure(self) -> float:
        """Call the closure at the solver's current weights, store its gradients, and return its loss."""
        if self._closure is None:
            raise InputError(
                f"{type(self.solver).__name__} needs step(closure), where closure() returns (loss, gradients)"
            )
        self._require_finite(self.table.data, "the update gives")
        self._transfer.download(self.weights, self._weight_tensors)
        loss, gradients = self._closure()
        self._upload_gradients(gradients)
        return float(loss)

    def _select_trained(self, arrays: Sequence[Any]) -> list[Any]:
        return [array for array, parameter in zip(arrays, self.table.parameters, strict=True) if parameter.is_trained]

    def _upload_gradients(self, gradients: Sequence[Any]) -> None:
        self._validate_array_types(gradients)
        shapes = [array.shape for array in gradients]
        expected_shapes = [array.shape for array in self.weights]
        if shapes != expected_shapes:
            raise InputError(f"the gradients should have the shapes {expected_shapes}, not {shapes}")
        self.table.discard_gradients()
        self.table.begin_pass()
        if self.table.trained:
            self._transfer.upload(self._select_trained(gradients), self._gradient_tensors)

    def _validate_array_types(self, arrays: Sequence[Any]) -> None:
        if not all(map(self._transfer.accepts, arrays)):
            raise InputError(
                "the arrays should all be NumPy arrays of floats, or all C-contiguous float32 pyopencl arrays "
                "of one context"
            )

    def _compile_sum(self, flat: Tensor) -> Program:
        """Return a program that writes a finite value to `_sum` exactly if all of `flat` is finite."""
        graph = Graph("check")
        indices = axes(flat.shape)
        graph.store([], (self._sum[0], sum_over(indices, flat[indices] * OVERFLOW_GUARD)))
        return self.table.backend.compile(graph.ops)[0]

    def _require_finite(self, flat: Tensor, subject: str) -> None:
        self._sum_programs[flat]()
        if not np.isfinite(self.table.backend.read(self._sum)[0]):
            raise DivergedError(f"step {self.iteration + 1}: {subject} NaN or infinity; the weights are unchanged")


def _create_parameters(weights: Sequence[Any], lr_mult: Multiplier, decay_mult: Multiplier) -> list[Parameter]:
    """Return a row-major parameter for each array, named by its index."""
    lr_mults = _broadcast_multiplier("lr_mult", lr_mult, len(weights))
    decay_mults = _broadcast_multiplier("decay_mult", decay_mult, len(weights))
    parameters = []
    for index, array in enumerate(weights):
        param = Param(array.shape, matrix=array.ndim > 1, order=tuple(range(array.ndim)))
        options = ParamOptions(lr_mult=lr_mults[index], decay_mult=decay_mults[index])
        parameters.append(Parameter(str(index), param, options, 1, 1))
    return parameters


def _broadcast_multiplier(name: str, multiplier: Multiplier, count: int) -> list[float]:
    if np.shape(multiplier) not in ((), (1,), (count,)):
        raise InputError(f"{name} should be one number, or {count}, but has shape {np.shape(multiplier)}")
    return list(np.broadcast_to(multiplier, count).tolist())
