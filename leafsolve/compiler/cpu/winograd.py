"""Rewrites the passes of a convolution to use fewer multiplications (Lavin and Gray, 2016).

Along each axis, m outputs of a kernel g over m + r − 1 inputs d are Aᵀ[(G g) ⊙ (Bᵀ d)]. Summed over channels, the ⊙ is
a matmul at each of the m + r − 1 points. The backward passes are the transposes of the same steps.

They can instead be derived from the adjoint convolution, of the output's gradient with the flipped kernel. Then the
overlapping tiles are those of that gradient, which both passes share, and the input's gradient needs no accumulation.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.compiler.cpu.properties import CpuProperties
from leafsolve.compiler.layout import ceil_div
from leafsolve.ops import DType, Expr, Graph, Index, Map, Op, Tensor, axes, dot_over, to_expr
from leafsolve.ops.rewriting import substitute_nodes
from leafsolve.ops.window import ConvolutionInfo

INTERPOLATION_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)  # more would lose too much precision
TILE_SIZES = (2, 4)
MAX_COST_RATIO = 0.8  # of the estimated cycles to those of a direct convolution

Position = tuple[int, ...]  # in a tile
TileAccessor = Callable[[Position], Expr]
MatrixRows = tuple[tuple[float, ...], ...]  # a hashable matrix


class TransformMatrices(NamedTuple):
    input: Array  # Bᵀ
    weight: Array  # G
    output: Array  # A


def apply_winograd(ops: Sequence[Op], cpu: CpuProperties) -> list[Op]:
    """Return `ops` with each convolution pass rewritten, if that is estimated to be faster."""
    graph = Graph()
    transformed_gradients: dict[tuple[object, ...], Tensor] = {}  # shared by the two backward passes
    for op in ops:
        conv = op.convolution if isinstance(op, Map) else None
        tile_sizes = _choose_tile_sizes(conv, cpu) if conv else None
        if conv is None or not tile_sizes:
            graph.ops.append(op)
            continue
        graph.label = op.label
        is_forward = op.outputs[0] is conv.output
        is_adjoint = not is_forward and _adjoint_adds_no_tiles(conv, tile_sizes)
        builder = _WinogradBuilder(graph, conv, tile_sizes, cpu, is_adjoint)
        if is_forward:
            builder.emit_forward()
            continue
        key = (conv.output, tile_sizes, conv.windows)
        if key not in transformed_gradients:
            transformed_gradients[key] = builder.transform_output_gradient()
        if op.outputs[0] is conv.input:
            builder.emit_input_gradient(transformed_gradients[key])
        else:
            builder.emit_weight_gradient(transformed_gradients[key])
    return graph.ops


def _choose_tile_sizes(conv: ConvolutionInfo, cpu: CpuProperties) -> tuple[int, ...] | None:
    """Return the fastest m for each spatial axis, or None if a direct convolution is about as fast."""
    windows = conv.windows
    output_channels, input_channels = conv.weight.shape[:2]
    is_grouped = conv.input.shape[1] != input_channels
    if is_grouped or len(windows) > 2 or any(window.stride > 1 or window.dilation > 1 for window in windows):
        return None
    batch_size = conv.input.shape[0]
    input_vectors = ceil_div(input_channels, cpu.lanes)
    output_vectors = ceil_div(output_channels, cpu.lanes)
    if input_channels > cpu.lanes / 2:
        matvec_cycles = (input_channels * output_vectors + output_channels * input_vectors) / 4
    else:
        matvec_cycles = input_channels * output_vectors / 2

    def estimate_cycles(tile_sizes: Sequence[int]) -> float:
        dimensions = list(zip(tile_sizes, windows, strict=True))
        point_count = math.prod(size + window.kernel_size - 1 for size, window in dimensions)
        tile_count = batch_size * math.prod(ceil_div(window.output_size, size) for size, window in dimensions)
        tile_cycles = 1.1 * matvec_cycles + 5 * (input_vectors + output_vectors)
        weights_fit_cache = point_count * input_channels * output_channels <= cpu.cache_floats
        is_cheap = weights_fit_cache or conv.weight.is_constant  # a constant is transformed once, and then only read
        weight_cycles = (8 if is_cheap else 24) * input_channels * output_vectors
        return point_count * (tile_count * tile_cycles + weight_cycles)

    best_sizes = min(product(*(_list_tile_sizes(window.kernel_size) for window in windows)), key=estimate_cycles)
    if any(size == 1 and window.kernel_size > 1 for size, window in zip(best_sizes, windows, strict=True)):
        return None
    matvec_count = batch_size * math.prod(window.output_size * window.kernel_size for window in windows)
    direct_cycles = matvec_count * matvec_cycles
    return best_sizes if estimate_cycles(best_sizes) < MAX_COST_RATIO * direct_cycles else None


def _adjoint_adds_no_tiles(conv: ConvolutionInfo, tile_sizes: Sequence[int]) -> bool:
    return all(
        ceil_div(window.input_size, size) <= ceil_div(window.output_size, size)
        for size, window in zip(tile_sizes, conv.windows, strict=True)
    )


def _list_tile_sizes(kernel_size: int) -> list[int]:
    """Return the tile sizes for which there are enough interpolation points, or else [1]."""
    sizes = [size for size in TILE_SIZES if size + kernel_size - 2 <= len(INTERPOLATION_POINTS)]
    return sizes if sizes and kernel_size > 1 else [1]


@cache
def _compute_matrices(tile_size: int, kernel_size: int) -> TransformMatrices:
    """Return the Toom–Cook matrices, which evaluate polynomials at the points and at infinity, and interpolate."""
    points = np.array(INTERPOLATION_POINTS[: tile_size + kernel_size - 2])

    def create_vandermonde(term_count: int) -> Array:
        return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])

    other_points = [np.delete(points, i) for i in range(len(points))]
    numerators = [np.append(np.polynomial.polynomial.polyfromroots(roots), 0) for roots in other_points]
    denominators = [np.prod(point - roots) for point, roots in zip(points, other_points, strict=True)]
    return TransformMatrices(
        input=np.array([*numerators, np.polynomial.polynomial.polyfromroots(points)]),
        weight=create_vandermonde(kernel_size) / np.array([*denominators, 1])[:, None],
        output=create_vandermonde(tile_size),
    )


def _combine_linearly(coefficients: Array, values: Sequence[Expr]) -> Expr:
    """Return the dot product, starting with the terms whose coefficient is 1."""
    terms = [term for term in zip(coefficients.tolist(), values, strict=True) if term[0]]
    total = to_expr(0)
    for coefficient, value in sorted(terms, key=lambda term: term[0] != 1):
        total = total - value if coefficient == -1 else total + coefficient * value
    return total


def _multiply_matrix_vector(matrix: Array, values: Sequence[Expr]) -> list[Expr]:
    """Return `matrix` times `values`. Columns or rows for the points ±p differ only in signs, and share their terms."""
    matrix, values = matrix.copy(), list(values)
    for j in range(1, len(values) - 1, 2):
        left, right = matrix[:, j].copy(), matrix[:, j + 1].copy()
        if len(matrix) > 2 and np.array_equal(abs(left), abs(right)):
            matrix[:, j], matrix[:, j + 1] = (left + right) / 2, (left - right) / 2
            values[j], values[j + 1] = values[j] + values[j + 1], values[j] - values[j + 1]
    results: dict[int, Expr] = {}
    for i in range(1, len(matrix) - 1, 2):
        if np.array_equal(abs(matrix[i]), abs(matrix[i + 1])):
            even = _combine_linearly((matrix[i] + matrix[i + 1]) / 2, values)
            odd = _combine_linearly((matrix[i] - matrix[i + 1]) / 2, values)
            results[i], results[i + 1] = even + odd, even - odd
    return [results[i] if i in results else _combine_linearly(row, values) for i, row in enumerate(matrix)]


def _transform_tile(matrices: Sequence[Array], get_element: TileAccessor) -> dict[Position, Expr]:
    """Apply one of `matrices` along each axis of a tile, and return the resulting tile."""
    placeholders, tile = _trace_tile_transform(tuple(tuple(map(tuple, matrix.tolist())) for matrix in matrices))
    elements = {placeholder: get_element(position) for position, placeholder in placeholders.items()}
    return dict(zip(tile, substitute_nodes(list(tile.values()), elements), strict=True))


@cache
def _trace_tile_transform(matrices: tuple[MatrixRows, ...]) -> tuple[dict[Position, Expr], dict[Position, Expr]]:
    """Return a tile of placeholder loads, and its transform by `matrices`."""
    source = Tensor.row_major([len(matrix[0]) for matrix in matrices])
    placeholders = tile = {position: source[position] for position in np.ndindex(source.shape)}
    for dimension, matrix in reversed(list(enumerate(map(np.array, matrices)))):
        transformed = {}
        for outer, inner in dict.fromkeys((position[:dimension], position[dimension + 1 :]) for position in tile):
            vector = [tile[*outer, j, *inner] for j in range(matrix.shape[1])]
            for i, value in enumerate(_multiply_matrix_vector(matrix, vector)):
                transformed[*outer, i, *inner] = value
        tile = transformed
    return placeholders, tile


class _WinogradBuilder:
    """Adds the ops of one pass of `conv` to `graph`.

    A transformed tensor is (point, sample, *tile, channel) or (point, channel, channel), padded to whole vectors.
    If `is_adjoint`, the tiles partition the input rather than the output.
    """

    def __init__(
        self, graph: Graph, conv: ConvolutionInfo, tile_sizes: Sequence[int], cpu: CpuProperties, is_adjoint: bool
    ) -> None:
        self.is_adjoint = is_adjoint
        self.graph = graph
        self.conv = conv
        self.tile_sizes = tile_sizes
        self.cpu = cpu
        dimensions = list(zip(tile_sizes, conv.windows, strict=True))
        matrices = [_compute_matrices(size, window.kernel_size) for size, window in dimensions]
        self.input_matrices, self.weight_matrices, self.output_matrices = zip(*matrices, strict=True)
        self.point_shape = [len(matrix) for matrix in self.input_matrices]
        positions = product(*map(range, self.point_shape))
        self.point_indices = {position: Index.of(point) for point, position in enumerate(positions)}
        if is_adjoint:
            self.input_matrices, self.output_matrices = self.output_matrices, self.input_matrices
        batch_size, _, *partitioned_sizes = (conv.input if is_adjoint else conv.output).shape
        self.tile_counts = (batch_size, *map(ceil_div, partitioned_sizes, tile_sizes))
        self.tile_indices = axes(self.tile_counts)  # the sample, and then the tile along each spatial axis
        self.output_channels, self.input_channels = conv.weight.shape[:2]
        self.output_channel, self.input_channel = axes(conv.weight.shape[:2])

    def emit_forward(self) -> None:
        indices, shape = [self.input_channel, self.output_channel], (self.input_channels, self.output_channels)
        weight = self._emit_transform(self.weight_matrices, self._get_weight_element, indices, shape)
        products = self._emit_channel_matmul(self._transform_input(), weight, self.input_channel)
        output_indices = [*self.tile_indices, self.output_channel]
        self._emit_inverse_transform(self.output_matrices, products, output_indices, self._get_output_element)

    def emit_input_gradient(self, output_gradient: Tensor) -> None:
        """Emit the pass that writes `conv.input`. Tiles that overlap are accumulated in order, in float32."""
        indices, shape = [self.output_channel, self.input_channel], (self.output_channels, self.input_channels)
        weight = self._emit_transform(self.weight_matrices, self._get_weight_element, indices, shape)
        products = self._emit_channel_matmul(output_gradient, weight, self.output_channel)
        input_indices = [*self.tile_indices, self.input_channel]
        if self.is_adjoint:
            self._emit_inverse_transform(self.input_matrices, products, input_indices, self._get_input_element)
            return
        gradient = self.conv.input
        sums = gradient if gradient.dtype is DType.FLOAT32 else gradient.create_like(dtype=DType.FLOAT32)
        self.graph.fill(sums, lambda *indices: 0)
        self._emit_inverse_transform(
            self.input_matrices,
            products,
            input_indices,
            lambda position: sums.at(*self._get_input_element(position).indices),
            ordered=self.tile_indices[1:],
        )
        if sums is not gradient:
            self.graph.fill(gradient, sums.at)

    def emit_weight_gradient(self, output_gradient: Tensor) -> None:
        """Emit the pass that writes `conv.weight`."""
        inputs = self._transform_input()
        sums = self._create_transformed_tensor((self.input_channels, self.output_channels))
        point, column = axes((sums.shape[0], sums.shape[-1]))
        tile, row = self.tile_indices, self.input_channel
        value = dot_over(tile, inputs[point, *tile, row], output_gradient[point, *tile, column])
        self.graph.store([point, row, column], (sums[point, row, column], value))
        self._emit_inverse_transform(self.weight_matrices, sums, [row, self.output_channel], self._get_weight_element)

    def transform_output_gradient(self) -> Tensor:
        indices, shape = [*self.tile_indices, self.output_channel], (*self.tile_counts, self.output_channels)
        return self._emit_transform(self.output_matrices, self._get_output_element, indices, shape)

    def _transform_input(self) -> Tensor:
        indices, shape = [*self.tile_indices, self.input_channel], (*self.tile_counts, self.input_channels)
        return self._emit_transform(self.input_matrices, self._get_input_element, indices, shape)

    def _get_spatial_indices(self, position: Position) -> list[Index]:
        """Return the indices of `position` in the current tile, before padding is subtracted."""
        dimensions = zip(self.tile_indices[1:], self.tile_sizes, position, strict=True)
        return [tile * size + offset for tile, size, offset in dimensions]

    def _get_input_element(self, position: Position) -> Expr:
        dimensions = zip(self._get_spatial_indices(position), self.conv.windows, strict=True)
        spatial_indices = (index if self.is_adjoint else index - window.pad for index, window in dimensions)
        return self.conv.input.at(self.tile_indices[0], self.input_channel, *spatial_indices)

    def _get_output_element(self, position: Position) -> Expr:
        spatial_indices = self._get_spatial_indices(position)
        if self.is_adjoint:
            dimensions = zip(spatial_indices, self.conv.windows, strict=True)
            spatial_indices = [index - (window.kernel_size - 1 - window.pad) for index, window in dimensions]
        return self.conv.output.at(self.tile_indices[0], self.output_channel, *spatial_indices)

    def _get_weight_element(self, position: Position) -> Expr:
        if self.is_adjoint:
            position = tuple(size - 1 - tap for tap, size in zip(position, self.conv.weight.shape[2:], strict=True))
        return self.conv.weight[self.output_channel, self.input_channel, *position]

    def _create_transformed_tensor(self, shape: Sequence[int]) -> Tensor:
        """Return a tensor that has `shape` at each point, with its last axis padded to whole vectors."""
        width = self.cpu.choose_vector_width(shape[-1])
        tensor = Tensor.row_major((math.prod(self.point_shape), *shape[:-1], ceil_div(shape[-1], width) * width))
        return tensor.create_like(row_axis=1) if len(shape) > 2 else tensor

    def _emit_transform(
        self, matrices: Sequence[Array], get_element: TileAccessor, indices: Sequence[Index], shape: Sequence[int]
    ) -> Tensor:
        """Transform the tile at each of `indices`, whose sizes are `shape`, and return the transformed tensor."""
        transformed = self._create_transformed_tensor(shape)
        tile = _transform_tile(matrices, get_element)
        stores = ((transformed.at(self.point_indices[position], *indices), value) for position, value in tile.items())
        self.graph.store(indices, *stores)
        return transformed

    def _emit_inverse_transform(
        self,
        matrices: Sequence[Array],
        transformed: Tensor,
        indices: Sequence[Index],
        get_target: TileAccessor,
        ordered: Sequence[Index] = (),
    ) -> None:
        """Apply the transposed `matrices` to the tile of `transformed` at each of `indices`, and store the results."""
        transposes = [matrix.T for matrix in matrices]
        tile = _transform_tile(transposes, lambda position: transformed.at(self.point_indices[position], *indices))
        self.graph.store(indices, *((get_target(position), value) for position, value in tile.items()), ordered=ordered)

    def _emit_channel_matmul(self, tiles: Tensor, weight: Tensor, channel: Index) -> Tensor:
        """Return the product of `tiles` and `weight` at each point, summed over `channel`."""
        products = self._create_transformed_tensor((*self.tile_counts, weight.shape[-1]))
        point, column = axes((products.shape[0], products.shape[-1]))
        indices = [point, *self.tile_indices, column]
        value = dot_over([channel], tiles[point, *self.tile_indices, channel], weight[point, channel, column])
        self.graph.store(indices, (products[*indices], value))
        return products
