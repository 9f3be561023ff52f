"""Reads duration units from the Arrow schema in a Parquet file's metadata, since Parquet has no duration type.

The schema is a FlatBuffer. DuckDB does not decode it, pyarrow is too large a dependency for one field, and nanoarrow
rejects schemas that have list views.
"""

import base64
import struct

PREFIX_BYTES = 8  # the continuation marker and the message length
# Field IDs and values from Arrow's Message.fbs and Schema.fbs.
MESSAGE_HEADER = 2
SCHEMA_FIELDS = 1
FIELD_TYPE_TAG = 2
FIELD_TYPE = 3
DURATION_UNIT = 0
DURATION_TAG = 18
MILLISECOND = 1  # the default time unit
TICKS_PER_SECOND = (1, 10**3, 10**6, 10**9)  # by time unit


def read_tick_rates(encoded_schema: str) -> dict[int, int]:
    """Return the ticks per second of each duration column of a base64-encoded schema, by column index."""
    buffer = base64.b64decode(encoded_schema)[PREFIX_BYTES:]

    def read_integer(struct_format: str, offset: int) -> int:
        return int(struct.unpack_from(f"<{struct_format}", buffer, offset)[0])

    def dereference(offset: int) -> int:
        return offset + read_integer("I", offset)

    def find_field(table: int, field_id: int) -> int:
        """Return the offset of a table's field, or 0 if it has its default value."""
        vtable = table - read_integer("i", table)
        entry = 4 + 2 * field_id
        relative_offset = read_integer("H", vtable + entry) if entry < read_integer("H", vtable) else 0
        return relative_offset and table + relative_offset

    schema = dereference(find_field(dereference(0), MESSAGE_HEADER))
    fields = dereference(find_field(schema, SCHEMA_FIELDS))
    tick_rates = {}
    for index in range(read_integer("I", fields)):
        field = dereference(fields + 4 + 4 * index)
        tag_offset = find_field(field, FIELD_TYPE_TAG)
        if tag_offset and read_integer("B", tag_offset) == DURATION_TAG:
            unit_offset = find_field(dereference(find_field(field, FIELD_TYPE)), DURATION_UNIT)
            tick_rates[index] = TICKS_PER_SECOND[read_integer("h", unit_offset) if unit_offset else MILLISECOND]
    return tick_rates
