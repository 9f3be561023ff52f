"""Gives an imported graph its preprocessing and task, from the metadata that `export` writes where it has any."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sequences.text import MASK_INPUT, SEGMENTS_INPUT, TOKENS_INPUT, TextEncoder
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import InputTransform
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.scaling import InputScaling
from leafsolve.data.transforms.tables import TableInput
from leafsolve.data.transforms.targets import ClassTargets
from leafsolve.data.transforms.tokenized import TokenizerInput
from leafsolve.interop.imported import Overrides, apply_overrides, infer_preprocessing, resize_to_text_length
from leafsolve.net.graph import NetGraph
from leafsolve.storage.model_file import ModelFile
from leafsolve.tasks import Task
from leafsolve.tasks.language import TokenInput

PRODUCER_NAME = "leafsolve"


def read_metadata(proto: Any) -> dict[str, Any]:
    """Return the JSON values in the metadata of `proto`. Of another program's file, only `classes` is read."""
    metadata = {}
    for entry in proto.metadata_props:
        if proto.producer_name == PRODUCER_NAME or entry.key == "classes":
            with suppress(ValueError):  # a user's own entry
                metadata[entry.key] = entry.value if entry.key == "tokenizer" else json.loads(entry.value)
    return metadata


def create_model(
    graph: NetGraph, weights: Mapping[str, Array], metadata: Mapping[str, Any], overrides: Overrides
) -> ModelFile:
    """Return the model that `metadata` describes, with the user's `overrides` of `data` keys."""
    try:
        inputs = _restore_image_input(metadata) or _restore_text_input(metadata, graph)
        task = Task.from_config(metadata["task"]) if "task" in metadata else None
    except (OptionError, KeyError, TypeError, AttributeError) as error:
        raise OptionError(f"its metadata is invalid ({error})") from error
    if inputs and (encoder := inputs.get_text_encoder()):
        graph = resize_to_text_length(graph, encoder.length)
    if inputs:
        preprocessing = apply_overrides(Preprocessing(inputs=inputs), overrides)
    else:
        preprocessing = infer_preprocessing(graph, overrides, bgr=False)
    names = metadata.get("classes")
    if isinstance(names, list) and (task or graph.output_shape[1:] == (len(names),)):
        preprocessing.targets = ClassTargets(names=list(map(str, names)))
    return ModelFile(graph, weights, preprocessing, task) if task else ModelFile.create(graph, weights, preprocessing)


def _restore_image_input(metadata: Mapping[str, Any]) -> InputTransform | None:
    """The graph scales the pixels itself, so the scaling is the identity."""
    if "image" not in metadata:
        return None
    return ArrayInput(image=ImageDecoding.from_config(metadata["image"]), scaling=InputScaling(arrays=["data"]))


def _restore_text_input(metadata: Mapping[str, Any], graph: NetGraph) -> InputTransform | None:
    """Return the transform of a graph that takes only text. One that takes other columns too takes arrays."""
    text_arrays = ("data", TOKENS_INPUT, MASK_INPUT, SEGMENTS_INPUT)
    if "text" not in metadata or any(name.partition(".")[0] not in text_arrays for name in graph.input_shapes):
        return None
    options = dict(metadata["text"], tokenizer=metadata["tokenizer"])
    column_names, pairs = options.pop("columns"), options.pop("pairs")
    encoder = TextEncoder.from_config(options)
    if not column_names:
        return TokenInput(text=encoder)
    columns = [Column(name=name, type="text", exact=encoder.verbatim) for name in column_names]
    transform_type = TableInput if encoder.padding_id is None else TokenizerInput
    return transform_type(columns=columns, text=encoder, pairs=pairs)
