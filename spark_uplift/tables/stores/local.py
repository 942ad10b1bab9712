"""Files on this machine, read with no JVM."""

import glob
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from spark_uplift.errors import InputError, suggestion
from spark_uplift.tables.arrow.table import ArrowTable
from spark_uplift.tables.table import FACTS
from spark_uplift.tables.text.dialect import LISTING_OPTIONS, checked_options
from spark_uplift.tables.text.json_lines import read_json_files
from spark_uplift.tables.text.looks import survey
from spark_uplift.tables.text.readings import Opened, Plan, Roles, roles_of
from spark_uplift.tables.text.sheets import read_sheets
from spark_uplift.tables.text.splitter import folder_values
from spark_uplift.tables.text.spool import read_csv_files

_FORMAT_OF_ENDING = {
    **dict.fromkeys(["csv", "tsv", "tab", "txt"], "csv"),
    **dict.fromkeys(["json", "jsonl", "ndjson"], "json"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["xlsx", "xlsm", "xlsb", "xls", "ods"], "excel"),
    "orc": "orc",
    "delta": "delta",
}
_OPTIONS_OF = {"json": {"multiline"}, "parquet": {"mergeschema"}, "orc": {"mergeschema"}}
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_BATCH_VALUES = 1 << 22
_CODE_BYTES = 3
FilePath = str | os.PathLike[str]
Options = Mapping[str, str] | None


def format_of(name: str) -> str | None:
    """By the name's ending alone."""
    ending = re.search(r"\.(\w+?)(?:\.(?:gz|bz2|zst))?$", name.lower())
    return _FORMAT_OF_ENDING.get(ending[1]) if ending else None


def needs_spark(path: FilePath, options: Options = None, format: str | None = None) -> bool:
    """Whether only Spark can read it: for its format, for a log that says which files count, or for a setting."""
    if any(Path(path, log).is_dir() for log in ("_delta_log", "_spark_metadata")):
        return True
    name, keys = os.fspath(path), {key.lower() for key in options or ()} - {"recursivefilelookup"}
    format = (format or format_of(name) or "").lower()
    if not format and keys:
        format = format_of(_files(name, recursive=True)[0][0]) or "parquet"
    if format in ("csv", "excel", ""):
        return not keys.isdisjoint(map(str.lower, LISTING_OPTIONS))
    return format not in _OPTIONS_OF or not keys <= _OPTIONS_OF[format]


def open_local(
    path: FilePath, roles: Roles | None = None, options: Options = None, format: str | None = None
) -> ArrowTable:
    """A file, a folder or a wildcard. `roles` gives columns their role or their kind in a model, which types text."""
    table = read_local(path, roles, options, format).table
    assert isinstance(table, ArrowTable)
    return table


def read_local(
    path: FilePath,
    roles: Roles | None = None,
    options: Options = None,
    format: str | None = None,
    *,
    keep_text: bool = False,
) -> Opened:
    """As `open_local`, with what is needed to write CSV as it was read."""
    name, given = os.fspath(path), {key.lower(): str(value) for key, value in (options or {}).items()}
    if needs_spark(name, options, format):
        raise InputError(
            f"Only Spark can read {name}{' with these settings' * bool(options)}. Use spark.read."
        )
    if name.lower().endswith(".zip"):
        raise InputError(f"{name} is an archive. Unpack it first.")
    files, keys = _files(name, recursive=given.get("recursivefilelookup", "").lower() == "true")
    format = (format or format_of(name) or format_of(files[0]) or "parquet").lower()
    if format == "csv":
        return read_csv_files(files, keys, roles, checked_options(given), keep_text)
    if format == "excel":
        return read_sheets(files, keys, roles, checked_options(given), keep_text)
    if format == "json":
        return Opened(read_json_files(files, keys, roles, given))
    return Opened(_columnar(files, keys, roles, format))


def _files(name: str, *, recursive: bool) -> tuple[list[str], list[str]]:
    """The files with data, in order, and the keys of the folders such as day=1 that they are in."""
    keys: dict[str, None] = {}

    def shown(paths: list[str]) -> list[str]:
        return sorted(path for path in paths if not re.match(r"\.|_[^=]*$", os.path.basename(path)))

    def below(path: str, found: tuple[str, ...] = ()) -> Iterator[str]:
        if not os.path.isdir(path):
            keys.update(dict.fromkeys(found))
            yield path
            return
        for entry in shown([os.path.join(path, entry) for entry in os.listdir(path)]):
            key = tuple(folder_values(os.path.basename(entry) + "/"))
            if recursive or key or not os.path.isdir(entry):  # As in Spark, other folders are left out.
                yield from below(entry, found + key * (os.path.isdir(entry) and not recursive))

    roots = (
        [name]
        if os.path.exists(name)
        else shown([path for one in _alternatives(name) for path in glob.glob(one)])
    )
    if not roots:
        beside = [file.name for file in Path(name).parent.glob("[!.]*")]
        hint = suggestion(Path(name).name, beside) if beside else "For a catalog table, write table:NAME."
        raise InputError(f"The input {name} does not exist. {hint}")
    if not (files := list(dict.fromkeys(file for root in roots for file in below(root)))):
        raise InputError(f"The input {name} holds no files with data.")
    return files, list(keys)


