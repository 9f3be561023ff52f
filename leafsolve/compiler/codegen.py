"""Generates an OpenCL C function from lowered expressions. Only numbers and generated names reach the source."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from leafsolve.compiler.block_builder import BlockBuilder, LoopRange, Scope
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.layout import Bound, get_address, get_bounds, next_power_of_two
from leafsolve.compiler.reductions import has_dynamic_length, has_nested_reduction
from leafsolve.compiler.syntax import (
    format_literal,
    format_operation,
    format_read,
    format_write,
    get_pointer_type,
    get_vector_type,
    join_lanes,
    select_lanes,
    split_lanes,
)
from leafsolve.ops import DType, Expr, Index, Map, runtime_scalar
from leafsolve.ops.expr import REDUCTION_OPERATORS, REDUCTIONS, collect_nodes, get_reduction_term
from leafsolve.ops.index import LOOP_COUNTER_NAMES, Axis, LoopCounter, count_points
from leafsolve.ops.reference_backend import HASH_ROUNDS
from leafsolve.ops.tensor import is_int32_load

MAX_UNROLLED_TERMS = 9  # of a reduction


class FunctionBuilder(BlockBuilder):
    """Builds one op's function. Each value is computed once, in the outermost block that binds its axes.

    Args:
        op: A lowered op.
        vector: The axis to vectorize, if any.
        width: The lanes of a full vector.
    """

    arguments: tuple[str, ...] = ("idx item", "idx slice")
    pointer_qualifier = "restrict "  # of each tensor that no other tensor of the op aliases

    def __init__(self, op: Map, vector: Axis | None = None, width: int = 1) -> None:
        super().__init__(dict(zip(op.bound_axes, ("item", "slice"), strict=False)), vector, width)
        self.op = op
        self.tensors = {tensor: f"t{i}" for i, tensor in enumerate(dict.fromkeys(op.outputs + op.inputs))}
        self.scalars: dict[Expr, str] = {}

    def build_function(self, item_count: int, cycles: float, *features: KernelFeature) -> DeviceFunction:
        """Return the function whose body is the lines emitted so far."""
        roots = [tensor.root for tensor in self.tensors]
        parameters = list(self.arguments)
        for tensor, name in self.tensors.items():
            is_aliased = tensor.root in self.tensors and roots.count(tensor.root) > 1
            pointer_type = get_pointer_type(tensor.dtype, writes=tensor in self.op.outputs)
            parameters.append(f"{pointer_type}{'' if is_aliased else self.pointer_qualifier}{name}")
        parameters += [f"float {name}" for name in self.scalars.values()]
        return DeviceFunction(
            code="\n  ".join([f"({', '.join(parameters)}) {{", *self.scopes[0].lines]) + "\n}",
            item_count=item_count,
            tensors=tuple(self.tensors),
            outputs=self.op.outputs,
            scalars=tuple(self.scalars),
            label=self.op.label,
            cycles=cycles,
            flops=self.op.flops,
            features=features,
        )

    def format_index(self, index: Index, lane: int = 0) -> str:
        """Return the integer expression of `index` in one lane."""
        summands = []
        offset = index.offset
        for term, coefficient in index.terms.items():
            if isinstance(term, Axis):
                scope = next(scope for scope in reversed(self.scopes) if term in scope.names)
                name = scope.names[term]
                if term is scope.vector:
                    offset += coefficient * lane
            elif isinstance(term, LoopCounter):
                name = f"(idx){self.emit_value(runtime_scalar(LOOP_COUNTER_NAMES[term.level]))}"
            elif is_int32_load(term.value):
                name = f"(idx){self._format_int32_load(term.value, lane)}"
            else:
                lanes = self.get_lane_count(term.value.axes)
                name = f"(idx){select_lanes(self.emit_value(term.value), lanes, lane if lanes > 1 else 0)}"
            summands.append(name if coefficient == 1 else f"{name} * {coefficient}")
        if offset or not summands:
            summands.append(str(offset))
        return " + ".join(summands)

    def _format_int32_load(self, load: Expr, lane: int) -> str:
        """Return an int32 element without converting it to float, which would round a large one."""
        condition = self.format_bounds_check(get_bounds(load), lane)
        element = f"*({self.format_pointer(load, lane)})"
        return _format_conditional(condition, element, f"(int){format_literal(load.data.fill)}")

    def format_bounds_check(self, bounds: Iterable[Bound], lane: int = 0) -> str:
        """Return the condition that tests the `bounds` that no enclosing block has checked, or "" if there are none."""
        unchecked = [bound for bound in bounds if not any(bound.key in scope.checked_bounds for scope in self.scopes)]
        return " && ".join(f"(uidx)({self.format_index(index, lane)}) < {size}" for index, size in unchecked)

    def emit_value(self, node: Expr, lanes: int = 1) -> str:
        """Compute `node` if necessary, and return its value, broadcast to `lanes` if it is a scalar."""
        if node.op == "constant":
            value = format_literal(node.data)
        elif node.is_uniform:
            value = self.scalars.setdefault(node, f"s{len(self.scalars)}")
        else:
            value = self._emit_hoisted_value(node)
        return f"({get_vector_type(lanes)})({value})" if lanes > self.get_lane_count(node.axes) else value

    def _emit_hoisted_value(self, node: Expr) -> str:
        """Compute `node` once, outside all the blocks that it does not depend on, and return its variable."""
        depths = (
            depth
            for depth, scope in enumerate(self.scopes)
            if node in scope.values or scope.blocks_hoisting or node.axes & scope.names.keys()
        )
        scope_count = max(depths, default=0) + 1
        self.scopes, inner_scopes = self.scopes[:scope_count], self.scopes[scope_count:]
        values = self.scopes[-1].values
        if node not in values:
            values[node] = self._emit_reduction(node) if node.op in REDUCTIONS else self._emit_elementwise(node)
        self.scopes += inner_scopes
        return values[node]

    def _emit_elementwise(self, node: Expr) -> str:
        lanes = self.get_lane_count(node.axes)
        if node.op == "load":
            value = self.format_guarded_load(node, lanes)
        elif node.op == "index":
            value = f"convert_{get_vector_type(lanes)}({self._format_index_vector(node.indices[0], lanes, 'int')})"
        elif node.op == "random":
            value = self._emit_random(node, lanes)
        else:
            emit_argument = self._emit_summand if node.op in ("add", "subtract") else self.emit_value
            value = format_operation(node.op, [emit_argument(arg, lanes) for arg in node.args], lanes)
        return self.declare(get_vector_type(lanes), value)

    def _emit_random(self, node: Expr, lanes: int) -> str:
        """Hash the index of `node` with its keys, and return a uniform sample from [0, 1)."""
        bits = self.declare(get_vector_type(lanes, "uint"), self._format_index_vector(node.indices[0], lanes, "uint"))
        for key in node.args:
            self.add_line(f"{bits} += (uint){self.emit_value(key)};")
            for shift, multiplier in HASH_ROUNDS:
                self.add_line(f"{bits} = ({bits} ^ {bits} >> {shift}) * {multiplier}u;")
        return f"convert_{get_vector_type(lanes)}(as_{get_vector_type(lanes, 'int')}({bits} >> 8)) * 0x1p-24f"

    def _emit_summand(self, node: Expr, lanes: int) -> str:
        """Return the value of `node`, inline if it is a product: only one expression may be contracted to an FMA."""
        if node.op == "multiply" and not node.is_uniform and self.get_lane_count(node.axes) == lanes:
            return " * ".join(self.emit_value(arg, lanes) for arg in node.args)
        return self.emit_value(node, lanes)

    def _format_index_vector(self, index: Index, lanes: int, element_type: str) -> str:
        """Return a vector that holds the value of `index` in each lane."""
        vector_type = get_vector_type(lanes, element_type)
        all_lanes = range(next_power_of_two(lanes))
        if index.indirect_values:
            elements = (f"({element_type})({self.format_index(index, min(lane, lanes - 1))})" for lane in all_lanes)
            return f"({vector_type})({', '.join(elements)})"
        stride = index.get_coefficient(self.vector) if self.vector else 0
        offsets = ", ".join(f"({element_type}){lane * stride}" for lane in all_lanes)
        return f"({element_type})({self.format_index(index)}) + ({vector_type})({offsets})"

    def _is_contiguous(self, access: Expr, lanes: int) -> bool:
        """Return whether the lanes of `access` are at consecutive addresses."""
        if lanes == 1:
            return True
        is_gather = any(self.get_lane_count(value.axes) > 1 for value in access.children)
        return self.vector is not None and get_address(access).get_coefficient(self.vector) == 1 and not is_gather

    def _is_lane_dependent(self, bound: Bound) -> bool:
        return self.get_lane_count(bound.index.axes) > 1

    def format_pointer(self, load: Expr, lane: int = 0) -> str:
        return f"{self.tensors[load.data.tensor]} + ({self.format_index(get_address(load), lane)})"

    def is_aligned(self, load: Expr, lanes: int) -> bool:
        """Return whether the address of `load` is known to be a multiple of `lanes`."""
        return False

    def format_load(self, load: Expr, lanes: int, first_lane: int = 0) -> str:
        """Return a read of `lanes` consecutive elements, with no bounds check."""
        pointer = self.format_pointer(load, first_lane)
        return format_read(lanes, pointer, load.data.tensor.dtype, self.is_aligned(load, lanes))

    def format_guarded_load(self, load: Expr, lanes: int) -> str:
        """Return the value of `load`, with its fill value in the lanes that are out of bounds."""
        fill = f"({get_vector_type(lanes)})({format_literal(load.data.fill)})"
        lane_bounds = [bound for bound in get_bounds(load) if self._is_lane_dependent(bound)]
        condition = self.format_bounds_check(bound for bound in get_bounds(load) if not self._is_lane_dependent(bound))
        if not self._is_contiguous(load, lanes):
            return _format_conditional(condition, self._format_gather(load, lanes, lane_bounds), fill)
        # Only the CPU target has float32 vectors this wide, and only its preamble defines LOAD_IF.
        is_wide_vector = lanes == next_power_of_two(lanes) > 4 and load.data.tensor.dtype is DType.FLOAT32
        if condition and is_wide_vector and not (lane_bounds or load.data.fill):
            return f"LOAD_IF({lanes}, {condition}, {self.format_pointer(load)})"
        parts = (self.format_load(load, length, first_lane) for first_lane, length in split_lanes(lanes))
        value = join_lanes(lanes, parts)
        if first_in_bounds := self.format_bounds_check(lane_bounds):
            # Read the vector at once if both its ends are in bounds, and lane by lane if only some lanes may be.
            any_in_bounds = " && ".join(self._format_overlap_check(bound, lanes) for bound in lane_bounds)
            border_value = _format_conditional(any_in_bounds, self._format_gather(load, lanes, lane_bounds), fill)
            last_in_bounds = self.format_bounds_check(lane_bounds, lanes - 1)
            value = _format_conditional(f"{first_in_bounds} && {last_in_bounds}", value, border_value)
        return _format_conditional(condition, value, fill)

    def _format_gather(self, load: Expr, lanes: int, bounds: Sequence[Bound]) -> str:
        """Return a vector that is read lane by lane, with a check of `bounds` in each."""
        fill = format_literal(load.data.fill)
        elements = (
            _format_conditional(self.format_bounds_check(bounds, lane), self.format_load(load, 1, lane), fill)
            for lane in range(lanes)
        )
        return join_lanes(lanes, elements)

    def _format_overlap_check(self, bound: Bound, lanes: int) -> str:
        """Return a condition that is true if any lane may satisfy `bound`."""
        first, last = self.format_index(bound.index), self.format_index(bound.index, lanes - 1)
        return f"MAX({first}, {last}) >= 0 && MIN({first}, {last}) < {bound.size}"

    def _emit_reduction(self, node: Expr) -> str:
        """Compute `node`, together with the op's other reductions that can share its loop, and return its variable."""
        values = self.scopes[-1].values
        pending = [other for other in self.op.reductions if not any(other in scope.values for scope in self.scopes)]
        for inner in collect_nodes(node.args):
            if inner.op in REDUCTIONS and inner.axes <= node.axes:
                self.emit_value(inner)
        group = [other for other in pending if other is node or (other not in values and _can_share_loop(node, other))]
        is_vectorized = self.vector in node.data  # the lanes then hold partial results
        lanes = self.width if is_vectorized else self.get_lane_count(node.axes)
        accumulators = {
            other: self.declare(get_vector_type(lanes), format_literal(REDUCTIONS[other.op])) for other in group
        }
        ranges: dict[Axis, LoopRange] = {axis: (0, axis.size) for axis in node.data}
        if has_dynamic_length(node):
            ranges[node.data[0]] = (0, f"(idx){self.emit_value(node.args[1])}")

        def emit_body() -> None:
            active_lanes = self.scopes[-1].lanes if is_vectorized else lanes
            for reduction, accumulator in accumulators.items():
                self.emit_accumulation(reduction, accumulator, self._emit_term(reduction, active_lanes, lanes), lanes)

        was_unrolling = self.unroll_loops
        self.unroll_loops = len(node.args) == 1 and count_points(node.data) <= MAX_UNROLLED_TERMS
        self.emit_loop_nest(ranges, emit_body)
        self.unroll_loops = was_unrolling
        for reduction, accumulator in accumulators.items():
            values[reduction] = self.reduce_lanes(reduction, accumulator, lanes) if is_vectorized else accumulator
        return values[node]

    def _emit_term(self, reduction: Expr, active_lanes: int, lanes: int) -> str:
        """Return the current term of `reduction`, padded from `active_lanes` to `lanes` with the identity element."""
        term = self.emit_value(get_reduction_term(reduction), active_lanes)
        if active_lanes >= lanes:
            return term
        parts = [select_lanes(term, active_lanes, first, length) for first, length in split_lanes(active_lanes)]
        padding = [format_literal(REDUCTIONS[reduction.op])] * (lanes - active_lanes)
        return self.declare(get_vector_type(lanes), join_lanes(lanes, parts + padding))

    def emit_accumulation(self, reduction: Expr, accumulator: str, term: str, lanes: int) -> None:
        """Combine `term` into `accumulator` with the operator of `reduction`."""
        value = format_operation(REDUCTION_OPERATORS[reduction.op], [accumulator, term], lanes)
        self.add_line(f"{accumulator} = {value};")

    def reduce_lanes(self, reduction: Expr, accumulator: str, lanes: int) -> str:
        """Combine the partial results in the lanes of `accumulator`, and return the scalar."""
        while lanes > 1:
            lanes //= 2
            halves = [f"{accumulator}.lo", f"{accumulator}.hi"]
            value = format_operation(REDUCTION_OPERATORS[reduction.op], halves, lanes)
            accumulator = self.declare(get_vector_type(lanes), value)
        return accumulator

    def emit_stores(self) -> None:
        """Compute the op's values at the current point, and store them."""
        op = self.op
        lanes = self.get_lane_count(frozenset(op.axes))
        values = op.values
        if op.ordered_axes:
            values = tuple(target + value for target, value in zip(op.targets, values, strict=True))
        with self._guard_targets():
            results: Iterable[str] = (
                self.declare(get_vector_type(lanes), self.emit_value(value, lanes)) for value in values
            )
            # Storing each result at once frees its register, but an in-place op must finish its loads first.
            if not set(op.inputs).isdisjoint(op.outputs):
                results = list(results)
            for target, value, result in zip(op.targets, values, results, strict=True):
                self._emit_store(target, value, result, lanes)

    @contextmanager
    def _guard_targets(self) -> Iterator[None]:
        """Open a block that checks the bounds that all targets and lanes share, if there are any."""
        targets = self.op.targets
        bounds = [
            bound
            for bound in get_bounds(targets[0])
            if not self._is_lane_dependent(bound)
            and all(bound.key in [other.key for other in get_bounds(target)] for target in targets)
        ]
        if not bounds:
            yield
            return
        # Rebinding the checked axes keeps the values that depend on them from being hoisted out of the block.
        checked_axes = frozenset().union(*(bound.index.axes for bound in bounds))
        scope = Scope(
            {axis: name for scope in self.scopes for axis, name in scope.names.items() if axis in checked_axes},
            checked_bounds={bound.key for bound in bounds},
            blocks_hoisting=self.scopes[-1].blocks_hoisting,
            values=dict(self.scopes[-1].values),
        )
        with self.block(f"if ({self.format_bounds_check(bounds)})", scope):
            yield

    def _emit_store(self, target: Expr, value: Expr, result: str, lanes: int) -> None:
        """Store `result`, the variable that holds `value`, in `target`: as vectors if possible, or lane by lane."""
        bounds = get_bounds(target)
        is_int32_copy = is_int32_load(target) and is_int32_load(value)
        is_vector_store = self._is_contiguous(target, lanes) and not any(map(self._is_lane_dependent, bounds))
        parts = split_lanes(lanes) if is_vector_store and not is_int32_copy else ((lane, 1) for lane in range(lanes))
        for first_lane, length in parts:
            condition = self.format_bounds_check(bounds, first_lane)
            if is_int32_copy:
                part = self._format_int32_load(value, first_lane)
            else:
                part = select_lanes(result, lanes, first_lane, length)
            pointer = self.format_pointer(target, first_lane)
            statement = format_write(length, pointer, part, target.data.tensor.dtype, self.is_aligned(target, length))
            self.add_line(f"if ({condition}) {statement}" if condition else statement)


def _can_share_loop(reduction: Expr, other: Expr) -> bool:
    """Return whether `other` can be accumulated in the loop of `reduction`."""
    have_same_axes = (other.data, other.axes) == (reduction.data, reduction.axes)
    return have_same_axes and len(reduction.args) == len(other.args) == 1 and not has_nested_reduction(other)


def _format_conditional(condition: str, value: str, default: str) -> str:
    return f"({condition} ? {value} : {default})" if condition else value
