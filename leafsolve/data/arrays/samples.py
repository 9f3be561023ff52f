"""Reads the samples of a Python object that has `__len__` and `__getitem__`, and converts them to NumPy arrays."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import INPUT_NAME_ALIASES, Array
from leafsolve.base.errors import InputError
from leafsolve.data.arrays.seeding import preserve_global_generators, seed_global_generators

DEFAULT_NAMES = ("data", "label")

Sample = dict[str, Any]  # the unconverted values of one sample, by array name
ImageConverter = Callable[[Any, str], Array]  # takes a Pillow image, and its location for error messages


class Field(NamedTuple):
    """The shape and dtype of one value of a sample."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def is_image(value: Any) -> bool:
    """Return whether `value` is a Pillow image, without importing Pillow."""
    return hasattr(value, "getpixel")


def is_array_or_image(value: Any) -> bool:
    """Return whether `value` is a Pillow image, or an array or tensor with at least one axis."""
    return is_image(value) or getattr(value, "ndim", 0) > 0


def _name_values(sample: Any, location: str) -> Sample:
    """Return the values of `sample` by array name."""
    if isinstance(sample, tuple) and hasattr(sample, "_asdict"):
        sample = sample._asdict()
    if isinstance(sample, Mapping):
        values = {str(name): value for name, value in sample.items()}
        aliases = {
            INPUT_NAME_ALIASES[name.lower()]: values[name] for name in values if name.lower() in INPUT_NAME_ALIASES
        }
        return aliases | values
    is_pair = isinstance(sample, list) and len(sample) == 2 and is_array_or_image(sample[0])
    if not (isinstance(sample, tuple) or is_pair):
        return {"data": sample}
    if len(sample) not in (1, 2):
        raise InputError(
            f"{location}: is a tuple of {len(sample)} values, expected (data, label): "
            "to pass more arrays, return a dict of them by name"
        )
    return dict(zip(DEFAULT_NAMES, sample, strict=False))


def _copy_to_numpy(value: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.array(value)
    return array.view(np.int8) if array.dtype == bool else array


def _format_dtype(dtype: np.dtype[Any]) -> str:
    """Return the name of `dtype`, without the bit count that NumPy appends for strings."""
    return "str" if dtype.kind == "U" else dtype.name


class SampleReader:
    """Reads and validates samples of `dataset`. Errors start with `name` and the sample index.

    Each `__getitem__` call runs with freshly seeded global random generators, so a sample is a pure function of its
    index and its seed. The default seed is the index.
    """

    def __init__(self, dataset: Any, name: str) -> None:
        self.name = name
        self._dataset = dataset
        try:
            self.sample_count = len(dataset)
        except Exception as error:
            raise InputError(f"{name}: __len__ raised {type(error).__name__}: {error}") from error
        if not self.sample_count:
            raise InputError(f"{name}: has no samples")
        self.fields: dict[str, Field] = {}
        self._convert_image: ImageConverter | None = None

    def map_samples(
        self, function: Callable[[Sample, int], Any], indices: Sequence[int], seeds: Sequence[int] | None = None
    ) -> list[Any]:
        """Return `function(sample, index)` for each of `indices`, read with the corresponding one of `seeds`."""
        with preserve_global_generators():
            pairs = zip(indices, indices if seeds is None else seeds, strict=True)
            return [function(self._read_sample(index, seed), index) for index, seed in pairs]

    def read_raw_samples(self, indices: Sequence[int]) -> list[Sample]:
        """Return the unconverted samples at `indices`."""
        return self.map_samples(lambda sample, _: sample, indices)

    def _read_sample(self, index: int, seed: int) -> Sample:
        seed_global_generators(seed)
        try:
            sample = self._dataset[index]
        except Exception as error:
            raise InputError(
                f"{self.get_location(index)}: __getitem__ raised {type(error).__name__}: {error}"
            ) from error
        return _name_values(sample, self.get_location(index))

    def get_location(self, index: int) -> str:
        """Return the prefix of an error message about the sample `index`."""
        return f"{self.name}: sample {index}"

    def infer_fields(self, convert_image: ImageConverter | None) -> None:
        """Set `fields` from sample 0, omitting values that a net cannot take unless they are `data` or `label`."""
        self._convert_image = convert_image
        (sample,) = self.read_raw_samples([0])
        for name in sample:
            try:
                array = self._convert_value(sample, name, 0)
            except InputError:
                if name in DEFAULT_NAMES:
                    raise
            else:
                self.fields[name] = Field(array.shape, array.dtype)
        if not self.fields:
            raise InputError(f"{self.get_location(0)}: has no numeric value: got {reprlib.repr(sample)}")

    def _convert_value(self, sample: Sample, name: str, index: int) -> Array:
        location = f"{self.get_location(index)}: '{name}'"
        if name not in sample:
            raise InputError(f"{location} is missing: the sample has {', '.join(sample) or 'no values'}")
        value = sample[name]
        if is_image(value) and name != "label":
            if not self._convert_image:
                raise InputError(f"{location} is an image, but the model takes arrays")
            return self._convert_image(value, location)
        try:
            array = _copy_to_numpy(value)
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            raise InputError(f"{location} cannot be converted to an array ({error})") from error
        is_class_name = name == "label" and array.dtype.kind == "U" and not array.ndim
        if array.dtype.kind not in "iuf" and not is_class_name:
            expected = "numbers or a class name" if name == "label" else "numbers or an image"
            raise InputError(f"{location} is {reprlib.repr(value)}, expected {expected}")
        return array

    def convert_field(self, sample: Sample, name: str, index: int) -> Array:
        """Return the value `name` of the `sample` at `index` as a finite array that is compatible with sample 0."""
        array = self._convert_value(sample, name, index)
        field = self.fields[name]
        location = f"{self.get_location(index)}: '{name}'"
        if array.shape != field.shape:
            raise InputError(f"{location} has shape {array.shape}, but in sample 0 it has {field.shape}")
        # uint8 arrays are scaled as pixels, so they cannot be mixed with other numbers.
        is_uint8_mixed = array.ndim and (array.dtype == np.uint8) != (field.dtype == np.uint8)
        if is_uint8_mixed or (array.dtype.kind == "U") != (field.dtype.kind == "U"):
            actual, expected = _format_dtype(array.dtype), _format_dtype(field.dtype)
            raise InputError(f"{location} has dtype {actual}, but in sample 0 it has {expected}")
        if array.dtype.kind == "f":
            is_finite = np.abs(array) <= np.finfo(np.float32).max
            if not is_finite.all():
                raise InputError(f"{location} contains {array[~is_finite][0]}, expected finite float32 values")
        return array

    def read_arrays(self, names: Sequence[str], indices: Array, seeds: Array | None = None) -> dict[str, Array]:
        """Return the batch of each field in `names`, with one `__getitem__` call per sample."""
        if not len(indices):
            return {name: np.empty((0, *self.fields[name].shape), self.fields[name].dtype) for name in names}
        if seeds is None:  # the last batch of an evaluation is padded with repeated indices
            distinct_indices, positions = np.unique(indices, return_inverse=True)
            if len(distinct_indices) < len(indices):
                return {name: array[positions] for name, array in self.read_arrays(names, distinct_indices).items()}

        def convert_sample(sample: Sample, index: int) -> list[Array]:
            return [self.convert_field(sample, name, index) for name in names]

        samples = self.map_samples(convert_sample, indices.tolist(), None if seeds is None else seeds.tolist())
        return dict(zip(names, map(np.stack, zip(*samples, strict=True)), strict=True))
