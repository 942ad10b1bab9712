"""How each engine spells values, reads feature columns and carries a row through the query's stages.

sqlglot quotes names and text. The rest is put together as strings, since a syntax tree of a large model
would take longer to build than the query takes to run.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import sqlglot
from sqlglot import exp

from spark_uplift.bins.features import Feature
from spark_uplift.bins.spellings import NO_BREAK_SPACES, normal_spelling
from spark_uplift.errors import InputError, suggestion

INPUT = "_uplift_input"  # The alias of the user's table.

Pairs = Sequence[tuple[str, str]]


def _flat(pairs: Pairs) -> str:
    return ", ".join(f"{key}, {value}" for key, value in pairs)


class Dialect:
    name: ClassVar[str]
    # The most leaf values to write out as CASE expressions, and as arrays. Past them a query is too slow to plan.
    most_case_values: ClassVar[int]
    most_array_values: ClassVar[int] = 0
    most_bytes: ClassVar[float] = math.inf

    double = "DOUBLE"
    string = "STRING"
    first_index = 0
    without_nan = "NULLIF({0}, CAST('NaN' AS DOUBLE))"
    days: ClassVar[str]
    microseconds: ClassVar[str]
    character = "CHR({0})"
    normalised = ""  # Text in Unicode's NFC, where the engine has a function for it.
    element = "{0}[{1}]"
    exclude = "EXCLUDE"
    fence = ""  # Ends a stage, so that the planner does not copy its expressions into each use.

    def identifier(self, name: str) -> str:
        return exp.to_identifier(name, quoted=True).sql(self.name)

    def column(self, name: str) -> str:
        return f"{INPUT}.{self.identifier(name)}"

    def text(self, value: str) -> str:
        return exp.Literal.string(value).sql(self.name)

    def number(self, value: float) -> str:
        """A double. Without an exponent, most engines would read a decimal."""
        digits = repr(float(value))
        if math.isinf(value):
            return f"CAST('{digits}' AS {self.double})"
        return digits if "e" in digits else f"{digits}e0"

    def literal(self, value: Any) -> str:
        if isinstance(value, str):
            return self.text(value)
        return str(value) if isinstance(value, int) else self.number(value)

    def table(self, name: str) -> str:
        try:
            table = sqlglot.parse_one(name, read=self.name, into=exp.Table)
        except (sqlglot.errors.SqlglotError, TypeError):
            table = None
        if not isinstance(table, exp.Table) or not all(
            isinstance(node, exp.Table | exp.Identifier) for node in table.walk()
        ):
            raise InputError(
                f"{name!r} is not a table's name in {self.name} SQL. Write it as in a query, such as "
                f"crm.customers or crm.{self.identifier('new customers')}."
            )
        return table.sql(self.name, comments=False)

    def replaced(self, text: str, pairs: Pairs) -> str:
        """The second of the pair whose first is `text`, or else `text`."""
        return f"DECODE({text}, {_flat(pairs)}, {text})"

    def _level(self, feature: Feature, text: str) -> str:
        """Text as `Feature.keys` spells it. Only what the levels call for is normalised."""
        normal = text
        if any(" " in key for key in feature.keys):
            for space in NO_BREAK_SPACES:
                normal = f"REPLACE({normal}, {self.character.format(ord(space))}, ' ')"
        plain_spaces = dict.fromkeys(map(ord, NO_BREAK_SPACES), " ")
        others = {
            spelling: normal_spelling(level)
            for level in feature.cuts
            for spelling in (
                level.translate(plain_spaces),
                unicodedata.normalize("NFD", normal_spelling(level)),
            )
            if spelling != normal_spelling(level)
        }
        if self.normalised and not all(level.translate(plain_spaces).isascii() for level in feature.cuts):
            normal = self.normalised.format(normal)
        elif others:
            normal = self.replaced(normal, [(self.text(a), self.text(b)) for a, b in others.items()])
        exact = ", ".join(self.text(key) for key in feature.keys if key != normal_spelling(key))
        return f"CASE WHEN {text} IN ({exact}) THEN {text} ELSE {normal} END" if exact else normal

    def value(self, feature: Feature) -> str:
        """A feature as its cuts measure it, and NULL where it is missing."""
        column = self.column(feature.column)
        if feature.kind == "string":
            return self._level(feature, f"CAST({column} AS {self.string})")
        if feature.element is not None:
            column = self.element.format(column, feature.element + self.first_index)
        number = self.without_nan.format(f"CAST({column} AS {self.double})")
        return {
            "boolean": f"CAST({column} AS INTEGER)",
            # Not cast, so that large integers stay exact. The column may have become one of floats.
            "integer": f"CASE WHEN {number} IS NOT NULL THEN {column} END",
            "date": self.days.format(column),
            "timestamp": self.microseconds.format(column),
        }.get(feature.kind, f"{number} + 0e0" if feature.categorical else number)  # Makes -0.0 into 0.0.

    def mapping(self, pairs: Pairs) -> str:
        raise NotImplementedError

    def first_row(self) -> str:
        """What the first stage selects to keep the user's columns,"""
        return f"{INPUT}.*"

    def next_row(self, spent: Iterable[str]) -> str:
        """what a later one selects to keep them and drop the spent columns of the stage before,"""
        return f"* {self.exclude} ({', '.join(spent)})"

    def last_row(self, spent: Iterable[str]) -> str:
        """and what the last one selects to give them back."""
        return self.next_row(spent)


