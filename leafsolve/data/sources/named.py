"""The source of a named dataset."""

from functools import partial
from typing import Any

from leafsolve.base.arrays import Dataset
from leafsolve.base.memoization import memoize
from leafsolve.data.array_fitting import TrainingSamples
from leafsolve.data.arrays.named import NAMED_DATASETS, read_named_dataset
from leafsolve.data.options import ARRAY_OPTIONS, DataOptions
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.profiling.base import Section
from leafsolve.data.sources.arrays import ArraySource
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.targets import ClassTargets


class NamedSource(ArraySource):
    """A named dataset. Training reads both of its splits, and evaluation and prediction read the test split."""

    description = "a named dataset"
    accepted_options = (*ARRAY_OPTIONS, "dataset")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name

    @staticmethod
    def matches(value: Any) -> bool:
        return str(value) in NAMED_DATASETS

    def _read_splits(self) -> tuple[Dataset, Dataset]:
        return memoize("named datasets", self.name, partial(read_named_dataset, self.name))

    def read_arrays(self) -> Dataset:
        return self._read_splits()[1]

    def read_training_samples(
        self, options: DataOptions, has_masks: bool, previous: Preprocessing | None
    ) -> TrainingSamples:
        train, test = self._read_splits()
        dataset = NAMED_DATASETS[self.name]
        has_image_range = dataset.scale == 1 / 255  # if not, image files would be scaled wrongly
        image = ImageDecoding(shape=list(train.get_sample_shape("data"))) if has_image_range else None
        return TrainingSamples(train, dataset.scale, image, ClassTargets(names=dataset.classes), test)

    def get_config_keys(self) -> Section:
        return {"dataset": self.name}
