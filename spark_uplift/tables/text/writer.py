"""Writing CSV, with text that a spreadsheet would run as a formula kept as text."""

import bz2
import codecs
import gzip
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.errors import InputError
from spark_uplift.tables.text.dialect import Dialect, checked_options
from spark_uplift.tables.text.formulas import FORMULA, NUMBER_OR_PHONE, guarded

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

WRITE_OPTIONS = frozenset(
    {
        "sep",
        "delimiter",
        "quote",
        "escape",
        "encoding",
        "charset",
        "linesep",
        "quoteall",
        "header",
        "nullvalue",
        "decimal",
    }
)
_OPENERS: dict[str | None, Any] = {None: open, "gzip": partial(gzip.open, compresslevel=6), "bz2": bz2.open}


def output_dialect(
    name: str, options: Mapping[str, str] | None = None, like: Dialect | None = None
) -> Dialect:
    """That of the input, `like`, but for what the output's name and options say."""
    given, like = checked_options(options, sorted(WRITE_OPTIONS)), like or Dialect()
    if re.search(r"(?i)\.(tsv|tab)(\.gz|\.bz2)?$", name):
        like = replace(like, sep="\t")
    elif like.from_tsv and re.search(r"(?i)\.csv(\.gz|\.bz2)?$", name):
        like = replace(like, sep=",", decimal=".")
    dialect = like.with_options(given)
    if (decimal := given.get("decimal", like.decimal)) not in (".", ","):
        raise InputError("decimal must be . or , in --output-options.")
    return replace(
        dialect,
        bom=like.bom and "encoding" not in given,
        spaced=like.spaced and "sep" not in given,
        quote_all=given.get("quoteall", str(like.quote_all)).lower() == "true",
        decimal=decimal,
        null=given.get("nullvalue", ""),
    )


