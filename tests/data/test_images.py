"""Image directories: layouts, decoding and pixel ranges."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import leafsolve
from leafsolve import InputError
from leafsolve.data.images import decoding
from leafsolve.data.images.directories import list_class_images
from leafsolve.storage.migrations import migrate_metadata
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config, read_net_inputs


@pytest.fixture
def photo_config():
    """Return a config for dark and light images of mixed sizes, modes and formats."""
    formats = [
        ("RGB", "jpg"),
        ("L", "PNG"),
        ("RGBA", "png"),
        ("P", "gif"),
        ("CMYK", "JPEG"),
        ("RGB", "webp"),
        ("RGB", "bmp"),
    ]
    for name, grey_level in (("dark", 51), ("light", 204)):
        Path("photos", name).mkdir(parents=True)
        for i, (mode, suffix) in enumerate(formats):
            Image.new("RGB", (10 + i, 20 - i), (grey_level,) * 3).convert(mode).save(f"photos/{name}/{i}.{suffix}")
        Image.fromarray(np.full((9, 9), grey_level * 257, np.uint16)).save(f"photos/{name}/deep.png")
    for unrelated_file in ("notes.txt", "dark/Thumbs.db", "dark/._0.jpg"):
        Path("photos", unrelated_file).write_text("no image")
    return make_config(data={"train": "photos", "image_size": [6, 4]}, net=[MLP[0] | {"num_output": 2}, MLP[3]])


@pytest.mark.parametrize("in_memory_bytes", [0, 2**20])
def test_class_directories_are_decoded_and_labelled(photo_config, capsys, monkeypatch, in_memory_bytes):
    monkeypatch.setattr(decoding, "MAX_IN_MEMORY_BYTES", in_memory_bytes)
    data = Job(photo_config).data
    batch = read_net_inputs(data.train)
    assert "skipped 3 unrelated files" in capsys.readouterr().err
    assert isinstance(data.train.arrays["data"], np.memmap) == (not in_memory_bytes)
    assert data.preprocessing.classes == ["dark", "light"] and batch["label"].tolist() == [0] * 8 + [1] * 8
    np.testing.assert_allclose(batch["data"], np.repeat([0.2, 0.8], 8 * 72).reshape(16, 3, 6, 4), atol=0.01)


def test_evaluation_and_one_image_agree_with_validation(photo_config):
    photo_config["data"] |= {"val": "photos", "mean": 100, "augment": {"crop": 3, "flip": True}}
    validation = leafsolve.train(photo_config, "run").metrics[-1]
    model = leafsolve.load("run")
    assert {"phase": "val", "iter": 20} | model.evaluate("photos") == validation
    np.testing.assert_allclose(model.predict("photos/dark/0.jpg"), model.predict("photos")[:1], atol=1e-6)


def test_exif_orientation_is_applied():
    upright, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6  # rotate 90 degrees clockwise for display
    Image.fromarray(np.rot90(upright)).save("rotated.png", exif=exif)
    assert np.array_equal(decoding.decode_images([Path("rotated.png")], (1, 2, 3))[0, 0], upright)


@pytest.mark.parametrize("length", [0, 60])
def test_corrupt_image_error_names_the_file(photo_config, length):
    path = Path("photos/light/6.bmp")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"light.6.bmp: is a corrupt image"):
        Job(photo_config)


def save_rgb16_png(path, pixels):
    """Write a PNG with 16 bits per channel, which Pillow cannot do."""

    def encode_chunk(chunk_type, content):
        return (
            struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
        )

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    Path(path).write_bytes(
        b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", rows) + encode_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("f4", 0, 1),
        ("f4", 0, 1e-3),
        ("u2", 0, 200),
        ("u2", 0, 4095),
        ("i4", -1000, 1000),
        ("i4", 2e9, 2e9 + 99),
        ("rgb", 0, 200),
    ],
)
def test_high_depth_images_keep_their_contrast(dtype, low, high):
    values = np.linspace(low, high, 4 * 36).reshape(4, 6, 6).astype(dtype.replace("rgb", "u2"))
    for i, pixels in enumerate(values):
        Path("photos", "ab"[i // 2]).mkdir(parents=True, exist_ok=True)
        if dtype == "rgb":
            save_rgb16_png(f"photos/{'ab'[i // 2]}/{i}.png", np.stack([pixels] * 3, axis=-1))
        else:
            Image.fromarray(pixels).save(f"photos/{'ab'[i // 2]}/{i}.tif")
    config = make_config(data={"train": "photos"}, net=[MLP[0] | {"num_output": 2}, MLP[3]])
    actual = read_net_inputs(Job(config).data.train)["data"][:, 0]
    assert actual.min() >= 0 and 0.7 < actual.max() <= 1.001
    np.testing.assert_allclose(actual / actual.max(), (values - values.min()) / np.ptp(values), atol=1e-5)
    model = leafsolve.train(config).model
    np.testing.assert_allclose(
        model.predict(next(Path("photos/a").glob("0.*"))), model.predict("photos")[:1], atol=1e-6
    )


@pytest.mark.parametrize("sentinel", [-9999, 65535])
def test_no_data_sentinel_is_excluded_from_pixel_range(sentinel):
    pixels = np.linspace(0, 1, 36, dtype="f4").reshape(6, 6)
    pixels[2, 2] = sentinel
    Image.fromarray(pixels).save("a.tif")
    assert decoding.infer_pixel_range(["a.tif"]) == [0, 1]
    assert decoding.decode_images(["a.tif"], (1, 6, 6), pixel_range=[0, 1])[0, 0, 2, 2] == 255 * (sentinel > 0)


def test_format_1_model_reads_high_bytes():
    pixels = np.arange(0, 65535, 1821, dtype="u2").reshape(6, 6)
    Image.fromarray(pixels).save("a.png")
    saved = migrate_metadata({"format_version": 1, "preprocessing": {"image_shape": [1, 6, 6]}})["preprocessing"]
    np.testing.assert_array_equal(
        decoding.decode_images(["a.png"], (1, 6, 6), pixel_range=saved["inputs"]["image"]["pixel_range"])[0, 0],
        pixels >> 8,
    )


def test_8_bit_model_requires_pixel_range_for_high_depth_image():
    create_image_tree("a/1", "b/1")
    leafsolve.train(make_config(data={"train": "top"}, net=[MLP[0] | {"num_output": 2}, MLP[3]]), "run")
    Image.fromarray(np.full((8, 9), 1023, np.uint16)).save("deep.png")
    with pytest.raises(InputError, match=r"deep.png: has values from 1023 .*data.pixel_range"):
        leafsolve.load("run").predict("deep.png")
    configured = leafsolve.load("run", overrides={"data.pixel_range": [0, 1023]})
    np.testing.assert_allclose(
        configured.predict("deep.png"), configured.predict(Image.new("L", (9, 8), 255)), atol=1e-6
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_inferred_shape_follows_exif_orientation(suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(f"rotated.{suffix}", exif=exif)
    assert decoding.infer_image_shape([f"rotated.{suffix}"]) == [3, 30, 20]


def test_booleans_are_not_scaled():
    booleans = np.random.default_rng(0).random((8, 1, 4, 4)) > 0.5
    actual = read_net_inputs(Job(make_config(data={"train": (booleans, np.arange(8) % 4)})).data.train)
    np.testing.assert_array_equal(actual["data"], booleans)


def create_image_tree(*names):
    for name in names:
        Path("top", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 8)).save(f"top/{name}.png")


def list_class_files(*directories):
    return [f"{directory}/{name}/{i}" for directory in directories for name in ("cat", "dog") for i in range(2)]


@pytest.mark.parametrize(
    ("names", "val"),
    [
        (list_class_files("training_set", "test_set"), "top/test_set"),
        ([*list_class_files("all/seg_train/seg_train", "all/seg_test/seg_test"), "all/seg_pred/1"], "top/all/seg_test"),
        (list_class_files("Train", "test", "valid"), "top/valid"),
        (list_class_files("photos"), 0.1),
        ([*list_class_files("train"), "test/1"], 0.1),
        ([*list_class_files("train"), "test/unknown/1"], 0.1),
        ([*list_class_files("."), "test/1", "cat/0_mask"], 0.1),
        (
            [*list_class_files("."), "test_public/1", "testing_pics/1", "unknown_test/1", "@eaDir/1", "cat/@eaDir/1"],
            0.1,
        ),
        (list_class_files(".", "copy"), 0.1),
        ([*list_class_files("dataset"), "test/1"], 0.1),
        ([f"{name}/{file}" for name in ("cat", "dog") for file in ("0_img", "0_mask", "img_1", "mask_1")], 0.1),
    ],
)
def test_init_separates_classes_from_other_directories(names, val):
    create_image_tree(*names)
    assert "4 samples of shape (1, 8, 9), and 2 classes: cat, dog" in write_initial_config(Path("c.yaml"), Path("top"))
    job = Job("c.yaml")
    assert (job.config.data.val, job.data.preprocessing.classes) == (val, ["cat", "dog"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["images/1", "masks/1"], "images and masks"),
        (["a/images/1", "a/masks/1", "b/images/1", "b/masks/1"], "images and masks"),
        (["images/1", "masks_png/1"], "images and masks"),
        (["imagesTr/1", "labelsTr/1"], "images and masks"),
        (["img/1", "ann/1"], "images and masks"),
        (["leftImg8bit/1", "gtFine/1"], "images and masks"),
        ([*list_class_files("data"), "samples/1"], "contains directories of images"),
        ([*list_class_files("."), "test_cases/1"], "may be a split"),
        (["train/1", "test/1"], "no class directories"),
        (list_class_files("2023", "2024"), "class_depth=2"),
        (["cat/1", "cat/2"], "only the class 'cat'"),
    ],
)
def test_init_rejects_ambiguous_layouts(names, message):
    create_image_tree(*names)
    with pytest.raises(InputError, match=message):
        write_initial_config(Path("c.yaml"), Path("top"))


def test_classes_may_have_any_name_or_depth():
    create_image_tree("train/1", "car/1", "mask/1", "no_mask/1")
    assert "4 classes" in write_initial_config(Path("a.yaml"), Path("top"))
    shutil.rmtree("top")
    create_image_tree(*list_class_files("2023", "2024"))
    for depth, classes in ((1, ["2023", "2024"]), (2, ["cat", "dog"])):
        write_initial_config(Path(f"{depth}.yaml"), Path("top"), [f"data.class_depth={depth}"])
        assert Job(f"{depth}.yaml").data.preprocessing.classes == classes


def test_symbolic_links_duplicate_no_image():
    create_image_tree("a/1", "b/1")
    for name, target in {"self": ".", "up": "..", "above": "../..", "beside": "../b"}.items():
        Path("top/a", name).symlink_to(target)
    assert list_class_images(Path("top"), None) == (["top/a/1.png", "top/b/1.png"], ["a", "b"])