def _alternatives(pattern: str) -> list[str]:
    """Hadoop's wildcards include {a,b}."""
    if not (found := re.fullmatch(r"(.*)\{([^{}]*)\}(.*)", pattern)):
        return [pattern]
    return [one for choice in found[2].split(",") for one in _alternatives(found[1] + choice + found[3])]


@contextmanager
def _refusals(file: str, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{file} cannot be read as {format}: {cause}. If it has another format, set --input-format."
        ) from error


def _schema(file: str, format: str) -> pa.Schema:
    with _refusals(file, format), pa.OSFile(file) as source:
        if format == "orc":
            from pyarrow import orc

            return orc.ORCFile(source).schema
        parquet = pq.ParquetFile(source, coerce_int96_timestamp_unit="us")  # Nanoseconds overflow after 2262.
    instants = {column.path for column in parquet.schema if column.physical_type == "INT96"}
    schema, fields = parquet.schema_arrow, []
    from_spark = json.loads((schema.metadata or {}).get(_SPARK_SCHEMA, "{}")).get("fields", ())
    facts = {field["name"]: field.get("metadata", {}).get(FACTS) for field in from_spark}
    for field in schema:
        field = field.with_type(pa.timestamp("us", "UTC")) if field.name in instants else field
        fields.append(
            field.with_metadata({FACTS: json.dumps(facts[field.name])}) if facts.get(field.name) else field
        )
    return pa.schema(fields)


def _repetitive(footer: pq.FileMetaData, texts: list[str]) -> list[str]:
    """Those columns of text that take so few bytes that they must be stored as codes of a small dictionary."""
    if not (texts and footer.num_row_groups):
        return []
    chunks = map(footer.row_group(0).column, range(footer.num_columns))
    small = {
        one.path_in_schema for one in chunks if one.total_uncompressed_size < _CODE_BYTES * one.num_values
    }
    return [name for name in texts if name in small]


def _batches(file: str, format: str, names: list[str], texts: list[str]) -> Iterator[pa.RecordBatch]:
    """`texts` are those of the names that may come dictionary-encoded."""
    with _refusals(file, format), pa.OSFile(file) as source:
        if format == "orc":
            from pyarrow import orc

            stripes = orc.ORCFile(source)
            yield from (
                stripes.read_stripe(i, names or stripes.schema.names[:1]) for i in range(stripes.nstripes)
            )
        else:
            footer = pq.read_metadata(source)
            options = {"coerce_int96_timestamp_unit": "us", "buffer_size": 1 << 18, "pre_buffer": False}
            parquet = pq.ParquetFile(
                source, metadata=footer, read_dictionary=_repetitive(footer, texts), **options
            )
            n_rows = min(max(_BATCH_VALUES // max(len(names), 1), 1 << 12), 1 << 18)
            # Asked for all groups, some versions keep every one in memory.
            for group in range(parquet.num_row_groups):
                yield from parquet.iter_batches(n_rows, [group], names)


def _as_type(values: pa.Array, kind: pa.DataType, may_be_encoded: bool) -> pa.Array:
    return values if may_be_encoded or values.type == kind else values.cast(kind)


def _columnar(files: list[str], keys: list[str], roles: Roles | None, format: str) -> ArrowTable:
    """A column that only some of the files have is null in the others."""
    schemas = [_schema(file, format) for file in files]
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise InputError(
            f"The columns of {files[0]} and of any files beside it do not make one table: {error}."
        ) from error
    needs = roles_of([key for key in keys if key not in schema.names], roles)
    texts = {key: pa.array([folder_values(file).get(key) for file in files], pa.string()) for key in needs}
    plan = Plan.of({key: survey(values, {}) for key, values in texts.items()}, needs, {})
    by_file = plan.batch(texts, list(needs))
    schema = pa.schema([*schema, *plan.schema])

    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        wanted = list(map(schema.field, names))
        for position, (file, own) in enumerate(zip(files, schemas, strict=True)):
            present = set(own.names)
            texts = [
                f.name
                for f in wanted
                if f.name in present and own.field(f.name).type == f.type == pa.string()
            ]
            for batch in _batches(file, format, [name for name in names if name in present], texts):
                columns = [
                    _as_type(batch[field.name], field.type, field.name in texts)
                    if field.name in present
                    else pa.repeat(by_file[field.name][position], len(batch))
                    if field.name in needs
                    else pa.nulls(len(batch), field.type)
                    for field in wanted
                ]
                yield pa.record_batch(columns, names)

    return ArrowTable.of_batches(schema, read)
