"""L-BFGS. The vectors stay on the device, and the host reads only their dot products."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.config.types import CaseInsensitive, NonNegativeFloat, PositiveInt
from leafsolve.ops import Expr, Index, Op, Tensor, runtime_scalar, sqrt, sum_over
from leafsolve.solvers.base import ISolver, Trainable
from leafsolve.solvers.history import SolverState
from leafsolve.solvers.line_search import SearchPoint, search_strong_wolfe
from leafsolve.solvers.update import Update

# The slots of `VectorStore`. Curvature pair k has its step s in FIRST_PAIR + 2k, and its gradient change y in the next.
START_WEIGHTS, START_GRADIENT, TRIAL_GRADIENT, DIRECTION, FIRST_PAIR = range(5)

MAX_HISTORY_SIZE = 1000
MIN_CURVATURE = 1e-10  # a pair with a smaller s·y is discarded


class VectorStore:
    """Vectors laid out like the weights, and programs that take their slots as run-time scalars.

    Gradients and directions are in the coordinates w / √lr_mult, so `lr_mult` scales the initial inverse Hessian.
    """

    def __init__(self, state: SolverState, pair_capacity: int) -> None:
        self._table = table = state.table
        self._slot_count = FIRST_PAIR + 2 * pair_capacity
        self._vectors = table.create_flat_tensor(copies=self._slot_count)
        self._results = Tensor.row_major((2,), persistent=True)
        for index in range(2 * pair_capacity):
            for parameter in table.trained:
                offset = (FIRST_PAIR + index) * table.data.size + parameter.data.offset
                name = f"{'sy'[index % 2]}{index // 2}"
                state.register_array(parameter, name, parameter.get_subtensor(self._vectors, offset))
        self._update = Update(state)
        self._update.set_rates(self._update.rate, 1.0)
        (
            self._store_gradient,
            self.store_weights,  # target ← weights
            self.move_weights,  # weights ← x + b·y
            self.combine_vectors,  # target ← a·x + b·y
            self._compute_dot,
            *self.two_loop_programs,
        ) = table.backend.compile(*self._trace_vector_ops(), *self._trace_two_loop_ops())

    def store_gradient(self, target: int, weight_decay: float) -> tuple[float, float]:
        """Store the regularized gradient in the slot `target`. Return the L2 penalty and the gradient's L1 norm."""
        self._store_gradient(target=target, decay=weight_decay, passes=max(self._table.passes, 1))
        penalty, gradient_norm = self._table.backend.read(self._results)
        return float(penalty), float(gradient_norm)

    def compute_dot(self, x: int, y: int) -> float:
        """Return the dot product of the slots `x` and `y`."""
        self._compute_dot(x=x, y=y)
        return float(self._table.backend.read(self._results)[0])

    def _load_vector(self, scalar_name: str) -> Expr:
        block, lane = self._update.table_index
        return self._vectors[Index.of(runtime_scalar(scalar_name)) * self._table.block_count + block, lane]

    def _trace_vector_ops(self) -> list[list[Op]]:
        update = self._update
        graph, indices, weight = update.graph, update.table_index, update.weight
        target, x, y = map(self._load_vector, ("target", "x", "y"))
        a, b = runtime_scalar("a"), runtime_scalar("b")
        scale = sqrt(update.per_tensor(lambda parameter: parameter.lr_mult))
        decay = update.decay * runtime_scalar("decay")
        gradient = scale * (update.gradient + decay * weight)

        graph.store(indices, (target, gradient))
        penalty = sum_over(indices, decay * weight**2) / 2
        graph.store([], (self._results[0], penalty), (self._results[1], sum_over(indices, abs(gradient))))
        phases = [graph.take_ops()]
        for store in ((target, weight), (weight, x + b * scale * y), (target, a * x + b * y)):
            graph.store(indices, store)
            phases.append(graph.take_ops())
        graph.store([], (self._results[0], sum_over(indices, x * y)))
        return [*phases, graph.take_ops()]

    def _trace_two_loop_ops(self) -> list[list[Op]]:
        """Trace the first loop's body, the initial scaling and the second loop's body, for the slots `s` and `y`."""
        graph, indices = self._update.graph, self._update.table_index
        s, y, direction = map(self._load_vector, ("s", "y", "target"))
        alpha = Tensor.row_major([self._slot_count], persistent=True)[runtime_scalar("s")]
        ratio = Tensor((1,))[0]
        phases = []
        for coefficient, numerator, denominator, new_direction in (
            (alpha, s * direction, s * y, direction - alpha * y),
            (ratio, s * y, y * y, direction * ratio),
            (ratio, y * direction, s * y, direction + (alpha - ratio) * s),
        ):
            graph.store([], (coefficient, sum_over(indices, numerator) / sum_over(indices, denominator)))
            graph.store(indices, (direction, new_direction))
            phases.append(graph.take_ops())
        return phases


