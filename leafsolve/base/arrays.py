"""`Dataset`: named arrays whose first axis indexes the samples."""

from __future__ import annotations

import hashlib
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from leafsolve.base.cache import get_cache_directory
from leafsolve.base.errors import InputError

Array = NDArray[Any]

INPUT_NAME_ALIASES = {"data": "data", "label": "label", "x": "data", "y": "label"}
LABEL_MASK_NAME = "label.mask"  # the array that is 0 where `label` is missing, and 1 elsewhere
SAMPLE_WEIGHT_NAME = "sample.weight"  # the array of each sample's weight in every loss and metric
POSITIONS_NAME = "data.positions"  # if samples are packed, the array of each token's index within its sequence
PROBABILITY_SUM_TOLERANCE = 0.02  # allows for soft labels that were rounded to two decimals
DIGEST_CHUNK_VALUES = 2**18
MAX_IN_MEMORY_BYTES = 2**28  # larger decoded datasets are memory-mapped
MAX_IN_MEMORY_LENGTH = 2**20  # so are longer arrays, since a table has several of that length


def needs_float64(mean: Any, std: Any) -> bool:
    """Return whether `mean` is so large relative to `std` that float32 would lose the differences between values."""
    return bool(np.any(np.abs(mean) > 1000 * np.asarray(std)))


def is_distribution(values: Array) -> Array:
    """Return whether `values` are non-negative and sum to 1 along axis 1, for each index of the other axes."""
    sums = values.sum(axis=1, dtype=float)
    return np.asarray((values >= 0).all(axis=1) & (np.abs(sums - 1) <= PROBABILITY_SUM_TOLERANCE))


def get_lengths_name(name: str) -> str:
    """Return the name of the array that holds the unpadded length of each sequence in the array `name`."""
    return f"{name}.length"


def get_segments_name(name: str) -> str:
    """Return the name of the array that is 1 at the second text of each pair in the array `name`, and 0 elsewhere."""
    return f"{name}.segments"


