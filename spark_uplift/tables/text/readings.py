"""The type of a column of text, from its role and the looks of all its cells. No cell becomes null unnoticed."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from shlex import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.errors import CARRIED, InputError
from spark_uplift.settings import MAX_FEATURES
from spark_uplift.tables.table import NUMERIC_KINDS, Table
from spark_uplift.tables.text.dates import CLEAR, DAY_FIRST, MONTH_FIRST, TIME_LOOKS, instants
from spark_uplift.tables.text.dialect import Dialect
from spark_uplift.tables.text.looks import (
    NO_VALUE,
    NUMBER_LOOKS,
    Survey,
    date_patterns,
    decimal_mark,
    matches,
    numerals,
    trimmed,
)

Roles = Mapping[str, str]  # By column: feature, measure, arm, label, or its kind in a model.
_NUMBERS, _TIMES, _WORDS = set(NUMBER_LOOKS), set(TIME_LOOKS), {"text", "boolean", "array"}
_PLAIN_NUMBERS = {"integer", "long", "float", "1.234", "1,234", ". fraction", ", fraction"}
_ASIDES = {"missing", "None", "unit", "respelt", "day first", "month first", "either order"}
_ALLOWED = dict.fromkeys([*NUMERIC_KINDS, "measure"], _NUMBERS) | {
    "date": _TIMES,
    "timestamp": _TIMES,
    "array": {"array"},
}


@dataclass(frozen=True)
class Opened:
    """A file's table. `texts` names the spare columns that hold the text of the typed ones."""

    table: Table
    dialect: Dialect | None = None
    texts: dict[str, str] = field(default_factory=dict)

    def as_written(self, table: Table) -> Table:
        """A table made from this one, with the file's own text in the file's columns."""
        present, spares = set(table.names), set(self.texts.values())
        kept = [name for name in table.names if name not in spares]
        return table.select(
            {name: self.texts[name] if self.texts.get(name) in present else name for name in kept}
        )


@dataclass(frozen=True)
class Reading:
    """How to turn a column's cells, all of which have been surveyed, into values."""

    type: pa.DataType
    options: Mapping[str, str]
    role: str | None
    decimal: str | None = None  # Where the cells have marks.
    exponent: str = ""  # For percentages.
    order: str = DAY_FIRST

    def __call__(self, text: pa.Array) -> pa.Array:
        cells = trimmed(text, self.options)
        if self.type == pa.string():
            spaces = [
                self.options.get(f"ignore{side}whitespace", "").lower() for side in ("leading", "trailing")
            ]
            values = cells if self.role and "false" not in spaces else text
            return pc.if_else(matches(cells, NO_VALUE if self.role == "arm" else ""), None, values)
        cells = pc.if_else(matches(cells, f"{NO_VALUE}|(?i:None)"), None, cells)
        if self.decimal != "," and not (pa.types.is_temporal(self.type) and date_patterns(self.options)):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return cells.cast(self.type)  # Most columns are written as Arrow expects.
        if pa.types.is_list(self.type):
            bare = pc.replace_substring(pc.replace_substring_regex(cells, r'[][\s"]', ""), "null", "nan")
            return pc.split_pattern(bare, ",").cast(self.type)
        if pa.types.is_temporal(self.type):
            coded = cells.dictionary_encode()
            micros, left = np.zeros(len(coded.dictionary), np.int64), np.arange(len(coded.dictionary))
            for regex in (*date_patterns(self.options), *CLEAR, self.order):
                micros[left], looks = instants(coded.dictionary.take(left), regex)
                left = left[looks < 0]
            return pa.array(micros, pa.timestamp("us")).cast(self.type).take(coded.indices)
        groups = {".": ",", ",": "."}.get(self.decimal or "", "")
        digits = pc.replace_substring_regex(numerals(cells, self.options)[0], f"^\\+|[ '\u2019{groups}]", "")
        return pc.binary_join_element_wise(pc.replace_substring(digits, ",", "."), self.exponent, "").cast(
            self.type
        )


def roles_of(names: Iterable[str], roles: Roles | None) -> dict[str, str | None]:
    """Each column's role. An exact name wins over one in another letter case."""
    roles, present = roles or {}, dict.fromkeys(names)
    if sum(role == "feature" for role in roles.values()) > MAX_FEATURES:
        raise InputError(
            f"feature_cols makes more than the limit of {MAX_FEATURES:,} features. Choose fewer."
        )
    folded = {name.casefold(): role for name, role in roles.items() if name not in present}
    return {name: roles.get(name) or folded.get(name.casefold()) for name in present}


def typed_in_json(texts: list[str], roles: Roles | None) -> dict[str, str | None]:
    """JSON says what is text, so only a column that is computed on gets another type."""
    return {
        name: role
        for name, role in roles_of(texts, roles).items()
        if role not in (None, "string", "label", "arm")
    }