class Spark(Dialect):
    name = "spark"
    most_case_values = 150
    most_array_values = 1_000_000
    character = "'\\u{0:04x}'"  # Its chr stops at 255.
    days = "unix_date({0})"
    # A cast of a timestamp without a zone would bring in the session's.
    microseconds = (
        "CASE WHEN typeof({0}) = 'timestamp_ntz' THEN unix_date(date({0})) * 86400000000"
        " + bigint(((hour({0}) * 60 + minute({0})) * 60 + extract(SECOND FROM {0})) * 1000000)"
        " ELSE unix_micros(timestamp({0})) END"
    )

    def text(self, value: str) -> str:
        # Spark replaces ${...} with settings and environment variables, even between quotes. It also reads
        # sqlglot's \0 before two digits as one octal code.
        escaped = value.replace("\\", "\\\\").replace("'", "\\'")
        return "'" + re.sub(r"[\0-\x1f]|\$(?=\{)", lambda found: f"\\u{ord(found[0]):04x}", escaped) + "'"

    def column(self, name: str) -> str:
        column = super().column(name)
        return f"IDENTIFIER({self.text(column)})" if "${" in name else column

    def table(self, name: str) -> str:
        table = super().table(name)
        return f"IDENTIFIER({self.text(table)})" if "${" in table else table

    def replaced(self, text: str, pairs: Pairs) -> str:
        return f"coalesce(try_element_at({self.mapping(pairs)}, {text}), {text})"  # decode repeats `text`.

    def mapping(self, pairs: Pairs) -> str:
        return f"map({_flat(pairs)})"

    def first_row(self) -> str:
        return f"struct({INPUT}.*) AS _uplift_row"  # Spark 3.5 has no EXCEPT.

    def next_row(self, spent: Iterable[str]) -> str:
        return "_uplift_row"

    def last_row(self, spent: Iterable[str]) -> str:
        return "_uplift_row.*"


class DuckDB(Dialect):
    name = "duckdb"
    most_case_values = 2_000
    most_array_values = 1_000_000
    first_index = 1
    # Its function stops at a NUL.
    normalised = (
        "CASE WHEN contains({0}, chr(0)) THEN"
        " array_to_string([nfc_normalize(part) FOR part IN string_split({0}, chr(0))], chr(0))"
        " ELSE nfc_normalize({0}) END"
    )
    days = "({0} - DATE '1970-01-01')"
    microseconds = "epoch_us({0})"

    def text(self, value: str) -> str:
        return " || chr(0) || ".join(map(super().text, value.split("\0")))  # A NUL would end the query.

    def mapping(self, pairs: Pairs) -> str:
        return "MAP {" + ", ".join(f"{key}: {value}" for key, value in pairs) + "}"


class Postgres(Dialect):
    name = "postgres"
    most_case_values = 150
    most_array_values = 1_000_000
    double = "float8"
    string = "text"
    first_index = 1
    without_nan = "NULLIF({0}, 'NaN')"
    normalised = "normalize({0})"
    days = DuckDB.days
    microseconds = "(extract(EPOCH FROM {0}) * 1000000)"
    fence = " OFFSET 0"

    def text(self, value: str) -> str:
        if "\0" in value:
            raise InputError(f"PostgreSQL cannot hold the NUL character in {value!r}. Remove it and retrain.")
        # Only in an E string does a backslash mean the same whatever standard_conforming_strings is.
        return "E" * ("\\" in value) + super().text(value.replace("\\", "\\\\"))

    def number(self, value: float) -> str:
        return f"'{float(value)!r}'::float8"

    def mapping(self, pairs: Pairs) -> str:
        # A function takes at most 100 arguments.
        return " || ".join(
            f"jsonb_build_object({_flat(pairs[i : i + 50])})" for i in range(0, len(pairs), 50)
        )

    def first_row(self) -> str:
        return f"{INPUT} AS _uplift_row"

    def next_row(self, spent: Iterable[str]) -> str:
        return "_uplift_row"

    def last_row(self, spent: Iterable[str]) -> str:
        return "(_uplift_row).*"


class BigQuery(Dialect):
    name = "bigquery"
    most_case_values = 40_000
    most_bytes = 1_000_000
    double = "FLOAT64"
    without_nan = "IF(IS_NAN({0}), NULL, {0})"
    normalised = "NORMALIZE({0})"
    days = "UNIX_DATE({0})"
    microseconds = "UNIX_MICROS(CAST({0} AS TIMESTAMP))"
    element = "{0}[OFFSET({1})]"
    exclude = "EXCEPT"

    def mapping(self, pairs: Pairs) -> str:
        return f"JSON_OBJECT({_flat(pairs)})"


class Snowflake(Dialect):
    name = "snowflake"
    most_case_values = 40_000
    most_bytes = 1_000_000
    days = "DATEDIFF(day, DATE '1970-01-01', {0})"
    microseconds = "DATE_PART(epoch_microsecond, {0})"

    def identifier(self, name: str) -> str:
        """A plain name in lower case means the column that was created without quotes."""
        return super().identifier(
            name.upper() if name.isascii() and name.isidentifier() and name.islower() else name
        )

    def number(self, value: float) -> str:
        return f"'{float(value)!r}'::DOUBLE"

    def mapping(self, pairs: Pairs) -> str:
        return f"OBJECT_CONSTRUCT({_flat(pairs)})"


DIALECTS = {dialect.name: dialect() for dialect in (Spark, DuckDB, Postgres, BigQuery, Snowflake)}


def find_dialect(name: str) -> Dialect:
    if (key := str(name).lower()) not in DIALECTS:
        raise InputError(f"dialect cannot be {name!r}. {suggestion(key, DIALECTS)}")
    return DIALECTS[key]
