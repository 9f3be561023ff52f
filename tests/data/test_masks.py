"""Mask files: palettes, void pixels, soft edges, transparency and alignment with their images."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from leafsolve import InputError
from leafsolve.data.images.mask_alignment import apply_orientation
from leafsolve.data.images.masks import is_void_convention
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sources import open_source
from leafsolve.model.model import Model
from leafsolve.net.net import Net
from leafsolve.ops import ReferenceBackend
from leafsolve.storage.migrations import migrate_metadata
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job

SHAPE = (48, 64)
COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [128, 0, 0], [224, 224, 192]])
ORIENTATION_TAG = 274


def draw_discs(class_count, scale=1):
    """Return six masks with a disc for each class but 0, and no class 1 in every third."""
    generator = np.random.default_rng(0)
    rows, columns = (np.indices(np.multiply(SHAPE, scale)) + 0.5) / scale
    labels = np.zeros((6, *rows.shape), np.uint8)
    for index, label in enumerate(labels):
        for value in range(1 + (index % 3 == 1), class_count):
            row, column = generator.uniform(15, np.subtract(SHAPE, 15))
            label[np.hypot(rows - row, columns - column) < 14] = value
    return labels


def save_masks(masks, suffix="png", directory="data", orientations=(), **options):
    for name in ("images", "masks"):
        Path(directory, name).mkdir(parents=True, exist_ok=True)
    for index, mask in enumerate(masks):
        exif = Image.Exif()
        exif[ORIENTATION_TAG] = dict(orientations).get(index, 1)
        Image.new("L", SHAPE[::-1], 40 * index).save(f"{directory}/images/{index}.png", exif=exif)
        image = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
        image.save(f"{directory}/masks/{index}.{suffix}", **options)


def create_job(loss=None, **data):
    net = [{"type": "Convolution", "num_output": 3, "kernel_size": 1}, {"type": "SoftmaxCrossEntropy"} | (loss or {})]
    data = {"train": "data", "task": "segmentation", "val": 0, "batch_size": 3, "image_size": list(SHAPE)} | data
    return Job({"data": data, "net": net, "solver": "SGD", "train": {"max_iter": 1}})


def get_labels(job):
    return job.data.train.arrays["label"]


def create_indexed(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(palette).tolist())
    return image


def create_optimized(label):
    return Image.fromarray(COLOURS[label]).convert("P", palette=Image.Palette.ADAPTIVE)


def create_rgba(rgb, alpha):
    return Image.fromarray(np.dstack([np.broadcast_to(rgb, (*alpha.shape, 3)), alpha]).astype(np.uint8))


ENCODERS = {
    "grey": lambda label, index: Image.fromarray(np.uint8([0, 128, 255])[label]),
    "16-bit": lambda label, index: Image.fromarray(np.uint16([0, 7, 3000])[label]),
    "rgb": lambda label, index: Image.fromarray(COLOURS[label]),
    "shared palette": lambda label, index: create_indexed(label, COLOURS),
    "own palettes": lambda label, index: create_optimized(label),
    "palette and rgb": lambda label, index: create_optimized(label).convert("RGB" if index % 2 else "P"),
    "alpha": lambda label, index: create_rgba(0, np.uint8([255, 128, 0])[label]),
    "black on transparent": lambda label, index: create_rgba(COLOURS[label % 2], np.uint8([255, 255, 0])[label]),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_masks_are_read_and_written_in_their_colours(name):
    labels = draw_discs(3)
    save_masks([ENCODERS[name](label, index) for index, label in enumerate(labels)])
    job = create_job()
    np.testing.assert_array_equal(get_labels(job), labels)
    job.data.preprocessing.targets.palette.write_mask(labels[0], SHAPE[::-1], Path("out.png"))
    mode = "I" if name == "16-bit" else "RGBA"
    np.testing.assert_array_equal(Image.open("out.png").convert(mode), Image.open("data/masks/0.png").convert(mode))


def test_indices_are_matched_by_colour_in_files_with_another_palette():
    labels = draw_discs(3)
    save_masks([create_indexed(label, COLOURS) for label in labels])
    save_masks([*map(create_optimized, labels[:4]), COLOURS[labels[4]], labels[5]], directory="other")
    job = create_job(val="other")
    assert job.data.preprocessing.classes == ["0", "1", "2"]
    np.testing.assert_array_equal(job.data.val.arrays["label"], labels)


def test_random_palettes_are_read_by_index():
    labels, generator = draw_discs(3), np.random.default_rng(0)
    save_masks([create_indexed(label, generator.integers(256, size=(3, 3))) for label in labels])
    np.testing.assert_array_equal(get_labels(create_job()), labels)


def test_cutout_is_read_by_its_alpha():
    labels, photo = draw_discs(2), np.random.default_rng(0).integers(256, size=(*SHAPE, 3))
    save_masks([create_rgba(photo, 255 * label) for label in labels])
    np.testing.assert_array_equal(get_labels(create_job()), labels)


@pytest.mark.parametrize("encoding", ["grey", "palette", "rgb"])
def test_void_is_ignored_by_default(encoding):
    labels = draw_discs(3)
    labels[:, :5] = 255
    palette = np.zeros((256, 3), np.uint8)
    palette[[0, 1, 2, 255]] = COLOURS
    save_masks(
        {"grey": labels, "rgb": palette[labels], "palette": [create_indexed(x, palette) for x in labels]}[encoding]
    )
    job = create_job()
    np.testing.assert_array_equal(get_labels(job), labels)
    model = Model(Net.from_graph(job.graph, ReferenceBackend()), job.data.preprocessing, job.task)
    results, logits = model.compute_metrics(job.data.train), model.predict("data")
    assert [scores["samples"] for scores in results["classes"].values()] == np.bincount(labels[:, 5:].ravel()).tolist()
    losses = np.log(np.exp(logits).sum(1))[:, 5:] - np.take_along_axis(logits[:, :, 5:], labels[:, None, 5:], 1)[:, 0]
    assert results["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert "3 classes" in write_initial_config(Path("c.yaml"), Path("data"))
    np.testing.assert_array_equal(get_labels(Job("c.yaml")), labels)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 255], False), ([0, 128, 255], False), ([0, 85, 170, 255], False), ([0, 1, 2], False), ([0, 15, 255], True)],
)
def test_void_convention_excludes_grey_levels(values, expected):
    assert is_void_convention(values) == expected


@pytest.mark.parametrize(
    ("values", "ignore_label", "classes", "expected"),
    [
        ([0, 128, 255], 255, ["0", "128"], [0, 1, 255]),
        ([1, 2, 3], 3, ["1", "2"], [0, 1, 3]),
        ([1, 2, 3], 1, ["2", "1", "3"], [1, 0, 2]),
        ([0, 50, 100], 2, ["0", "50", "100"], [0, 1, 2]),
        ([0, 1, 255], -1, ["0", "1"], [0, 1, -1]),
    ],
)
def test_ignore_label_is_a_mask_value_or_else_a_class_index(values, ignore_label, classes, expected):
    labels = draw_discs(3)
    save_masks(np.uint8(values)[labels])
    for job in (create_job({"ignore_label": ignore_label}), create_job(ignore_label=ignore_label)):
        assert (job.data.preprocessing.classes, job.task.ignore_label) == (classes, ignore_label)
        np.testing.assert_array_equal(get_labels(job), np.take(expected, labels))


def test_listed_classes_include_255():
    labels = draw_discs(3)
    save_masks(np.uint8([0, 1, 255])[labels])
    np.testing.assert_array_equal(get_labels(create_job(mask_classes=[0, 1, 255])), labels)
    assert "3 classes" in write_initial_config(Path("c.yaml"), Path("data"), ["data.mask_classes=[0, 1, 255]"])
    np.testing.assert_array_equal(get_labels(Job("c.yaml")), labels)


def test_foreground_that_is_1_or_255_by_file_is_rejected():
    save_masks(draw_discs(2) * np.uint8([1, 1, 1, 255, 255, 255])[:, None, None])
    with pytest.raises(InputError, match="some masks have the value 1 and others 255"):
        create_job()


def test_void_is_ignored_in_arrays():
    labels = draw_discs(3)
    labels[:, 0] = 255
    np.savez("d.npz", data=np.float32(labels[:, None]), label=labels)
    assert "3 classes" in write_initial_config(Path("c.yaml"), Path("d.npz"))
    assert Job("c.yaml").task.ignore_label == 255


SOFTENERS = {
    "jpeg": (1, None, {"suffix": "jpg", "quality": 75}),
    "best jpeg": (1, None, {"suffix": "jpg", "quality": 100}),
    "box": (2, Image.Resampling.BOX, {}),
    "bilinear": (3, Image.Resampling.BILINEAR, {}),
    "lanczos": (3, Image.Resampling.LANCZOS, {}),
}


def save_soft_masks(name, colours):
    scale, resampling, options = SOFTENERS[name]
    images = map(Image.fromarray, np.uint8(colours)[draw_discs(len(colours), scale)])
    save_masks([image.resize(SHAPE[::-1], resampling) for image in images], **options)


@pytest.mark.parametrize("colours", [[0, 255], [0, 128], [[0, 0, 0], [255, 0, 0]]])
@pytest.mark.parametrize("name", SOFTENERS)
def test_soft_edges_of_two_classes_are_thresholded(name, colours):
    save_soft_masks(name, colours)
    job = create_job()
    assert len(job.data.preprocessing.classes) == 2
    assert (get_labels(job) == draw_discs(2)).mean() > 0.99


@pytest.mark.parametrize("name", SOFTENERS)
def test_soft_edges_of_more_classes_need_their_list(name):
    save_soft_masks(name, [0, 127, 254])
    with pytest.raises(InputError, match=r"data.mask_classes=\[0, 12\d, 25\d\]"):
        create_job()
    labels = get_labels(create_job(mask_classes=[0, 127, 254]))
    assert (labels == draw_discs(3)).mean() > 0.99
    assert (labels[1] == 1).sum() < 3  # the edge between 0 and 254 is not the class 127


def test_jpeg_of_several_hues_or_of_indices_is_rejected():
    for colours in ([[0, 0, 0], [128, 0, 0], [128, 128, 0], [0, 128, 0]], [0, 1]):
        save_soft_masks("jpeg", colours)
        with pytest.raises(InputError, match="their classes are ambiguous"):
            create_job()


def test_thin_outline_is_a_class():
    labels = 2 * draw_discs(2)
    labels[(labels == 0) & (np.roll(labels, 1, 1) + np.roll(labels, 1, 2) > 0)] = 1
    save_masks(np.uint8([0, 128, 255])[labels])
    np.testing.assert_array_equal(get_labels(create_job()), labels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    image = Image.fromarray(pixels)
    image.getexif()[ORIENTATION_TAG] = orientation
    np.testing.assert_array_equal(apply_orientation(pixels, orientation), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("is_stored", [False, True])
def test_masks_follow_the_rotation_that_their_sizes_show(is_stored):
    labels = draw_discs(2)
    upright = [np.rot90(labels[0], -1), labels[1], np.rot90(labels[2], 2), *labels[3:]]
    save_masks(labels if is_stored else upright, orientations={0: 6, 2: 3})
    expected = [Image.fromarray(label).resize((16, 16), Image.Resampling.NEAREST) for label in upright]
    np.testing.assert_array_equal(get_labels(create_job(image_size=16)), expected)


def test_ambiguous_rotation_needs_the_alignment():
    labels = draw_discs(2)
    save_masks(labels, orientations={2: 3})
    with pytest.raises(InputError, match=r"2.png: the image has an EXIF rotation.*mask_alignment=stored"):
        create_job()
    np.testing.assert_array_equal(get_labels(create_job(mask_alignment="stored"))[2], np.rot90(labels[2], 2))
    np.testing.assert_array_equal(get_labels(create_job(mask_alignment="upright")), labels)


def test_mask_needs_the_aspect_ratio_of_its_image():
    labels = draw_discs(2)
    save_masks([labels[0].repeat(2, 0).repeat(2, 1), *labels[1:]])
    preprocessing = create_job().data.preprocessing
    save_masks([labels[0].repeat(2, 0)])
    with pytest.raises(InputError, match=r"masks/0.png: is 64×96, but .*images/0.png is 64×48"):
        preprocessing.load_dataset(open_source("data"), labelled=True)
    stretching = preprocessing.with_overrides({"mask_alignment": "stretched"})
    np.testing.assert_array_equal(stretching.load_dataset(open_source("data"), labelled=True).arrays["label"], labels)


@pytest.mark.parametrize(
    ("image_pattern", "mask_patterns", "image_count"),
    [
        ("JPEGImages/2007_{}.jpg", ["SegmentationClass/2007_{}.png", "SegmentationObject/2007_{}.png"], 5),
        ("train/{}.png", ["trainannot/{}.png", "testannot/{}.png"], 3),
        ("imgs/{}_img.png", ["gts/{}_gt.png", "other/{}.png"], 3),
        ("leftImg8bit/a_{}_leftImg8bit.png", [f"gtFine/a_{{}}_gtFine_{x}.png" for x in ("labelTrainIds", "color")], 3),
    ],
)
def test_layouts_of_public_datasets(image_pattern, mask_patterns, image_count):
    labels = draw_discs(3)[:3]
    images = np.zeros((image_count, *SHAPE), np.uint8)
    for pattern, arrays in zip([image_pattern, *mask_patterns], [images, labels, labels // 2], strict=True):
        Path("data", pattern).parent.mkdir(parents=True, exist_ok=True)
        for index, array in enumerate(arrays):
            Image.fromarray(array).save(Path("data", pattern.format(index)))
    np.testing.assert_array_equal(get_labels(create_job()), labels)


def test_format_2_model_reads_indices_at_any_size():
    flat = {"image_shape": [1, *SHAPE], "masks": {"colours": [0, 0x010101, 0xFFFFFF], "soft": False}}
    metadata = migrate_metadata({"format_version": 2, "preprocessing": flat})
    preprocessing = Preprocessing.from_config(metadata["preprocessing"])
    labels = draw_discs(3)
    save_masks([create_indexed(np.uint8([0, 1, 255])[label].repeat(2, 0), np.zeros(768, int)) for label in labels])
    np.testing.assert_array_equal(preprocessing.load_dataset(open_source("data"), True).arrays["label"], labels)
