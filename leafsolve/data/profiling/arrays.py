"""Profiles a source of arrays."""

from functools import cached_property

import numpy as np

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import InputError
from leafsolve.data.array_fitting import fit_array_inputs, fit_class_names
from leafsolve.data.images.masks import is_void_convention
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.profiling.base import (
    MAX_INFERRED_CLASS_COUNT,
    DatasetProfile,
    LabelSummary,
    ProfiledTask,
    Profiler,
    select_example_indices,
)
from leafsolve.data.sample_weights import add_array_weights
from leafsolve.net.validation import looks_channels_last, validate_dataset


class ArrayProfiler(Profiler):
    """Infers the task from the shape and values of the array `label`."""

    @cached_property
    def _encoded(self) -> tuple[Dataset, Preprocessing]:
        """The validated arrays with class names replaced by indices, and their preprocessing."""
        options = self.get_unsplit_options()
        self.source.validate_options(options)
        samples = self.source.read_training_samples(options, has_masks=False, previous=None)
        inputs = fit_array_inputs(samples, options)
        targets = fit_class_names(samples)
        dataset = targets.apply(inputs.apply(samples.dataset))
        if options.sample_weight:
            add_array_weights(dataset, options.sample_weight)  # validates them
        if not {"data", "label"} <= dataset.arrays.keys():
            names = ", ".join(dataset.arrays)
            raise InputError(f"{dataset.source}: init needs arrays called data and label (or x and y), not {names}")
        if looks_channels_last(shape := dataset.arrays["data"].shape[1:]):
            raise InputError(
                f"{dataset.source}: samples of {shape} look channels-last: save data.transpose(0, 3, 1, 2)"
            )
        shapes = {name: (len(dataset), *dataset.get_sample_shape(name)) for name in ("data", "label")}
        return validate_dataset(dataset, shapes, []), Preprocessing(inputs=inputs, targets=targets)

    @cached_property
    def _labels(self) -> LabelSummary:
        dataset, preprocessing = self._encoded
        values = np.asarray(dataset.arrays["label"][:])
        return LabelSummary(dataset.source, values, dataset.arrays["data"].shape[1:], preprocessing.classes)

    def infer_task_name(self) -> str:
        labels = self._labels
        if labels.are_soft_labels:
            return "classes"
        if labels.are_binary_vectors:
            return "multilabel"
        if labels.are_masks and labels.values.ndim == 3:
            values = np.unique(labels.values).astype(int).tolist()
            if values[-1] < MAX_INFERRED_CLASS_COUNT or is_void_convention(values):
                return "segmentation"
        max_class_count = max(len(labels.values) / 3, MAX_INFERRED_CLASS_COUNT)
        has_few_indices = labels.are_class_indices and labels.values.max() < max_class_count
        return "classes" if labels.class_names or has_few_indices else "values"

    def create_profile(self, task: ProfiledTask) -> DatasetProfile:
        dataset, preprocessing = self._encoded
        assert preprocessing.array_input
        examples = dataset.select_arrays(["data"]).get_batch(select_example_indices(len(dataset)))["data"]
        classes = task.infer_classes(self._labels)
        scale = preprocessing.array_input.scaling.scale
        return DatasetProfile(self.section, len(dataset), examples, self._labels.values, classes, scale, preprocessing)
