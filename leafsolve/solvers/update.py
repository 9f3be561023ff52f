"""The `update` argument of an elementwise rule: traced values that represent any one element of the weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from leafsolve.ops import Expr, Graph, Index, Op, Tensor, Value, axis, runtime_scalar, sqrt, sum_over, to_expr, where
from leafsolve.ops.index import collect_axes
from leafsolve.ops.rewriting import reindex_expr
from leafsolve.params import BLOCK_SIZE, Parameter
from leafsolve.solvers.history import EVALUATION_OFFSET, History, SolverState

NORM_SCALE = 2.0**-80  # the square of any float32 times this does not overflow
MAX_UNSCALED_SQUARE_SUM = 1e30

Store = tuple[Expr, Expr]  # (target, value)
UpdateType = TypeVar("UpdateType", bound="BaseUpdate")


class BaseUpdate:
    """The traced inputs and results of one update of some of the weights."""

    t: Expr  # 1 in the first update
    rate: Expr  # the scheduled learning rate
    lr: Any  # `rate` times the parameter's lr_mult
    decay: Any  # weight_decay times the parameter's decay_mult
    passes: Expr  # the number of backward passes summed in the gradient
    weight: Any
    history: History

    def __init__(self, state: SolverState, graph: Graph) -> None:
        self.state = state
        self.table = state.table
        self.graph = graph
        self.t = runtime_scalar("t")
        self.rate = runtime_scalar("rate")
        self.passes = runtime_scalar("passes")
        self.step: Any = 0.0  # subtracted from `weight` at the end
        self._initial_weight: Any = None
        self._evaluated: Any = None
        self._inherited_stores: list[Store] = []  # history that the parent update's stages have assigned

    def of_step(self, function: Callable[[int], float]) -> Expr:
        """Return `function(t)`, which may be any Python code, as a scalar that the host computes at each update."""
        return runtime_scalar(lambda scalars: function(scalars["t"]))

    @property
    def evaluated(self) -> Any:
        """The weight that is validated and saved. It equals the trained weight unless a rule assigns it."""
        return self._initial_weight + self.history[EVALUATION_OFFSET] if self._evaluated is None else self._evaluated

    @evaluated.setter
    def evaluated(self, value: Any) -> None:
        self._evaluated = value

    def _compute_result(self, apply: bool) -> Any:
        """Return the new weight if `apply`, and otherwise the amount to subtract from the initial weight."""
        if self._evaluated is not None:
            self.history[EVALUATION_OFFSET] = self._evaluated - (self.weight - self.step)
        return self.weight - self.step if apply else self._initial_weight - self.weight + self.step

    def convert_from_parent(self, value: Expr) -> Any:
        """Return a `value` of the parent update, restricted to this update's parameters."""
        raise NotImplementedError

    def mean(self, x: Any) -> Any:
        """Return the mean of `x` over each parameter."""
        raise NotImplementedError

    def emit_ops(self, apply: bool = True) -> list[Op]:
        """Return the ops that store all assigned values. Unless `apply`, the step is written to the gradients."""
        raise NotImplementedError


