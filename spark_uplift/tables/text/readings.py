"""The type of a column of text, from its role and the looks of all its cells. No cell becomes null unnoticed."""

import re
import unicodedata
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
    ASIDES,
    CURRENCIES,
    NUMBER_LOOKS,
    Survey,
    date_patterns,
    decimal_mark,
    numerals,
    trimmed,
    without,
)

Roles = Mapping[str, str]  # By column: feature, measure, arm, label, or its kind in a model.
_NUMBERS, _TIMES, _WORDS = set(NUMBER_LOOKS), set(TIME_LOOKS), {"text", "boolean", "array"}
_ABSENT, _MARKS = {"missing", "None"}, {".", ","}
_ALLOWED = {"date": _TIMES, "timestamp": _TIMES, "array": {"array"}}
_ALLOWED |= dict.fromkeys([*NUMERIC_KINDS, "measure"], _NUMBERS)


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
    absent: frozenset[str]  # The column's words for a missing value.
    trims: bool = True
    composes: bool = False  # Whether accents are joined to their letters, so that an arm has one name.
    decimal: str | None = None  # Where the cells have marks.
    exponent: str = ""  # For percentages.
    order: str = DAY_FIRST

    def __call__(self, text: pa.Array) -> pa.Array:
        cells = trimmed(text, self.options)
        cells = without(cells, *self.absent) if self.absent else cells
        if self.type == pa.string():
            cells = cells if self.trims else pc.if_else(cells.is_valid(), text, None)
            if self.composes:
                coded = cells.dictionary_encode()
                names = [unicodedata.normalize("NFC", name) for name in coded.dictionary.to_pylist()]
                return pa.array(names, pa.string()).take(coded.indices)
            return cells
        if not (pa.types.is_temporal(self.type) and date_patterns(self.options)):
            plain = self._with_points(cells) if self.decimal == "," else cells
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                plain[:100].cast(self.type)  # A cast that fails is slow.
                return plain.cast(self.type)  # Most columns are written as Arrow expects.
        coded = cells.dictionary_encode()
        return self._parsed(coded.dictionary).cast(self.type).take(coded.indices)

    def _parsed(self, cells: pa.Array) -> pa.Array:
        if pa.types.is_list(self.type):
            bare = pc.replace_substring(pc.replace_substring_regex(cells, r'[][\s"]', ""), "null", "nan")
            return pc.split_pattern(bare, ",")
        if pa.types.is_temporal(self.type):
            micros, left = np.zeros(len(cells), np.int64), np.arange(len(cells))
            for regex in (*date_patterns(self.options), *CLEAR, self.order):
                micros[left], looks = instants(cells.take(left), regex)
                left = left[looks < 0]
            return pa.array(micros, pa.timestamp("us"))
        digits = pc.replace_substring_regex(numerals(cells, self.options)[0], "^\\+|[ '\u2019]", "")
        return pc.binary_join_element_wise(self._with_points(digits), self.exponent, "")

    def _with_points(self, cells: pa.Array) -> pa.Array:
        ungrouped = pc.replace_substring(cells, "." if self.decimal == "," else ",", "")
        return pc.replace_substring(ungrouped, ",", ".")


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
        usual = sep == "," or (sep != ";" and not any("," in survey for survey in surveys.values()))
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
        seen, role = self.survey.keys() - ASIDES - _ABSENT, self.role
        # Among the arms None, 10 and 20, the first is not missing.
        if role == "string" or not (role or seen) or (role in (None, "arm") and "None" in self.survey):
            return self._text()
        if seen == {"boolean"} and role not in ("date", "timestamp", "array"):
            return self._as(pa.bool_())
        if role in _ALLOWED:
            if odd := seen - _ALLOWED[role]:
                why = "must hold numbers" if role == "measure" else f"the model was trained on {role}s there"
                raise self._refusal(odd, f"but {why}")
            if role == "array":
                return self._as(pa.list_(pa.float64()))
            return self._times(seen) if role in ("date", "timestamp") else self._numbers(seen)
        if role == "feature":
            return self._feature(seen)
        # Nothing is computed from this column, so it stays text where a type is unclear or would lose something.
        loses = "code" in self.survey or ("long" in seen and not seen <= {"long", "integer"})
        loses |= role is None and ("offset time" in seen or (self.sep == "," and "," in seen))
        with suppress(InputError):
            if not loses and (seen <= _NUMBERS or seen <= _TIMES):
                return self._numbers(seen) if seen <= _NUMBERS else self._times(seen)
        return self._text()

    def _as(self, kind: pa.DataType) -> Reading:
        return Reading(kind, self.options, self._examples(_ABSENT))

    def _text(self) -> Reading:
        spaces = {self.options.get(f"ignore{side}whitespace", "").lower() for side in ("leading", "trailing")}
        trims, is_arm = bool(self.role) and "false" not in spaces, self.role == "arm"
        return Reading(
            pa.string(), self.options, self._examples({"missing"} if is_arm else set()), trims, is_arm
        )

    def _feature(self, seen: set[str]) -> Reading:
        units, is_few = self._examples({"unit"}), len(self._examples(seen)) <= 20 and not seen & _MARKS
        has_words = any(unit.isalpha() and unit not in CURRENCIES.split() for unit in units)
        if has_words and is_few and not self._has_one_unit(seen):
            pass  # Levels such as "1 year" and "2 years".
        elif "zero-padded" in seen and seen <= _NUMBERS - _MARKS:
            self._note("has leading zeros, so its values are categories, not numbers.")
        elif seen <= _NUMBERS or seen <= _TIMES:
            return self._numbers(seen) if seen <= _NUMBERS else self._times(seen)
        elif not seen <= _WORDS:
            # A few whole numbers among words may be levels, as in 1, 2, 3 and "4 or more". Fractions are not.
            most_levels = max(len(self._examples(_WORDS)), 0 if seen & _MARKS else 20)
            n_values = min(len(self._examples(seen - _WORDS)), 100)
            if n_values > most_levels or self._n_cells(_WORDS) < 0.1 * self._n_cells(seen):
                main = max(_TIMES, _NUMBERS, key=self._n_cells)
                raise self._refusal(seen - main or seen, "but otherwise looks like numbers or dates")
            self._note("holds both text and numbers or dates, so its values are categories.")
        return self._text()

    def _numbers(self, seen: set[str]) -> Reading:
        if units := sorted(self._examples({"unit"})):
            if not self._has_one_unit(seen):
                others = f"in {units[1]!r}" if units[1:] else "with no unit"
                raise self._error(
                    f"has numbers in {units[0]!r} and numbers {others}. Give them all one unit."
                )
            self._note(f"was read without its unit, {units[0]!r}{': 50% is 0.5' * (units == ['%'])}.")
        doubtful, marks, given = seen & {"1.234", "1,234"}, seen & _MARKS, decimal_mark(self.options)
        if doubtful and (given or not marks):
            marks.add(given or self._decimal_mark(doubtful))
        if len(marks) > 1:
            examples = " and ".join(repr(self._example({look})) for look in sorted(seen & _MARKS | doubtful))
            raise self._error(f"has {examples}, which no one decimal mark fits. Write them all one way.")
        mark, exponent = min(marks, default=None), "e-2" * (units == ["%"])
        is_whole = seen <= {"integer", "long", "zero-padded", "1,234" if mark == "." else "1.234"}
        is_whole &= not exponent and all(len(value) < 19 for value in self._examples({"zero-padded"}))
        return replace(self._as(pa.int64() if is_whole else pa.float64()), decimal=mark, exponent=exponent)

    def _decimal_mark(self, doubtful: set[str]) -> str:
        """For a column whose only marks are followed by three digits."""
        mark, example = min(doubtful)[1], self._example(doubtful)
        marked, whole = self._examples(doubtful), self._examples({"integer"})
        # Whoever drops the zeros from many whole numbers also writes some with one or two decimals.
        are_thousands = min(len(marked), len(whole)) >= 20 and not any(re.search(r"\d{4}", n) for n in whole)
        if self.role == "integer":  # But 2.000 is whole either way.
            are_thousands |= any(f"{mark}000" not in value for value in marked)
        if len(doubtful) == 1 and are_thousands:
            return "." if mark == "," else ","
        is_usual = self.points_are_usual and "unit" not in self.survey  # Few prices have three decimals.
        if doubtful == {"1.234"} and is_usual and (self.role == "number" or not whole):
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
            option, time = ("dateFormat", "") if seen == {"date"} else ("timestampFormat", " H:mm[:ss][ a]")
            mark = "/" if "/" in example else "-"
            both = (f"{option}={quote(mark.join([*order, 'yyyy']) + time)}" for order in ("dM", "Md"))
            raise self._error(
                f"has dates such as {example!r}, which may have the day or the month first. Add --input-options "
                f"{' or '.join(both)}."
            )
        kind = pa.timestamp("us", "UTC" if seen & {"UTC time", "offset time"} else None)
        kind = pa.date32() if seen <= {"date"} and self.role != "timestamp" else kind
        return replace(self._as(kind), order=MONTH_FIRST if "month first" in orders else DAY_FIRST)

    def _has_one_unit(self, seen: set[str]) -> bool:
        return len(self._examples({"unit"})) == 1 and self._n_cells({"unit"}) == self._n_cells(seen)

    def _n_cells(self, looks: set[str]) -> int:
        return sum(self.survey[look].n_cells for look in looks & self.survey.keys())

    def _examples(self, looks: set[str]) -> frozenset[str]:
        return frozenset(value for look in looks & self.survey.keys() for value in self.survey[look].examples)

    def _example(self, looks: set[str]) -> str:
        return min(self.survey[min(looks)].examples)[:80]

    def _note(self, rest: str) -> None:
        warnings.warn(f"Column {self.name!r} {rest}", stacklevel=2)

    def _error(self, rest: str) -> InputError:
        last_resort = f" If its values are categories, add --categorical-cols {quote(self.name)}."
        return InputError(f"Column {self.name!r} {rest}{last_resort * (self.role == 'feature')}")

    def _refusal(self, odd: set[str], why: str) -> InputError:
        example, n_filled = self._example(odd), self._n_cells(self.survey.keys() - ASIDES)
        mend = f"If that means missing, add --input-options nullValue={quote(example)}. If not, mend it."
        if min(odd) == "odd date" or (self.role in ("date", "timestamp") and odd <= _NUMBERS):
            mend = "Write them as 2024-01-31, or give their pattern, as in --input-options dateFormat=d/M/yy."
        return self._error(
            f"has values such as {example!r} in {self._n_cells(odd):,} of {n_filled:,} cells, {why}. {mend}"
        )
