"""Parquet, ORC and JSON lines, streamed by pyarrow in types that both Spark and pandas read."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spark_uplift.errors import InputError
from spark_uplift.tables.table import FACTS
from spark_uplift.tables.text.writer import json_text

# Spark takes a Parquet file's schema, and with it each column's metadata, from this key.
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_ROW_GROUP_BYTES = 64 << 20
_WIDENED = {
    **{pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.null(): pa.string()},
    **{pa.uint64(): pa.decimal128(20), pa.float16(): pa.float32(), pa.date64(): pa.date32()},
}
_SPARK_NAMES = {
    **{"int8": "byte", "int16": "short", "int32": "integer", "int64": "long", "float": "float"},
    **{"double": "double", "bool": "boolean", "string": "string", "binary": "binary", "date32[day]": "date"},
}


def _portable_type(kind: pa.DataType) -> pa.DataType:
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _portable_type(kind.storage_type)
    if types.is_dictionary(kind):
        return _portable_type(kind.value_type)
    if types.is_map(kind):
        return pa.map_(_portable_type(kind.key_type), _portable_type(kind.item_type))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(_portable_type(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([field.with_type(_portable_type(field.type)) for field in kind])
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    if types.is_time(kind) or "string" in str(kind):
        return pa.string()
    if types.is_duration(kind):
        return pa.int64()
    return pa.binary() if "binary" in str(kind) else _WIDENED.get(kind, kind)


def portable(table: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """An ArrowTable's rows in the types that Spark has."""
    schema = pa.schema([field.with_type(_portable_type(field.type)) for field in table.schema])

    def cast(values: pa.Array, field: pa.Field) -> pa.Array:
        try:
            return values if values.type == field.type else values.cast(field.type)
        except pa.ArrowException as error:
            raise InputError(
                f"Column {field.name!r} cannot be written so that Spark reads it: {error}. Convert it, or leave "
                "it out."
            ) from None

    return schema, (pa.record_batch([*map(cast, b.columns, schema)], schema=schema) for b in table.batches())


def _spark_type(kind: pa.DataType) -> Any:
    types = pa.types
    if types.is_map(kind):
        key, value = _spark_type(kind.key_type), _spark_type(kind.item_type)
        return {"type": "map", "keyType": key, "valueType": value, "valueContainsNull": True}
    if types.is_list(kind):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    if types.is_struct(kind):
        return {"type": "struct", "fields": list(map(_spark_field, kind))}
    if types.is_timestamp(kind):
        return "timestamp" if kind.tz else "timestamp_ntz"
    return f"decimal({kind.precision},{kind.scale})" if types.is_decimal(kind) else _SPARK_NAMES[str(kind)]


def _spark_field(field: pa.Field) -> dict[str, Any]:
    facts = (field.metadata or {}).get(FACTS.encode())
    metadata = {FACTS: json.loads(facts)} if facts else {}
    return {"name": field.name, "type": _spark_type(field.type), "nullable": True, "metadata": metadata}


def spark_schema(schema: pa.Schema) -> str:
    """A portable schema as Spark's JSON."""
    return json.dumps(_spark_type(pa.struct(list(schema))))


def _row_groups(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """At least one, so that a file with no rows still has its columns."""
    group: list[pa.RecordBatch] = []
    n_bytes = 0
    for batch in batches:
        if n_bytes >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(group, schema)
            group, n_bytes = [], 0
        group.append(batch)
        n_bytes += batch.nbytes
    yield pa.Table.from_batches(group, schema)


def write_columnar(path: str, table: Any, file_format: str, codec: str | None) -> int:
    schema, batches = portable(table)
    if file_format == "orc":
        from pyarrow.orc import ORCWriter

        writer = ORCWriter(path, compression=codec or "uncompressed")
    else:
        schema = schema.with_metadata({SPARK_SCHEMA: spark_schema(schema)})
        writer = pq.ParquetWriter(pa.OSFile(path, "wb"), schema, compression=codec or "none")
    n_rows = 0
    with writer:
        for group in _row_groups(schema, batches):
            writer.write(group)
            n_rows += len(group)
    return n_rows


def write_json(path: str, table: Any, codec: str | None) -> int:
    n_rows = 0
    with pa.output_stream(path, compression=codec) as file:
        for batch in table.batches():
            file.write("\n".join([*json_text(batch.to_struct_array()).to_pylist(), ""]).encode())
            n_rows += len(batch)
    return n_rows
