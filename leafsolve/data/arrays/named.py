"""The named datasets: `digits` is bundled, and the others are downloaded into the cache."""

import gzip
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.cache import get_cache_directory
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import Terminal

DIGIT_NAMES = list("0123456789")
IDX_FILES = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]
DOWNLOAD_TIMEOUT_SECONDS = 30

Split = tuple[Array, Array]  # images and labels


def _read_digits(files: list[Path]) -> tuple[Split, Split]:
    with np.load(Path(__file__).with_name("digits.npz")) as archive:
        images, labels = archive["data"], archive["label"]
    is_test = np.arange(len(labels)) % 5 == 4
    return (images[~is_test], labels[~is_test]), (images[is_test], labels[is_test])


def _read_idx(files: list[Path]) -> tuple[Split, Split]:
    def read_split(image_file: Path, label_file: Path) -> Split:
        images = np.frombuffer(gzip.decompress(image_file.read_bytes()), np.uint8, offset=16)
        labels = np.frombuffer(gzip.decompress(label_file.read_bytes()), np.uint8, offset=8)
        return images.reshape(-1, 1, 28, 28), labels

    return read_split(*files[:2]), read_split(*files[2:])


def _read_cifar(files: list[Path]) -> tuple[Split, Split]:
    """Read the archive, in which a record is a label byte followed by the red, green and blue planes."""
    with tarfile.open(files[0]) as archive:
        members = {Path(member.name).name: file.read() for member in archive if (file := archive.extractfile(member))}

    def read_split(prefix: str) -> Split:
        content = b"".join(members[name] for name in sorted(members) if name.startswith(prefix))
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        return records[:, 1:].reshape(-1, 3, 32, 32).copy(), records[:, 0].copy()

    return read_split("data_batch"), read_split("test_batch")


@dataclass(frozen=True)
class NamedDataset:
    """The files, classes and pixel scale of a named dataset."""

    read_splits: Callable[[list[Path]], tuple[Split, Split]]
    classes: list[str]
    url: str = ""
    md5: Mapping[str, str] | None = None  # the published checksum of each file
    system_directory: Path | None = None  # where a system package installs the files
    scale: float = 1 / 255


NAMED_DATASETS = {
    "digits": NamedDataset(_read_digits, DIGIT_NAMES, scale=1 / 16),
    "mnist": NamedDataset(
        _read_idx,
        DIGIT_NAMES,
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        dict(zip(IDX_FILES, ["f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432",
                             "9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c"], strict=True)),
    ),
    "fashion-mnist": NamedDataset(
        _read_idx,
        ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"],
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        dict(zip(IDX_FILES, ["8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe",
                             "bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310"], strict=True)),
        Path("/usr/share/datasets/fashion-mnist"),
    ),
    "cifar10": NamedDataset(
        _read_cifar,
        ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
}  # fmt: skip


def read_named_dataset(name: str) -> tuple[Dataset, Dataset]:
    """Return the training and test splits of the dataset `name`."""
    dataset = NAMED_DATASETS[name]
    files = [_fetch_file(name, file_name, md5) for file_name, md5 in (dataset.md5 or {}).items()]
    train, test = (Dataset({"data": images, "label": labels}, name) for images, labels in dataset.read_splits(files))
    return train, test


def _fetch_file(name: str, file_name: str, md5: str) -> Path:
    """Return the path of a file of the dataset `name`, downloading it unless it is installed or cached."""
    dataset = NAMED_DATASETS[name]
    if dataset.system_directory and (dataset.system_directory / file_name).is_file():
        return dataset.system_directory / file_name
    import pooch

    url = dataset.url + file_name
    directory = get_cache_directory() / name
    downloader = pooch.HTTPDownloader(progressbar=Terminal(stderr=True).is_terminal, timeout=DOWNLOAD_TIMEOUT_SECONDS)
    try:
        return Path(pooch.retrieve(url, f"md5:{md5}", file_name, directory, downloader=downloader))
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: could not download {url}; you can copy it to {directory} ({error})") from error
