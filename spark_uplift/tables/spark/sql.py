"""Expressions as Spark SQL. As text, a thousand columns take one call to the JVM."""

from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.tables import expressions as e
from spark_uplift.tables.rules import quoted

_KINDS: dict[str, Any] = {
    "integer": T.IntegralType,
    "number": T.NumericType,
    "boolean": T.BooleanType,
    "string": T.StringType | T.CharType | T.VarcharType,
    "date": T.DateType,
    "timestamp": T.TimestampType | T.TimestampNTZType,
    "map": T.MapType | T.StructType,
    "null": T.NullType,
}
_PLAIN = {
    "string": "string({0})",
    "date": "bigint(unix_date({0}))",
    "timestamp": "unix_micros({0})",
    "array": "CAST({0} AS array<double>)",
    "integer": "bigint({0})",
    "boolean": "bigint({0})",
}
# Read as UTC. A cast would bring in the session's zone.
_LOCAL_TIME = (
    "(unix_date(date({0})) * 86400000000"
    " + bigint(((hour({0}) * 60 + minute({0})) * 60 + extract(SECOND FROM {0})) * 1000000))"
)


def _is_vector(data_type: T.DataType) -> bool:
    return type(data_type).__name__ == "VectorUDT"


def kind_of(data_type: T.DataType) -> str:
    if isinstance(data_type, T.DecimalType) and data_type.scale == 0 and data_type.precision <= 18:
        return "integer"
    element = getattr(data_type, "elementType", None)
    if _is_vector(data_type) or isinstance(element, T.NumericType | T.BooleanType):
        return "array"
    return next((kind for kind, types in _KINDS.items() if isinstance(data_type, types)), "other")


def _literal(value: Any) -> str:
    if isinstance(value, str):  # In hexadecimal, nothing needs escaping.
        return f"string(X'{value.encode().hex()}')"
    return f"double('{value!r}')" if isinstance(value, float) else f"bigint('{value}')"


def _grid(grid: e.Grid, x: str) -> str:
    missing, steps, inside, suffix = f"{x} IS NULL", x, x, "L"
    if grid.scale is not None:
        steps = f"({x} * {grid.scale!r}D - {grid.NUDGE!r}D)"
        missing, inside, suffix = f"{missing} OR isnan({x})", f"ceil{steps}", "D"
    return (
        f"CASE WHEN {missing} THEN 0L WHEN {steps} <= {grid.first}{suffix} THEN 1L "
        f"WHEN {steps} > {grid.last}{suffix} THEN {grid.top}L ELSE {inside} - ({grid.first - 1}L) END"
    )


class Compiler:
    """Its text refers to `df`, which gains `spare` columns for those that SQL cannot name or read.

    `kept` has the text of the reads that `df` holds already.
    """

    def __init__(self, df: DataFrame, types: dict[str, T.DataType], kept: dict[e.Expression, str]) -> None:
        self.df, self._types, self._kept = df, types, kept
        self.spare: dict[tuple[str, bool], str] = {}

    def _column(self, name: str, as_array: bool = False) -> str:
        as_array &= _is_vector(self._types[name])
        if not as_array and "${" not in name:  # Spark rewrites ${a} even between quotes.
            return quoted(name)
        if (name, as_array) not in self.spare:
            column, spare = F.col(quoted(name)), f"spark_uplift_spare{len(self.spare)}"
            if as_array:
                from pyspark.ml.functions import vector_to_array  # pyspark.ml is slow to import.

                column = F.when(column.isNotNull(), vector_to_array(column))
            self.df, self.spare[name, as_array] = self.df.withColumn(spare, column), spare
        return self.spare[name, as_array]

    def _plain(self, name: str) -> str:
        if isinstance(self._types[name], T.TimestampNTZType):
            return _LOCAL_TIME.format(self._column(name))
        return _PLAIN.get(kind_of(self._types[name]), "double({0})").format(self._column(name, True))

    def map(self, name: str) -> str:
        """A map that was saved in a JSON file comes back as a struct, and from CSV or a database as text."""
        column, data_type = self._column(name), self._types[name]
        text = f"to_json({column})" if isinstance(data_type, T.StructType) else column
        return column if isinstance(data_type, T.MapType) else f"from_json({text}, 'map<string,double>')"

    def _stored(self, name: str) -> str:
        """Spark hashes neither maps nor variants."""
        column, kind = self._column(name), self._types[name].simpleString()
        if kind.startswith("map<") and kind.count("<") == 1 and "variant" not in kind:
            return f"struct(map_keys({column}), map_values({column}))"
        return f"to_json(struct({column}))" if "map<" in kind or "variant" in kind else column

    def key(self, read: e.Expression | str | int) -> str:
        """For hashing and grouping, where a NaN that was read as a number must be a null."""
        if isinstance(read, str | int):
            return _literal(read)
        kind = kind_of(self._types[read.name]) if isinstance(read, e.Plain) else ""
        if kind == "array":
            return f"transform({self.text(read)}, x -> nanvl(x, NULL))"
        is_number = kind == "number" or isinstance(read, e.Number | e.Entry)
        return f"nanvl({self.text(read)}, NULL)" if is_number else self.text(read)

    def text(self, read: e.Expression) -> str:
        if isinstance(read, e.Plain):  # Nothing else in it bears on the values.
            read = e.Plain(read.name, read.most_characters)
        if read in self._kept:
            return self._kept[read]
        match read:
            case e.Plain(name, most):
                return f"left({self._plain(name)}, {most})" if most else self._plain(name)
            case e.Number(name):
                return f"double({self._column(name)})"
            case e.Stored(name):
                return self._stored(name)
            case e.Entry(name, key):
                return f"double({self.map(name)}[{_literal(key)}])"
            case e.Length(name):
                return "IF({0} IS NULL, NULL, bigint(size({0})))".format(self._column(name, True))
            case e.IsNull(name):
                return f"isnull({self._column(name)})"
            case e.Position(name, values):
                branches = " ".join(f"WHEN {_literal(value)} THEN {i}L" for i, value in enumerate(values))
                return f"CASE {self._plain(name)} {branches} ELSE -1L END"
            case e.Grid(of):
                return _grid(read, self.text(of))
            case e.Flag(of):
                return f"CASE {self.text(of)} WHEN 0 THEN 0L WHEN 1 THEN 1L ELSE 2L END"
            case e.Hash(parts):
                return f"xxhash64({', '.join(map(self.key, parts))})"
            case e.Drawn(hashes, share, times):
                factor = "" if times is None else f" * {self.text(times)}"
                return f"pmod({self.text(hashes)}, {e.TICKETS}L) < {int(share * e.TICKETS)}D{factor}"
