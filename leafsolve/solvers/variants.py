"""Supports `if update.t % 10 == 0:` in a rule, by tracing it once for each combination of branch outcomes."""

from collections.abc import Callable, Mapping
from typing import Any

from leafsolve.ops import Backend, Expr, Op, Program
from leafsolve.ops.expr import branch_resolver, compile_host_function
from leafsolve.solvers.history import SolverState

MAX_VARIANTS = 32
MAX_RETRACES = 32  # until the shapes of the history stop growing


class TraceVariant:
    """The ops of one trace, whose first conditions have `forced_outcomes` and whose others are true."""

    def __init__(self, trace: Callable[[], list[Op]], forced_outcomes: list[bool]) -> None:
        self.outcomes: dict[Expr, bool] = {}
        self.program: Program | None = None

        def resolve_branch(condition: Expr) -> bool:
            if condition.op == "constant":
                return bool(condition.data)
            index = len(self.outcomes)
            return self.outcomes.setdefault(condition, forced_outcomes[index] if index < len(forced_outcomes) else True)

        token = branch_resolver.set(resolve_branch)
        try:
            self.ops = trace()
        finally:
            branch_resolver.reset(token)
        self._guards = [(compile_host_function(condition), outcome) for condition, outcome in self.outcomes.items()]

    def matches_scalars(self, scalars: Mapping[str, Any]) -> bool:
        """Return whether every condition has this variant's outcome for the run-time `scalars`."""
        return all(bool(evaluate(scalars)) == outcome for evaluate, outcome in self._guards)


class TraceVariants:
    """All variants of `trace`. A call runs the matching one, compiling it on first use."""

    def __init__(self, trace: Callable[[], list[Op]], state: SolverState, backend: Backend) -> None:
        self.backend = backend
        self.variants = _trace_until_shapes_converge(trace, state)
        self.ops = [op for variant in self.variants for op in variant.ops]
        self.root_tensors = {tensor.root for op in self.ops for tensor in (*op.inputs, *op.outputs)}

    def __call__(self, **scalars: Any) -> None:
        variant = next(variant for variant in self.variants if variant.matches_scalars(scalars))
        if variant.program is None:
            (variant.program,) = self.backend.compile(variant.ops)
        variant.program(**scalars)


def _trace_until_shapes_converge(trace: Callable[[], list[Op]], state: SolverState) -> list[TraceVariant]:
    """Trace all variants repeatedly, until none has used a history shape that was later enlarged."""
    for _ in range(MAX_RETRACES):
        previous_shapes = [array.shape for array in state.arrays.values()]
        state.has_provisional_shapes = False
        variants = _trace_variants(trace)
        if not state.has_provisional_shapes or previous_shapes == [array.shape for array in state.arrays.values()]:
            return variants
    raise ValueError(f"the shape of its history still grows after {MAX_RETRACES} traces")


def _trace_variants(trace: Callable[[], list[Op]]) -> list[TraceVariant]:
    """Explore the tree of branch outcomes depth first."""
    variants = []
    pending_outcomes: list[list[bool]] = [[]]
    while pending_outcomes:
        forced_outcomes = pending_outcomes.pop()
        variant = TraceVariant(trace, forced_outcomes)
        variants.append(variant)
        outcomes = list(variant.outcomes.values())
        pending_outcomes += [[*outcomes[:index], False] for index in range(len(forced_outcomes), len(outcomes))]
        if len(variants) + len(pending_outcomes) > MAX_VARIANTS:
            raise ValueError(f"its conditions on update.t have over {MAX_VARIANTS} combinations: use np.where for some")
    return variants