class IndexableArray(Protocol):
    """An array, or an object that computes its samples on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, indices: Any, /) -> Any: ...


class ChannelScaling(NamedTuple):
    """The transform (x − `mean`) · `factor`. Each field has one value, or one per channel."""

    mean: tuple[float, ...]
    factor: tuple[float, ...]

    def apply(self, batch: Any) -> Any:
        """Return `batch`, a NumPy or traced array with the channels on axis 1, scaled."""
        mean, factor = (np.reshape(values, (-1, *[1] * (batch.ndim - 2))) for values in self)
        return scale_values(batch, mean, factor)


def scale_values(values: Any, mean: Any, factor: Any) -> Any:
    """Return scaled inputs. This is the formula on the host, on the device and in ONNX."""
    return (values - mean) * factor


@dataclass(frozen=True, eq=False)
class Dataset:
    """Named arrays, a selection of their samples, and the transforms that are applied to each batch."""

    arrays: Mapping[str, IndexableArray]
    source: str = "the data"  # names the dataset in messages
    indices: Array | None = None  # the selected samples; None selects all
    file_paths: list[str] | None = None  # one per sample, if samples are files
    identifier_columns: Mapping[str, Callable[[], list[str]]] = field(default_factory=dict)  # read on demand
    transforms: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    pixel_scaling: Mapping[str, ChannelScaling] = field(default_factory=dict)  # applied to uint8 arrays on the device
    crop_size: tuple[int, ...] | None = None  # (H, W) of the center crop

    is_lazy: ClassVar[bool] = False  # whether user code computes a sample on each read, so that it must not be cached

    @property
    def total_count(self) -> int:
        """The sample count before selection. Arrays that the net ignores may have another length."""
        for name in ("data", "label"):
            if name in self.arrays:
                return self.arrays[name].shape[0]
        lengths = Counter(array.shape[0] for array in self.arrays.values())
        return lengths.most_common(1)[0][0]

    @property
    def image_array_names(self) -> list[str]:
        """The arrays that are cropped and flipped together: `data`, and others of the same height and width."""
        image_size = self.arrays["data"].shape[-2:] if "data" in self.arrays else None
        return [name for name, array in self.arrays.items() if len(array.shape) > 2 and array.shape[-2:] == image_size]

    def __len__(self) -> int:
        return self.total_count if self.indices is None else len(self.indices)

    def select_range(self, positions: range) -> Dataset:
        """Return a dataset of the consecutive samples at `positions`."""
        return replace(self, indices=self.get_source_indices(np.arange(positions.start, positions.stop)))

    def select_arrays(self, names: Iterable[str]) -> Dataset:
        """Return a dataset that has only the arrays `names`."""
        arrays = {name: self.arrays[name] for name in names}
        if list(arrays) == list(self.arrays):
            return self
        pixel_scaling = {name: scaling for name, scaling in self.pixel_scaling.items() if name in arrays}
        return replace(self, arrays=arrays, pixel_scaling=pixel_scaling)

    def read_arrays(self, indices: Array, sample_seeds: Array | None) -> dict[str, Array]:
        """Return the untransformed samples at `indices` of the source. Only a lazy dataset uses `sample_seeds`."""
        return {name: array[indices] for name, array in self.arrays.items()}

    def get_batch(
        self,
        positions: Array,
        crop_function: Callable[[Array], Array] | None = None,
        sample_seeds: Array | None = None,
    ) -> dict[str, Array]:
        """Return the samples at `positions` as they are sent to the device.

        Args:
            positions: Indices into the selected samples.
            crop_function: Replaces the center crop of images.
            sample_seeds: Seed the random transforms of a lazy dataset. By default each sample has a fixed seed.
        """
        arrays = self.read_arrays(self.get_source_indices(positions), sample_seeds)
        batch = {name: self.transforms.get(name, np.asarray)(array) for name, array in arrays.items()}
        if crop_function:
            batch |= {name: crop_function(batch[name]) for name in self.image_array_names}
        elif self.crop_size:
            batch |= {name: _crop_center(batch[name], *self.crop_size) for name in self.image_array_names}
        return batch

    def read_sample_weights(self) -> Array:
        """Return the weight of each selected sample as float64. Without `SAMPLE_WEIGHT_NAME`, all are 1."""
        if SAMPLE_WEIGHT_NAME not in self.arrays:
            return np.ones(len(self))
        return np.asarray(self.arrays[SAMPLE_WEIGHT_NAME][self.get_source_indices(np.arange(len(self)))], float)

    def get_sample_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of one sample of the array `name`, after cropping."""
        shape = self.arrays[name].shape[1:]
        if self.crop_size and name in self.image_array_names:
            return (*shape[:-2], *map(min, shape[-2:], self.crop_size))
        return shape

    def get_batch_shapes(self, batch_size: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of a batch of each array, omitting arrays whose samples are empty."""
        sample_shapes = {name: self.get_sample_shape(name) for name in self.arrays}
        return {name: (batch_size, *shape) for name, shape in sample_shapes.items() if all(shape)}

    def compute_digest(self) -> str:
        """Return the SHA-256 of the selected samples. Images are hashed undecoded, since decoders differ slightly."""
        digest = hashlib.sha256()
        indices = self.get_source_indices(np.arange(len(self)))
        for name, array in sorted(self.arrays.items()):
            if name == "data" and self.file_paths:
                for index in indices.tolist():
                    digest.update(Path(self.file_paths[index]).read_bytes())
                continue
            stored = getattr(array, "compact", array)  # a table before its one-hot encoding
            sample_size = max(math.prod(stored.shape[1:]), 1)
            chunk_size = max(DIGEST_CHUNK_VALUES // sample_size, 1)
            for start in range(0, len(indices), chunk_size):
                digest.update(np.ascontiguousarray(stored[indices[start : start + chunk_size]]).data)
        return digest.hexdigest()

    def get_source_indices(self, positions: Array) -> Array:
        """Convert `positions` among the samples in use to indices into the arrays."""
        return positions if self.indices is None else self.indices[positions]


def _crop_center(images: Array, height: int, width: int) -> Array:
    top = (images.shape[-2] - height) // 2
    left = (images.shape[-1] - width) // 2
    return images[..., top : top + height, left : left + width]


def create_dataset(values: Mapping[str, Any], source: str) -> Dataset:
    """Return a dataset of the numeric arrays in `values`. `x` and `y` alias `data` and `label`, which may be text."""
    try:
        arrays = {name: np.asarray(value) for name, value in values.items()}
    except ValueError as error:
        raise InputError(f"{source}: the rows of an array differ in shape ({error})") from error
    for alias, standard_name in INPUT_NAME_ALIASES.items():
        if standard_name not in arrays and (names := [name for name in arrays if name.lower() == alias]):
            arrays[standard_name] = arrays[names[0]]
    usable_arrays = {}
    for name, array in arrays.items():
        if name == "label" and array.dtype == object and all(isinstance(item, str) for item in array.flat):
            array = array.astype(str)
        accepted_kinds = "biufUS" if name == "label" else "biuf"
        if array.ndim and array.dtype.kind in accepted_kinds:
            usable_arrays[name] = array.view(np.int8) if array.dtype.kind == "b" else array
        elif name in ("data", "label"):
            raise InputError(
                f"{source}: '{name}' should hold rows of numbers, not {array.dtype} of shape {array.shape}"
            )
    dataset = Dataset(usable_arrays, source)
    if not usable_arrays or not len(dataset):
        raise InputError(f"{source}: holds no rows of numbers")
    return dataset


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike, array_count: int = 1) -> Array:
    """Return an uninitialized array, memory-mapped if it is long, or if `array_count` such arrays are large."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize * array_count
    if not byte_count or (byte_count <= MAX_IN_MEMORY_BYTES and max(shape, default=0) <= MAX_IN_MEMORY_LENGTH):
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def spill_array(array: Array) -> Array:
    """Return `array`, or a memory-mapped copy if it is long."""
    if len(array) <= MAX_IN_MEMORY_LENGTH:
        return array
    copy = allocate_array(array.shape, array.dtype)
    copy[:] = array
    return copy
