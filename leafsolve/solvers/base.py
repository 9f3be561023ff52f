"""The `ISolver` base class."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property, wraps
from typing import Any, Protocol

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, OptionError, is_built_in, wrap_plugin_errors
from leafsolve.base.files import PathLike
from leafsolve.base.tensor_files import read_tensors, write_tensors
from leafsolve.config import Registered
from leafsolve.config.types import NonNegativeFloat, PositiveInt
from leafsolve.ops import Backend, Op
from leafsolve.params import DeviceArray, ParameterStore
from leafsolve.solvers.attributes import AttributeState
from leafsolve.solvers.backups import WeightBackups
from leafsolve.solvers.history import SolverState
from leafsolve.solvers.schedules import Fixed, Plateau, Policy
from leafsolve.solvers.update import Update
from leafsolve.solvers.variants import TraceVariants

# The keys of `ISolver.state` that are not history.
PLATEAU_LOSSES_KEY = "lr_policy.losses"
PLATEAU_RESTARTS_KEY = "lr_policy.restarts"
ATTRIBUTES_KEY = "attributes"


class Trainable(Protocol):
    """What a solver trains: a `Net`, or the arrays of a `Stepper`."""

    table: ParameterStore

    def get_objective(self) -> Callable[[], float]:
        """Return a function that computes the loss at the current weights, and writes its gradients to `table`."""


class ISolver(Registered, family="solver"):
    """Updates the weights of a net from its gradients."""

    base_lr: NonNegativeFloat = 0.01
    lr_policy: Policy = Fixed()
    iter_size: PositiveInt = 1

    _table: ParameterStore | None = None
    _option_changes = 0

    def __init_subclass__(cls, abstract: bool = False) -> None:
        """Wrap a plug-in's `compute_update`, so that it resets the gradients as the built-in ones do."""
        super().__init_subclass__(abstract=abstract)
        if not is_built_in(cls) and (plugin_method := vars(cls).get("compute_update")):

            @wraps(plugin_method)
            def compute_update(self: ISolver, net: Trainable, *args: Any, **kwargs: Any) -> None:
                _ = self._attribute_state  # records the attributes before the first update changes them
                with net.table.update_scope():
                    plugin_method(self, net, *args, **kwargs)

            cls.compute_update = compute_update  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("lr", "learning_rate") and name not in self.get_fields():
            raise OptionError(f"a solver has no '{name}': set base_lr")
        super().__setattr__(name, value)
        if name in self.get_fields() and name not in ISolver.get_fields():  # it may be a constant in a traced kernel
            self.validate_options()
            self._option_changes += 1

    def init(self, net: Trainable) -> None:
        """Prepare to train `net`, with zero-filled history."""
        self.lr_policy.require_resolved_lengths()
        self._table = net.table
        self._solver_state = SolverState(net.table)
        self._objective_function = net.get_objective()
        self._weight_backups = WeightBackups(self._solver_state)
        vars(self).pop("_attribute_state", None)

    def compute_update(self, net: Trainable, iteration: int) -> None:
        """Apply update number `iteration`, counting from 0, to the weights of `net`, and reset its gradients."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_update(net, iteration)")

    def rate(self, iteration: int) -> float:
        """Return the learning rate of update number `iteration`, including warm-up."""
        policy = self.lr_policy
        return policy.rate(self.base_lr, iteration) * min(1, (iteration + 1) / max(policy.warmup, 1))

    @property
    def table(self) -> ParameterStore:
        """The parameters of the net that `init` was called with."""
        if self._table is None:
            raise InputError("call solver.init(net) first")
        return self._table

    @property
    def backend(self) -> Backend:
        return self.table.backend

    @property
    def history(self) -> list[DeviceArray]:
        """For each history name in turn, a tensor for each trained parameter that has it."""
        _ = self.table  # raises before `init`
        return list(self._solver_state.arrays.values())

    @property
    def revision(self) -> int:
        """A counter that increases whenever an option that may be traced changes."""
        return sum(solver._option_changes for solver in self.list_solvers())

    def list_solvers(self) -> list["ISolver"]:
        """Return this solver and, recursively, those that it wraps or mixes."""
        return [self]

    def get_checked_table(self, net: Trainable) -> ParameterStore:
        """Return `table`, or raise `InputError` if it is not that of `net`."""
        if net.table is not self.table:
            raise InputError("this solver was initialized for another net: call solver.init(net)")
        return self.table

    def get_runtime_scalars(self, iteration: int, passes: int) -> dict[str, Any]:
        """Return the values of the run-time scalars that a traced update reads."""
        return {"t": iteration + 1, "rate": self.rate(iteration), "passes": passes}

    def compile(self, formula: Callable[[Update], object]) -> "TracedUpdate":
        """Return a function of the iteration that performs, on the device, what `formula` assigns to its `Update`.

        Call this in `init`, since it allocates the history that `formula` uses.
        """

        def trace_formula() -> list[Op]:
            update = Update(self._solver_state)
            formula(update)
            return update.emit_ops()

        return TracedUpdate(self, trace_formula)

    def reevaluate(self) -> float:
        """Return the loss of this update's batches at the current weights, and replace the gradients with its own.

        Random layers repeat their samples, and running statistics do not change.
        """
        with self._weight_backups.preserve_statistics():
            return self._objective_function()

    def set_objective(self, objective: Callable[[], float]) -> None:
        """Make this solver and its inner solvers minimize `objective` in place of the net's loss."""
        for solver in self.list_solvers():
            solver._objective_function = objective

    def evaluated_weights(self) -> AbstractContextManager[None]:
        """Return a context within which the net has the weights to validate and save."""
        return self._weight_backups.use_evaluated_weights()

    def state(self) -> dict[str, Array]:
        """Return everything that is needed to resume the solver, as arrays by name."""
        arrays = {array.name: array.numpy() for array in self.history}
        if isinstance(self.lr_policy, Plateau):
            arrays[PLATEAU_LOSSES_KEY] = np.array(self.lr_policy.losses, float)
            arrays[PLATEAU_RESTARTS_KEY] = np.array(self.lr_policy.restarts, int)
        if self._is_plugin_method("compute_update"):
            arrays[ATTRIBUTES_KEY] = self._attribute_state.serialize()
        return arrays

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restore a result of `state()`. Raises `InputError` if it belongs to another solver type or net."""
        self._validate_state(state)
        for array in self.history:
            array.assign(state[array.name])
        if isinstance(self.lr_policy, Plateau):
            self.lr_policy.replay_losses(state.get(PLATEAU_LOSSES_KEY, []), state.get(PLATEAU_RESTARTS_KEY, []))
        if ATTRIBUTES_KEY in state:
            self._attribute_state.restore(state[ATTRIBUTES_KEY])

    def load_partial_state(self, state: Mapping[str, Array]) -> None:
        """Restore a `state` saved with other options: missing history stays zero, and extra history is ignored."""
        current_state = self.state()
        if not self._is_plugin_method("state"):
            state = {name: array for name, array in state.items() if name in current_state}
        self.load_state({**current_state, **state})

    def save(self, path: PathLike) -> None:
        """Write `state()` to the safetensors file `path`."""
        write_tensors(path, self.state(), {})

    def load(self, path: PathLike) -> None:
        """Restore the state that `save` wrote to `path`."""
        state, _ = read_tensors(path)
        try:
            self.load_state(state)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def _validate_state(self, state: Mapping[str, Any]) -> None:
        prefix = "the state is of another solver or net"
        for array in self.history:
            if array.name not in state:
                raise InputError(f"{prefix}: {array.name} is missing")
            if (shape := np.shape(state[array.name])) != array.shape:
                raise InputError(f"{prefix}: {array.name} has shape {shape}, expected {array.shape}")
        if self._is_plugin_method("state"):  # it may add any key
            return
        expected_keys = {*self._solver_state.arrays, PLATEAU_LOSSES_KEY, PLATEAU_RESTARTS_KEY, ATTRIBUTES_KEY}
        for key in state:
            if key not in expected_keys and not self._solver_state.is_unused_history(key):
                raise InputError(f"{prefix}: {key} is unexpected")

    def _is_plugin_method(self, name: str) -> bool:
        return not is_built_in(getattr(type(self), name))

    @cached_property
    def _attribute_state(self) -> AttributeState:
        return AttributeState(self, strict=not self._is_plugin_method("state"))


class TracedUpdate:
    """Runs the ops that `trace` returns, and traces them again whenever the options of `solver` change."""

    def __init__(self, solver: ISolver, trace: Callable[[], list[Op]]) -> None:
        self.solver = solver
        self._trace = trace
        self._retrace_variants()  # allocates the history

    @property
    def variants(self) -> TraceVariants:
        """The variants for the solver's current options."""
        if self._revision != self.solver.revision:
            self._retrace_variants()
        return self._variants

    def _retrace_variants(self) -> None:
        solver = self.solver
        trace = self._trace if solver.table.trained else list  # no ops if every parameter is frozen
        with wrap_plugin_errors(f"solver {type(solver).__name__}", type(solver)):
            self._variants = TraceVariants(trace, solver._solver_state, solver.backend)
        self._revision = solver.revision

    def __call__(self, iteration: int) -> None:
        table = self.solver.table
        variants = self.variants
        if table.gradients in variants.root_tensors:
            table.materialize_gradients()
        variants(**self.solver.get_runtime_scalars(iteration, max(table.passes, 1)))
