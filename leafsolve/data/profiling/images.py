"""Profiles a directory of images."""

from pathlib import Path

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.data.array_fitting import BYTE_SCALE
from leafsolve.data.images.directories import (
    find_split_directories,
    has_masks,
    list_class_images,
    list_images_and_masks,
)
from leafsolve.data.options import DataOptions
from leafsolve.data.profiling.base import (
    DatasetProfile,
    LabelSummary,
    ProfiledTask,
    Profiler,
    Section,
    select_example_indices,
)

DEFAULT_MASK_SIDE = 128  # pixels, for images of mixed or large sizes


def describe_image_shape(shape: list[int], options: DataOptions) -> Section:
    """Return the keys that decode images to the (C, H, W) `shape`."""
    return {"image_size": shape[1:], "channels": options.channels or ("grey" if shape[0] == 1 else "rgb")}


class ImageDirectoryProfiler(Profiler):
    """Finds the splits, and records the image size and channels, which saves training a pass over the files."""

    def infer_task_name(self) -> str:
        is_segmentation = "class_depth" not in self.section and has_masks(Path(self.section["train"]))
        return "segmentation" if is_segmentation else "classes"

    def create_profile(self, task: ProfiledTask) -> DatasetProfile:
        options = self.get_options()
        self.source.validate_options(options)
        root = Path(options.train)
        train, *validation = [root] if options.class_depth else find_split_directories(root)
        splits = {"train": train} | ({"val": validation[0]} if validation and not options.folds else {})
        self.section = splits | self.section | {"train": train}
        return self._profile_masks(train, task) if task.has_masks else self._profile_classes(train, task)

    def _record_shape(self, shape: list[int]) -> None:
        self.section |= describe_image_shape(shape, self.get_options())

    def _profile_classes(self, directory: Path, task: ProfiledTask) -> DatasetProfile:
        """Decode only the examples."""
        from leafsolve.data.images import decoding

        options = self.get_options()
        files, names = list_class_images(directory, options.class_depth)
        if names is None:
            raise InputError(f"{directory}: expected a directory of images for each class")
        shape = decoding.infer_image_shape(files, options.channels, options.image_size)
        self._record_shape(shape)
        class_names, labels = np.unique(names, return_inverse=True)
        classes = task.infer_classes(LabelSummary(str(directory), labels, tuple(shape), class_names.tolist()))
        if not classes:
            raise InputError(f"{directory}: the only targets of these images are their class directories: omit --task")

        example_files = [files[index] for index in select_example_indices(len(files))]
        is_bgr = options.channels == "bgr"
        try:
            examples = decoding.decode_images(example_files, shape, is_bgr, options.pixel_range, fitting=True)
        except decoding.MissingPixelRangeError:
            self.section["pixel_range"] = decoding.infer_pixel_range(files)
            examples = decoding.decode_images(example_files, shape, is_bgr, self.section["pixel_range"])
        return DatasetProfile(self.section, len(files), examples, labels, classes, options.scale or BYTE_SCALE)

    def _profile_masks(self, directory: Path, task: ProfiledTask) -> DatasetProfile:
        from leafsolve.data.images.decoding import infer_image_shape

        options = self.get_options()
        files, _ = list_images_and_masks(directory, labelled=True, quiet=True)
        self._record_shape(
            infer_image_shape(files, options.channels, options.image_size, default_side=DEFAULT_MASK_SIDE)
        )
        data = task.load_data(self.get_unsplit_options(), seed=0)
        indices = select_example_indices(len(files))[::10]
        examples, labels = (data.train.arrays[name][indices] for name in ("data", "label"))
        classes = data.preprocessing.classes or []
        scale = options.scale or BYTE_SCALE
        return DatasetProfile(self.section, len(files), examples, labels, classes, scale, data.preprocessing)
