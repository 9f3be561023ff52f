"""Parses prototxt files, and selects the layers of a phase."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from leafsolve.base.errors import InputError, require_file
from leafsolve.data.arrays.caffe_schema import build_message_classes
from leafsolve.interop.building import UnsupportedFeatures
from leafsolve.interop.caffe.schema import ENUMS, MESSAGES

MAX_FILE_BYTES = 2**23
MAX_NESTING_DEPTH = 16
TOKEN_PATTERN = re.compile(
    r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|(?P<field>[A-Za-z_]\w*)(?=\s*[:{<])|\w+|[{}<>\n]"""
)
TEXT_MESSAGES = build_message_classes("caffe_text", MESSAGES, ENUMS)


def get_enum_name(message: Any, field: str) -> str:
    """Return the name of an enum field's value."""
    return str(message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name)


def get_optional_field(message: Any, field: str) -> Any:
    """Return a field's value, or None if the file does not set it."""
    return getattr(message, field) if message.HasField(field) else None


def read_prototxt(path: Path, unsupported: UnsupportedFeatures, message_type: str | None = None) -> Any:
    """Parse a Solver or a Net, by default whichever the file holds. Unknown fields are added to `unsupported`."""
    from google.protobuf import text_format

    require_file(path, MAX_FILE_BYTES)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    fields = list(_scan_fields(path, text))
    if message_type is None:
        message_type = "Net" if any(field_path in (["layer"], ["layers"]) for _, field_path in fields) else "Solver"
    message = TEXT_MESSAGES[message_type]()
    for line_number, (*parents, name) in fields:
        descriptor = message.DESCRIPTOR
        for parent in parents:
            descriptor = descriptor and getattr(descriptor.fields_by_name.get(parent), "message_type", None)
        if descriptor and name not in descriptor.fields_by_name:
            unsupported.add(f"{path}:{line_number}", f"the field {name}")
    try:
        return text_format.Parse(text, message, allow_unknown_field=True)
    except text_format.ParseError as error:
        raise InputError(f"{path}:{error}") from error


def _scan_fields(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the path of each field.

    protobuf's parser cannot list unknown fields: it either stops at the first or skips them all.
    """
    line_number = 1
    name = ""
    parents: list[str] = []
    for token in TOKEN_PATTERN.finditer(text):
        line_number += token[0].count("\n")
        if token["field"]:
            name = token["field"]
            yield line_number, [*parents, name]
        elif token[0] in "{<":
            parents.append(name)
            if len(parents) > MAX_NESTING_DEPTH:
                raise InputError(f"{path}:{line_number}: messages are nested more than {MAX_NESTING_DEPTH} deep")
        elif token[0] in "}>":
            parents = parents[:-1]
    if parents:
        raise InputError(f"{path}:{line_number}: is truncated inside {parents[-1]}")


def select_layers(net: Any, phase: str, solver_state: Any = None) -> list[Any]:
    """Return the layers that `net` has in `phase`, in the current syntax. `solver_state` extends the net's state."""
    state = TEXT_MESSAGES["State"]()
    state.MergeFrom(net.state)
    if solver_state is not None:
        state.MergeFrom(solver_state)
    state.phase = ENUMS["Phase"].split().index(phase)

    def matches_state(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == state.phase)
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and set(rule.not_stage).isdisjoint(state.stage)
        )

    def is_included(layer: Any) -> bool:
        return any(map(matches_state, layer.include)) if layer.include else not any(map(matches_state, layer.exclude))

    layers = [*net.layer, *map(_upgrade_v1_layer, net.layers)]
    if net.input:
        shapes = net.input_shape or [
            {"dim": net.input_dim[start : start + 4]} for start in range(0, len(net.input_dim), 4)
        ]
        layers.insert(
            0, TEXT_MESSAGES["Layer"](name="input", type="Input", top=net.input, input_param={"shape": shapes})
        )
    return list(filter(is_included, layers))


def _upgrade_v1_layer(v1_layer: Any) -> Any:
    """Convert a `layers` entry to a `layer`. Its type stays in upper case, which the importer ignores."""
    layer_class = TEXT_MESSAGES["Layer"]
    fields = {
        field.name: value
        for field, value in v1_layer.ListFields()
        if field.name in layer_class.DESCRIPTOR.fields_by_name
    }
    layer_type = get_enum_name(v1_layer, "type").replace("SOFTMAX_LOSS", "SOFTMAX_WITH_LOSS")
    layer = layer_class(**fields | {"type": layer_type, "param": []})
    param_fields = {"name": v1_layer.param, "lr_mult": v1_layer.blobs_lr, "decay_mult": v1_layer.weight_decay}
    for field, values in param_fields.items():
        for index, value in enumerate(values):
            param = layer.param[index] if index < len(layer.param) else layer.param.add()
            setattr(param, field, value)
    return layer
