"""A checkpoint's tensors. Each is consumed once, so that leftover ones reveal an unsupported architecture."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, takewhile

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.interop.building import reject_if
from leafsolve.interop.hub.rejections import Rejections
from leafsolve.ops import Shape
from leafsolve.storage.origin import HubTensor

OPTIONAL_MODULE_KEYS = ("bias", "running_mean", "running_var")


class StateDict:
    """The tensors of `files`, which are mapped in their stored dtypes.

    Args:
        files: The tensors of each shard.
        rejections: The collector for the whole model.
        prefix: The base model's name, which is removed from the start of tensor names.
    """

    def __init__(self, files: Iterable[Mapping[str, StoredArray]], rejections: Rejections, prefix: str = "") -> None:
        self._rejections = rejections
        self._remaining: dict[str, tuple[Mapping[str, StoredArray], str]] = {}  # the file, and the name in it
        self._matrices: dict[int, tuple[Array, HubTensor]] = {}  # the consumed ones, by the address of their data
        for file in files:
            for stored_name in file:
                name = _replace_tensorflow_names(stored_name.removeprefix(f"{prefix}."))
                reject_if(name in self._remaining, f"two tensors for {name}")
                self._remaining[name] = file, stored_name

    def has_tensor(self, name: str) -> bool:
        return name in self._remaining

    def has_module(self, module: str) -> bool:
        return self.has_tensor(f"{module}.weight")

    def find_indices(self, module_template: str, start: int = 0) -> list[int]:
        """Return the consecutive indices from `start` for which the module `module_template.format(index)` exists."""
        return list(takewhile(lambda index: self.has_module(module_template.format(index)), count(start)))

    def get_shape(self, name: str) -> Shape:
        return self._map_tensor(name).shape

    def pop_tensor(self, name: str) -> Array:
        """Consume a tensor, and return a float32 copy."""
        return np.array(self.pop_matrix(name), np.float32)

    def pop_matrix(self, name: str) -> Array:
        """Consume a tensor, and return a read-only view in its stored dtype, or a float32 copy of float64."""
        array = self._map_tensor(name)
        reject_if("float" not in array.dtype.name, f"the tensor {name} of dtype {array.dtype.name}")
        _, stored_name = self._remaining.pop(name)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self._matrices[array.ctypes.data] = array, HubTensor(names=[stored_name], shape=list(array.shape))
        return array

    def pop_module(self, module: str) -> dict[str, Array]:
        """Consume the weight of a PyTorch module, and its bias and running statistics if it has them."""
        self.discard(f"{module}.num_batches_tracked")
        keys = [key for key in OPTIONAL_MODULE_KEYS if self.has_tensor(f"{module}.{key}")]
        return {"weight": self.pop_matrix(f"{module}.weight")} | {
            key: self.pop_tensor(f"{module}.{key}") for key in keys
        }

    def concatenate_matrices(self, matrices: Sequence[Array]) -> Array:
        """Return the rows of the consumed `matrices` as one matrix, whose origin is all of them."""
        if len(matrices) == 1:
            return matrices[0]
        is_uniform = len({matrix.dtype for matrix in matrices}) == 1
        result = np.concatenate(matrices, dtype=None if is_uniform else np.float32)
        names = [name for matrix in matrices for name in self._matrices.pop(matrix.ctypes.data)[1].names]
        self._matrices[result.ctypes.data] = result, HubTensor(names=names, shape=list(matrices[0].shape))
        return result

    def find_origins(self, weights: Mapping[str, Array]) -> dict[str, HubTensor]:
        """Return the stored tensors of those `weights` that are views of a consumed matrix."""
        origins = {}
        for name, weight in weights.items():
            if weight.ndim > 1 and weight.ctypes.data in self._matrices:
                matrix, origin = self._matrices[weight.ctypes.data]
                origins[name] = origin.model_copy(update={"is_transposed": weight.strides[:2] != matrix.strides[:2]})
        return origins

    def discard(self, *names: str) -> None:
        """Declare that the tensors or modules `names`, if they exist, have no effect on the result."""
        for name in names:
            for suffix in ("", ".weight", ".bias"):
                self._remaining.pop(name + suffix, None)

    def reject_unused_tensors(self) -> None:
        for _, stored_name in self._remaining.values():
            self._rejections.add_tensor(stored_name)

    def _map_tensor(self, name: str) -> Array:
        reject_if(name not in self._remaining, f"weights without the tensor {name}")
        file, stored_name = self._remaining[name]
        return np.asarray(file[stored_name])


def _replace_tensorflow_names(name: str) -> str:
    return re.sub(r"Norm\.beta$", "Norm.bias", re.sub(r"Norm\.gamma$", "Norm.weight", name))
