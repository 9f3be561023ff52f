"""The conversion of the metadata of earlier formats. test_released_formats.py runs whole files."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import leafsolve
from leafsolve import InputError
from leafsolve.base.tensor_files import FORMAT_VERSION, read_tensors, write_tensors
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sources import open_source
from leafsolve.storage.migrations import migrate_metadata, read_migrated
from leafsolve.storage.model_file import read_model
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures"
FORMAT_1_CHECKPOINT = FIXTURES / "format-1/run/checkpoints/iter-000000011.safetensors"


def migrate_preprocessing(preprocessing, version=2):
    metadata = migrate_metadata({"format_version": version, "preprocessing": preprocessing})
    assert metadata["format_version"] == FORMAT_VERSION
    return Preprocessing.from_config(metadata["preprocessing"])


@pytest.mark.parametrize(
    ("case", "task_name"),
    [
        ("array_classification", "classes"),
        ("array_regression", "values"),
        ("forecast", "forecast"),
        ("images", "classes"),
        ("language", "language"),
        ("multilabel", "multilabel"),
        ("segmentation", "segmentation"),
        ("table_binary", "classes"),
        ("table_regression", "values"),
    ],
)
def test_format_2_model_gets_its_task(case, task_name):
    assert read_model(FIXTURES / "format-2" / case / "run/model.safetensors").task.name == task_name


def test_every_format_2_field_of_images_is_kept():
    image = {"bgr": True, "any_size": True, "channels_last": True, "pixel_range": [1, 9], "class_depth": 2}
    scaling = {"mean": [1, 2], "mean_shape": [1, 1, 2], "scale": 3, "std": [4]}
    resize = {"filter": "bicubic", "shorter": 7, "rounds": True}
    renamed = {"scaled": ["data"], "image_shape": [3, 6, 6], "framing": resize, "crop": [4, 4], "crop_from": [6, 6]}
    preprocessing = migrate_preprocessing(image | scaling | renamed | {"classes": ["a", "b"], "sources": ["abc"]})
    assert preprocessing.to_config() == {
        "inputs": {
            "type": "ArrayInput",
            "image": image | {"shape": [3, 6, 6], "resize": resize},
            "scaling": scaling | {"arrays": ["data"]},
            "crop": {"size": [4, 4], "source_size": [6, 6]},
        },
        "targets": {"type": "ClassTargets", "names": ["a", "b"]},
        "fingerprints": ["abc"],
    }


def test_imported_text_models_keep_their_classes_and_lengths():
    text = {"tokenizer": "{}", "length": 8}
    classifier = migrate_preprocessing({"columns": [{"name": "text", "type": "text"}], "text": text, "classes": ["a"]})
    assert classifier.classes == ["a"]
    assert classifier.inputs.text.length == 8
    generator = migrate_preprocessing({"language": text, "any_size": True, "reading": {"encoding": "cp1250"}})
    assert (generator.inputs.any_length, generator.inputs.encoding) == (True, "cp1250")


def test_format_1_decimal_separator_moves_to_the_numeric_columns():
    columns = [{"name": "price"}, {"name": "town", "categories": ["a"]}]
    price, town = migrate_preprocessing({"decimal": ",", "columns": columns}, version=1).inputs.columns
    assert (price.decimal, town.decimal, town.type) == (",", None, "category")


def test_format_1_checkpoint_takes_the_preprocessing_of_its_model():
    checkpoint = read_migrated(FORMAT_1_CHECKPOINT)[1]["checkpoint"]
    model_metadata = read_migrated(FIXTURES / "format-1/run/best.safetensors")[1]
    assert checkpoint["preprocessing"] == model_metadata["preprocessing"]
    assert checkpoint["data"]["digests"] is None
    assert checkpoint["config"]["train"]["monitor"] == "loss"


def test_format_1_checkpoint_without_a_model_has_no_preprocessing():
    shutil.copytree(FORMAT_1_CHECKPOINT.parent, "run/checkpoints")
    assert read_migrated(f"run/checkpoints/{FORMAT_1_CHECKPOINT.name}")[1]["checkpoint"]["preprocessing"] is None


def test_format_1_checksum_is_verified(tmp_path):
    content = bytearray(FORMAT_1_CHECKPOINT.read_bytes())
    content[-1] ^= 1
    (tmp_path / "damaged.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="do not match its checksum"):
        read_migrated("damaged.safetensors")


def test_current_format_is_not_converted_again():
    metadata = read_migrated(FIXTURES / "format-2/table_regression/run/model.safetensors")[1]
    assert migrate_metadata(json.loads(json.dumps(metadata))) == metadata


@pytest.mark.parametrize("preprocessing", [3, {"columns": 3}, {"targets": [{}]}])
def test_malformed_metadata_of_an_earlier_format_is_an_input_error(preprocessing):
    tensors, metadata = read_tensors(FIXTURES / "format-2/array_regression/run/model.safetensors")
    write_tensors("bad.safetensors", tensors, metadata | {"preprocessing": preprocessing})
    with pytest.raises(InputError, match=r"bad\.safetensors: "):
        leafsolve.load("bad.safetensors")


def test_file_of_another_program_has_no_metadata():
    save_file({"weight": np.ones(2)}, "other.safetensors")
    tensors, metadata = read_migrated("other.safetensors")
    assert (list(tensors), metadata) == (["weight"], {})


def test_quotes_still_enclose_cells_for_a_format_2_table_model(tmp_path):
    preprocessing = migrate_preprocessing({"columns": [{"name": "a", "categories": ["Go on", "x"]}]})
    (tmp_path / "t.tsv").write_text('a\tb\n"Go" on\t1\nx\t2\n')
    dataset = preprocessing.load_dataset(open_source(tmp_path / "t.tsv"), labelled=False)
    assert dataset.arrays["data"][:].tolist() == [[1, 0], [0, 1]]
