"""What the cells of a column look like. Surveys of any parts of it add up to the survey of the whole."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.errors import InputError
from spark_uplift.tables.text.dates import CLEAR, DAY_FIRST, MONTH_FIRST, TIME_LOOKS, instants, regex_of

_MOST_EXAMPLES = 100
_EXPONENT, _GAP = r"(?:[eE][+-]?\d+)?", "[ '\u2019]"
_LONG = r"[1-9]\d{0,17}|[1-8]\d{18}|9[01]\d{17}"  # Each fits 64 bits.
CURRENCIES = (
    "USD EUR GBP JPY CNY RMB CHF CAD AUD NZD SEK NOK DKK ISK PLN CZK HUF RON BGN RUB UAH TRY INR BRL MXN ARS CLP COP "
    "ZAR NGN KES EGP AED SAR ILS KRW HKD SGD TWD THB IDR MYR PHP VND kr Kr kn zł Kč Ft lei Fr Rs Rp 円 元"
)
_MONEY = rf"[A-Z]{{0,3}}\p{{Sc}}|(?:{CURRENCIES.replace(' ', '|')})\.?"
_WITH_UNIT = (
    rf"^([+-]?)({_MONEY})? ?([+-]?[\d.,]*\d(?:{_GAP}\d[\d.,]*)*)(?: ?({_MONEY}|%|kg|[kcm]m)| (\pL+))?$"
)
_WIDE = dict(zip("\u2212\xa0\u202f\u2009", "-   ", strict=True)) | {
    chr(0xFEE0 + ord(c)): c for c in "0123456789.,+-"
}


def _marked(point: str, group: str) -> str:
    """Numbers that show their decimal mark, by having it or by grouping thousands twice with the other."""
    whole = rf"\d*|[1-9]\d{{0,2}}(?:(?:{group}\d\d)*(?:{group}|{_GAP})\d{{3}})+"
    millions = rf"[1-9]\d{{0,2}}(?:{group}\d\d\d?)+{group}\d{{3}}"
    return rf"[+-]?(?:(?:(?:{whole}){point}\d+|\d+{point}){_EXPONENT}|{millions})"


def _short_fraction(point: str) -> str:
    """With no more digits than a double has, and not three decimals."""
    lengths = (rf"[1-9]\d{{{n}}}{point}(?:\d\d?|\d{{4,{16 - n}}})" for n in range(13))
    return rf"-?(?:0{point}0*\d{{1,17}}|{'|'.join(lengths)})"


# The first that fits is a cell's look. 1.234 and 1,234 do not show whether their mark is the decimal one.
NUMBER_LOOKS = {
    "integer": rf"[+-]?(?:0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}(?:{_GAP}\d{{3}}){{1,4}})",
    "long": rf"[+-]?(?:{_LONG})",  # A double may not hold it.
    "zero-padded": r"0\d+",
    "float": rf"[+-]?(?:\d+{_EXPONENT}|(?i:inf|infinity))",
    "1.234": r"[+-]?[1-9]\d{0,2}\.\d{3}",
    "1,234": r"[+-]?[1-9]\d{0,2},\d{3}",
    ".": _marked(r"\.", ","),
    ",": _marked(",", r"\."),
}
# Any other number, such as +4930123456, 003.10, 12E3 or $5, may be a code, which a type would change.
_PLAIN_NUMBER = (
    rf"(?:{_short_fraction('[.,]')}|-?(?:[1-9]\d{{0,12}})?[.,]\d{{1,4}})(?:[eE][+-]?\d+)?|-?(?:0|{_LONG}|\d[eE][+-]\d+"
    r"|(?i:inf|infinity)|[1-9]\d{0,2}(?:(?:,\d{3}){1,3}\.|(?:\.\d{3}){1,3},)\d{1,5})"
)
_OTHER_LOOKS = {
    "missing": r"(?i:NA|#?N/A|NULL|NaN|<NA>|\\N|\.)",
    "None": "(?i:None)",  # Not simply missing, as it is also a common name for the control.
    "boolean": "(?i:true|false)",
    "array": rf"\[\s*(?:(?:[+-]?(?:\d+\.?\d*|\.\d+){_EXPONENT}|null|\"?(?:NaN|-?Infinity)\"?)\s*(?:,\s*|\]$))+",
    "odd date": r"(?:\d{1,4}[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ]?[A-Za-z]{3}[- ]?\d{2,4})(?:[T ,]+\d\d?:\d\d.*)?",
    "odd number": r"[-+('=\"]*[.,]?\d[\d.,'_ ]*[)\"-]*|(?:\S{1,4} )?-?\d+[.,]\d+ ?[^\d\s]{0,8}",
    "text": "(?s:.*)",
}
_ISO_DAY = r"[12]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_ISO_TIME = rf"{_ISO_DAY}[T ](?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{{1,6}})?"
# Only for speed: most cells are one of these, and need no closer look.
_USUAL = {
    ".": _short_fraction(r"\."),
    ",": _short_fraction(","),
    "integer": r"0|-?[1-9]\d{0,14}",
    "date": _ISO_DAY,
    "local time": _ISO_TIME,
    "UTC time": f"{_ISO_TIME}Z",
}


class Seen(NamedTuple):
    n_cells: int
    examples: frozenset[str]  # All the distinct values, if they are few.


ASIDES = {"unit", "code", "day first", "month first", "either order"}  # These count some cells again.
Survey = dict[str, Seen]  # By look. Empty cells have none.


def merged(one: Survey, other: Survey) -> Survey:
    both = {
        look: Seen(a.n_cells + b.n_cells, frozenset(sorted(a.examples | b.examples)[:_MOST_EXAMPLES]))
        for look, a in one.items()
        if (b := other.get(look))
    }
    return one | other | both


def all_merged(one: Mapping[str, Survey], other: Mapping[str, Survey]) -> dict[str, Survey]:
    return {name: merged(survey, other.get(name, {})) for name, survey in one.items()}


def without(cells: pa.Array, *values: str) -> pa.Array:
    """With nulls for these values."""
    is_absent = pc.is_in(cells, pa.array(values, pa.string()))
    return pc.if_else(is_absent, None, cells) if pc.any(is_absent).as_py() else cells


def trimmed(cells: pa.Array, options: Mapping[str, str]) -> pa.Array:
    """Null where nothing is left, or only the file's own mark for a missing value."""
    return without(pc.utf8_trim_whitespace(cells), "", options.get("nullvalue", ""))


