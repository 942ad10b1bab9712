"""Local JSON files. pyarrow's own reader refuses a column that mixes numbers and text, and rewrites dates."""

import io
import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import pyarrow as pa

from spark_uplift.errors import InputError
from spark_uplift.tables.arrow.table import ArrowTable
from spark_uplift.tables.text.readings import Roles, typed_in_json
from spark_uplift.tables.text.splitter import BLOCK_BYTES, folder_values
from spark_uplift.tables.text.spool import spooled, unpacked

_NO_ONE_TYPE = (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError)


def read_json_files(
    files: list[str], keys: list[str], roles: Roles | None, options: Mapping[str, str]
) -> ArrowTable:
    def blocks() -> Iterator[list[dict[str, Any]]]:
        for file in files:
            shared = {key: folder_values(file).get(key) for key in keys}
            for records in _records(file, whole=options.get("multiline", "").lower() == "true"):
                yield [shared | record for record in records] if keys else records

    types: dict[str, pa.DataType] = {}
    for records in blocks():
        for name in dict.fromkeys(chain.from_iterable(records)):
            try:
                both = (types.get(name, pa.null()), pa.array([record.get(name) for record in records]).type)
                types[name] = pa.unify_schemas(
                    [pa.schema({"": t}) for t in both], promote_options="permissive"
                )[0].type
            except _NO_ONE_TYPE:
                types[name] = pa.string()
    if not types:
        raise InputError(f"{files[0]} is empty.")
    schema = pa.schema({name: pa.string() if kind == pa.null() else kind for name, kind in types.items()})
    needs = dict.fromkeys(keys) | typed_in_json(
        [field.name for field in schema if field.type == pa.string()], roles
    )
    batches = (
        pa.record_batch([_column(records, field) for field in schema], schema=schema) for records in blocks()
    )
    return spooled(schema, batches, needs, {})[0]


def _blocks(file: str, *, whole: bool) -> Iterator[list[bytes]]:
    with unpacked(file) as stream, io.BufferedReader(stream) as lines:  # type: ignore[type-var]
        first = next(filter(bytes.strip, lines), b"")
        if first and (whole or not first.rstrip().endswith((b"}", b"]"))):  # One value on many lines.
            yield [first + lines.read()]
        else:
            for block in chain([[first]], iter(lambda: lines.readlines(BLOCK_BYTES), [])):
                yield b"".join(block).splitlines()


def _records(file: str, *, whole: bool) -> Iterator[list[dict[str, Any]]]:
    for lines in _blocks(file, whole=whole):
        try:
            values = list(map(json.loads, filter(bytes.strip, lines)))
        except ValueError as error:
            mend = (
                "Mend it."
                if whole
                else "Unless it has one record a line, add --input-options multiLine=true."
            )
            raise InputError(f"{file} cannot be read as json: {error}. {mend}") from error
        records = [record for value in values for record in (value if isinstance(value, list) else [value])]
        if not all(isinstance(record, dict) for record in records):
            raise InputError(f'{file} holds JSON values that are not records such as {{"id": 1}}.')
        yield records


def _column(records: list[dict[str, Any]], field: pa.Field) -> pa.Array:
    values = [record.get(field.name) for record in records]
    if field.type == pa.string():
        values = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    try:
        return pa.array(values, field.type)
    except _NO_ONE_TYPE as error:
        raise InputError(f"Column {field.name!r} has values that no one type holds: {error}.") from error
