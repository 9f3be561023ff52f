"""`SGDSolver` and its abstract subclasses: the stages that all gradient rules share, traced into one kernel."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from leafsolve.base.errors import InputError, is_built_in
from leafsolve.config.types import CaseInsensitive, NonNegativeFloat, PositiveFloat
from leafsolve.layers.determinism import require_deterministic_trace
from leafsolve.ops import Expr, Op, Value, clip, minimum, sign
from leafsolve.params import Parameter
from leafsolve.solvers.base import ISolver, TracedUpdate, Trainable
from leafsolve.solvers.tensor_update import TensorUpdate
from leafsolve.solvers.update import BaseUpdate, Update

Regularization = Annotated[Literal["l2", "l1", "decoupled"], CaseInsensitive]
PartSteps = Iterator[tuple[BaseUpdate, Any, Any]]  # for each part of an update: (part, gradient, step to subtract)


class SGDSolver(ISolver, abstract=True):
    """The base of elementwise rules, which define `compute_update_value(gradient, update)`."""

    weight_decay: NonNegativeFloat = 0.0
    regularization: Regularization = "l2"
    clip_gradients: PositiveFloat | None = None
    clip_value: PositiveFloat | None = None

    _is_inner = False  # whether an outer solver traces this one's rule

    def normalize(self, gradient: Expr, update: Update) -> Expr:
        """Return the mean gradient, given its sum over the backward passes."""
        return gradient * (1 / update.passes)

    def clip(self, gradient: Expr, update: Update) -> Expr:
        """Return `gradient` scaled to a global norm of at most `clip_gradients`, then clamped to ±`clip_value`."""
        if self.clip_gradients:
            gradient = gradient * minimum(self.clip_gradients / update.total_norm(gradient), 1)
        return clip(gradient, -self.clip_value, self.clip_value) if self.clip_value else gradient

    def regularize(self, gradient: Expr, update: Update) -> Any:
        """Return `gradient` plus the L1 or L2 term, or apply decoupled decay to `update.weight`."""
        if self.regularization == "decoupled":
            self.decay_weight(update)
            return gradient
        return gradient + update.decay * (sign(update.weight) if self.regularization == "l1" else update.weight)

    def decay_weight(self, update: Update) -> None:
        """Apply decoupled decay: w ← (1 − ηλ)w."""
        update.weight = update.weight * (1 - update.lr * update.decay)

    def compute_update_value(self, gradient: Expr, update: Update) -> Value:
        """Return the amount to subtract from one weight, given its normalized, clipped and regularized `gradient`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_update_value(gradient, update)")

    def trace_steps(self, gradient: Expr, update: Update) -> PartSteps:
        """Apply clipping, regularization and the rule to the normalized `gradient`."""
        gradient = self.regularize(self.clip(gradient, update), update)
        yield update, gradient, self.compute_update_value(gradient, update)

    def trace_update(self, apply: bool = True) -> list[Op]:
        """Return the ops of one update. Unless `apply`, they write the step to the gradients, not the weights."""
        update = Update(self._solver_state)
        update.set_rates(update.rate, self.weight_decay)
        for part, _, step in self.trace_steps(self.normalize(update.gradient_sum, update), update):
            part.step = step
        return update.emit_ops(apply)

    def init(self, net: Trainable) -> None:
        super().init(net)
        if self._is_inner:
            return
        self._traced_updates = {True: TracedUpdate(self, self.trace_update)}  # by the value of `apply`
        subject = f"{self.defined_at}: solver {type(self).__name__}"
        if unassigned_names := self._solver_state.read_names - self._solver_state.assigned_names:
            raise InputError(f"{subject}: history.{min(unassigned_names)} is read but never assigned")
        if not all(is_built_in(type(solver)) for solver in self.list_solvers()):
            require_deterministic_trace(
                lambda: TracedUpdate(self, self.trace_update).variants.ops,
                subject,
                "for noise, define compute_update and draw from a generator on self",
            )

    def init_as_inner(self, net: Trainable) -> None:
        """Initialize without tracing, for an outer solver that calls `trace_steps`."""
        self._is_inner = True
        try:
            self.init(net)
        finally:
            self._is_inner = False

    @property
    def is_fully_traced(self) -> bool:
        """Whether `trace_update` describes the whole update, because no subclass overrides `compute_update`."""
        return type(self).compute_update is SGDSolver.compute_update

    @property
    def static_ops(self) -> list[Op] | None:
        """The update's ops if they are the same at every step, so that they can be fused with the backward pass."""
        variants = self._traced_updates[True].variants
        return variants.ops if len(variants.variants) == 1 and self.is_fully_traced else None

    def compute_update(self, net: Trainable, iteration: int, apply: bool = True) -> None:
        table = self.get_checked_table(net)
        table.require_gradients()
        if apply not in self._traced_updates:
            self._traced_updates[apply] = TracedUpdate(self, partial(self.trace_update, apply))
        self._traced_updates[apply](iteration)
        table.discard_gradients()


class OwnDecay(SGDSolver, abstract=True):
    """The base of rules that apply decoupled decay themselves."""

    def decay_weight(self, update: Update) -> None:
        pass

    def decoupled(self, update: BaseUpdate) -> Any:
        """Return λ for decoupled decay, or 0 if the gradient already includes the decay."""
        return update.decay if self.regularization == "decoupled" else 0.0


class TensorSolver(SGDSolver, abstract=True):
    """The base of whole-tensor rules, which define `compute_tensor_value(gradient, update)`."""

    def takes(self, tensor: Parameter) -> bool:
        """Return whether `tensor` is updated by `compute_tensor_value` rather than by `compute_update_value`."""
        return True

    def compute_tensor_value(self, gradient: Any, update: TensorUpdate) -> Any:
        """Return the array to subtract from `update.tensor`, given its `gradient` as a traced array."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_tensor_value(gradient, update)")

    def trace_steps(self, gradient: Expr, update: Update) -> PartSteps:
        gradient = self.regularize(self.clip(gradient, update), update)
        for parameter in filter(self.takes, update.parameters):
            tensor_update = update.add_part(TensorUpdate(update, parameter))
            tensor_gradient = tensor_update.convert_from_parent(gradient)
            yield tensor_update, tensor_gradient, self.compute_tensor_value(tensor_gradient, tensor_update)
        if remaining_parameters := [parameter for parameter in update.parameters if not self.takes(parameter)]:
            part = update.create_part(remaining_parameters)
            part_gradient = part.convert_from_parent(gradient)
            yield part, part_gradient, self.compute_update_value(part_gradient, part)
