"""What the cells of a column look like. Surveys of any parts of it add up to the survey of the whole."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.errors import InputError
from spark_uplift.tables.text.dates import CLEAR, DAY_FIRST, MONTH_FIRST, TIME_LOOKS, instants, regex_of

NO_VALUE = r"(?i:NA|#?N/A|NULL|NaN|<NA>|\\N|\.|)"
_MOST_EXAMPLES = 100
_EXPONENT, _GAP = r"(?:[eE][+-]?\d+)?", "[ '\u2019]"
_CURRENCIES = (
    "USD EUR GBP JPY CNY RMB CHF CAD AUD NZD SEK NOK DKK ISK PLN CZK HUF RON BGN RUB UAH TRY INR BRL MXN ARS CLP COP "
    "ZAR NGN KES EGP AED SAR ILS KRW HKD SGD TWD THB IDR MYR PHP VND kr Kr kn zł Kč Ft lei Fr Rs Rp 円 元"
)
_MONEY = rf"[A-Z]{{0,3}}\p{{Sc}}|(?:{_CURRENCIES.replace(' ', '|')})\.?"
_WITH_UNIT = (
    rf"^([+-]?)({_MONEY})? ?([+-]?[\d.,]*\d(?:{_GAP}\d[\d.,]*)*) ?({_MONEY}|%|kg|km|cm|mm|lbs?|min)?$"
)
_WIDE = {chr(0xFEE0 + ord(c)): c for c in "0123456789.,+-"} | {
    "\u2212": "-",
    "\xa0": " ",
    "\u202f": " ",
    "\u2009": " ",
}


def _fraction(point: str, group: str) -> str:
    whole = rf"0|[1-9]\d{{0,12}}|[1-9]\d{{0,2}}(?:(?:{group}\d\d)*(?:{group}|{_GAP})\d{{3}}){{1,3}}"
    return rf"[+-]?(?:(?:{whole})?{point}\d+|\d+{point}){_EXPONENT}"


def _code(point: str, group: str) -> str:
    return (
        rf"[+-]?(?:\d*{point}\d+{_EXPONENT}|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})+{group}\d{{3}}(?:{point}\d+)?)"
    )


# The first that fits is a cell's look. A code, such as +4930123456, 003.10 or 12E3, is a number only where one is
# needed. A look that starts with a mark shows that the mark is the decimal one; 1.234 and 1,234 show nothing.
NUMBER_LOOKS = {
    "integer": r"0|-?[1-9]\d{0,14}",
    "1.234": r"[+-]?[1-9]\d{0,2}\.\d{3}",
    "1,234": r"[+-]?[1-9]\d{0,2},\d{3}",
    ". code of many digits": rf"[+-]?(?:[1-9]\d*\.\d{{17,}}|0?\.0*[1-9]\d{{17,}}|\d{{10,}}\.\d{{9,}}){_EXPONENT}",
    ". fraction": _fraction(r"\.", ","),
    ", fraction": _fraction(",", r"\."),
    "long": r"-?(?:[1-9]\d{0,17}|[1-8]\d{18}|9[01]\d{17})",  # Each fits 64 bits, but not a double.
    "float": r"[+-]?(?:\d[eE][+-]\d+|(?i:inf|infinity))",
    "zero-padded": r"0\d+",
    "code": rf"[+-]?(?:\d+{_EXPONENT}|\d{{1,3}}(?:{_GAP}\d{{3}})+)",
    ". code": _code(r"\.", ","),
    ", code": _code(",", r"\."),
}
_OTHER_LOOKS = {
    "missing": NO_VALUE,
    "None": "(?i:None)",  # Not simply missing, as it is also a common name for the control.
    "boolean": "(?i:true|false)",
    "array": rf"\[\s*(?:(?:[+-]?[\d.]+{_EXPONENT}|null|\"?(?:NaN|-?Infinity)\"?)\s*(?:,\s*|\]$))+",
    "odd date": r"(?:\d{1,4}[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ]?[A-Za-z]{3}[- ]?\d{2,4})(?:[T ,]+\d\d?:\d\d.*)?",
    "odd number": r"[-+('=\"]*[.,]?\d[\d.,'_ ]*[)\"-]*|(?:\S{1,4} )?-?\d+[.,]\d+ ?[^\d\s]{0,8}",
}


class Seen(NamedTuple):
    n_cells: int
    examples: frozenset[str]  # All the distinct values, if they are few.


# By look. Beside those, "unit", "respelt", "day first", "month first" and "either order" count some cells again.
Survey = dict[str, Seen]


def merged(one: Survey, other: Survey) -> Survey:
    both = {
        look: Seen(a.n_cells + b.n_cells, frozenset(sorted(a.examples | b.examples)[:_MOST_EXAMPLES]))
        for look, a in one.items()
        if (b := other.get(look))
    }
    return one | other | both


def all_merged(one: Mapping[str, Survey], other: Mapping[str, Survey]) -> dict[str, Survey]:
    return {name: merged(survey, other.get(name, {})) for name, survey in one.items()}


def matches(cells: pa.Array, regex: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{regex})$")


def trimmed(cells: pa.Array, options: Mapping[str, str]) -> pa.Array:
    """Null where nothing is left, or only the file's own mark for a missing value."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(["", options.get("nullvalue", "")])), None, cells)


