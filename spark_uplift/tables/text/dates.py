"""Dates and times in text.

The parsers at hand misread: Arrow's takes 1/2/24 for the year 24, DuckDB's 31 February for a day in March, and pandas
has no year 9999.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.errors import InputError

TIME_LOOKS = ("date", "local time", "UTC time", "offset time")
_MONTHS = "january february march april may june july august september october november december"
_NAMES = [name for month in _MONTHS.split() for name in (month, month[:3], month[:4])]
_Y, _M, _D, _MONTH = r"(?P<y>\d{4})", r"(?P<M>\d\d?)", r"(?P<d>\d\d?)", r"(?P<name>[a-z]{3,9})\.?"
_ZONE = r"(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[+-])(?P<zH>\d\d):?(?P<zm>\d\d)?)"
_TIME = rf"(?:[T ,]+(?P<H>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<S>\d+))?)? ?(?P<a>[AP]M)? ?{_ZONE}?)?"
DAY_FIRST, MONTH_FIRST = f"{_D}[-/]{_M}[-/]{_Y}{_TIME}", f"{_M}[-/]{_D}[-/]{_Y}{_TIME}"
CLEAR = (
    f"{_Y}[-/.]{_M}[-/.]{_D}{_TIME}",
    rf"{_D}\. ?{_M}\. ?{_Y}{_TIME}",
    rf"(?:[a-z]+, )?{_D}[-. ]*{_MONTH}[-, ]*{_Y}{_TIME}",
    rf"(?:[a-z]+, )?{_MONTH} {_D},? {_Y}{_TIME}",
)


def regex_of(pattern: str) -> str:
    """Of one of Spark's datetime patterns."""

    def part(match: re.Match[str]) -> str:
        text, letter = match[0], match[0][0].translate(str.maketrans("uLh", "yMH"))
        if letter == "M" and len(text) > 2:
            return _MONTH
        if letter in "yMdHmsS":
            digits = {"y": "2" if len(text) == 2 else "4", "S": "1,"}.get(letter, f"{min(len(text), 2)},2")
            return rf"(?P<{letter}>\d{{{digits}}})"
        known = {"a": "(?P<a>[AP]M)", "E": "[a-z]+", "[": "(?:", "]": ")?"} | dict.fromkeys("XxZzVO", _ZONE)
        if letter.isalpha() and letter not in known:
            raise InputError(
                f"The pattern {pattern!r} has {letter!r}. Use only y, M, d, E, H, h, m, s, S, a and X."
            )
        return known.get(letter) or rf"\Q{text.strip(chr(39))}\E"

    if pattern.count("[") != pattern.count("]"):
        raise InputError(f"The pattern {pattern!r} has a bracket with no partner.")
    return re.sub(r"'.*?'|([a-zA-Z])\1*|.", part, pattern)


def instants(cells: pa.Array, regex: str) -> tuple[np.ndarray, np.ndarray]:
    """Microseconds since 1970, and each cell's position in TIME_LOOKS, which is -1 where it does not fit."""
    if not pc.any(pc.match_substring_regex(cells, regex := f"(?i)^{regex}$")).as_py():
        return np.zeros(len(cells), np.int64), np.full(len(cells), -1)
    found = pc.extract_regex(cells, regex)
    parts = {field.name: part.fill_null("") for field, part in zip(found.type, found.flatten(), strict=True)}

    def text(name: str) -> pa.Array:
        return parts.get(name, pa.repeat("", len(cells)))

    def number(name: str, absent: int = 0) -> np.ndarray:
        return pc.if_else(pc.equal(text(name), ""), str(absent), text(name)).cast(pa.int64()).to_numpy()

    def has(name: str, start: str = ".") -> np.ndarray:
        return pc.match_substring_regex(text(name), f"(?i)^{start}").to_numpy(zero_copy_only=False)

    named = pc.index_in(pc.ascii_lower(text("name")), pa.array(_NAMES)).fill_null(-3).to_numpy() // 3 + 1
    year = number("y", 1970) + 2000 * has("y", "..$")
    month, day = np.where(has("name"), named, number("M", 1)), number("d", 1)
    hour, minute, second = number("H"), number("m"), number("s")
    first = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = first.astype("datetime64[D]") + (day - 1)
    fits = found.is_valid().to_numpy(zero_copy_only=False) & (days.astype("datetime64[M]") == first)
    fits &= (year > 0) & (month > 0) & (month < 13) & (hour < 24) & (minute < 60) & (second < 60)
    hour = np.where(has("a"), hour % 12 + 12 * has("a", "p"), hour)
    offset = (number("zH") * 60 + number("zm")) * np.where(has("sign", "-"), -1, 1)
    fraction = pc.utf8_slice_codeunits(pc.utf8_rpad(text("S"), 6, "0"), 0, 6).cast(pa.int64()).to_numpy()
    seconds = ((days.astype(np.int64) * 24 + hour) * 60 + minute - offset) * 60 + second
    look = np.select(
        [~fits, (offset != 0) | has("S", r"\d{6}0*[1-9]"), has("zone"), has("H")], [-1, 3, 2, 1], 0
    )
    return seconds * 10**6 + fraction, look
