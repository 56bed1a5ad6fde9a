"""The TensorFlow messages and checksum that we read, declared here so that TensorFlow is not needed."""

from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

# Each message's fields as (number, name, type). A type in a list is a repeated field. Unused fields are omitted.
_MESSAGES: dict[str, list[tuple[int, str, str | list[str]]]] = {
    "BytesList": [(1, "value", ["bytes"])],
    "FloatList": [(1, "value", ["float"])],
    "Int64List": [(1, "value", ["int64"])],
    "Feature": [(1, "bytes_list", "BytesList"), (2, "float_list", "FloatList"), (3, "int64_list", "Int64List")],
    "NamedFeature": [(1, "key", "string"), (2, "value", "Feature")],
    "Features": [(1, "feature", ["NamedFeature"])],
    "Example": [(1, "features", "Features")],
    "Dimension": [(1, "size", "int64")],
    "Shape": [(2, "dim", ["Dimension"])],
    "BundleHeader": [(1, "num_shards", "int32")],
    "BundleEntry": [
        (1, "dtype", "int32"),
        (2, "shape", "Shape"),
        (3, "shard_id", "int32"),
        (4, "offset", "int64"),
        (5, "size", "int64"),
        (6, "crc32c", "fixed32"),
    ],
}


def _declare() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="tf_formats.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, declared in fields:
            label = _Field.LABEL_REPEATED if isinstance(declared, list) else _Field.LABEL_OPTIONAL
            kind = declared[0] if isinstance(declared, list) else declared
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _declare()


def parse_message(name: str, data: bytes) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name)).FromString(data)


def masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