@dataclass(frozen=True)
class Plan:
    """How batches of cells become a table's batches."""

    readings: dict[str, Reading]
    sources: dict[str, str]  # By spare name, the column whose text it holds.

    @classmethod
    def of(
        cls,
        surveys: Mapping[str, Survey],
        roles: Mapping[str, str | None],
        options: Mapping[str, str],
        sep: str = ",",
        keep_text: bool = False,
    ) -> "Plan":
        # Another column can cast doubt on 1.234, but never settle it.
        usual = sep == "," or (sep != ";" and not any(", fraction" in survey for survey in surveys.values()))
        readings = {
            name: _Column(name, survey, roles[name], options, sep, usual).reading()
            for name, survey in surveys.items()
        }
        return cls(readings, {f"{CARRIED}{i}": name for i, name in enumerate(surveys) if keep_text})

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            {name: how.type for name, how in self.readings.items()} | dict.fromkeys(self.sources, pa.string())
        )

    def batch(self, cells: Mapping[str, pa.Array], names: list[str]) -> pa.RecordBatch:
        """A column that has no reading is left as it is."""
        columns = {name: cells[self.sources.get(name, name)] for name in names}
        return pa.RecordBatch.from_pydict(
            {n: self.readings[n](c) if n in self.readings else c for n, c in columns.items()}
        )

    def opened(self, table: Table, dialect: Dialect) -> Opened:
        marks = {how.decimal for how in self.readings.values() if pa.types.is_floating(how.type)} - {None}
        return Opened(
            table,
            replace(dialect, decimal="," if marks == {","} else "."),
            {name: spare for spare, name in self.sources.items()},
        )


