"""A dataset in device memory, where batches are gathered and augmented. The host sends only indices and offsets."""

import math
from dataclasses import replace

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.data.stream import SampleStream
from leafsolve.ops import Backend, DType, Expr, Index, Tensor

MAX_UPLOAD_VALUES = 2**24  # in one transfer
SELECTION_SIZE = 4  # for each sample: its index, its crop's top, whether it is flipped, and its crop's left after that


def _create_index_tensor(indices: Array) -> Tensor:
    tensor = Tensor.constant(indices)
    tensor.dtype = DType.INT32
    return tensor


class DeviceDataset:
    """The data of `stream` on the device, read in `slot_count` batches of `batch_size` samples."""

    def __init__(self, stream: SampleStream, slot_count: int, batch_size: int) -> None:
        self.data = replace(stream.data, crop_size=None)
        self.augment = stream.augmenter.options if stream.augmenter else None
        self.tensors: dict[str, Tensor] = {}
        self._is_uploaded = False
        self._selection = Tensor.row_major((slot_count, batch_size, SELECTION_SIZE), dtype=DType.INT32, persistent=True)
        if self.augment:
            self._image_size = self.data.get_sample_shape("data")[-2:]
            # The source row and column of each position of the padded image.
            rows, columns = (self.augment.pad_images(np.arange(size), axes=1) for size in self._image_size)
            self._source_rows = _create_index_tensor(rows)
            self._source_columns = _create_index_tensor(np.stack([columns, columns[::-1]]))
            self._max_left = len(columns) - stream.data.get_sample_shape("data")[-1]

    @staticmethod
    def estimate_bytes(data: Dataset) -> int:
        """Return an upper bound on the device memory that `data` needs."""
        sample_bytes = sum(
            math.prod(array.shape[1:]) * (1 if name in data.pixel_scaling else 4) for name, array in data.arrays.items()
        )
        return len(data) * sample_bytes

    def gather_element(self, name: str, dtype: DType, slot: Expr | int, sample: Index, *indices: Index) -> Expr:
        """Return the augmented element at `indices` of array `name`, for `sample` of the batch in `slot`."""
        if name not in self.tensors:
            self.tensors[name] = self._create_tensor(name, dtype)
        data_index, top, flip, left = (self._selection.at(slot, sample, field) for field in range(SELECTION_SIZE))
        source_indices: list[Index | Expr] = list(indices)
        if self.augment and name in self.data.image_array_names:
            source_indices[-2] = self._source_rows.at(Index.of(top) + indices[-2])
            source_indices[-1] = self._source_columns.at(flip, Index.of(left) + indices[-1])
        return self.tensors[name].at(data_index, *source_indices)

    def _create_tensor(self, name: str, dtype: DType) -> Tensor:
        is_raw_uint8 = self.data.arrays[name].dtype == np.uint8 and name not in self.data.transforms
        if is_raw_uint8 and dtype is DType.FLOAT32:
            dtype = DType.UINT8
        return Tensor.row_major((len(self.data), *self.data.get_sample_shape(name)), dtype=dtype, persistent=True)

    def stage_selection(self, backend: Backend, indices: Array, parameters: Array) -> None:
        """Send the samples and crops of all slots, as `SampleStream.draw_indices` returned them."""
        if not self._is_uploaded:
            self._upload_arrays(backend)
        selection = np.zeros((len(indices), SELECTION_SIZE), np.int32)
        selection[:, 0] = indices
        if self.augment:
            top, left, is_flipped = self.augment.get_crop_parameters(self._image_size, parameters["crop"])
            selection[:, 1:] = np.stack([top, is_flipped, np.where(is_flipped, self._max_left - left, left)], axis=1)
        backend.write(self._selection, selection.reshape(self._selection.shape))

    def _upload_arrays(self, backend: Backend) -> None:
        for name, tensor in self.tensors.items():
            data = self.data.select_arrays([name])
            sample_size = tensor.size // tensor.shape[0]
            chunk_size = max(MAX_UPLOAD_VALUES // sample_size, 1)
            for start in range(0, len(data), chunk_size):
                chunk = data.get_batch(np.arange(start, min(start + chunk_size, len(data))))[name]
                destination = Tensor.row_major(chunk.shape, dtype=tensor.dtype).set_base(tensor, start * sample_size)
                backend.write(destination, chunk)
        self._is_uploaded = True
