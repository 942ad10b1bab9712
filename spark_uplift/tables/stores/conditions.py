"""A Spark SQL condition on a table in this process: sqlglot translates it, and DuckDB works it out.

The two dialects share many names but not all meanings. Only what is known to pick the same rows is
translated, and any other condition is left to Spark.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import sqlglot
from sqlglot import exp

from spark_uplift.errors import InputError, find_name
from spark_uplift.tables.arrow.table import ArrowTable

# By sqlglot's keys for its nodes. tests/stores/test_conditions.py compares them with Spark's.
_SHARED = {
    *("column", "identifier", "literal", "null", "boolean", "paren", "var", "datatype", "datatypeparam"),
    *("and", "or", "not", "eq", "neq", "lt", "lte", "gt", "gte", "nullsafeeq", "nullsafeneq", "is", "in"),
    *("between", "case", "if", "coalesce", "nullif", "add", "sub", "mul", "div", "mod", "neg", "abs"),
    *("floor", "ceil", "isnan", "cast", "trycast", "like", "ilike", "regexplike", "lower", "upper", "length"),
    *("trim", "substring", "startswith", "endswith", "contains", "year", "month", "day", "dayofmonth"),
    *("tsordstodate", "tsordsadd", "datediff", "currentdate", "interval", "bracket"),
}
_CASTS = ("TINYINT", "SMALLINT", "INT", "BIGINT", "DOUBLE", "TEXT", "DATE", "TIMESTAMP", "TIMESTAMPTZ")
_WHOLE = _CASTS[:4]
_NO_FILES: Any = {"enable_external_access": False, "autoinstall_known_extensions": False, "threads": 1}


def _parsed(condition: str) -> Any:
    statements = sqlglot.parse(condition, read="spark")
    if len(statements) != 1 or statements[0] is None:
        raise InputError(f"--where must be one condition, not {condition!r}.")
    return statements[0]


def _is_shared(node: Any) -> bool:
    if isinstance(node, exp.Cast):
        return node.to.this.name in _CASTS
    if isinstance(node, exp.Like | exp.ILike):  # Only Spark escapes with a backslash.
        return node.expression.is_string and "\\" not in node.expression.name
    if isinstance(node, exp.Substring):  # They count differently from 0 and from the end.
        return all(
            isinstance(part, exp.Literal) and part.name != "0" for part in list(node.iter_expressions())[1:]
        )
    if isinstance(node, exp.Bracket):
        return bool(node.expressions[0].is_string)
    return node.key in _SHARED and not node.args.get("format")


def left_to_spark(condition: str) -> str | None:
    """The first part of the condition that only Spark can work out."""
    try:
        return next((node.sql("spark") for node in _parsed(condition).walk() if not _is_shared(node)), None)
    except sqlglot.errors.SqlglotError as error:
        near = getattr(error, "errors", None) and error.errors[0].get("highlight")  # type: ignore[attr-defined]
        hint = f" near {near!r}" if near else ""
        raise InputError(
            f"--where {condition!r} cannot be parsed{hint}. Put a column's name in `backticks` and text in 'quotes'."
        ) from None


def columns_of(condition: str) -> list[str]:
    """None where only Spark can parse it."""
    try:
        return [column.parts[0].name for column in _parsed(condition).find_all(exp.Column)]
    except sqlglot.errors.SqlglotError:
        return []


def _translated(condition: str, names: list[str]) -> tuple[Any, dict[str, str]]:
    """The condition on the columns c0, c1 and so on, and the table's name for each."""
    tree, aliases = exp.Paren(this=_parsed(condition)), dict[str, str]()
    for column in list(tree.find_all(exp.Column)):
        name, *fields = (part.name for part in column.parts)
        alias = aliases.setdefault(find_name(name, names), f"c{len(aliases)}")
        parts = [exp.column(alias), *(exp.to_identifier(field, quoted=True) for field in fields)]
        column.replace(exp.Dot.build(parts) if fields else parts[0])
    for test in list(tree.find_all(exp.IsNan)):  # In Spark, a null is not NaN.
        test.replace(exp.Coalesce(this=test.copy(), expressions=[exp.false()]))
    return tree, {alias: name for name, alias in aliases.items()}


def _met(table: ArrowTable, condition: str) -> np.ndarray:
    import duckdb

    tree, names = _translated(condition, table.names)
    read = table.select(names or {"c0": table.names[0]})
    # Spark compares a float with a literal as a double, and DuckDB rounds the literal.
    schema = pa.schema([f.with_type(pa.float64()) if f.type == pa.float32() else f for f in read.schema])
    try:
        with duckdb.connect(config=_NO_FILES) as database:

            def type_of(node: Any) -> str:
                return str(database.from_arrow(schema.empty_table()).project(node.sql("duckdb")).types[0])

            for cast in list(tree.find_all(exp.Cast)):  # Spark cuts a fraction off, and DuckDB rounds it.
                if cast.to.this.name in _WHOLE and type_of(cast.this).startswith(("DOUBLE", "DECIMAL")):
                    cast.set("this", exp.Anonymous(this="trunc", expressions=[cast.this]))
            if type_of(tree) != "BOOLEAN":
                raise InputError(f"--where {condition!r} is not true or false. Compare it with something.")
            query = f"coalesce({tree.sql('duckdb')}, false) AS met"
            batches = (pa.Table.from_batches([batch]).cast(schema) for batch in read.batches())
            found = [database.from_arrow(batch).project(query).fetchnumpy()["met"] for batch in batches]
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0].partition("Error: ")[2].rstrip(".")
        for alias, name in reversed(names.items()):
            cause = cause.replace(alias, name)
        raise InputError(
            f"--where {condition!r} cannot be used: {cause}. Mend it, or add --engine spark."
        ) from None
    return np.concatenate([np.zeros(0, bool), *found])


def where(table: ArrowTable, condition: str) -> ArrowTable:
    """The rows that meet a condition with no part left to Spark. It is worked out once, at a byte a row."""
    met = _met(table, condition)

    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in table.select(names).batches():
            yield batch.filter(pa.array(met[start : (start := start + len(batch))]))

    return ArrowTable.of_batches(table.schema, read)
