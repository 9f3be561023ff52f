"""`Mixed`: a different solver for each group of parameters."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from leafsolve.base.errors import OptionError, config_path_context, format_suggestion
from leafsolve.config.types import NonNegativeFloat
from leafsolve.ops import Expr, runtime_scalar
from leafsolve.params import Parameter
from leafsolve.solvers.base import ISolver, Trainable
from leafsolve.solvers.schedules import Fixed
from leafsolve.solvers.sgd import PartSteps, SGDSolver
from leafsolve.solvers.update import Update
from leafsolve.solvers.wrappers import require_traced_rule


class Mixed(SGDSolver):
    """Updates each parameter with the first of `solvers` whose key matches: a layer, a pattern, `matrices` or `rest`.

    Its own stages run before theirs, and its learning rate multiplies their `base_lr`.
    """

    base_lr: NonNegativeFloat = 1.0
    solvers: dict[str, ISolver]

    def validate_options(self) -> None:
        for group, solver in self.solvers.items():
            require_traced_rule(solver, "solvers", group)
            if solver.iter_size != 1 or solver.lr_policy.to_config() != Fixed().to_config():
                raise OptionError("lr_policy and iter_size belong on Mixed, whose solvers share them", "solvers", group)

    def list_solvers(self) -> list[ISolver]:
        return [self, *(inner for solver in self.solvers.values() for inner in solver.list_solvers())]

    def init(self, net: Trainable) -> None:
        remaining = net.table.parameters
        for group, solver in self.solvers.items():
            if group != "rest" and not any(_matches_group(parameter, group) for parameter in remaining):
                hint = format_suggestion(group, ["matrices", "rest", *(parameter.name for parameter in remaining)])
                raise OptionError(f"no unassigned tensor matches '{group}' {hint}", "solvers", group)
            remaining = [parameter for parameter in remaining if not _matches_group(parameter, group)]
            with config_path_context("solvers", group):
                require_traced_rule(solver).init_as_inner(net)
        super().init(net)

    def trace_steps(self, gradient: Expr, update: Update) -> PartSteps:
        gradient = self.regularize(self.clip(gradient, update), update)
        for solver, parameters in self._partition_parameters(update.parameters):
            part = update.create_part(parameters)
            part.set_rates(update.rate * runtime_scalar(partial(_get_base_lr, solver)), solver.weight_decay)
            yield from solver.trace_steps(part.convert_from_parent(gradient), part)

    def _partition_parameters(self, parameters: Sequence[Parameter]) -> Iterator[tuple[SGDSolver, list[Parameter]]]:
        """Yield each solver that matches any of `parameters`, with those that it updates."""
        for group, solver in self.solvers.items():
            if matches := [parameter for parameter in parameters if _matches_group(parameter, group)]:
                yield require_traced_rule(solver), matches
                parameters = [parameter for parameter in parameters if parameter not in matches]
        if parameters:
            raise OptionError(f"no solver matches {parameters[0].name}: add one under the key rest", "solvers")


def _matches_group(parameter: Parameter, group: str) -> bool:
    if group == "rest":
        return True
    if group == "matrices":
        return parameter.is_matrix
    return parameter.name == group or parameter.name.startswith(f"{group}.") or fnmatchcase(parameter.name, group)


def _get_base_lr(solver: ISolver, scalars: Any) -> float:
    """Read `base_lr` at run time, so that changing it needs no new trace."""
    return solver.base_lr
