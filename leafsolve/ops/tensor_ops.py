"""The traced-array API as methods from tensors to tensors. A result keeps the `first_axis` of its input."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from leafsolve.base.errors import OptionError
from leafsolve.ops.arrays import ArrayBuilder, TracedArray
from leafsolve.ops.contractions import einsum
from leafsolve.ops.expr import Value
from leafsolve.ops.graph import Graph
from leafsolve.ops.index import Index
from leafsolve.ops.tensor import DType, Tensor


class TensorOps(Graph):
    """A graph with whole-tensor operations."""

    def array(self, value: Any) -> TracedArray:
        """Return a tensor, a NumPy array or a number as a traced array. Its `to_tensor()` converts back."""
        return ArrayBuilder(self).to_array(value)

    def _load_array(self, x: Tensor) -> TracedArray:
        return ArrayBuilder(self, first_axis=x.first_axis).to_array(x)

    def elementwise(self, formula: Callable[..., Value], *tensors: Tensor) -> Tensor:
        """Apply `formula` to one element of each tensor. Axes of size 1 broadcast, and weights align with axis 1."""
        batch_shapes = [x.shape for x in tensors if not x.first_axis]
        if len(set(map(len, batch_shapes))) > 1:
            shapes = " and ".join(map(str, batch_shapes))
            raise OptionError(f"cannot broadcast shapes {shapes}: expected the same number of axes")
        start = min(x.first_axis for x in tensors)
        stop = max(x.first_axis + len(x.shape) for x in tensors)

        def align_axes(x: Tensor) -> TracedArray:
            leading_axes = [None] * (x.first_axis - start)
            trailing_axes = [None] * (stop - x.first_axis - len(x.shape))
            array = self.array(x)
            return array[*leading_axes, ..., *trailing_axes] if leading_axes or trailing_axes else array

        result = ArrayBuilder(self, first_axis=start).map_elements(formula, *map(align_axes, tensors))
        return result.astype(DType.FLOAT32).to_tensor()

    def einsum(self, equation: str, *tensors: Tensor) -> Tensor:
        """Like `np.einsum`, but `->` is required and axes of size 1 do not broadcast. Operands pair from the left."""
        return einsum(equation, *map(self.array, tensors)).to_tensor()

    def sum(self, x: Tensor, axis: int | Sequence[int], keepdims: bool = False) -> Tensor:
        return self._load_array(x).sum(axis, keepdims).to_tensor()

    def mean(self, x: Tensor, axis: int | Sequence[int], keepdims: bool = False) -> Tensor:
        return self._load_array(x).mean(axis, keepdims).to_tensor()

    def max(self, x: Tensor, axis: int | Sequence[int], keepdims: bool = False) -> Tensor:
        return self._load_array(x).max(axis, keepdims).to_tensor()

    def min(self, x: Tensor, axis: int | Sequence[int], keepdims: bool = False) -> Tensor:
        return self._load_array(x).min(axis, keepdims).to_tensor()

    def cast(self, x: Tensor, dtype: DType | str) -> Tensor:
        """Return a copy of `x` in the storage type `dtype`."""
        return self._load_array(x).astype(dtype).to_tensor()

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Return `x` with its axes in `order`, which includes the batch axis."""
        return self._load_array(x).transpose(order).copy().to_tensor()

    def slice(self, x: Tensor, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Tensor:
        """Return the range `start:stop:step` of `axis`."""
        leading_axes = [slice(None)] * normalize_axis_index(axis, len(x.shape))
        return self._load_array(x)[*leading_axes, slice(start, stop, step)].copy().to_tensor()

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        """Join `tensors` along `axis`."""
        return ArrayBuilder(self).concatenate(tensors, axis).to_tensor()

    def reshape(self, x: Tensor, shape: Sequence[int], **attributes: Any) -> Tensor:
        """Return `x`, read in channel-first order, in `shape`, which includes the batch axis. One size may be −1."""
        return self._load_array(x).reshape(shape, **attributes).to_tensor()

    def gather(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        """Return the elements of `x` at the values of `index` along `axis`, as `torch.gather` does."""
        return self._load_array(x).gather(axis, self.array(index)).copy().to_tensor()

    def rearrange(self, x: Tensor, target: Sequence[Index], source: Sequence[Index], **attributes: Any) -> Tensor:
        """Return a tensor y with y[`target`] = x[`source`]. The compiler makes it a view if the layout allows."""
        return self.tensor(target, x.at(*source), **{"dtype": x.dtype, "first_axis": x.first_axis} | attributes)
