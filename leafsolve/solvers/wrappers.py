"""Solvers that wrap another solver."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError, config_path_context
from leafsolve.config.types import PositiveFloat, PositiveInt, UnitInterval
from leafsolve.ops import Expr, maximum, sign
from leafsolve.solvers.base import ISolver, Trainable
from leafsolve.solvers.sgd import PartSteps, SGDSolver
from leafsolve.solvers.update import Update

INNER_PREFIX = "solver/"  # of the keys of the inner solver's state


class Wrapper(ISolver, abstract=True):
    """Initializes, saves and resumes its inner `solver`, with which it shares `base_lr`, `lr_policy`, `iter_size`."""

    solver: ISolver

    delegated_options: ClassVar[tuple[str, ...]] = tuple(ISolver.get_fields())

    def __init__(self, /, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for name in self.delegated_options:
            value = vars(self).pop(name)
            if name in options:
                setattr(self.solver, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self.delegated_options:
            return getattr(self.solver, name)
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.delegated_options:
            setattr(self.solver, name, value)
        else:
            super().__setattr__(name, value)

    def to_config(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_config().items() if name not in self.delegated_options}

    def list_solvers(self) -> list[ISolver]:
        return [self, *self.solver.list_solvers()]

    def init(self, net: Trainable) -> None:
        with config_path_context("solver"):
            self.solver.init(net)
        super().init(net)

    def rate(self, iteration: int) -> float:
        return self.solver.rate(iteration)

    @contextmanager
    def evaluated_weights(self) -> Iterator[None]:
        with self.solver.evaluated_weights(), super().evaluated_weights():
            yield

    def state(self) -> dict[str, Array]:
        return super().state() | {INNER_PREFIX + key: array for key, array in self.solver.state().items()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        inner_state = {key.removeprefix(INNER_PREFIX): state[key] for key in state if key.startswith(INNER_PREFIX)}
        self.solver.load_state(inner_state)
        super().load_state({key: array for key, array in state.items() if not key.startswith(INNER_PREFIX)})


class Lookahead(Wrapper):
    """After every `k` updates, w ← slow + α(w − slow), where slow is w before those updates (Zhang et al., 2019)."""

    k: PositiveInt = 5
    alpha: UnitInterval = 0.5

    def init(self, net: Trainable) -> None:
        super().init(net)
        self._save_slow_weights = self.compile(self._trace_save)
        self._interpolate_weights = self.compile(self._trace_interpolation)

    def _trace_save(self, update: Update) -> None:
        update.history.slow = update.weight
        update.history.is_marked = 1  # 0 for a parameter that was unfrozen since, and so has no slow weight

    def _trace_interpolation(self, update: Update) -> None:
        update.weight += update.history.is_marked * (1 - self.alpha) * (update.history.slow - update.weight)

    def compute_update(self, net: Trainable, iteration: int) -> None:
        if iteration % self.k == 0:
            self._save_slow_weights(iteration)
        self.solver.compute_update(net, iteration)
        if (iteration + 1) % self.k == 0:
            self._interpolate_weights(iteration)


class SAM(Wrapper):
    """Sharpness-aware minimization: `solver` receives the gradient at w + ρg / ‖g‖ (Foret et al., 2021)."""

    rho: PositiveFloat = 0.05

    def init(self, net: Trainable) -> None:
        super().init(net)
        self._perturb_weights = self.compile(self._trace_perturbation)
        self._restore_weights = self.compile(self._trace_restore)
        self.solver.set_objective(self._evaluate_objective)

    def _trace_perturbation(self, update: Update) -> None:
        update.history.start = update.weight
        update.weight += self.rho / (update.total_norm(update.gradient) + 1e-12) * update.gradient

    def _trace_restore(self, update: Update) -> None:
        update.weight = update.history.start

    def _evaluate_perturbed(self) -> float:
        """Replace the gradients with those at the perturbed weights, and return the loss there."""
        self._perturb_weights(0)
        loss = self.reevaluate()
        self._restore_weights(0)
        return loss

    def _evaluate_objective(self) -> float:
        """Evaluate the sharpness-aware loss at new weights, for an inner solver that runs a line search."""
        self.reevaluate()
        return self._evaluate_perturbed()

    def compute_update(self, net: Trainable, iteration: int) -> None:
        self.get_checked_table(net).require_gradients()
        self._evaluate_perturbed()
        self.solver.compute_update(net, iteration)


def require_traced_rule(solver: ISolver, *path: str) -> SGDSolver:
    """Return `solver`, or raise an `OptionError` at `path` unless another solver can trace its whole update."""
    if not (isinstance(solver, SGDSolver) and solver.is_fully_traced):
        raise OptionError(
            f"{type(solver).__name__} is not a traced rule, so it cannot be inside this solver, only wrap it", *path
        )
    return solver


class Cautious(Wrapper, SGDSolver):
    """Masks the elements of the step whose sign differs from the gradient's, and rescales (Liang et al., 2024)."""

    delegated_options = tuple(SGDSolver.get_fields())

    def validate_options(self) -> None:
        require_traced_rule(self.solver, "solver")

    @property
    def rule(self) -> SGDSolver:
        return require_traced_rule(self.solver, "solver")

    def init(self, net: Trainable) -> None:
        self.rule.init_as_inner(net)
        SGDSolver.init(self, net)

    def normalize(self, gradient: Expr, update: Update) -> Expr:
        return self.rule.normalize(gradient, update)

    def trace_steps(self, gradient: Expr, update: Update) -> PartSteps:
        for part, part_gradient, step in self.rule.trace_steps(gradient, update):
            mask = sign(step) * part_gradient > 0
            yield part, part_gradient, step * mask / maximum(part.mean(mask), 1e-3)