def date_patterns(options: Mapping[str, str]) -> list[str]:
    return [regex_of(options[key]) for key in ("timestampformat", "dateformat") if options.get(key)]


def decimal_mark(options: Mapping[str, str]) -> str | None:
    decimal, thousands = options.get("decimal"), options.get("thousands", "")
    if decimal not in (None, ".", ",") or len(thousands) > 1 or thousands == decimal:
        raise InputError("decimal must be . or , and thousands another single character.")
    return decimal or {".": ",", ",": "."}.get(thousands)


def numerals(cells: pa.Array, options: Mapping[str, str]) -> tuple[pa.Array, pa.Array]:
    """The cells with any number in them in plain characters and without its unit; and the units."""
    if not pc.any(pc.match_substring_regex(cells, r"[^-+.,\de]|-$")).as_py():
        return cells, pa.repeat("", len(cells))
    for wide, plain in _WIDE.items() if not pc.all(pc.string_is_ascii(cells)).as_py() else ():
        cells = pc.replace_substring(cells, wide, plain)
    if (thousands := options.get("thousands", "")) not in ".,":
        cells = pc.replace_substring_regex(cells, rf"\Q{thousands}\E(\d{{3}})", r" \1")
    cells = pc.replace_substring_regex(cells, r"^\((.*\d.*)\)$|^(.*\d)-$", r"-\1\2")  # As accountants write.
    has_number = pc.match_substring_regex(cells, _WITH_UNIT)
    units = pc.if_else(has_number, pc.replace_substring_regex(cells, _WITH_UNIT, r"\2\4\5"), "")
    return pc.replace_substring_regex(cells, _WITH_UNIT, r"\1\3"), units


def _fit(cells: pa.Array, regex: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^(?:{regex})$").to_numpy(zero_copy_only=False)


def survey(cells: pa.Array, options: Mapping[str, str]) -> Survey:
    cells, patterns, found = trimmed(cells, options).drop_null(), date_patterns(options), Survey()
    for look, regex in _USUAL.items() if not patterns else ():
        if len(cells) and _fit(cells[:100], regex).any():
            fits = _fit(cells, regex)
            usual, cells = cells.filter(pa.array(fits)), cells.filter(pa.array(~fits))
            found[look] = Seen(len(usual), frozenset(usual[:5000].unique()[:_MOST_EXAMPLES].to_pylist()))
    if not len(cells):
        return found
    values, counts = pc.value_counts(cells).flatten()

    def count(look: str, which: np.ndarray, shown: pa.Array) -> None:
        """`which` picks among the values that are left."""
        if which.any():
            examples = frozenset(shown.filter(pa.array(which)).unique()[:_MOST_EXAMPLES].to_pylist())
            found.update(merged(found, {look: Seen(int(counts.to_numpy()[which].sum()), examples)}))

    has_years = _fit(values, r".*\d{4}.*").any()  # Each pattern takes time to compile, in every column.
    for regex in patterns + ([*CLEAR, DAY_FIRST] if has_years else []):
        micros, looks = instants(values, regex)
        if regex == DAY_FIRST:
            turned, others = instants(values, MONTH_FIRST)
            count("day first", looks > others, values)
            count("month first", others > looks, values)
            count("either order", (looks == others) & (looks >= 0) & (micros != turned), values)
            looks = np.maximum(looks, others)
        for position, look in enumerate(TIME_LOOKS):
            count(look, looks == position, values)
        values, counts = values.filter(pa.array(looks < 0)), counts.filter(pa.array(looks < 0))
    (bare, units), left = numerals(values, options), np.ones(len(values), bool)
    for look, regex in (NUMBER_LOOKS | _OTHER_LOOKS).items():
        if left.any():
            count(look, fits := left & _fit(bare if look in NUMBER_LOOKS else values, regex), values)
            left &= ~fits
            if look in NUMBER_LOOKS and fits.any():
                count("unit", fits & _fit(units, ".+"), units)
                count("code", fits & ~_fit(values, _PLAIN_NUMBER), values)
    return found
