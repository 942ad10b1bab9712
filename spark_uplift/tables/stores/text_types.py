"""Types for columns that were read as text. Every cell is looked at, and none becomes null unnoticed."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from shlex import quote

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.cli.messages import note
from spark_uplift.errors import InputError
from spark_uplift.tables.rules import quoted
from spark_uplift.tables.stores.location import Needs

_NO_VALUE = r"(?i)(NA|#?N/A|NULL|NaN|<NA>|\\N|\.|)"
_MISSING = rf"({_NO_VALUE}|None)"
_ABSENT = {"missing", "None"}  # "None" is a look of its own, as it is also a common name for the control.
_LONG = r"[1-9]\d{0,17}|[1-8]\d{18}|9[01]\d{17}"  # Each of these fits 64 bits.
_DAY = r"\d{4}-\d\d-\d\d"
_TIME = r"[T ]\d\d?:\d\d(:\d\d(\.\d+)?)?"
# What a cell may look like, each kind with the looks that it takes. The first kind that fits a column wins.
_LOOKS_OF = {
    "integer": {"integer"},
    "number": {"integer", "number"},
    "boolean": {"boolean"},
    "date": {"date"},
    "timestamp": {"date", "local time", "zoned time"},
}
# A "number or code", such as +4930123456, 003.10 or 12E3, is a number only where one is needed.
_NUMERIC = {"integer", "number", "zero-padded", "number or code"}
_ALSO_ALLOWED = {"integer": _NUMERIC, "number": _NUMERIC, "date": _LOOKS_OF["timestamp"]}


@dataclass(frozen=True)
class Notation:
    """How a file writes numbers and dates. ISO dates are always understood."""

    decimal: str = "."
    thousands: str = ""
    date_format: str | None = None
    timestamp_format: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (".", ",") or len(self.thousands) > 1 or self.thousands == self.decimal:
            raise InputError("decimal must be . or , and thousands another single character: set both.")

    @property
    def _zoned_format(self) -> str | None:
        letters = re.sub("'.*?'", "", self.timestamp_format or "")
        return self.timestamp_format if re.search("[VzOXxZ]", letters) else None

    def look(self, cell: Column) -> Column:
        """What a trimmed cell looks like. The commonest looks come first, as each test costs a pass."""
        point = re.escape(self.decimal)
        grouped = rf"|\d{{1,3}}({re.escape(self.thousands)}\d{{3}})+" if self.thousands else ""
        fraction = rf"((\d+{grouped}){point}\d*|{point}\d+)"

        def like(pattern: str) -> Column:
            return cell.rlike(rf"\A(?:{pattern})\z")

        look = F.when(cell.isNull(), "missing")
        time = "zoned time" if self._zoned_format else "local time"
        for name, pattern in (("date", self.date_format), (time, self.timestamp_format)):
            if pattern:
                look = look.when(F.try_to_timestamp(cell, F.lit(pattern)).isNotNull(), name)
        return (
            look.when(like(rf"-?(0|{_LONG}{grouped})"), "integer")
            .when(like(rf"[+-]?(?!0\d)({fraction}([eE][+-]?\d+)?|\d[eE][+-]\d+)"), "number")
            .when(like(_NO_VALUE), "missing")
            .when(like(r"(?i)None"), "None")
            .when(like(r"(?i)true|false"), "boolean")
            .when(like(r"(?i)[+-]?inf(inity)?"), "number")
            .when(like(r"0\d+"), "zero-padded")
            .when(like(rf"[+-]?({fraction}|\d+{grouped})([eE][+-]?\d+)?"), "number or code")
            .when(like(rf"{_DAY}({_TIME}( ?(Z|UTC|[+-]\d\d(:?\d\d)?))?)?"), self._iso_look(cell))
            .when(like(_FOREIGN_DATE), "foreign date")
            .when(like(_FOREIGN_NUMBER), "foreign number")
            .otherwise("text")
        )

    @staticmethod
    def _iso_look(cell: Column) -> Column:
        return (
            F.when(F.try_to_timestamp(cell).isNull(), "text")
            .when(F.length(cell) == 10, "date")
            .when(cell.rlike(rf"{_TIME}\z"), "local time")
            .otherwise("zoned time")
        )

    def parse(self, text: Column, kind: str, looks: set[str]) -> Column:
        """The column as `kind`, given that `looks` are all that it holds."""
        cell = F.trim(text)
        if kind == "array":
            return F.from_json(cell, "array<double>", {"mode": "FAILFAST"})
        if looks & _ABSENT:
            cell = F.when(~cell.rlike(rf"\A{_MISSING}\z"), cell)
        if kind == "boolean":
            return cell.cast("boolean")
        if kind in ("integer", "number"):
            if self.decimal == "," or self.thousands:
                cell = F.translate(cell, self.decimal + self.thousands, ".")
            return cell.cast("double" if looks & {"number", "number or code"} else "long")
        formats = [pattern for pattern in (self.timestamp_format, self.date_format) if pattern]
        if kind == "date" and not looks & {"local time", "zoned time"}:
            return (
                F.coalesce(*(F.try_to_timestamp(cell, F.lit(f)) for f in formats), cell).cast("date")
                if formats
                else cell.cast("date")
            )
        # A time with no zone is kept as written, so that no session's time zone can shift it.
        written = cell.cast("timestamp_ntz")
        for pattern in formats:
            fits = F.try_to_timestamp(cell, F.lit(pattern)).isNotNull()
            written = F.when(fits, F.to_timestamp_ntz(cell, F.lit(pattern))).otherwise(written)
        if "zoned time" not in looks:
            return written
        zoned = cell.cast("timestamp")
        if self._zoned_format:
            zoned = F.coalesce(F.try_to_timestamp(cell, F.lit(self._zoned_format)), zoned)
        in_utc = F.concat(written.cast("string"), F.lit("Z")).cast("timestamp")
        return F.when(self.look(cell) == "zoned time", zoned).otherwise(in_utc)


_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_FOREIGN_DATE = (
    rf"(\w+, )?(\d{{1,4}}([-/.])\d\d?\3\d{{1,4}}|\d\d?[- ]?{_MONTH}[- ,]*\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"
    r"([T ,]+\d\d?:\d\d.*)?"
)
_FOREIGN_NUMBER = r"[-+\u2212('=\"]*\p{Sc}?\h?[-\u2212]?[.,]?\d[\d.,'\u2019_\h]*([eE][+-]?\d+)?[%\p{Sc})\"-]*"


def with_types(
    rows: DataFrame, names: dict[str, str], ragged: Column, needs: Needs, notation: Notation, also: list[str]
) -> DataFrame:
    """The text columns that `names` renames, typed, and `also` as they are. `ragged` is a bad row's line."""
    looks = _count_looks(rows, list(names), ragged, notation)
    if looks.pop(len(names)).keys() - {"missing"}:
        line = rows.filter(ragged.isNotNull()).select(*names, ragged).head()[-1]  # type: ignore[index]
        raise InputError(
            f"The row {line.strip()[:80]!r} does not have the header's {len(names)} fields. Mend or remove "
            "it, or set sep, quote or escape with --input-options. mode=PERMISSIVE pads or cuts such rows."
        )
    columns = []
    for position, (cell, name) in enumerate(names.items()):
        text, need, seen = F.col(cell), needs.of(name), looks[position]
        kind = _TextColumn(rows, text, name, seen, notation).kind(need)
        if kind != "string":
            text = notation.parse(text, kind, set(seen))
        elif need == "arm":
            text = F.when(~text.rlike(rf"\A{_NO_VALUE}\z"), text)
        columns.append(text.alias(name))
    return rows.select(*columns, *map(quoted, also))


