"""Sources of image files."""

from abc import abstractmethod
from pathlib import Path

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import InputError
from leafsolve.data.array_fitting import BYTE_SCALE, TrainingSamples, decode_training_images, fit_image_decoding
from leafsolve.data.arrays.records import is_image_list, read_image_list
from leafsolve.data.images.directories import (
    IMAGE_SUFFIXES,
    list_class_images,
    list_image_files,
    list_images_and_masks,
)
from leafsolve.data.images.masks import MaskOptions
from leafsolve.data.options import ARRAY_OPTIONS, IMAGE_OPTIONS, DataOptions
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.profiling.base import OptionsParser, Profiler, Section
from leafsolve.data.profiling.images import ImageDirectoryProfiler
from leafsolve.data.sources.base import FileSource, Source
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import TargetTransform
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.targets import MaskTargets


class ImageSource(Source):
    """Images that are decoded at once into one array."""

    def read_samples(self, inputs: ArrayInput, targets: TargetTransform, labelled: bool) -> Dataset:
        if not inputs.image:
            self._reject_view("arrays")
        return self._decode_images(inputs.image, targets, labelled)

    def has_images(self) -> bool:
        return True

    @abstractmethod
    def _decode_images(self, decoding: ImageDecoding, targets: TargetTransform, labelled: bool) -> Dataset: ...


class ImageFileSource(ImageSource, FileSource):
    """One image file."""

    description = "an image file"

    @staticmethod
    def matches(value: Path) -> bool:
        return value.suffix.lower() in IMAGE_SUFFIXES

    def _decode_images(self, decoding: ImageDecoding, targets: TargetTransform, labelled: bool) -> Dataset:
        return decoding.decode(self.name, [str(self.path)])


class ImageListSource(ImageSource, FileSource):
    """A text file in Caffe's format: an image file name and a class index on each line."""

    description = "an image list"
    accepted_options = (*ARRAY_OPTIONS, *IMAGE_OPTIONS, "image_root")

    @staticmethod
    def matches(value: Path) -> bool:
        return is_image_list(value)

    def _decode_images(self, decoding: ImageDecoding, targets: TargetTransform, labelled: bool) -> Dataset:
        return decoding.decode(self.name, *read_image_list(self.path, self.image_root))

    def read_training_samples(
        self, options: DataOptions, has_masks: bool, previous: Preprocessing | None
    ) -> TrainingSamples:
        if has_masks:
            raise InputError(f"{self.name}: an image list has no masks: use a directory of images and masks")
        files, labels = read_image_list(self.path, self.image_root)
        decoding = fit_image_decoding(options, files, previous, keep_common_size=True)
        dataset = decode_training_images(decoding, self.name, files, labels, fitting=not previous)
        return TrainingSamples(dataset, BYTE_SCALE, decoding)


class ImageDirectorySource(ImageSource, FileSource):
    """A directory of images. Their labels are class directories, or masks."""

    description = "a directory of images"
    accepted_options = (*ARRAY_OPTIONS, *IMAGE_OPTIONS, "class_depth")

    @staticmethod
    def matches(value: Path) -> bool:
        return value.is_dir()

    def _decode_images(self, decoding: ImageDecoding, targets: TargetTransform, labelled: bool) -> Dataset:
        if isinstance(targets, MaskTargets):
            files, mask_files = list_images_and_masks(self.path, labelled)
            dataset = decoding.decode(self.name, files)
            return targets.palette.add_labels(dataset, mask_files, decoding.mask_alignment) if labelled else dataset
        if labelled:
            files, labels = list_class_images(self.path, decoding.class_depth, targets.classes or ())
            return decoding.decode(self.name, files, labels)
        return decoding.decode(self.name, list_image_files(self.path))

    def read_training_samples(
        self, options: DataOptions, has_masks: bool, previous: Preprocessing | None
    ) -> TrainingSamples:
        if has_masks:
            return self._read_masked_samples(options, previous)
        files, labels = list_class_images(self.path, options.class_depth)
        decoding = fit_image_decoding(options, files, previous)
        dataset = decode_training_images(decoding, self.name, files, labels, fitting=not previous)
        return TrainingSamples(dataset, BYTE_SCALE, decoding)

    def _read_masked_samples(self, options: DataOptions, previous: Preprocessing | None) -> TrainingSamples:
        from leafsolve.data.images.mask_inference import fit_palette

        mask_options = options if isinstance(options, MaskOptions) else MaskOptions()
        files, mask_files = list_images_and_masks(self.path, labelled=True)
        decoding = fit_image_decoding(options, files, previous)
        decoding.resize = None  # a mask covers the whole image, so the image must not be cropped
        dataset = decode_training_images(decoding, self.name, files, None, fitting=not previous)
        previous_image = previous.array_input.image if previous and previous.array_input else None
        decoding.mask_alignment = mask_options.mask_alignment or getattr(previous_image, "mask_alignment", None)
        previous_palette = previous.targets.palette if previous and isinstance(previous.targets, MaskTargets) else None
        palette = fit_palette(mask_files, mask_options, previous_palette)
        if len(palette.colours) < 2:
            detail = f" besides the ignored {palette.ignore_label}" if palette.ignored else ""
            raise InputError(f"{self.name}: contains images and masks, but the masks have only one colour{detail}")
        dataset = palette.add_labels(dataset, mask_files, decoding.mask_alignment)
        return TrainingSamples(dataset, BYTE_SCALE, decoding, MaskTargets(palette=palette))

    def create_profiler(self, section: Section, parse_options: OptionsParser) -> Profiler:
        return ImageDirectoryProfiler(self, section, parse_options)