def date_patterns(options: Mapping[str, str]) -> list[str]:
    return [regex_of(options[key]) for key in ("timestampformat", "dateformat") if options.get(key)]


def decimal_mark(options: Mapping[str, str]) -> str | None:
    decimal, thousands = options.get("decimal"), options.get("thousands", "")
    if decimal not in (None, ".", ",") or len(thousands) > 1 or thousands == decimal:
        raise InputError("decimal must be . or , and thousands another single character.")
    return decimal or {".": ",", ",": "."}.get(thousands)


def numerals(cells: pa.Array, options: Mapping[str, str]) -> tuple[pa.Array, pa.Array]:
    """The cells with any number in them in plain characters and without its unit; and the units."""
    if not pc.any(pc.match_substring_regex(cells, r"[^-+.,\d]")).as_py():
        return cells, pa.repeat("", len(cells))
    for wide, plain in _WIDE.items() if not pc.all(pc.string_is_ascii(cells)).as_py() else ():
        cells = pc.replace_substring(cells, wide, plain)
    if (thousands := options.get("thousands", "")) not in ".,":
        cells = pc.replace_substring_regex(cells, rf"\Q{thousands}\E(\d{{3}})", r" \1")
    cells = pc.replace_substring_regex(cells, r"^\((.*\d.*)\)$", r"-\1")  # As accountants write a loss.
    has_number = pc.match_substring_regex(cells, _WITH_UNIT)
    units = pc.if_else(has_number, pc.replace_substring_regex(cells, _WITH_UNIT, r"\2\4"), "")
    return pc.replace_substring_regex(cells, _WITH_UNIT, r"\1\3"), units


def survey(cells: pa.Array, options: Mapping[str, str]) -> Survey:
    values, counts = pc.value_counts(trimmed(cells, options).fill_null("")).flatten()
    bare, units = numerals(values, options)
    left, found = np.arange(len(values)), {}  # The values with no look yet.

    def count(look: str, which: np.ndarray, examples: pa.Array = values) -> Survey:
        some = frozenset(examples.take(which).unique()[:_MOST_EXAMPLES].to_pylist())
        return merged(found, {look: Seen(pc.sum(counts.take(which)).as_py(), some)} if some else {})

    def take_dates(regexes: list[str]) -> None:
        nonlocal found, left
        read = [instants(values.take(left), regex) for regex in regexes]
        looks = np.max([look for _, look in read], axis=0)
        if len(read) == 2:
            (by_day, day), (by_month, month) = read
            found = count("day first", left[day > month])
            found = count("month first", left[month > day])
            found = count("either order", left[(day == month) & (day >= 0) & (by_day != by_month)])
        for position in np.unique(looks[looks >= 0]):
            found = count(TIME_LOOKS[position], left[looks == position])
        left = left[looks < 0]

    def take(looks: dict[str, str]) -> None:
        nonlocal found, left
        for look, regex in looks.items():
            if len(left) and (fits := matches(bare.take(left), regex).to_numpy(zero_copy_only=False)).any():
                found, left = count(look, left[fits]), left[~fits]

    for regex in date_patterns(options):
        take_dates([regex])
    take(NUMBER_LOOKS)
    numbers = np.setdiff1d(np.arange(len(values)), left, assume_unique=True)
    found = count("unit", numbers[pc.not_equal(units, "").to_numpy(zero_copy_only=False)[numbers]], units)
    found = count("respelt", numbers[pc.not_equal(bare, values).to_numpy(zero_copy_only=False)[numbers]])
    for regexes in (*([regex] for regex in CLEAR), [DAY_FIRST, MONTH_FIRST]):
        if len(left):
            take_dates(regexes)
    take(_OTHER_LOOKS)
    return count("text", left)