@dataclass(frozen=True)
class _Column:
    name: str
    survey: Survey
    role: str | None
    options: Mapping[str, str]
    sep: str
    points_are_usual: bool

    def reading(self) -> Reading:
        seen, role, text = (
            self.survey.keys() - _ASIDES,
            self.role,
            Reading(pa.string(), self.options, self.role),
        )
        if (
            role == "string"
            or (role is None and not seen)
            or (role in (None, "arm") and "None" in self.survey)
        ):
            return text  # Among the arms None, 10 and 20, the first is not missing.
        if seen == {"boolean"} and role not in ("date", "timestamp", "array"):
            return replace(text, type=pa.bool_())
        if role in _ALLOWED:
            if odd := seen - _ALLOWED[role]:
                why = "must hold numbers" if role == "measure" else f"the model was trained on {role}s there"
                raise self._refusal(odd, f"but {why}")
            if role == "array":
                return replace(text, type=pa.list_(pa.float64()))
            return self._times(seen) if role in ("date", "timestamp") else self._numbers(seen)
        if role == "feature":
            return self._feature(seen) or text
        loses = "respelt" in self.survey or ("long" in seen and not seen <= {"long", "integer"})
        loses |= role is None and ("offset time" in seen or (self.sep == "," and ", fraction" in seen))
        try:
            return (
                text
                if loses
                else self._numbers(seen)
                if seen <= _PLAIN_NUMBERS
                else self._times(seen)
                if seen <= _TIMES
                else text
            )
        except InputError:
            return text  # Nothing is computed from this column, so it need not be settled.

    def _feature(self, seen: set[str]) -> Reading | None:
        """None for categories."""
        if "zero-padded" in seen and seen <= _NUMBERS and not any("fraction" in look for look in seen):
            warnings.warn(
                f"Column {self.name!r} has leading zeros, so its values are categories, not numbers.",
                stacklevel=2,
            )
        elif seen <= _NUMBERS or seen <= _TIMES:
            return self._numbers(seen) if seen <= _NUMBERS else self._times(seen)
        elif not seen <= _WORDS:
            # A few whole numbers among words may be levels, as in 1, 2, 3 and "4 or more". Fractions are not.
            n_words, has_fractions = self._n_distinct(seen & _WORDS), any("fraction" in look for look in seen)
            n_values = min(self._n_distinct(seen - _WORDS), 100)
            if n_values > max(n_words, 0 if has_fractions else 20) or self._n_cells(
                _WORDS
            ) < 0.1 * self._n_cells(seen):
                main = max(_TIMES, _NUMBERS, key=self._n_cells)
                raise self._refusal(seen - main or seen, "but otherwise looks like numbers or dates")
            warnings.warn(
                f"Column {self.name!r} holds both text and numbers or dates, so its values are categories.",
                stacklevel=2,
            )
        return None

    def _numbers(self, seen: set[str]) -> Reading:
        units = sorted(self.survey["unit"].examples) if "unit" in self.survey else []
        if units and (len(units) > 1 or self._n_cells({"unit"}) < self._n_cells(seen)):
            others = f"in {units[1]!r}" if units[1:] else "with no unit"
            raise self._error(f"has numbers in {units[0]!r} and numbers {others}. Give them all one unit.")
        if units:
            how = "as fractions: 50% is 0.5" if units == ["%"] else f"without their unit, {units[0]!r}"
            warnings.warn(f"The numbers of column {self.name!r} were read {how}.", stacklevel=2)
        doubtful, marks = seen & {"1.234", "1,234"}, {look[0] for look in seen if look[0] in ".,"}
        if doubtful and (not marks or decimal_mark(self.options)):
            marks.add(decimal_mark(self.options) or self._decimal_mark(doubtful))
        if len(marks) > 1:
            examples = " and ".join(repr(self._example({look})) for look in sorted(seen) if look[0] in ".,1")
            raise self._error(f"has {examples}, which no one decimal mark fits. Write them all one way.")
        mark = min(marks, default=None)
        is_whole = seen <= {
            "integer",
            "long",
            "zero-padded",
            "1,234" if mark == "." else "1.234",
        } and units != ["%"]
        if "zero-padded" in seen:
            is_whole &= max(map(len, self.survey["zero-padded"].examples)) < 19
        kind = pa.int64() if is_whole else pa.float64()
        return Reading(kind, self.options, self.role, mark, "e-2" if units == ["%"] else "")

    def _decimal_mark(self, doubtful: set[str]) -> str:
        """For a column whose only marks are followed by three digits."""
        look, example = min(doubtful), self._example(doubtful)
        mark, other = look[1], ",."[look[1] == ","]
        # Whoever writes many whole numbers without decimals also writes some with one or two.
        are_thousands = min(self._n_distinct({look}), self._n_distinct({"integer"})) >= 20
        if self.role == "integer":  # But 2.000 is whole either way.
            are_thousands |= any(f"{mark}000" not in value for value in self.survey[look].examples)
        if len(doubtful) == 1 and are_thousands:
            return other
        if (
            doubtful == {"1.234"}
            and self.points_are_usual
            and (self.role == "number" or "integer" not in self.survey)
        ):
            return "."
        raise self._error(
            f"has values such as {example!r}, which may mean {example.replace(mark, '')} or "
            f"{example.replace(mark, '.')}. Add --input-options thousands='{mark}' for the first, or "
            f"decimal='{mark}' for the second."
        )

    def _times(self, seen: set[str]) -> Reading:
        orders = self.survey.keys() & {"day first", "month first"}
        if len(orders) == 2:
            examples = " and ".join(repr(self._example({order})) for order in sorted(orders))
            raise self._error(
                f"has {examples}: the day is first in one and second in the other. Write them one way."
            )
        if not orders and "either order" in self.survey:
            example = self._example({"either order"})
            mark, option, time = "/" if "/" in example else "-", "dateFormat", ""
            if seen != {"date"}:
                option, time = "timestampFormat", " H:mm[:ss][ a]"
            raise self._error(
                f"has dates such as {example!r}, which may have the day or the month first. Add --input-options "
                f"{option}={quote(f'd{mark}M{mark}yyyy{time}')} or {option}={quote(f'M{mark}d{mark}yyyy{time}')}."
            )
        kind = pa.timestamp("us", "UTC" if seen & {"UTC time", "offset time"} else None)
        kind = pa.date32() if seen <= {"date"} and self.role != "timestamp" else kind
        return Reading(
            kind, self.options, self.role, order=MONTH_FIRST if "month first" in orders else DAY_FIRST
        )

    def _n_cells(self, looks: set[str]) -> int:
        return sum(self.survey[look].n_cells for look in looks & self.survey.keys())

    def _n_distinct(self, looks: set[str]) -> int:
        return sum(len(self.survey[look].examples) for look in looks & self.survey.keys())

    def _example(self, looks: set[str]) -> str:
        return min(self.survey[min(looks)].examples)[:80]

    def _error(self, rest: str) -> InputError:
        last_resort = f" If its values are categories, add --categorical-cols {quote(self.name)}."
        return InputError(f"Column {self.name!r} {rest}{last_resort * (self.role == 'feature')}")

    def _refusal(self, odd: set[str], why: str) -> InputError:
        example, n_cells = (
            self._example(odd),
            self._n_cells(self.survey.keys() - _ASIDES | {"missing", "None"}),
        )
        mend = f"If that means missing, add --input-options nullValue={quote(example)}. If not, mend it."
        if min(odd) == "odd date":
            mend = "Give their pattern, as in --input-options dateFormat=d/M/yy (or timestampFormat), or mend them."
        return self._error(
            f"has values such as {example!r} in {self._n_cells(odd):,} of {n_cells:,} rows, {why}. {mend}"
        )
