"""Keeping a spreadsheet from running a cell of text as a formula."""

import pyarrow as pa
import pyarrow.compute as pc

# A formula gets a leading apostrophe. So does one that has some already, or reading could not undo it.
# Both patterns must mean the same to RE2 and to Java.
FORMULA = r"^'*[-=+@\t\r]"
NUMBER_OR_PHONE = (
    r"^'*(?:-+|\+|[-+](?i:inf|infinity)|(?:\+[-\d ()./]*\d|[-+]\p{Sc}? ?[.,]?\d)[\d.,' \xa0\x{202f}\x{2019}:]*"
    r"(?:[eE][-+]?\d+)?(?: ?[\p{L}\p{Sc}%]{1,4}\.?(?: ?\d+)?)?)\z"
)


def _is_formula(cells: pa.Array) -> pa.Array:
    is_harmless = pc.match_substring_regex(cells, NUMBER_OR_PHONE)
    return pc.and_not(pc.match_substring_regex(cells, FORMULA), is_harmless)


def guarded(cells: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(cells, FORMULA)).as_py():
        return cells
    return pc.if_else(_is_formula(cells), pc.binary_join_element_wise("'", cells, ""), cells)


def unguarded(cells: pa.Array) -> pa.Array:
    if not pc.any(is_marked := pc.starts_with(cells, "'")).as_py():
        return cells
    return pc.if_else(pc.and_(is_marked, _is_formula(cells)), pc.utf8_replace_slice(cells, 0, 1, ""), cells)
