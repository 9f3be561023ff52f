"""Segmentation: one class per pixel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.data.images.mask_colours import GREY_STEP
from leafsolve.data.images.masks import VOID_LABEL, MaskOptions, MaskPalette, is_void_convention
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.profiling.base import DatasetProfile, LabelSummary
from leafsolve.data.transforms.targets import MaskTargets
from leafsolve.layers import Layer, Loss
from leafsolve.layers.classification import ClassificationCriterion
from leafsolve.layers.losses import Criterion
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import Task, get_output_layer
from leafsolve.tasks.classification import Classification, ClassTask
from leafsolve.tasks.default_nets import build_channel_layers
from leafsolve.tasks.finetuning_nets import PretrainedModel
from leafsolve.tasks.metrics import (
    MAX_SCORED_CLASSES,
    ConfusionMetrics,
    MetricAccumulator,
    average_defined,
    convert_soft_labels,
    divide_or_none,
    get_label_size,
)
from leafsolve.tasks.options import TaskOptions
from leafsolve.tasks.raw import Raw
from leafsolve.tasks.recipes import (
    CommentedValue,
    Recipe,
    count_epochs,
    make_layer,
)


class SegmentationOptions(TaskOptions, MaskOptions):
    """The `data` section of a segmentation task."""


class Segmentation(ClassTask):
    """The net gives (N, classes, H, W), and the labels are masks of shape (N, H, W)."""

    options_type = SegmentationOptions
    has_masks = True
    supports_directory_output = True
    has_default_base_model = False

    @classmethod
    def from_loss(cls, loss: Loss | None) -> Task:
        return cls(ignore_label=getattr(loss, "ignore_label", None))

    @classmethod
    def from_graph(cls, graph: NetGraph, preprocessing: Preprocessing) -> Task:
        shape, layer = graph.output_shape, get_output_layer(graph)
        has_class_outputs = getattr(layer, "task", None) in (None, Classification.name, cls.name)
        if len(shape) != 4 or not has_class_outputs:
            return Raw()
        class_names = preprocessing.classes or list(map(str, range(shape[1])))
        return cls(class_names=class_names, ignore_label=getattr(layer, "ignore_label", None))

    def fit_data(self, options: TaskOptions, seed: int, inherited: InheritedPreprocessing) -> TrainingData:
        """The `ignore_label` of the loss is the default of that of the data."""
        assert isinstance(options, SegmentationOptions)
        if options.ignore_label is None:
            options = options.model_copy(update={"ignore_label": self.ignore_label})
        data = super().fit_data(options, seed, inherited)
        if not isinstance(data.preprocessing.targets, MaskTargets):
            options.reject_options("masks that are not image files", "mask_classes", "mask_alignment")
        return data

    def complete_layers(
        self, layers: Sequence[Layer], options: TaskOptions, preprocessing: Preprocessing
    ) -> list[Layer]:
        """Give the label of ignored pixels to each loss and metric that takes the masks."""
        targets = preprocessing.targets
        ignore_label = targets.palette.ignore_label if isinstance(targets, MaskTargets) else None
        ignore_label = getattr(options, "ignore_label", None) if ignore_label is None else ignore_label
        if ignore_label is None:
            return list(layers)
        copies = [layer.copy_unbound({}) for layer in layers]
        for index, outer in enumerate(copies):
            for layer in (outer, *outer.walk_nested_layers()):
                if isinstance(layer, Criterion) and (len(layer.inputs or []) < 2 or "label" in (layer.inputs or [])):
                    _set_ignore_label(layer, ignore_label, index)
        return copies

    def create_metrics(
        self, graph: NetGraph, preprocessing: Preprocessing, dataset: Dataset, group: ProcessGroup
    ) -> MetricAccumulator | None:
        if get_label_size(graph, dataset) <= 1 or len(self.class_names) > MAX_SCORED_CLASSES:
            return None
        return SegmentationMetrics(convert_soft_labels(graph, dataset), group, self.class_names, self.ignore_label)

    def prefers_directory_output(self, preprocessing: Preprocessing) -> bool:
        return isinstance(preprocessing.targets, MaskTargets)

    def write_directory(
        self, directory: Path, outputs: Iterable[Array], preprocessing: Preprocessing, dataset: Dataset
    ) -> None:
        """Write a PNG file with the name and size of each image, in the colors of the training masks."""
        class_count = len(self.class_names)
        if isinstance(preprocessing.targets, MaskTargets):
            palette = preprocessing.targets.palette
        else:
            palette = MaskPalette(colours=[index * GREY_STEP for index in range(class_count)])
        paths = _choose_mask_paths(directory, dataset)
        sizes = _read_image_sizes(dataset)
        directory.mkdir(parents=True, exist_ok=True)
        for logits, size, path in zip(chain.from_iterable(outputs), sizes, paths, strict=True):
            height, width = logits.shape[1:]
            palette.write_mask(logits[:class_count].argmax(axis=0), size or (width, height), path)

    def infer_classes(self, labels: LabelSummary) -> list[str]:
        if not labels.are_masks:
            raise InputError(
                f"{labels.source_name}: masks should be class indices from 0, with the height and width of the images"
            )
        if not labels.class_names and is_void_convention(values := np.unique(labels.values).astype(int).tolist()):
            return list(map(str, range(values[-2] + 1)))
        return labels.list_classes()

    def build_recipe(self, profile: DatasetProfile) -> Recipe:
        """Return a U-Net (Ronneberger et al., 2015) that halves the resolution up to three times."""
        depth = int(min(max(math.log2(min(profile.examples.shape[-2:]) / 4), 0), 3))
        net = [*build_channel_layers(profile), _build_stage("down0", 16)]
        for level in range(1, depth + 1):
            net += [
                make_layer("Pooling", name=f"pool{level}", kernel_size=2),
                _build_stage(f"down{level}", 16 << level),
            ]
        for level in reversed(range(depth)):
            net += [
                make_layer("Resize", name=f"upsample{level}", inputs=[net[-1].value["name"], f"down{level}"]),
                make_layer("Concat", inputs=[f"upsample{level}", f"down{level}"]),
                _build_stage(f"up{level}", 16 << level),
            ]
        comment = "one logit per class and pixel"
        net += [
            make_layer("Convolution", comment, name="output", num_output=self.count_outputs(profile), kernel_size=1),
            self._build_loss(profile),
        ]
        epochs = count_epochs(400, 8, profile.sample_count, min_epochs=3)
        return Recipe(net, batch_size=8, epochs=epochs, base_lr=5e-3, weight_decay=0.05)

    def _build_loss(self, profile: DatasetProfile) -> CommentedValue:
        if (ignore_label := _get_ignore_label(profile)) is None or "ignore_label" in profile.section:
            return make_layer(self.default_loss)
        return make_layer(self.default_loss, "unlabelled pixels", ignore_label=ignore_label)

    def build_finetuning_recipe(self, profile: DatasetProfile, base_model: PretrainedModel) -> Recipe:
        raise InputError("--from does not apply to segmentation: to start from a run, set train.weights in the config")

    def describe_targets(self, profile: DatasetProfile, is_inferred: bool) -> str:
        ignore_label = _get_ignore_label(profile)
        detail = "" if ignore_label is None else f"; pixels labelled {ignore_label} are ignored"
        return f"masks of {super().describe_targets(profile, is_inferred)}{detail}"


def _get_ignore_label(profile: DatasetProfile) -> int | None:
    """Return the label of the pixels that have no class, if there are any."""
    if isinstance(targets := profile.preprocessing.targets, MaskTargets):
        return targets.palette.ignore_label
    has_void = len(profile.classes) <= VOID_LABEL == profile.labels.max()
    return profile.section.get("ignore_label", VOID_LABEL if has_void else None)


def _set_ignore_label(layer: Criterion, ignore_label: int, index: int) -> None:
    """Make `layer`, which is at or inside `index` of the net, skip `ignore_label`."""
    subject = f"{type(layer).__name__} must skip the pixels that the data labels {ignore_label}"
    if not isinstance(layer, ClassificationCriterion):
        raise OptionError(
            f"{subject}, but has no ignore_label: use a loss such as SoftmaxCrossEntropy, or list every mask value "
            "under data.mask_classes",
            index,
        )
    if layer.ignore_label not in (None, ignore_label):
        raise OptionError(f"{subject}, but its ignore_label is {layer.ignore_label}: remove that", index)
    layer.ignore_label = ignore_label


def _build_stage(name: str, channel_count: int) -> CommentedValue:
    layers = [
        make_layer("Convolution", num_output=channel_count, kernel_size=3, pad=1, bias=False),
        make_layer("BatchNorm"),
        make_layer("ReLU"),
    ]
    return make_layer("Sequential", name=name, repeat=2, layers=[layer.value for layer in layers])


def _choose_mask_paths(directory: Path, dataset: Dataset) -> list[Path]:
    """Return an unused path for each sample: its file's stem, prefixed with its index if stems repeat."""
    stems = [Path(path).stem for path in dataset.file_paths or map(str, range(len(dataset)))]
    if len(set(stems)) < len(stems):
        stems = [f"{index}-{stem}" for index, stem in enumerate(stems)]
    paths = [directory / f"{stem}.png" for stem in stems]
    if existing := next(filter(Path.exists, paths), None):
        raise InputError(f"{existing}: exists already, and is left as it is: choose another --out")
    return paths


def _read_image_sizes(dataset: Dataset) -> list[tuple[int, int] | None]:
    """Return the (W, H) of each sample's file, or None for samples that are not files."""
    from leafsolve.data.images.decoding import get_upright_size, map_images

    if dataset.file_paths and Path(dataset.file_paths[0]).is_file():
        return list(map_images(dataset.file_paths, get_upright_size, "Listing images"))
    return [None] * len(dataset)


class SegmentationMetrics(ConfusionMetrics):
    """Pixel accuracy, and the intersection over union as a mean over the classes."""

    def add_batch(self, output: Array) -> None:
        self.count_predictions(self.cursor.advance(len(output)), output[:, : len(self.class_names)].argmax(axis=1))

    def summarize(self, true_positives: Array, actual: Array, predicted: Array) -> dict[str, float | None]:
        unions = (actual + predicted - true_positives) * self.is_counted(np.arange(len(actual)))
        return {"iou": average_defined(map(divide_or_none, true_positives, unions))}

    def describe_class(self, true_positives: float, actual: float, predicted: float) -> dict[str, Any]:
        iou = divide_or_none(true_positives, actual + predicted - true_positives)
        return super().describe_class(true_positives, actual, predicted) | {"iou": iou}