def with_needed_types(df: DataFrame, needs: Needs) -> DataFrame:
    """For JSON, which has no dates, and where one quoted number or "NA" makes a whole column text."""
    texts = [name for name, data_type in df.dtypes if data_type == "string"]
    typed = [name for name in texts if needs.of(name) not in (None, "string", "label", "arm")]
    if not typed:
        return df
    others, names = [name for name in df.columns if name not in typed], {quoted(name): name for name in typed}
    return with_types(df, names, F.lit(None), needs, Notation(), others).select(*map(quoted, df.columns))


def _count_looks(
    rows: DataFrame, cells: list[str], ragged: Column, notation: Notation
) -> dict[int, Counter[str]]:
    """How many cells of each look each column has, by position. The plan's size does not grow with them."""
    tall = rows.select(F.posexplode(F.array(*cells, F.when(ragged.isNotNull(), "ragged"))))
    looks: dict[int, Counter[str]] = defaultdict(Counter, {len(cells): Counter()})
    for position, look, count in tall.groupBy("pos", notation.look(F.trim("col"))).count().collect():
        looks[position][look] = count
    return looks


@dataclass(frozen=True)
class _TextColumn:
    rows: DataFrame
    text: Column
    name: str
    looks: Counter[str]
    notation: Notation

    def kind(self, need: str | None) -> str:
        seen = set(self.looks) - _ABSENT
        if need in ("string", "array"):
            return need
        if need in _LOOKS_OF:
            if need == "boolean" and seen == {"integer"}:
                return "integer"
            allowed = _ALSO_ALLOWED.get(need, _LOOKS_OF[need])
            if seen - allowed:
                raise self._refusal(seen - allowed, f"but the model was trained on {need}s there")
            return need
        plain = next((kind for kind, looks in _LOOKS_OF.items() if seen <= looks), "string")
        if (need is None and not seen) or (need in (None, "arm") and self.looks["None"]):
            return "string"  # Among the arms None, 10 and 20, the first is not missing.
        if need == "measure" and plain == "string":
            if seen - _NUMERIC:
                raise self._refusal(seen - _NUMERIC, "but must hold numbers")
            return "number"
        if need == "feature" and plain == "string":
            return self._kind_of_mixed_feature(seen)
        return plain

    def _kind_of_mixed_feature(self, seen: set[str]) -> str:
        """Text, unless it is numbers or dates that could not be read."""
        if seen <= _NUMERIC and ("number" in seen or "zero-padded" not in seen):
            return "number"
        if seen <= _NUMERIC:
            note(f"Column {self.name!r} has leading zeros, so its values are categories, not numbers.")
            return "string"
        if seen <= {"text", "boolean"}:
            return "string"
        look = self.notation.look(F.trim(self.text))
        words, values = look.isin("text", "boolean"), ~look.isin("text", "boolean", *_ABSENT)
        distinct = self.rows.select(self.text).distinct()
        [(n_words, n_values)] = distinct.select(F.count_if(words), F.count_if(values)).collect()
        filled = sum(self.looks[look] for look in seen)
        # A few whole numbers among words may be levels, as in 1, 2, 3 and "4 or more". Fractions are not.
        most_levels = n_words if "number" in seen else max(20, n_words)
        if n_values > most_levels or self.looks["text"] + self.looks["boolean"] < 0.1 * filled:
            main = max(_LOOKS_OF["timestamp"], _NUMERIC, key=lambda looks: sum(self.looks[x] for x in looks))
            as_categories = f" If its values are categories, add --categorical-cols {quote(self.name)}."
            raise self._refusal(
                seen - main or seen, "but otherwise looks like numbers or dates", as_categories
            )
        note(f"Column {self.name!r} holds both text and numbers or dates, so its values are categories.")
        return "string"

    def _refusal(self, odd: set[str], why: str, last_resort: str = "") -> InputError:
        is_odd = self.notation.look(F.trim(self.text)).isin(*odd)
        example = self.rows.select(self.text).filter(is_odd).head()[0]  # type: ignore[index]
        if "foreign date" in odd:
            mend = "Give their pattern, as in --input-options dateFormat=d/M/yyyy (or timestampFormat)."
        elif "foreign number" in odd:
            mend = (
                "Give the file's marks, as in --input-options decimal=',' thousands='.' for 1.234,5. "
                "Signs other than a leading + or - must be taken out of the file."
            )
        else:
            mend = f"If that means missing, add --input-options nullValue={quote(example)}. If not, mend it."
        count = sum(self.looks[look] for look in odd)
        return InputError(
            f"Column {self.name!r} has values such as {example!r} in {count:,} of {self.looks.total():,} "
            f"rows, {why}. {mend}{last_resort}"
        )