def _joined(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _json_value(values: pa.Array) -> pa.Array:
    if pa.types.is_nested(values.type):
        return json_text(values).fill_null("null")
    text = _text(values)
    if pa.types.is_floating(values.type):
        text = pc.if_else(pc.is_finite(values), text, _joined('"', text, '"'))  # As Spark writes them.
    elif not any(
        test(values.type) for test in (pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    ):
        coded = text.dictionary_encode()
        quoted = [json.dumps(value, ensure_ascii=False) for value in coded.dictionary.to_pylist()]
        text = pa.array(quoted, pa.string()).take(coded.indices)
    return text.fill_null("null")


def json_text(values: pa.Array) -> pa.Array:
    """Maps, structs or lists as JSON."""
    if pa.types.is_struct(values.type):
        keys = [json.dumps(field.name, ensure_ascii=False) + ":" for field in values.type]
        pairs = [_joined(key, _json_value(part)) for key, part in zip(keys, values.flatten(), strict=True)]
        text = _joined("{", pc.binary_join_element_wise(*pairs, ",") if pairs else "", "}")
    else:
        if pa.types.is_map(values.type):
            items, ends = _joined(_json_value(_text(values.keys)), ":", _json_value(values.items)), "{}"
        else:
            values = values.cast(pa.list_(values.type.value_type))
            items, ends = _json_value(values.values), "[]"
        text = _joined(ends[0], pc.binary_join(pa.ListArray.from_arrays(values.offsets, items), ","), ends[1])
    return pc.if_else(values.is_valid(), text, None)


def _text(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _text(values.dictionary_decode())
    if pa.types.is_nested(kind):
        return json_text(values)
    if pa.types.is_timestamp(kind):
        text = pc.replace_substring(values.cast(pa.timestamp(kind.unit)).cast(pa.string()), " ", "T")
        return _joined(text, "Z") if kind.tz else text
    if pa.types.is_floating(kind):
        # 2.0 keeps its point, so that the column is read back as fractions.
        text = values.cast(pa.string())
        if pc.all(pc.match_substring(text, ".")).as_py():
            return text
        for pattern, replacement in ((r"^(-?\d+)$", r"\1.0"), ("^nan$", "NaN"), ("inf$", "Infinity")):
            text = pc.replace_substring_regex(text, pattern, replacement)
        return text
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.array([None if value is None else value.hex() for value in values.to_pylist()], pa.string())
    return values.cast(pa.string())


def _fields(values: pa.Array, dialect: Dialect, *, alone: bool) -> pa.Array:
    """`alone` is whether the row has no other field, so that an empty one would make a blank line."""
    kind, text, quote = values.type, _text(values), dialect.quote
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        text = pc.replace_substring(text, ".", dialect.decimal) if dialect.decimal != "." else text
    elif not pa.types.is_integer(kind):
        text = guarded(text)
    text = text.fill_null(dialect.null)
    if dialect.escape:
        text = pc.replace_substring(text, dialect.escape, dialect.escape * 2)
    breaks = "|".join([r"[\r\n]", *(rf"\Q{character}\E" for character in dialect.sep)])
    if not quote:
        if (broken := text.filter(pc.match_substring_regex(text, breaks))).to_pylist():
            raise InputError(
                f"The value {broken[0].as_py()[:80]!r} needs quotes. Add --output-options quote='\"'."
            )
        return text
    needs = "" if dialect.quote_all else rf"{breaks}|\Q{quote}\E" + "|^ " * dialect.spaced + "|^$" * alone
    if not pc.any(needs_quotes := pc.match_substring_regex(text, needs)).as_py():
        return text
    inner = pc.replace_substring(text, quote, (dialect.escape or quote) + quote)
    return pc.if_else(needs_quotes, _joined(quote, inner, quote), text)


def _lines(columns: list[pa.Array], dialect: Dialect) -> str:
    fields = [_fields(column, dialect, alone=len(columns) == 1) for column in columns]
    rows = pc.binary_join_element_wise(*fields, dialect.sep + " " * dialect.spaced)
    return (
        pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), dialect.line_end)[0].as_py()
        + dialect.line_end
    )


def write_csv(
    path: str | os.PathLike[str],
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    dialect: Dialect,
    compression: str | None = None,
) -> int:
    """Write one file, and count its rows."""
    encoder, n_rows = codecs.getincrementalencoder(dialect.encoding)(), 0
    heading = [pa.array(["" if name in dialect.unnamed else name]) for name in schema.names]
    try:
        with _OPENERS[compression](path, "wb") as file:
            file.write(encoder.encode("\ufeff" * dialect.bom + _lines(heading, dialect) * dialect.header))
            for batch in filter(len, batches):
                file.write(encoder.encode(_lines(batch.columns, dialect)))
                n_rows += len(batch)
    except UnicodeEncodeError as error:
        raise InputError(
            f"{error.object[error.start : error.end]!r} cannot be written in {dialect.encoding}. "
            "Add --output-options encoding=UTF-8."
        ) from None
    return n_rows


def for_spark(df: "DataFrame", dialect: Dialect) -> tuple["DataFrame", dict[str, str]]:
    """The frame to give Spark's CSV writer, and its options. Maps and arrays must be text already."""
    from pyspark.sql import functions as F

    columns = []
    for position, (_, kind) in enumerate(df.dtypes):
        column = F.col(f"c{position}")
        if kind == "string":
            is_formula = column.rlike(FORMULA) & ~column.rlike(NUMBER_OR_PHONE)
            column = F.when(is_formula, F.concat(F.lit("'"), column)).otherwise(column)
        elif dialect.decimal != "." and kind.startswith(("double", "float", "decimal")):
            column = F.translate(column.cast("string"), ".", dialect.decimal)
        columns.append(column)
    options = {
        "sep": dialect.sep,
        "quote": dialect.quote,
        "escape": dialect.escape or dialect.quote,
        "encoding": _java_encoding(df, dialect.encoding),
        "lineSep": dialect.line_end,
        "quoteAll": str(dialect.quote_all),
        "header": str(dialect.header),
        "nullValue": dialect.null,
        "ignoreLeadingWhiteSpace": "false",
        "ignoreTrailingWhiteSpace": "false",
        "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",  # Spark's own formats stop at milliseconds.
        "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
    }
    names = guarded(pa.array(df.columns)).to_pylist()
    flat = df.toDF(*(f"c{position}" for position in range(len(names)))).select(columns).toDF(*names)
    return flat, {key.lower(): value for key, value in options.items()}


def _java_encoding(df: "DataFrame", encoding: str) -> str:
    """Spark 4 writes only a few encodings unless it is set up for more. UTF-8 holds the text of any other."""
    name = re.sub("-(?=[lb]e$)", "", encoding).replace("iso8859", "iso-8859").replace("cp125", "windows-125")
    session = df.sparkSession
    takes_any = session.version < "4" or session.conf.get("spark.sql.legacy.javaCharsets") == "true"
    return name if takes_any or name.startswith("utf") or name == "iso-8859-1" else "utf-8"
