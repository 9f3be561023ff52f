"""The `update` argument of a whole-tensor rule: traced arrays with NumPy's notation."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, wrap_plugin_errors
from leafsolve.ops import Expr, Index, Op, Shape, Tensor, to_expr
from leafsolve.ops.arrays import ArrayBuilder, TracedArray, get_array_indices
from leafsolve.ops.expr import PRIMITIVES, apply_function, collect_nodes
from leafsolve.ops.index import get_index_keys
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.params import BLOCK_SIZE, Parameter
from leafsolve.solvers.history import EVALUATION_OFFSET, History
from leafsolve.solvers.update import BaseUpdate, Store, Update

MIN_THREADED_SIZE = 2**20  # for smaller arrays, BLAS's spinning threads cost the kernels more than they save


@cache
def _get_thread_pool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class TensorUpdate(BaseUpdate):
    """The update of the parameter `tensor`, in its saved shape. History has the shape of what is assigned to it."""

    def __init__(self, parent: Update, tensor: Parameter) -> None:
        super().__init__(parent.state, parent.graph)
        self.tensor = tensor
        self._parent = parent
        self._builder = ArrayBuilder(parent.graph, tensor.data)
        self.rate = self._restrict_expr(parent.rate)
        self.lr = self._restrict_expr(parent.lr)
        self.decay = self._restrict_expr(parent.decay)
        self.weight = self.convert_from_parent(parent.weight)
        self._initial_weight = self.convert_from_parent(self.table.data[parent.table_index])
        self.history = History(self.state, self._load_history, self._convert_history)
        self._inherited_stores = [
            (self._restrict_expr(target), self._restrict_expr(value)) for target, value in parent.get_history_stores()
        ]

    def convert_from_parent(self, value: Expr) -> TracedArray:
        return TracedArray(self._builder, self.tensor.data.shape, self._restrict_expr(value)).reshape(self.tensor.shape)

    def declare(self, **initial_values: Array) -> None:
        """Set the shape and the initial value of history, so that a product can read it before it is assigned."""
        for name, initial_value in initial_values.items():
            if not self.state.find_tensor_history(self.tensor, name):
                tensor = self._builder.create_tensor(np.shape(initial_value), persistent=True)
                tensor.initial_value = initial_value
                self.state.set_tensor_history(self.tensor, name, tensor, np.shape(initial_value))

    def per_tensor(self, function: Callable[[Parameter], float]) -> Expr:
        return to_expr(float(function(self.tensor)))

    def sum(self, x: Any) -> Any:
        return np.sum(x)

    def mean(self, x: Any) -> Any:
        return np.mean(x)

    def norm(self, x: Any) -> Any:
        return np.linalg.norm(x)

    def on_host(self, function: Callable[..., Any], *arrays: Any, shapes: Sequence[Shape] | None = None) -> Any:
        """Call `function` on the host during each update, and return its results as traced arrays.

        Args:
            function: Takes the NumPy values of `arrays`.
            arrays: Traced arrays.
            shapes: The shapes of the list of results. By default there is one result, shaped like the first array.
        """
        inputs = [self._builder.to_array(array).copy() for array in arrays]
        output_shapes = [inputs[0].shape] if shapes is None else list(map(tuple, shapes))
        subject = f"the update of {self.tensor.name}"

        def call_function(*values: Array) -> list[Array]:
            if not all(np.isfinite(value).all() for value in values):  # the run has diverged
                return [np.full(shape, np.nan) for shape in output_shapes]
            arguments = [value.reshape(array.shape) for value, array in zip(values, inputs, strict=True)]
            thread_limit = 1 if max(value.size for value in values) < MIN_THREADED_SIZE else None
            with wrap_plugin_errors(subject), _get_thread_pool_controller().limit(limits=thread_limit):
                returned = function(*arguments)
            results = [returned] if shapes is None else list(returned)
            result_shapes = [result.shape if hasattr(result, "shape") else np.shape(result) for result in results]
            if result_shapes != output_shapes:
                raise InputError(f"{subject}: on_host got shapes {result_shapes}, not {output_shapes}: pass `shapes`")
            return results

        input_tensors = [array.value.data.tensor for array in inputs]
        output_tensors = [self._builder.create_tensor(shape) for shape in output_shapes]
        output_tensors = list(self.graph.call_host(call_function, input_tensors, output_tensors))
        outputs = list(map(self._builder.load_tensor, output_tensors, output_shapes))
        return outputs[0] if shapes is None else outputs

    def emit_ops(self, apply: bool = True) -> list[Op]:
        """Store everything of the weight's shape in one op, then other history, which is already materialized."""
        parameter = self.tensor
        result = self._compute_result(apply)
        if result.shape != parameter.shape:
            raise ValueError(f"the update of {parameter.name} should have shape {parameter.shape}, not {result.shape}")
        shape = parameter.data.shape
        indices = get_array_indices(shape)
        result_tensor = parameter.data if apply else parameter.gradient
        stores = [(result_tensor[indices], result.reshape(shape).value), *self._inherited_stores]
        stores += [
            (self._load_history(name).value, array.value) for name, array in self.history if array.shape == shape
        ]
        if _reads_other_target_elements(stores, indices):
            stores = [(target, self._builder.compute_array(indices, value).value) for target, value in stores]
        self.graph.store(indices, *stores)
        for name, array in self.history:
            if array.shape != shape:
                self.graph.store(array.indices, (self._load_history(name).value, array.value))
        return self.graph.ops

    def _restrict_expr(self, value: Expr) -> Expr:
        """Rewrite an expression over the parent's flat tensors as one over this parameter's subtensors."""
        indices = get_array_indices(self.tensor.data.shape)

        def rewrite_node(node: Expr) -> Expr:
            if node.op != "load":
                return apply_function(node.op, *node.args) if node.op in PRIMITIVES else node
            tensor = node.data.tensor
            block_index = node.indices[0]
            block = block_index.offset + sum(int(constant.data) for constant in block_index.indirect_values)
            if self._parent.lane.axes <= node.axes:
                return self.tensor.get_subtensor(tensor, block * BLOCK_SIZE)[indices]
            is_constant = isinstance(tensor.initial_value, np.ndarray)
            return to_expr(tensor.initial_value[block]) if is_constant else tensor[block]

        axis_map = dict.fromkeys(self._parent.block.axes, Index.of(self._parent.first_blocks[self.tensor]))
        return rewrite_exprs([to_expr(value)], rewrite_node, axis_map)[0]

    def _load_history(self, name: str) -> TracedArray:
        """Return the history `name`, or a provisional scalar zero if its shape is not yet known."""
        if stored := self.state.find_tensor_history(self.tensor, name):
            return self._builder.load_tensor(*stored)
        self.state.has_provisional_shapes = True
        return self._builder.to_array(0)

    def _convert_history(self, name: str, value: Any) -> TracedArray:
        """Return `value` broadcast to the shape of the history `name`, which grows to hold it if necessary."""
        array = self._builder.to_array(value)
        stored = self.state.find_tensor_history(self.tensor, name)
        initial_shape = self.tensor.shape if name == EVALUATION_OFFSET else ()
        shape = np.broadcast_shapes(array.shape, stored[1] if stored else initial_shape)
        if not stored or shape != stored[1]:
            self.state.has_provisional_shapes |= bool(stored)
            self.state.set_tensor_history(self.tensor, name, self._builder.create_tensor(shape, persistent=True), shape)
        array = TracedArray(self._builder, shape, array.value)
        return array if shape == self.tensor.data.shape else array.copy()


def _reads_other_target_elements(stores: Sequence[Store], indices: Sequence[Index]) -> bool:
    """Return whether a value reads a target at other `indices` than are written, as a transpose does."""
    targets: set[Tensor] = {target.data.tensor for target, _ in stores}
    loads = (node for node in collect_nodes(value for _, value in stores) if node.op == "load")
    return any(
        load.data.tensor in targets and get_index_keys(load.indices) != get_index_keys(indices) for load in loads
    )