class LBFGS(ISolver):
    """A quasi-Newton step from the last `history_size` steps and gradient changes (Liu and Nocedal, 1989).

    Each update runs a line search on its own batches, starting at the learning rate. `weight_decay` adds λ‖w‖² / 2
    to the loss, and `lr_mult` scales the initial inverse Hessian.
    """

    base_lr: NonNegativeFloat = 1.0
    history_size: Annotated[PositiveInt, Field(le=MAX_HISTORY_SIZE)] = 10
    weight_decay: NonNegativeFloat = 0.0
    line_search: Annotated[Literal["strong_wolfe", "none"], CaseInsensitive] = "strong_wolfe"
    max_evaluations: PositiveInt = 25

    def init(self, net: Trainable) -> None:
        super().init(net)
        if not self.table.trained:
            raise InputError("LBFGS has nothing to train: every weight is frozen")
        self._pair_count = 0  # including pairs that the ring buffer has overwritten
        self._pair_capacity = self.history_size
        self._vectors = VectorStore(self._solver_state, self._pair_capacity)

    def compute_update(self, net: Trainable, iteration: int) -> None:
        table = self.get_checked_table(net)
        loss, gradient_norm = self._evaluate_objective(START_GRADIENT)
        self._vectors.store_weights(target=START_WEIGHTS)
        self._compute_direction()
        start = end = SearchPoint(0.0, loss, self._vectors.compute_dot(START_GRADIENT, DIRECTION))
        if start.slope < 0:
            initial_step = self.rate(iteration) * (1 if self._pair_count else min(1, 1 / gradient_norm))
            if initial_step:
                end = self._run_line_search(start, initial_step)
        if end is start:  # the direction did not reduce the loss, so the next update follows the gradient
            self._pair_count = 0
        else:
            self._store_pair(end.step)
        table.discard_gradients()

    def state(self) -> dict[str, Array]:
        return super().state() | {"pairs": np.array([self._pair_count, self._pair_capacity])}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state({name: array for name, array in state.items() if name != "pairs"})
        pair_count, pair_capacity = state["pairs"]
        self._pair_count = int(pair_count) if pair_capacity == self._pair_capacity else 0

    def _evaluate_objective(self, gradient_slot: int) -> tuple[float, float]:
        """Store the gradient at the current weights, and return the regularized loss and the gradient's L1 norm."""
        loss = self._objective_function()
        penalty, gradient_norm = self._vectors.store_gradient(gradient_slot, self.weight_decay)
        return loss + penalty, gradient_norm

    def _get_pair_slot(self, pair_index: int) -> int:
        return FIRST_PAIR + 2 * (pair_index % self._pair_capacity)

    def _compute_direction(self) -> None:
        """Compute DIRECTION by the two-loop recursion."""
        self._vectors.combine_vectors(target=DIRECTION, a=-1, x=START_GRADIENT, b=0, y=START_GRADIENT)
        slots = [self._get_pair_slot(index) for index in range(self._pair_count)[-self._pair_capacity :]]
        for program, loop_slots in zip(self._vectors.two_loop_programs, (slots[::-1], slots[-1:], slots), strict=True):
            for slot in loop_slots:
                program(target=DIRECTION, s=slot, y=slot + 1)

    def _run_line_search(self, start: SearchPoint, initial_step: float) -> SearchPoint:
        """Return the accepted point along DIRECTION, leaving the weights and TRIAL_GRADIENT at that point."""
        points = []

        def evaluate_step(step: float) -> SearchPoint:
            self._vectors.move_weights(x=START_WEIGHTS, b=step, y=DIRECTION)
            loss, _ = self._evaluate_objective(TRIAL_GRADIENT)
            points.append(SearchPoint(step, loss, self._vectors.compute_dot(TRIAL_GRADIENT, DIRECTION)))
            return points[-1]

        if self.line_search == "none":
            return evaluate_step(initial_step)
        end = search_strong_wolfe(evaluate_step, start, initial_step, self.max_evaluations)
        if end is not points[-1]:
            evaluate_step(end.step)
        return end

    def _store_pair(self, step: float) -> None:
        """Append the accepted step and its gradient change, if their curvature is positive."""
        vectors = self._vectors
        vectors.combine_vectors(target=TRIAL_GRADIENT, a=1, x=TRIAL_GRADIENT, b=-1, y=START_GRADIENT)
        if MIN_CURVATURE < step * vectors.compute_dot(DIRECTION, TRIAL_GRADIENT) < math.inf:
            slot = self._get_pair_slot(self._pair_count)
            vectors.combine_vectors(target=slot, a=step, x=DIRECTION, b=0, y=DIRECTION)
            vectors.combine_vectors(target=slot + 1, a=1, x=TRIAL_GRADIENT, b=0, y=TRIAL_GRADIENT)
            self._pair_count += 1