class Update(BaseUpdate):
    """An elementwise update of `parameters`, by default all trained ones, which may be a part of a `parent` update.

    The axis `block` runs over the blocks of the parameters, concatenated, and `lane` over the elements of a block.
    """

    lane: Index

    def __init__(self, state: SolverState, parameters: Sequence[Parameter] = (), parent: Update | None = None) -> None:
        super().__init__(state, parent.graph if parent else Graph("update"))
        self.parameters = list(parameters or self.table.trained)
        self._parent = parent
        self._parts: list[BaseUpdate] = []
        self._block_counts = np.array([parameter.block_count for parameter in self.parameters])
        self._block_offsets = self._block_counts.cumsum() - self._block_counts
        self.first_blocks = dict(zip(self.parameters, self._block_offsets.tolist(), strict=True))
        self.block = axis(int(self._block_counts.sum()))
        self.lane = parent.lane if parent else axis(BLOCK_SIZE)

        table_blocks = {parameter: parameter.data.offset // BLOCK_SIZE for parameter in self.parameters}
        self.table_index = self._map_block_index(table_blocks), self.lane
        self.weight = self._initial_weight = self.table.data[self.table_index]
        self.gradient_sum = self.table.gradients[self.table_index]
        self.gradient = self._initial_gradient = self.gradient_sum / self.passes
        self.set_rates(self.rate, 0.0)
        self.history = History(state, self._load_history, lambda name, value: self._require_current_axes(value))
        self.scalars = History(state, self._load_scalar, self._convert_scalar)
        if parent:
            convert = self.convert_from_parent
            self.rate = convert(parent.rate)
            self.lr = convert(parent.lr)
            self.decay = convert(parent.decay)
            self.weight = convert(parent.weight)
            self._inherited_stores = [
                (convert(target), convert(value)) for target, value in parent.get_history_stores()
            ]

    def set_rates(self, rate: Expr, weight_decay: float) -> None:
        """Set `rate`, and derive `lr` and `decay` with each parameter's multipliers."""
        self.rate = rate
        self.lr = rate * self.per_tensor(lambda parameter: parameter.lr_mult)
        self.decay = self.per_tensor(lambda parameter: weight_decay * parameter.decay_mult)

    def per_tensor(self, function: Callable[[Parameter], float]) -> Expr:
        """Return `function(parameter)`, a constant for each parameter."""
        values = [float(function(parameter)) for parameter in self.parameters]
        if len(set(values)) == 1:
            return to_expr(values[0])
        return Tensor.constant(np.repeat(values, self._block_counts))[self.block]

    def sum(self, x: Value) -> Expr:
        """Return the sum of `x` over each parameter."""
        return self._broadcast_to_elements(self._reduce_each_parameter(to_expr, x))

    def mean(self, x: Value) -> Expr:
        return self.sum(x) * self.per_tensor(lambda parameter: 1 / parameter.data.size)

    def norm(self, x: Expr) -> Expr:
        """Return the L2 norm of `x` over each parameter."""
        return self._broadcast_to_elements(self.compute_tensor_norms(x))

    def compute_tensor_norms(self, x: Expr) -> Tensor:
        """Return a vector of the L2 norms of `x`, with one element per parameter."""
        return self._reduce_each_parameter(_compute_norm, *_compute_squares(x))

    def total_sum(self, x: Value) -> Expr:
        """Return the sum of `x` over all parameters."""
        return self._materialize_scalar(self._sum_elements(x))

    def total_mean(self, x: Value) -> Expr:
        """Return the mean of `x` over all parameters."""
        return self.total_sum(x) / sum(parameter.data.size for parameter in self.parameters)

    def total_norm(self, x: Expr) -> Expr:
        """Return the L2 norm of `x` over all parameters."""
        return self._materialize_scalar(_compute_norm(*map(self._sum_elements, _compute_squares(x))))

    def add_part(self, part: UpdateType) -> UpdateType:
        """Register and return `part`. An update that has parts leaves the storing of weights and history to them."""
        self._parts.append(part)
        return part

    def create_part(self, parameters: Sequence[Parameter]) -> Update:
        """Register and return an elementwise update of a subset of the parameters."""
        return self.add_part(Update(self.state, parameters, self))

    def convert_from_parent(self, value: Expr) -> Expr:
        assert self._parent
        return reindex_expr(to_expr(value), [self._parent.block], self._parent_block_index)

    def get_history_stores(self) -> list[Store]:
        """Return the stores of the history that this update and its parent have assigned."""
        return [*self._inherited_stores, *((self._load_history(name), value) for name, value in self.history)]

    def emit_ops(self, apply: bool = True) -> list[Op]:
        for part in self._parts:
            part.emit_ops(apply)
        if not self._parts:
            self._store_elements(apply)
        if scalar_stores := [(self._load_scalar(name), value) for name, value in self.scalars]:
            self.graph.store([], *scalar_stores)
        return self.graph.ops

    def _store_elements(self, apply: bool) -> None:
        """Store the result, an assigned gradient and the history in one op, omitting unchanged values."""
        result = self._require_current_axes(self._compute_result(apply))
        stores = [(self._initial_weight if apply else self.gradient_sum, result)]
        if self.gradient is not self._initial_gradient:
            stores.append((self.gradient_sum, self.gradient * self.passes))
        stores += self.get_history_stores()
        if stores := [(target, value) for target, value in stores if target is not value]:
            self.graph.store([self.block, self.lane], *stores)

    def _map_block_index(self, first_blocks: Mapping[Parameter, int]) -> Index:
        """Return the index of `block` in a layout where each parameter starts at its entry in `first_blocks`."""
        indices = np.concatenate(
            [first_blocks[parameter] + np.arange(parameter.block_count) for parameter in self.parameters]
        )
        is_contiguous = (np.diff(indices) == 1).all()
        return self.block + int(indices[0]) if is_contiguous else Index.of(Tensor.constant(indices)[self.block])

    @cached_property
    def _parent_block_index(self) -> Index:
        assert self._parent
        return self._map_block_index(self._parent.first_blocks)

    def _load_history(self, name: str) -> Expr:
        return self.state.get_flat_history(name, self.first_blocks)[self.block, self.lane]

    def _require_current_axes(self, value: Value) -> Expr:
        """Return `value` as an expression. Other axes than this update's indicate a value from an earlier trace."""
        expr = to_expr(value)
        if not expr.axes <= set(collect_axes([self.block, self.lane])):
            raise ValueError("a traced value outlived its update: keep state in update.history, not on self")
        return expr

    def _load_scalar(self, name: str) -> Expr:
        prefix = f"{self.parameters[0].name}." if self._parent else ""
        return self.state.get_scalar_history(f"{prefix}scalars.{name}")[0]

    def _convert_scalar(self, name: str, value: Value) -> Expr:
        if to_expr(value).axes:
            raise ValueError(f"scalars.{name} is one number for all weights: use update.total_sum or update.history")
        return self._materialize_scalar(value)

    def _materialize_scalar(self, value: Value) -> Expr:
        """Compute `value` in an op of its own, so that it is not recomputed for each element."""
        return self.graph.map((1,), lambda _: value)[0]

    @cached_property
    def _element_mask(self) -> Expr:
        """False in the padding of each parameter's last block."""
        lane_counts = np.full(self._block_counts.sum(), BLOCK_SIZE)
        last_blocks = self._block_counts.cumsum() - 1
        lane_counts[last_blocks] = [(parameter.data.size - 1) % BLOCK_SIZE + 1 for parameter in self.parameters]
        return self.lane < Tensor.constant(lane_counts)[self.block]

    def _sum_elements(self, x: Value) -> Expr:
        return sum_over([self.block, self.lane], where(self._element_mask, x, 0))

    def _reduce_each_parameter(self, combine: Callable[..., Expr], *terms: Value) -> Tensor:
        """Return a vector that holds, for each parameter, `combine` of the sums of `terms`."""
        lane_sums = (sum_over([self.lane], where(self._element_mask, term, 0)) for term in terms)
        block_sums = self.graph.tensors([self.block], *lane_sums)
        offsets = Tensor.constant(self._block_offsets)
        counts = Tensor.constant(self._block_counts)
        block = axis(int(self._block_counts.max()))

        def reduce_parameter(index: Index) -> Expr:
            position = Index.of(offsets[index]) + block
            return combine(*(sum_over([block], sums[position], counts[index]) for sums in block_sums))

        return self.graph.map(counts.shape, reduce_parameter)

    def _broadcast_to_elements(self, vector: Tensor) -> Expr:
        """Return the entry of `vector` that belongs to the current element's parameter."""
        indices = {parameter: index for index, parameter in enumerate(self.parameters)}
        return vector[self.per_tensor(indices.__getitem__)]


def average(previous: Any, value: Any, decay: Any) -> Any:
    """Return the exponential moving average `previous`, updated with `value`."""
    return decay * previous + (1 - decay) * value


def _compute_squares(x: Expr) -> tuple[Expr, Expr]:
    """Return x², and a scaled x² that cannot overflow."""
    return x * x, (x * NORM_SCALE) ** 2


def _compute_norm(square_sum: Expr, scaled_square_sum: Expr) -> Expr:
    return where(square_sum < MAX_UNSCALED_SQUARE_SUM, sqrt(square_sum), sqrt(scaled_square_sum) / NORM_SCALE)
