"""Builds protobuf message classes from compact field lists, and reads Caffe's binary files with them."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, require_extra, require_file

with require_extra("caffe"):
    from google.protobuf import descriptor_pb2, message_factory
    from google.protobuf.message import DecodeError

MAX_MESSAGE_BYTES = 2**31 - 1  # the limit of protobuf, and therefore of Caffe
FIELD_PATTERN = re.compile(r"(\w+):(\w+)(\*?)(?:=([^\s@]+))?(?:@(\d+))?")


def build_message_classes(package: str, messages: Mapping[str, str], enums: Mapping[str, str] = {}) -> dict[str, Any]:
    """Return a protobuf message class for each entry of `messages`.

    Args:
        package: The protobuf package name.
        messages: The space-separated fields of each message. A field is `name:type`, followed by `*` if it is
            repeated, by `=default`, and by `@number` if the message is read from binary files.
        enums: The space-separated value names of each enum.
    """
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=package, package=package)
    for name, values in enums.items():
        # Each enum is nested in its own message, because value names collide between enums.
        enum = file.message_type.add(name=name).enum_type.add(name="Value")
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for position, (key, type_name, repeated, default, number) in enumerate(FIELD_PATTERN.findall(fields), 1):
            field = message.field.add(
                name=key,
                number=int(number or position),
                label=field_proto.LABEL_REPEATED if repeated else field_proto.LABEL_OPTIONAL,
                default_value=default or None,
            )
            if type_name in enums:
                field.type = field_proto.TYPE_ENUM
                field.type_name = f".{package}.{type_name}.Value"
            elif type_name in messages:
                field.type = field_proto.TYPE_MESSAGE
                field.type_name = f".{package}.{type_name}"
            else:
                field.type = getattr(field_proto, f"TYPE_{type_name.upper()}")
    classes = message_factory.GetMessages([file])
    return {name: classes[f"{package}.{name}"] for name in messages}


BINARY_MESSAGES = build_message_classes(
    "caffe_binary",
    {
        "Shape": "dim:int64*@1",
        "Blob": "num:int32@1 channels:int32@2 height:int32@3 width:int32@4 "
        "data:float*@5 shape:Shape@7 doubles:double*@8",
        "Layer": "name:string@1 blobs:Blob*@7",
        "OldestLayer": "name:string@1 blobs:Blob*@50",
        "OldLayer": "oldest:OldestLayer@1 name:string@4 blobs:Blob*@6",
        "Net": "old:OldLayer*@2 layers:Layer*@100",
        "Datum": "channels:int32@1 height:int32@2 width:int32@3 "
        "data:bytes@4 label:int32@5 floats:float*@6 encoded:bool@7",
    },
)


def parse_message(type_name: str, content: bytes, location: object) -> Any:
    """Parse `content` as the message `type_name` of `BINARY_MESSAGES`. Errors start with `location`."""
    try:
        return BINARY_MESSAGES[type_name].FromString(content)
    except DecodeError as error:
        raise InputError(f"{location}: is truncated, or is not a Caffe {type_name}") from error


def _read_message(type_name: str, path: Path) -> Any:
    require_file(path, MAX_MESSAGE_BYTES)
    return parse_message(type_name, path.read_bytes(), path)


def _convert_blob(blob: Any, location: object) -> Array:
    legacy_shape = (blob.num, blob.channels, blob.height, blob.width)
    shape = legacy_shape if any(legacy_shape) else tuple(blob.shape.dim)
    values = np.array(blob.doubles or blob.data, np.float32)
    if min(shape, default=1) < 1 or math.prod(shape) != values.size:
        raise InputError(f"{location}: has {values.size} values for a blob of shape {shape}")
    return values.reshape(shape)


def read_mean(path: Path) -> Array:
    """Return the (C, H, W) mean image in the `.binaryproto` file `path`."""
    mean = _convert_blob(_read_message("Blob", path), path)
    return mean.reshape(mean.shape[-3:])


def read_caffemodel(path: Path) -> dict[str, list[Array]]:
    """Return the blobs in the `.caffemodel` file `path` by layer name, omitting layers without blobs."""
    net = _read_message("Net", path)
    legacy_layers = [layer.oldest if layer.HasField("oldest") else layer for layer in net.old]
    blobs = {
        layer.name: [_convert_blob(blob, f"{path}: layer {layer.name}") for blob in layer.blobs]
        for layer in [*net.layers, *legacy_layers]
        if layer.blobs
    }
    if not blobs:
        raise InputError(f"{path}: contains no weights")
    return blobs
