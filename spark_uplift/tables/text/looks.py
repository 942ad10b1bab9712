"""What the cells of a column look like. Surveys of any parts of it add up to the survey of the whole."""

from collections.abc import Iterable, Mapping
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
_COMMONEST = (
    ". fraction",
    r"-?(?:0|[1-9]\d{0,8})\.(?:\d\d?|\d{4,16})|-?0\.0*\d{1,17}",
)  # Tried first, for speed.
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
    if not pc.any(pc.match_substring_regex(cells, r"[^-+.,\de]")).as_py():
        return cells, pa.repeat("", len(cells))
    for wide, plain in _WIDE.items() if not pc.all(pc.string_is_ascii(cells)).as_py() else ():
        cells = pc.replace_substring(cells, wide, plain)
    if (thousands := options.get("thousands", "")) not in ".,":
        cells = pc.replace_substring_regex(cells, rf"\Q{thousands}\E(\d{{3}})", r" \1")
    cells = pc.replace_substring_regex(cells, r"^\((.*\d.*)\)$", r"-\1")  # As accountants write a loss.
    if not pc.any(has_number := pc.match_substring_regex(cells, _WITH_UNIT)).as_py():
        return cells, pa.repeat("", len(cells))
    units = pc.if_else(has_number, pc.replace_substring_regex(cells, _WITH_UNIT, r"\2\4"), "")
    return pc.replace_substring_regex(cells, _WITH_UNIT, r"\1\3"), units


def survey(cells: pa.Array, options: Mapping[str, str]) -> Survey:
    values, counts = pc.value_counts(trimmed(cells, options).fill_null("")).flatten()
    (bare, units), found = numerals(values, options), Survey()

    def count(look: str, which: np.ndarray, shown: pa.Array = values) -> None:
        if len(which):
            examples = values.take(which[:_MOST_EXAMPLES]) if shown is values else shown.take(which).unique()
            seen = Seen(int(counts.to_numpy()[which].sum()), frozenset(examples.to_pylist()))
            found.update(merged(found, {look: seen}))

    def without(looks: Iterable[tuple[str, str]], left: np.ndarray) -> np.ndarray:
        """Count the values at these positions that have one of the looks, and give back the others."""
        rest = bare.take(left)
        for look, regex in looks:
            if len(left) and (fits := matches(rest, regex).to_numpy(zero_copy_only=False)).any():
                count(look, left[fits])
                left, rest = left[~fits], rest.filter(~fits)
        return left

    def without_dates(regexes: Iterable[str], left: np.ndarray, *, both_orders: bool = False) -> np.ndarray:
        for regex in regexes:
            if len(left):
                micros, looks = instants(values.take(left), regex)
                if both_orders:
                    turned, others = instants(values.take(left), MONTH_FIRST)
                    count("day first", left[looks > others])
                    count("month first", left[others > looks])
                    count("either order", left[(looks == others) & (looks >= 0) & (micros != turned)])
                    looks = np.maximum(looks, others)
                for position, look in enumerate(TIME_LOOKS):
                    count(look, left[looks == position])
                left = left[looks < 0]
        return left

    numbers = without_dates(date_patterns(options), np.arange(len(values)))
    left = without([_COMMONEST, *NUMBER_LOOKS.items()], numbers)
    if bare is not values:
        numbers = np.setdiff1d(numbers, left, assume_unique=True)
        count("unit", np.compress(pc.not_equal(units, "").take(numbers), numbers), units)
        count("respelt", np.compress(pc.not_equal(bare, values).take(numbers), numbers))
    left = without_dates([DAY_FIRST], without_dates(CLEAR, left), both_orders=True)
    count("text", without(_OTHER_LOOKS.items(), left))
    return found
