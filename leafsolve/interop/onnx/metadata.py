"""The metadata of an exported file: the preprocessing that its graph does not contain, and what its output means."""

import json

from leafsolve.base.errors import is_built_in
from leafsolve.storage.model_file import ModelFile
from leafsolve.tasks.classification import ClassTask
from leafsolve.tasks.multilabel import Multilabel

# The tasks that add nothing to the graph, so that they also describe the output of the exported file.
RESTORABLE_TASKS = (ClassTask, Multilabel)


def create_metadata(model: ModelFile) -> dict[str, str]:
    """Return the metadata for `model`. Every value is JSON."""
    preprocessing = model.preprocessing
    entries: dict[str, object] = {}
    if preprocessing.classes:
        entries["classes"] = preprocessing.classes
    if isinstance(model.task, RESTORABLE_TASKS) and is_built_in(type(model.task)):
        entries["task"] = model.task.to_config()
    if preprocessing.array_input and (image := preprocessing.array_input.image):
        entries["image"] = image.model_dump(mode="json", exclude={"any_size", "class_depth", "mask_alignment"})
    metadata = {}
    if encoder := preprocessing.inputs.get_text_encoder():
        metadata["tokenizer"] = encoder.tokenizer
        columns = [column.name for column in preprocessing.inputs.get_columns() if column.type == "text"]
        pairs = preprocessing.table_input.pairs if preprocessing.table_input else None
        entries["text"] = {"columns": columns, "pairs": pairs, **encoder.model_dump(mode="json", exclude={"tokenizer"})}
    return metadata | {key: json.dumps(value) for key, value in entries.items()}
